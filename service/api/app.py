"""The application: its routes, its state and its OpenAPI document."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from qatforge.events import Event
from qatforge.resources import AssetRequest, Problem
from qatforge.service import dashboard
from qatforge.service.api import assets, jobs, operations
from qatforge.service.api.access import Gate, Seats
from qatforge.service.api.feeds import Feeds
from qatforge.service.api.guard import PRIVATE, Guard
from qatforge.service.api.problems import MEDIA_TYPE, problem_response
from qatforge.service.backend import Backend

SCHEMAS = "#/components/schemas/"


class Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or _complete(super().openapi())


def create_app(backend: Backend, *, exposed: bool, closing: Callable[[], bool]) -> FastAPI:
    """`exposed` makes a key necessary. Long requests end when `closing` turns true."""
    app = Application(
        title="qatforge",
        version=version("qatforge"),
        # FastAPI's own pages would run scripts from a CDN where the dashboard keeps its key.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    metrics = CollectorRegistry()
    metrics.register(operations.Gauges(backend))
    ProcessCollector(registry=metrics)
    seconds = Histogram(
        "qatforge_request_seconds", "Until the status line.", ["route", "status"], registry=metrics
    )

    app.state.backend = backend
    app.state.closing = closing
    app.state.metrics = metrics
    app.state.gate = Gate(backend, exposed=exposed)
    app.state.feeds = Feeds(backend, closing)
    app.state.upload_seats = Seats(backend.settings.max_open_uploads, "uploads")
    app.state.appending = {}

    app.add_middleware(Guard, gate=app.state.gate, seconds=seconds)
    for error in (HTTPException, RequestValidationError):  # The guard answers for all others.
        app.add_exception_handler(error, _answer)
    for router in (assets.router, jobs.router, operations.router, dashboard.router):
        app.include_router(router)
    return app


async def _answer(_request: Request, error: Exception) -> Response:
    return problem_response(error)


def _complete(document: dict[str, Any]) -> dict[str, Any]:
    """Add what the guard does, and the bodies that FastAPI does not see."""
    components = document["components"]
    unseen = models_json_schema(
        [(AssetRequest, "validation"), (Problem, "validation"), (Event, "validation")],
        ref_template=SCHEMAS + "{model}",
    )[1]["$defs"]
    components["schemas"] = unseen | components["schemas"]
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    problem = {"content": {MEDIA_TYPE: {"schema": {"$ref": SCHEMAS + "Problem"}}}}
    for path, methods in document["paths"].items():
        for operation in methods.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "A problem.", **problem}
            if path.startswith(PRIVATE):
                operation["security"] = [{"key": []}]
    return document
