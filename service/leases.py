"""A lease is one attempt's right to write to a job.

It ends when the job is cancelled or given to another worker. Every write checks it in the same
transaction, so a worker that was only paused can change nothing.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import sqlalchemy as sa

from qatforge.report import Report
from qatforge.resources import Fault
from qatforge.service.backend import Backend
from qatforge.service.database import Database
from qatforge.service.jobs import finish
from qatforge.service.logs import log
from qatforge.service.queue import Ticket
from qatforge.service.storage.ledger import Blob, Change
from qatforge.service.tables import jobs, workers

MAX_DELAY_SECONDS = 60


class LeaseLost(Exception):
    """The job is no longer this attempt's."""


class Lease(NamedTuple):
    job: str
    tenant: str
    attempt: int

    @property
    def holds(self) -> sa.ColumnElement[bool]:
        return sa.and_(
            jobs.c.id == self.job, jobs.c.attempts == self.attempt, jobs.c.status == "running"
        )


LEASE_COLUMNS = (jobs.c.id, jobs.c.tenant, jobs.c.attempts)


def beat(database: Database, connection: sa.Connection, worker: str) -> None:
    connection.execute(
        database.insert(workers)
        .values(id=worker, beat=database.now)
        .on_conflict_do_update(index_elements=["id"], set_={"beat": database.now})
    )


def count_workers(backend: Backend, connection: sa.Connection) -> int:
    fresh = workers.c.beat > backend.database.now - backend.settings.worker_timeout_seconds
    return connection.execute(sa.select(sa.func.count()).where(fresh)).scalar_one()


def claim(backend: Backend, ticket: Ticket, worker: str) -> Lease | None:
    valid = sa.and_(jobs.c.id == ticket.job, jobs.c.ticket == ticket.id)
    with backend.database.write() as connection:
        beat(backend.database, connection, worker)
        connection.execute(
            jobs.update()
            .where(valid, jobs.c.status == "queued")
            .values(
                status="running",
                worker=worker,
                attempts=jobs.c.attempts + 1,
                started=sa.func.coalesce(jobs.c.started, time.time()),
            )
        )
        # Read apart from the update, so that a claim whose answer was lost can be repeated.
        mine = sa.select(*LEASE_COLUMNS).where(valid, jobs.c.worker == worker)
        row = connection.execute(mine).first()
    return Lease(*row) if row else None


def reissue(backend: Backend, ticket: Ticket, delay: float = 0) -> None:
    """Put back a job whose ticket was taken and not used."""
    unused = sa.select(jobs.c.id).where(
        jobs.c.id == ticket.job, jobs.c.ticket == ticket.id, jobs.c.status == "queued"
    )
    with backend.database.write() as connection:
        if connection.scalar(unused.with_for_update()):
            backend.queue.issue(connection, ticket.job, delay)


def require(connection: sa.Connection, lease: Lease) -> None:
    if not connection.scalar(sa.select(jobs.c.id).where(lease.holds)):
        raise LeaseLost


def update(connection: sa.Connection, lease: Lease, **values: object) -> None:
    """Set the job's columns, and keep its row locked until the transaction ends."""
    statement = jobs.update().where(lease.holds).values(attempts=lease.attempt, **values)
    if not connection.execute(statement).rowcount:
        raise LeaseLost


@contextmanager
def holding(backend: Backend, lease: Lease) -> Iterator[Change]:
    with backend.ledger.change(lease.tenant) as change:
        update(change.connection, lease)
        yield change


def succeed(backend: Backend, lease: Lease, report: Report, artifacts: Mapping[str, Blob]) -> None:
    whole = report.model_dump()
    with holding(backend, lease) as change:
        change.attach(lease.job, "artifact", artifacts)
        summary = json.dumps({**whole, "layers": [], "curve": []})
        finish(change, lease.job, "succeeded", report=json.dumps(whole), summary=summary)


def fail(backend: Backend, lease: Lease, fault: Fault, error: str) -> None:
    """End the attempt. Only what is the service's own fault is tried again."""
    log.warning("Attempt failed: %s", error, extra=lease._asdict())
    with holding(backend, lease) as change:
        count = jobs.update().where(lease.holds).values(failures=jobs.c.failures + 1)
        failures = change.connection.execute(count.returning(jobs.c.failures)).scalar_one()
        if fault != "service":
            finish(change, lease.job, "failed", fault=fault, error=error)
        elif failures >= backend.settings.max_attempts:
            error = f"Gave up after {failures} failed attempts. The last: {error}"
            finish(change, lease.job, "failed", fault=fault, error=error)
        else:
            delay = min(2 ** (failures - 1) - 1, MAX_DELAY_SECONDS)
            backend.queue.issue(change.connection, lease.job, delay)


def hand_back(backend: Backend, lease: Lease) -> None:
    """End the attempt without counting it as a failure."""
    with holding(backend, lease) as change:
        backend.queue.issue(change.connection, lease.job)
    log.info("Job handed back", extra=lease._asdict())
