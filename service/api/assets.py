"""Routes for uploads, models and datasets."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Path, Request
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool

from qatforge.resources import Asset, AssetRequest, Kind, Page, Sha256, Upload, UploadRequest
from qatforge.service import assets, uploads
from qatforge.service.api.access import Shared, Tenant
from qatforge.service.api.body import consume, declared_size, media_type
from qatforge.service.api.form import read_form
from qatforge.service.api.parameters import Paged
from qatforge.service.api.problems import invalid_body
from qatforge.service.storage.ledger import Ledger

SETTLE_SECONDS = 5

_BYTES = {"type": "string", "format": "binary"}
_PIECE = {"required": True, "content": {"application/octet-stream": {"schema": _BYTES}}}
_FORM = {"type": "object", "required": ["file"], "properties": {"file": _BYTES}}
_FORM_OR_JSON = {
    "required": True,
    "content": {
        "multipart/form-data": {"schema": _FORM},
        "application/json": {"schema": {"$ref": "#/components/schemas/AssetRequest"}},
    },
}

router = APIRouter(prefix="/v1")


@router.post("/uploads", tags=["uploads"])
async def begin_upload(
    upload: UploadRequest, request: Request, backend: Shared, tenant: Tenant
) -> Upload:
    """Say how many bytes of this content the service has. If it has all, send none."""
    # A client is back at once after a break, while what it had sent is still being stored.
    if appending := request.app.state.appending.get((tenant, upload.sha256)):
        with suppress(TimeoutError):
            await asyncio.wait_for(appending.wait(), SETTLE_SECONDS)
    return await run_in_threadpool(uploads.begin, backend.ledger, tenant, upload)


@router.patch("/uploads/{sha256}", tags=["uploads"], openapi_extra={"requestBody": _PIECE})
async def append_to_upload(
    sha256: Annotated[Sha256, Path()],
    upload_offset: Annotated[int, Header(ge=0, lt=2**62)],
    request: Request,
    backend: Shared,
    tenant: Tenant,
) -> Upload:
    """Send bytes from `Upload-Offset` on. What arrives is kept, even if the connection breaks."""
    appending = request.app.state.appending[tenant, sha256] = asyncio.Event()
    try:
        return await consume(
            request,
            tenant,
            lambda body: uploads.append(backend.ledger, tenant, sha256, upload_offset, body),
        )
    finally:
        request.app.state.appending.pop((tenant, sha256), None)
        appending.set()


def _limited(ledger: Ledger, tenant: str, size: int, body: Iterator[bytes]) -> Iterator[bytes]:
    ledger.require_upload(size)
    with ledger.database.read() as connection:
        ledger.require_room(connection, tenant, size)
    seen = 0
    for chunk in body:
        seen += len(chunk)
        ledger.require_upload(seen)
        yield chunk


def _add_routes(kind: Kind) -> None:
    routes = APIRouter(prefix=f"/{kind}s", tags=[f"{kind}s"])

    @routes.post(
        "", name=f"create_{kind}", status_code=201, openapi_extra={"requestBody": _FORM_OR_JSON}
    )
    async def create(request: Request, backend: Shared, tenant: Tenant) -> Asset:
        """From a form of files, or from finished uploads. The same files give the same id."""
        ledger = backend.ledger

        def from_form(body: Iterator[bytes]) -> Asset:
            body = _limited(ledger, tenant, declared_size(request) or 0, body)
            form = read_form(request.headers["content-type"], body)
            return assets.create_from_streams(ledger, tenant, kind, form)

        if media_type(request) == "multipart/form-data":
            return await consume(request, tenant, from_form)
        try:
            asset = AssetRequest.model_validate_json(await request.body())
        except ValidationError as error:
            raise invalid_body(error) from None
        return await run_in_threadpool(assets.create_from_uploads, ledger, tenant, kind, asset)

    @routes.get("", name=f"list_{kind}s")
    def list_(window: Paged, backend: Shared, tenant: Tenant) -> Page[Asset]:
        with backend.database.read() as connection:
            return assets.list_assets(connection, tenant, kind, window)

    @routes.get("/{id}", name=f"get_{kind}")
    def get(id: str, backend: Shared, tenant: Tenant) -> Asset:
        with backend.database.read() as connection:
            return assets.get_asset(connection, tenant, kind, id)

    @routes.delete("/{id}", name=f"delete_{kind}", status_code=204)
    def delete(id: str, backend: Shared, tenant: Tenant) -> None:
        """Free its storage. Unfinished jobs that use it go on, and free it when they end."""
        assets.delete_asset(backend.ledger, tenant, kind, id)

    router.include_router(routes)


_add_routes("model")
_add_routes("dataset")
