"""Jobs, as their tenant sees them."""

import hashlib
import json
import re
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import sqlalchemy as sa

from qatforge.errors import InputError
from qatforge.intake.hub import is_hub_name
from qatforge.resources import FINISHED, Job, JobRequest, Kind, Page, Status
from qatforge.service.assets import find_asset
from qatforge.service.backend import Backend
from qatforge.service.database import OUTAGES, Query, Row
from qatforge.service.errors import Missing, Refusal
from qatforge.service.logs import log
from qatforge.service.paging import Window, read_page
from qatforge.service.storage.ledger import Change, Role, files_of
from qatforge.service.tables import events, jobs, log_chunks, new_id

INPUTS: dict[Role, Kind] = {"model": "model", "data": "dataset", "eval": "dataset"}
UNFINISHED = jobs.c.status.in_(["queued", "running"])
_ASSET_ID = re.compile(r"(model|dataset)_[0-9a-f]{24}")
_SHOWN = [jobs.c[name] for name in Job.model_fields if name != "report"]


def submit(backend: Backend, tenant: str, request: JobRequest, idempotency_key: str | None) -> Job:
    fields = request.model_dump(mode="json", exclude_unset=True)
    idempotency = None
    if idempotency_key:
        idempotency = hashlib.sha256(f"{tenant} {idempotency_key}".encode()).hexdigest()
    with backend.ledger.change(tenant) as change:
        if idempotency and (earlier := _repeated(change, idempotency, fields)):
            return earlier
        _require_room(backend, change)
        job_id = new_id("job")
        model_name = _hold_inputs(change, job_id, request)
        change.connection.execute(
            jobs.insert().values(
                id=job_id,
                tenant=tenant,
                name=request.name or model_name,
                status="queued",
                priority=request.priority,
                idempotency=idempotency,
                attempts=0,
                failures=0,
                events=0,
                created=time.time(),
                request=json.dumps(fields),
            )
        )
        backend.queue.issue(change.connection, job_id)
        job = get_job(change.connection, tenant, job_id)
    log.info("Job queued", extra={"job": job_id, "tenant": tenant})
    return job


def _repeated(change: Change, idempotency: str, fields: dict[str, Any]) -> Job | None:
    job_id = change.connection.scalar(sa.select(jobs.c.id).where(jobs.c.idempotency == idempotency))
    if job_id is None:
        return None
    job = get_job(change.connection, change.tenant, job_id)
    if job.request != fields:
        raise InputError(
            f"That Idempotency-Key made {job_id}, from another request. Use a new key."
        )
    return job


def _require_room(backend: Backend, change: Change) -> None:
    limit = backend.settings.max_unfinished_jobs
    if count_unfinished(change.connection, change.tenant) >= limit:
        raise Refusal(
            HTTPStatus.TOO_MANY_REQUESTS,
            f"You have {limit:,} unfinished jobs, which is the limit. Wait for one to end, cancel "
            "one, or ask the operator to raise QATFORGE_MAX_UNFINISHED_JOBS.",
        )
    backend.ledger.require_room(change.connection, change.tenant, 0)


def _hold_inputs(change: Change, job_id: str, request: JobRequest) -> str:
    """Make the job a holder of its inputs' blobs, and return what its model is called."""
    model_name = request.model
    for role, kind in INPUTS.items():
        reference = getattr(request, role)
        if reference is None:
            continue
        if _ASSET_ID.fullmatch(reference):
            asset = find_asset(change.connection, change.tenant, kind, reference)
            change.attach(job_id, role, files_of(change.connection, asset.id, "content"))
            model_name = asset.name if role == "model" else model_name
        elif role != "model" or not is_hub_name(reference):
            raise InputError(
                f"{role} must be the id that POST /v1/{kind}s gave"
                f"{', or a hub name' if role == 'model' else ''}, not {reference[:80]!r}. "
                "A job cannot name a path on the server."
            )
    return model_name


def count_unfinished(connection: sa.Connection, tenant: str) -> int:
    query = sa.select(sa.func.count()).where(UNFINISHED, jobs.c.tenant == tenant)
    return connection.execute(query).scalar_one()


def find_job(connection: sa.Connection, tenant: str, job_id: str) -> Row:
    """The job's state alone. Every route about one job begins here or in `get_job`."""
    return _one(connection, sa.select(jobs.c.status, jobs.c.events, jobs.c.ticket), tenant, job_id)


def get_job(connection: sa.Connection, tenant: str, job_id: str) -> Job:
    return _job(_one(connection, sa.select(*_SHOWN, jobs.c.report), tenant, job_id))


def list_jobs(
    connection: sa.Connection, tenant: str, window: Window, status: Status | None = None
) -> Page[Job]:
    query = sa.select(*_SHOWN, jobs.c.summary.label("report")).where(jobs.c.tenant == tenant)
    if status:
        query = query.where(jobs.c.status == status)
    rows, cursor = read_page(connection, query, window)
    return Page[Job](items=[_job(row) for row in rows], next=cursor)


def read_events(
    connection: sa.Connection, job_id: str, after: int = 0, limit: int | None = None
) -> list[tuple[int, str]]:
    """Each event's number and JSON. The caller has checked whose job it is."""
    rows = connection.execute(
        sa.select(events.c.number, events.c.body)
        .where(events.c.job == job_id, events.c.number > after)
        .order_by(events.c.number)
        .limit(limit)
    )
    return [(number, body) for number, body in rows]


def read_log(connection: sa.Connection, tenant: str, job_id: str) -> str:
    find_job(connection, tenant, job_id)
    chunks = sa.select(log_chunks.c.text).where(log_chunks.c.job == job_id)
    return "".join(connection.scalars(chunks.order_by(log_chunks.c.attempt, log_chunks.c.number)))


def cancel(backend: Backend, tenant: str, job_id: str) -> Job:
    """The job's worker sees the new status within a second, and kills its process."""
    with backend.ledger.change(tenant) as change:
        before = find_job(change.connection, tenant, job_id)
        if before.status not in FINISHED:
            finish(change, job_id, "cancelled")
        job = get_job(change.connection, tenant, job_id)
    if before.status == "queued":
        with suppress(*OUTAGES):  # A void ticket costs a worker only one look.
            backend.queue.withdraw(before.ticket)
    return job


def finish(change: Change, job_id: str, status: Status, **values: object) -> None:
    change.connection.execute(
        jobs.update()
        .where(jobs.c.id == job_id)
        .values(status=status, finished=time.time(), ticket=None, worker=None, **values)
    )
    change.detach(job_id, *INPUTS, "checkpoint")
    log.info("Job %s", status, extra={"job": job_id, "tenant": change.tenant})


def delete_job(backend: Backend, tenant: str, job_id: str) -> None:
    with backend.ledger.change(tenant) as change:
        status = find_job(change.connection, tenant, job_id).status
        if status not in FINISHED:
            raise Refusal(HTTPStatus.CONFLICT, f"The job is {status}. Cancel it first.")
        change.connection.execute(jobs.delete().where(jobs.c.id == job_id))
        change.detach(job_id, "artifact")


def _one(connection: sa.Connection, query: Query, tenant: str, job_id: str) -> Row:
    row = connection.execute(query.where(jobs.c.id == job_id, jobs.c.tenant == tenant)).first()
    if row is None:
        raise Missing("job", job_id)
    return row


def _job(row: Row) -> Job:
    report = row.report and json.loads(row.report)
    return Job.model_validate(
        {**row._asdict(), "request": json.loads(row.request), "report": report}
    )
