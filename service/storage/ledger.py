"""Who holds which blob, and how much each tenant stores.

A blob is `new` while it is written, `held` once a file refers to it, and `dead` until its object
is gone. Keys are random and never reused, so deleting content cannot race with storing it again;
the SHA-256 in the ledger is what makes content addressable, within one tenant.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Literal, NamedTuple

import sqlalchemy as sa
from pydantic import ByteSize

from qatforge.resources import File
from qatforge.service.database import OUTAGES, Database
from qatforge.service.errors import Refusal
from qatforge.service.logs import log
from qatforge.service.settings import Settings
from qatforge.service.storage.stores import STORE_ERRORS, Store
from qatforge.service.tables import blobs, files, tenants

Role = Literal["piece", "content", "model", "data", "eval", "checkpoint", "artifact"]


class Blob(NamedTuple):
    key: str
    size: int
    sha256: str | None


def in_words(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def files_of(connection: sa.Connection, owner: str, role: Role) -> dict[str, Blob]:
    return files_of_each(connection, [owner], role)[owner]


def files_of_each(
    connection: sa.Connection, owners: Collection[str], role: Role
) -> dict[str, dict[str, Blob]]:
    rows = connection.execute(
        sa.select(files.c.owner, files.c.name, blobs.c.key, blobs.c.size, blobs.c.sha256)
        .join(blobs)
        .where(files.c.owner.in_(owners), files.c.role == role)
    )
    found: dict[str, dict[str, Blob]] = {owner: {} for owner in owners}
    for owner, name, *blob in sorted(rows):
        found[owner][name] = Blob(*blob)
    return found


def describe(held: Mapping[str, Blob]) -> list[File]:
    return [
        File(name=name, size=blob.size, sha256=blob.sha256 or "") for name, blob in held.items()
    ]


def entry_point(folder: Path, names: Collection[str]) -> Path:
    """What the engine is given of files laid out in `folder`: the only one, or else the folder."""
    return folder / next(iter(names)) if len(names) == 1 else folder


def find_content(connection: sa.Connection, tenant: str, sha256: str) -> Blob | None:
    row = connection.execute(
        sa.select(blobs.c.key, blobs.c.size, blobs.c.sha256, blobs.c.state).where(
            blobs.c.tenant == tenant, blobs.c.sha256 == sha256
        )
    )
    # The state is tested here: in the query it would tempt SQLite to use the wrong index.
    return next((Blob(*blob) for *blob, state in row.all() if state == "held"), None)


def stored_bytes(connection: sa.Connection, tenant: str) -> int:
    return connection.scalar(sa.select(tenants.c.stored_bytes).where(tenants.c.name == tenant)) or 0


class Change:
    """A transaction that holds the tenant's lock."""

    def __init__(self, connection: sa.Connection, tenant: str) -> None:
        self.connection = connection
        self.tenant = tenant
        self.let_go: set[str] = set()

    def attach(self, owner: str, role: Role, named: Mapping[str, Blob]) -> None:
        """Where the tenant already holds the content, the old blob is used and not the new."""
        for name, blob in named.items():
            twin = blob.sha256 and find_content(self.connection, self.tenant, blob.sha256)
            key = twin.key if twin else blob.key
            alive = self.connection.execute(
                blobs.update()
                .where(blobs.c.key == key, blobs.c.state != "dead")
                .values(state="held")
            )
            if not alive.rowcount:
                raise Refusal(HTTPStatus.CONFLICT, f"{name} was left too long. Send it again.")
            self.connection.execute(
                files.insert().values(owner=owner, role=role, name=name, blob=key)
            )

    def detach(self, owner: str, *roles: Role, names: Collection[str] | None = None) -> None:
        """Blobs that nothing holds by the end of the change are deleted."""
        rows = files.delete().where(files.c.owner == owner, files.c.role.in_(roles))
        if names is not None:
            rows = rows.where(files.c.name.in_(names))
        self.let_go.update(self.connection.scalars(rows.returning(files.c.blob)))

    def charge(self, size: int) -> None:
        self.connection.execute(
            tenants.update()
            .where(tenants.c.name == self.tenant)
            .values(stored_bytes=tenants.c.stored_bytes + size)
        )

    def condemn(self) -> list[str]:
        if not self.let_go:
            return []
        unheld = ~sa.exists().where(files.c.blob == blobs.c.key)
        rows = self.connection.execute(
            blobs.update()
            .where(blobs.c.key.in_(self.let_go), blobs.c.state != "dead", unheld)
            .values(state="dead")
            .returning(blobs.c.key, blobs.c.size)
        ).all()
        self.charge(-sum(row.size for row in rows))
        return [row.key for row in rows]


class Ledger:
    def __init__(self, settings: Settings, database: Database, store: Store) -> None:
        self.settings = settings
        self.database = database
        self.store = store
        self.new_seconds = min(settings.abandoned_seconds, 3600)
        """How long a new blob lives on after its writer's last sign of life."""

    @contextmanager
    def change(self, tenant: str) -> Iterator[Change]:
        with self.database.write() as connection:
            connection.execute(
                self.database.insert(tenants)
                .values(name=tenant, stored_bytes=0)
                .on_conflict_do_update(
                    index_elements=["name"], set_={"stored_bytes": tenants.c.stored_bytes}
                )
            )
            change = Change(connection, tenant)
            yield change
            dead = change.condemn()
        self.bury(dead)

    def bury(self, keys: list[str]) -> None:
        """Delete dead blobs. What fails now is tried again by the housekeeping."""
        if not keys:
            return
        try:
            self.store.delete(keys)
            with self.database.write() as connection:
                connection.execute(blobs.delete().where(blobs.c.key.in_(keys)))
        except (*STORE_ERRORS, *OUTAGES) as error:
            log.warning("Dead blobs stay for now: %s", error)

    def require_room(self, connection: sa.Connection, tenant: str, size: int) -> None:
        stored, limit = stored_bytes(connection, tenant), self.settings.max_stored_bytes
        if stored + size > limit:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"This would pass your storage limit of {in_words(limit)}, of which "
                f"{in_words(stored)} is used. Delete models, datasets or jobs that you are "
                "done with, or ask the operator to raise QATFORGE_MAX_STORED_BYTES.",
            )

    def require_upload(self, size: int) -> None:
        if size > self.settings.max_upload_bytes:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"An upload may have at most {in_words(self.settings.max_upload_bytes)}. "
                "The operator can raise QATFORGE_MAX_UPLOAD_BYTES.",
            )

    def chunks(self, parts: Iterable[Blob]) -> Iterator[bytes]:
        for blob in parts:
            yield from self.store.read(blob.key, 0, blob.size)

    def fetch(self, named: Mapping[str, Blob], folder: Path) -> None:
        """Lay blobs out as files. These may be the store's own, so never write into them."""
        folder.mkdir(exist_ok=True)
        for name, blob in named.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if not self.store.link_to(blob.key, path):
                with path.open("xb") as file:
                    file.writelines(self.chunks([blob]))
