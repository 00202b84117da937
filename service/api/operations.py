"""Routes about the service itself, and about the caller."""

import time
from collections.abc import Iterator
from typing import get_args

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from qatforge.resources import Status, Usage
from qatforge.service.api.access import COOKIE, Shared, Tenant, bearer_key
from qatforge.service.backend import Backend
from qatforge.service.jobs import count_unfinished
from qatforge.service.keys import cookie_for
from qatforge.service.leases import count_workers
from qatforge.service.storage.ledger import stored_bytes
from qatforge.service.tables import jobs, tenants

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(backend: Shared) -> dict[str, str]:
    """The database and the store answer too; 503 if not."""
    with backend.database.read() as connection:
        connection.execute(sa.select(tenants.c.name).limit(1)).all()
    backend.store.check()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """For Prometheus. They name no tenant and no job."""
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/usage")
def get_usage(backend: Shared, tenant: Tenant) -> Usage:
    settings = backend.settings
    with backend.database.read() as connection:
        return Usage(
            tenant=tenant,
            stored_bytes=stored_bytes(connection, tenant),
            max_stored_bytes=settings.max_stored_bytes,
            unfinished_jobs=count_unfinished(connection, tenant),
            max_unfinished_jobs=settings.max_unfinished_jobs,
            max_upload_bytes=settings.max_upload_bytes,
            workers=count_workers(backend, connection),
        )


@router.post("/v1/session", status_code=204)
async def open_session(request: Request, response: Response) -> None:
    """Set a read-only cookie, for what a browser fetches with no header: events and downloads."""
    if secret := bearer_key(request):
        secure = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
        response.set_cookie(
            COOKIE, cookie_for(secret), httponly=True, samesite="strict", secure=secure
        )


@router.delete("/v1/session", status_code=204)
async def close_session(response: Response) -> None:
    response.delete_cookie(COOKIE, httponly=True, samesite="strict")


class Gauges(Collector):
    """Read from the database at each scrape, so every API process reports the same."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        by_status = sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status)
        first_queued = sa.select(sa.func.min(jobs.c.created)).where(jobs.c.status == "queued")
        with self.backend.database.read() as connection:
            counts = {row[0]: row[1] for row in connection.execute(by_status)}
            oldest = connection.scalar(first_queued)
            stored = connection.scalar(sa.select(sa.func.sum(tenants.c.stored_bytes)))
            workers = count_workers(self.backend, connection)
        family = GaugeMetricFamily("qatforge_jobs", "Stored jobs.", labels=["status"])
        for status in get_args(Status):
            family.add_metric([status], counts.get(status, 0))
        yield family
        yield GaugeMetricFamily("qatforge_workers", "Devices that take jobs.", workers)
        yield GaugeMetricFamily("qatforge_stored_bytes", "Bytes in the store.", int(stored or 0))
        age = time.time() - oldest if oldest else 0
        yield GaugeMetricFamily("qatforge_oldest_queued_seconds", "Since its submission.", age)
