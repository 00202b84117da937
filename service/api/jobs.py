"""Routes for jobs."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from qatforge.resources import FINISHED, File, Job, JobRequest, Page, Status
from qatforge.service import jobs
from qatforge.service.api.access import Shared, Tenant
from qatforge.service.api.download import download
from qatforge.service.api.parameters import Paged
from qatforge.service.database import Row
from qatforge.service.errors import Missing
from qatforge.service.storage.ledger import describe, files_of

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


@router.post("", status_code=202)
def submit_job(
    request: JobRequest,
    backend: Shared,
    tenant: Tenant,
    response: Response,
    idempotency_key: Annotated[str, Header(max_length=256)] = "",
) -> Job:
    """Queue a job. The same `Idempotency-Key` again gives the same job."""
    job = jobs.submit(backend, tenant, request, idempotency_key)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    window: Paged, backend: Shared, tenant: Tenant, status: Status | None = None
) -> Page[Job]:
    with backend.database.read() as connection:
        return jobs.list_jobs(connection, tenant, window, status)


@router.get("/{id}")
def get_job(id: str, backend: Shared, tenant: Tenant) -> Job:
    with backend.database.read() as connection:
        return jobs.get_job(connection, tenant, id)


@router.delete("/{id}", status_code=204)
def delete_job(id: str, backend: Shared, tenant: Tenant) -> None:
    """Delete a finished job, with its artifacts, events and log."""
    jobs.delete_job(backend, tenant, id)


@router.post("/{id}/cancel")
def cancel_job(id: str, backend: Shared, tenant: Tenant) -> Job:
    """A job that has finished stays as it is."""
    return jobs.cancel(backend, tenant, id)


@router.get(
    "/{id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}, 204: {"description": "No more come."}},
)
async def follow_job(
    id: str,
    request: Request,
    backend: Shared,
    tenant: Tenant,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    """Server-sent events. The stream ends when the job has finished."""

    def find() -> Row:
        with backend.database.read() as connection:
            return jobs.find_job(connection, tenant, id)

    job, after = await run_in_threadpool(find), max(after, last_event_id)
    if job.status in FINISHED and after >= job.events:
        return Response(status_code=HTTPStatus.NO_CONTENT)
    return StreamingResponse(
        request.app.state.feeds.open(tenant, id, job, after),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
    )


@router.get("/{id}/log", response_class=PlainTextResponse)
def get_log(id: str, backend: Shared, tenant: Tenant) -> str:
    """What the job's process printed, in each attempt."""
    with backend.database.read() as connection:
        return jobs.read_log(connection, tenant, id)


@router.get("/{id}/artifacts")
def list_artifacts(id: str, backend: Shared, tenant: Tenant) -> list[File]:
    """Empty until the job succeeds, when all appear at once."""
    with backend.database.read() as connection:
        jobs.find_job(connection, tenant, id)
        return describe(files_of(connection, id, "artifact"))


@router.get(
    "/{id}/artifacts/{name:path}",
    response_class=StreamingResponse,
    responses={200: {"content": {"*/*": {}}}, 206: {"description": "The bytes of `Range`."}},
)
def download_artifact(
    id: str, name: str, request: Request, backend: Shared, tenant: Tenant
) -> Response:
    with backend.database.read() as connection:
        jobs.find_job(connection, tenant, id)
        blob = files_of(connection, id, "artifact").get(name)
    if blob is None:
        raise Missing("artifact", name)
    return download(backend.store, blob, name, request.headers)
