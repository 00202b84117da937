"""The page, its files, and the fragments that fill it. Only the fragments need a key."""

from functools import partial
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, StreamingResponse

from qatforge.rendering import jobs as job_text
from qatforge.rendering.fields import spec_fields
from qatforge.rendering.pages import templates
from qatforge.resources import FINISHED
from qatforge.service import assets, jobs
from qatforge.service.api.access import Shared, Tenant
from qatforge.service.api.parameters import Paged
from qatforge.service.dashboard.bundle import zipped
from qatforge.service.dashboard.comparison import comparison_charts
from qatforge.service.dashboard.live import live_state
from qatforge.service.errors import Missing
from qatforge.service.paging import Window
from qatforge.service.storage.ledger import describe, files_of

RECENT = Window(100, "")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
}
STATIC = {
    "report.css": (files("qatforge.rendering") / "templates/report.css", "text/css"),
    "dashboard.css": (files(__package__) / "static/dashboard.css", "text/css"),
    "icon.svg": (files(__package__) / "static/icon.svg", "image/svg+xml"),
    **{
        name: (files(__package__) / "static" / name, "text/javascript")
        for name in ("main.js", "api.js", "submit.js", "patch.js")
    },
}

router = APIRouter(include_in_schema=False)
_templates = templates(__package__)


def _render(template: str, **values: Any) -> HTMLResponse:
    text = _templates.get_template(template).render(job_text=job_text, **values)
    return HTMLResponse(text, headers=HEADERS)


@router.get("/")
def page() -> HTMLResponse:
    return _render("index.html")


@router.get("/dashboard/static/{name}")
def static_file(name: str) -> Response:
    if name not in STATIC:
        raise Missing("file", name)
    file, media_type = STATIC[name]
    return Response(file.read_bytes(), headers=HEADERS, media_type=media_type)


@router.get("/dashboard/list")
def job_list(window: Paged, backend: Shared, tenant: Tenant) -> HTMLResponse:
    with backend.database.read() as connection:
        return _render("list.html", page=jobs.list_jobs(connection, tenant, window))


@router.get("/dashboard/new")
def new_job(backend: Shared, tenant: Tenant) -> HTMLResponse:
    with backend.database.read() as connection:
        stored = partial(assets.list_assets, connection, tenant, window=RECENT)
        models, datasets = stored("model").items, stored("dataset").items
    return _render("new.html", models=models, datasets=datasets, fields=spec_fields())


@router.get("/dashboard/compare")
def compare(
    backend: Shared, tenant: Tenant, hide: Annotated[list[str] | None, Query()] = None
) -> HTMLResponse:
    with backend.database.read() as connection:
        finished = jobs.list_jobs(connection, tenant, RECENT, "succeeded").items
    hidden = set(hide or ())
    drawn = comparison_charts([job for job in finished if job.id not in hidden])
    return _render("compare.html", finished=finished, hidden=hidden, drawn=drawn)


@router.get("/dashboard/jobs/{id}")
def job_page(id: str, backend: Shared, tenant: Tenant) -> HTMLResponse:
    with backend.database.read() as connection:
        job = jobs.get_job(connection, tenant, id)
        artifacts = describe(files_of(connection, id, "artifact"))
        live = None if job.report else live_state(connection, id)
    finished = job.status in FINISHED
    return _render("job.html", job=job, artifacts=artifacts, live=live, finished=finished)


@router.get("/dashboard/jobs/{id}/files.zip")
def all_files(id: str, backend: Shared, tenant: Tenant) -> StreamingResponse:
    with backend.database.read() as connection:
        jobs.find_job(connection, tenant, id)
        blobs = files_of(connection, id, "artifact")
    headers = {"Content-Disposition": f'attachment; filename="{id}.zip"', **HEADERS}
    return StreamingResponse(zipped(backend.store, blobs), 200, headers, "application/zip")
