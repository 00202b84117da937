"""What happens around every request: the key, the limits on JSON, errors, the log and metrics.

It is plain ASGI and comes before FastAPI, which would read a whole body before asking for a key.
"""

import asyncio
import logging
import time
from http import HTTPStatus

from fastapi import Request
from prometheus_client import Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qatforge.service.api.access import Gate
from qatforge.service.api.body import LARGE_BYTES, SILENCE_SECONDS, declared_size, media_type
from qatforge.service.api.json_limits import check_json_shape
from qatforge.service.api.problems import problem_response
from qatforge.service.errors import BrokenUpload, Missing, Refusal
from qatforge.service.logs import log
from qatforge.service.storage.ledger import in_words

PRIVATE = ("/v1/", "/metrics")


class Guard:
    def __init__(self, app: ASGIApp, gate: Gate, seconds: Histogram) -> None:
        self.app = app
        self.gate = gate
        self.settings = gate.backend.settings
        self.seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, answered = time.perf_counter(), False
        size = declared_size(Request(scope))
        unread = size is None or size > LARGE_BYTES

        async def watched_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = unread and message.get("more_body", False)
            return message

        async def watched_send(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
                if unread:
                    message["headers"].append((b"connection", b"close"))
                self._record(scope, message["status"], time.perf_counter() - began)
            await send(message)

        try:
            checked = await self._check(Request(scope, watched_receive))
            await self.app(scope, checked, watched_send)
        except Exception as error:
            if answered:
                raise
            await problem_response(error)(scope, receive, watched_send)

    async def _check(self, request: Request) -> Receive:
        path = request.scope["path"]
        if path.startswith(PRIVATE):
            await self.gate.admit(request)
        if not path.isprintable():
            raise Missing("path", path)
        if _is_streamed(request) or request.method in ("GET", "HEAD"):
            return request.receive
        body = await self._read_json(request)
        waiting: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return waiting.pop() if waiting else await request.receive()

        return replay

    async def _read_json(self, request: Request) -> bytes:
        limit = self.settings.max_json_bytes
        too_large = Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"A JSON body may have at most {in_words(limit)}. "
            'Send files as multipart/form-data, in the field "file".',
        )
        if (declared_size(request) or 0) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise BrokenUpload from None
        if body and media_type(request) != "application/json":
            raise Refusal(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                "Send JSON with `Content-Type: application/json`, and files as multipart/form-data "
                "to /v1/models or /v1/datasets.",
            )
        check_json_shape(whole := bytes(body), self.settings)
        return whole

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Labels come from the routes and never from the request, or they would grow without end.
        route = scope.get("route")
        known = scope["method"] in (getattr(route, "methods", None) or ())
        self.seconds.labels(
            f"{scope['method']} {route.path}" if route and known else "other", status
        ).observe(seconds)
        quiet = scope["method"] == "GET" and status < HTTPStatus.BAD_REQUEST
        extra = {
            "method": scope["method"],
            "path": scope["path"][:200],
            "status": status,
            "milliseconds": round(seconds * 1000, 1),
            "tenant": scope.get("tenant"),
        }
        log.log(logging.DEBUG if quiet else logging.INFO, "Request", extra=extra)


def _is_streamed(request: Request) -> bool:
    path = request.scope["path"]
    if request.method == "PATCH":
        return bool(path.startswith("/v1/uploads/"))
    return path in ("/v1/models", "/v1/datasets") and media_type(request) == "multipart/form-data"
