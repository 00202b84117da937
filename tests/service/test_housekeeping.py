"""What is left by clients that leave and processes that die. The clock is moved by the settings."""

import hashlib

import cheap_job
import pytest
import serving
import sqlalchemy as sa

from qatforge.resources import JobRequest, UploadRequest
from qatforge.service import assets, housekeeping, jobs, leases, tables, uploads
from qatforge.service.backend import Backend
from qatforge.service.queue import Ticket
from qatforge.service.settings import Settings
from qatforge.service.storage.batch import Batch
from qatforge.service.storage.ledger import stored_bytes


@pytest.fixture
def clocks(tmp_path, state):
    """One back end as it is now, and as it is when every timeout has passed."""
    settings = {"home": tmp_path, "database_url": None, "storage_url": None} | state
    now = Backend(Settings(**settings))
    now.prepare()
    later = Backend(Settings(**settings, abandoned_seconds=1e-6, worker_timeout_seconds=1e-6))
    yield now, later
    for backend in (now, later):
        backend.database.engine.dispose()


def collect(backend):
    housekeeping.collect_blobs(backend)
    housekeeping.collect_uploads(backend)
    with backend.database.read() as connection:
        return stored_bytes(connection, "t"), len(serving.objects(backend.store))


def ticket_of(backend, job):
    with backend.database.read() as connection:
        return Ticket(jobs.find_job(connection, "t", job.id).ticket, job.id)


def test_abandoned_uploads_and_blobs_are_collected_and_nothing_else(clocks):
    now, later = clocks
    assets.create_from_streams(now.ledger, "t", "dataset", [("kept.csv", [b"1"])])
    for content, sent in ((b"half of this", 10), (bytes(100), 100)):
        sha256 = hashlib.sha256(content).hexdigest()
        uploads.begin(now.ledger, "t", UploadRequest(sha256=sha256, size=len(content)))
        uploads.append(now.ledger, "t", sha256, 0, [content[:sent]])
    Batch(now.ledger, "t").write([bytes(1000)])  # as by a process that was then killed

    assert collect(now) == (1111, 4)
    assert collect(later) == (1, 1)


def test_a_ticket_that_was_taken_and_lost_is_replaced(clocks):
    now, later = clocks
    job = jobs.submit(now, "t", JobRequest(model="acme/tiny"), None)
    lost = ticket_of(now, job)
    housekeeping.collect_tickets(later)
    assert ticket_of(now, job) == lost

    now.queue.withdraw(lost.id)
    serving.until(lambda: housekeeping.collect_tickets(later) or ticket_of(now, job) != lost)
    assert leases.claim(now, lost, "w") is None
    assert leases.claim(now, ticket_of(now, job), "w").attempt == 1
    housekeeping.collect_tickets(later)
    assert now.queue.taken() == []


def test_a_lease_ends_with_its_worker(clocks):
    now, _ = clocks
    job = jobs.submit(now, "t", JobRequest(model="acme/tiny"), None)
    ticket = ticket_of(now, job)
    old = leases.claim(now, ticket, "a")
    assert leases.claim(now, ticket, "a") == old
    assert leases.claim(now, ticket, "b") is None

    housekeeping.retire_workers(now, sa.false())
    assert ticket_of(now, job) == ticket
    housekeeping.retire_workers(now, tables.workers.c.id == "a")
    assert leases.claim(now, ticket_of(now, job), "b").attempt == 2
    for write in (
        lambda: leases.succeed(now, old, cheap_job.make_report("w8a8", "torch", 1), {}),
        lambda: leases.fail(now, old, "input", "late"),
        lambda: leases.hand_back(now, old),
    ):
        with pytest.raises(leases.LeaseLost):
            write()
