"""Every error as an RFC 9457 problem document."""

import errno
import json
from http import HTTPStatus

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from qatforge.errors import InputError
from qatforge.rendering.problems import MAX_PROBLEMS, explain
from qatforge.resources import JobRequest, Problem
from qatforge.service.database import OUTAGES
from qatforge.service.errors import Refusal
from qatforge.service.logs import log
from qatforge.service.storage.stores import STORE_ERRORS

MEDIA_TYPE = "application/problem+json"
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "2"},
}


def problem_response(error: Exception) -> Response:
    status, detail = _describe(error)
    problem = Problem(title=status.phrase, status=status, detail=detail)
    headers = _HEADERS.get(status) or (error.headers if isinstance(error, HTTPException) else None)
    return Response(json.dumps(problem.model_dump()), status, headers, MEDIA_TYPE)


def _describe(error: Exception) -> tuple[HTTPStatus, str]:
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, InputError):
        return HTTPStatus.UNPROCESSABLE_ENTITY, str(error)
    if isinstance(error, RequestValidationError):
        return HTTPStatus.UNPROCESSABLE_ENTITY, _explain_request(error)
    if isinstance(error, HTTPException):
        return HTTPStatus(error.status_code), f"{error.detail}. /openapi.json lists the calls."
    if isinstance(error, ClientDisconnect):
        return HTTPStatus.BAD_REQUEST, "The request broke off."
    if isinstance(error, OUTAGES):
        log.warning("The database is not available: %s", getattr(error, "orig", error))
        return HTTPStatus.SERVICE_UNAVAILABLE, "The database is not available. Try again shortly."
    log.error("A request failed", exc_info=error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HTTPStatus.INSUFFICIENT_STORAGE, "The server's disk is full. Tell its operator."
    if isinstance(error, STORE_ERRORS):
        return HTTPStatus.SERVICE_UNAVAILABLE, "The storage is not available. Try again shortly."
    return HTTPStatus.INTERNAL_SERVER_ERROR, "The service failed. Its log says why."


def _explain_request(error: RequestValidationError) -> str:
    errors = error.errors()[:MAX_PROBLEMS]
    if errors[0]["type"] == "json_invalid":
        return f"The body is not valid JSON: {errors[0]['ctx']['error']}."
    # FastAPI begins each location with "body", "query" or the like.
    located = ({**problem, "loc": problem["loc"][1:]} for problem in errors)
    return explain(located, JobRequest.model_fields)


def invalid_body(error: ValidationError) -> RequestValidationError:
    return RequestValidationError([{**e, "loc": ("body", *e["loc"])} for e in error.errors()])
