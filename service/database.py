"""Connections to SQLite or PostgreSQL, and the few things in which the two differ."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from qatforge.errors import InputError
from qatforge.service.settings import Settings

OUTAGES = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
)
"""Errors that say nothing about the request: the database is down, busy or full."""

MIGRATION_LOCK = 0x716174

Row = sa.Row[*tuple[Any, ...]]
Query = sa.Select[*tuple[Any, ...]]


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = _parse(settings)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.engine = sa.create_engine(
            self.url,
            pool_size=5,
            max_overflow=15,
            pool_pre_ping=not self.is_sqlite,
            connect_args={"timeout": 30} if self.is_sqlite else {"connect_timeout": 5},
            hide_parameters=True,
        )
        sa.event.listen(self.engine, "connect", self._set_up)
        self._reader = self.engine
        if not self.is_sqlite:
            self._reader = self.engine.execution_options(isolation_level="AUTOCOMMIT")

    def _set_up(self, connection: Any, _record: object) -> None:
        if self.is_sqlite:
            connection.execute("PRAGMA foreign_keys = ON")
        else:
            # A process that is paused inside a transaction must not keep its locks.
            connection.execute("SET idle_in_transaction_session_timeout = '15s'")
            connection.commit()

    def read(self) -> sa.Connection:
        return self._reader.connect()

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        with self.engine.begin() as connection:
            if self.is_sqlite:
                # The driver would begin only at the first write, after what was read.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that knows ON CONFLICT."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    @property
    def now(self) -> sa.ColumnElement[float]:
        """The database's clock in seconds, which all machines agree on."""
        if self.is_sqlite:
            return sa.literal_column("((julianday('now') - 2440587.5) * 86400)", sa.Double)
        return sa.literal_column("date_part('epoch', clock_timestamp())", sa.Double)

    def migrate(self) -> None:
        """Bring the tables up to date. Any number of processes may do so at once."""
        from alembic import command, config, util

        if self.is_sqlite:
            # Two processes that switch to WAL at once do not wait for each other.
            with Path(f"{self.url.database}.lock").open("w") as lock, self.read() as connection:
                fcntl.flock(lock, fcntl.LOCK_EX)
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        with self.write() as connection:
            if not self.is_sqlite:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            alembic = config.Config(attributes={"connection": connection})
            alembic.set_main_option("script_location", "qatforge.service:migrations")
            try:
                command.upgrade(alembic, "head")
            except util.CommandError as error:
                raise InputError(
                    f"A newer qatforge wrote the database at {self.url} ({error}). "
                    "Upgrade qatforge, or restore a backup."
                ) from None


def _parse(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.home / "qatforge.sqlite"))
    scheme = settings.database_url.partition("://")[0]
    try:
        url = sa.make_url(settings.database_url)
        if scheme in ("postgres", "postgresql", "postgresql+psycopg"):
            return url.set(drivername="postgresql+psycopg")
        if scheme == "sqlite" and url.database not in (None, "", ":memory:"):
            return url
    except (sa.exc.ArgumentError, ValueError):
        pass  # Its message would quote the password.
    raise InputError(
        "QATFORGE_DATABASE_URL must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH."
    )
