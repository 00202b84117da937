"""Clearing up after processes that died and clients that left.

Every API process and worker does all of it, and any number may do it at once.
"""

import threading
import time
from collections import defaultdict
from contextlib import suppress

import sqlalchemy as sa

from qatforge.service import leases
from qatforge.service.backend import Backend
from qatforge.service.database import OUTAGES
from qatforge.service.logs import log
from qatforge.service.tables import blobs, jobs, uploads, workers

AT_ONCE = 2000


def start_housekeeping(backend: Backend) -> None:
    threading.Thread(target=_keep_house, args=(backend,), daemon=True).start()


def _keep_house(backend: Backend) -> None:
    timeout = backend.settings.worker_timeout_seconds
    last = steady_since = time.monotonic()
    while True:
        time.sleep(timeout / 4)
        try:
            # Nobody could beat while the database was away, so all get a whole timeout anew.
            with backend.database.write() as connection:
                connection.execute(sa.select(1))
            now = time.monotonic()
            steady_since = now if now - last > timeout * 0.6 else steady_since
            last = now
            if now - steady_since > timeout:
                retire_workers(backend, workers.c.beat < backend.database.now - timeout)
            collect_blobs(backend)
            collect_uploads(backend)
            collect_tickets(backend)
        except OUTAGES as error:
            steady_since = time.monotonic()
            log.warning("Housekeeping waits for the database: %s", getattr(error, "orig", error))
        except Exception:
            log.exception("Housekeeping failed")


def retire_workers(backend: Backend, dead: sa.ColumnElement[bool]) -> None:
    """Forget dead workers, and queue again each job that runs on no known worker."""
    orphans = sa.select(*leases.LEASE_COLUMNS).where(
        jobs.c.status == "running", ~sa.exists().where(workers.c.id == jobs.c.worker)
    )
    with backend.database.write() as connection:
        connection.execute(workers.delete().where(dead))
        rows = connection.execute(orphans).all()
    for row in rows:
        with suppress(leases.LeaseLost):
            leases.fail(backend, leases.Lease(*row), "service", "Its worker stopped answering.")


def collect_tickets(backend: Backend) -> None:
    """Delete spent tickets, and replace those that were taken but never became an attempt."""
    old = time.time() - backend.settings.worker_timeout_seconds
    taken = [entry for entry in backend.queue.taken() if entry.since < old]
    if not taken:
        return
    with backend.database.read() as connection:
        live = set(connection.scalars(sa.select(workers.c.id)))
        their_jobs = sa.select(jobs.c.ticket).where(jobs.c.id.in_({e.ticket.job for e in taken}))
        valid = set(connection.scalars(their_jobs))
    spent = []
    for ticket, holder, _ in taken:
        if ticket.id in valid:
            leases.reissue(backend, ticket)
        elif holder not in live:
            spent.append(ticket.id)
    backend.queue.forget(spent)


def collect_uploads(backend: Backend) -> None:
    # One long request touches its blob, and not its upload, until it ends.
    writing = sa.exists().where(blobs.c.state == "new", blobs.c.tenant == uploads.c.tenant)
    abandoned = uploads.c.touched < time.time() - backend.settings.abandoned_seconds, ~writing
    with backend.database.read() as connection:
        rows = connection.execute(uploads.select().where(*abandoned).limit(AT_ONCE)).all()
    for row in rows:
        with backend.ledger.change(row.tenant) as change:
            still = uploads.delete().where(uploads.c.id == row.id, *abandoned)
            if change.connection.execute(still).rowcount:
                change.detach(row.id, "piece")


def collect_blobs(backend: Backend) -> None:
    left = sa.and_(
        blobs.c.state == "new", blobs.c.touched < time.time() - backend.ledger.new_seconds
    )
    by_tenant = defaultdict(list)
    with backend.database.read() as connection:
        dead = sa.select(blobs.c.key).where(blobs.c.state == "dead").limit(AT_ONCE)
        unburied = list(connection.scalars(dead))
        for row in connection.execute(blobs.select().where(left).limit(AT_ONCE)):
            by_tenant[row.tenant].append(row.key)
    backend.ledger.bury(unburied)
    for tenant, keys in by_tenant.items():
        with backend.ledger.change(tenant) as change:
            change.let_go.update(keys)
