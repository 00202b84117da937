"""Models and datasets: named sets of blobs."""

import hashlib
import json
import posixpath
import time
from collections.abc import Iterable, Mapping
from http import HTTPStatus

import sqlalchemy as sa

from qatforge.errors import InputError
from qatforge.resources import MAX_FILES, Asset, AssetRequest, Kind, Page, check_file_name
from qatforge.service import uploads
from qatforge.service.database import Query, Row
from qatforge.service.errors import Missing, Refusal
from qatforge.service.paging import Window, read_page
from qatforge.service.precheck import precheck
from qatforge.service.storage.batch import Batch
from qatforge.service.storage.ledger import (
    Blob,
    Ledger,
    describe,
    files_of,
    files_of_each,
    find_content,
)
from qatforge.service.tables import assets, new_id


def create_from_streams(
    ledger: Ledger, tenant: str, kind: Kind, streams: Iterable[tuple[str, Iterable[bytes]]]
) -> Asset:
    named: dict[str, Blob] = {}
    with Batch(ledger, tenant, limited=True) as batch:
        for name, chunks in streams:
            _require_new(check_file_name(name), named)
            named[name] = batch.write(chunks)
        if not named:
            raise InputError('The form holds no file. Send one in the field "file".')
        return _create(ledger, tenant, kind, None, named)


def create_from_uploads(ledger: Ledger, tenant: str, kind: Kind, request: AssetRequest) -> Asset:
    named: dict[str, Blob] = {}
    with ledger.database.read() as connection:
        for file in request.files:
            _require_new(file.name, named)
            blob = find_content(connection, tenant, file.sha256)
            if blob is None:
                raise Refusal(
                    HTTPStatus.CONFLICT,
                    f"{file.name} is not uploaded. Send it to /v1/uploads first.",
                )
            named[file.name] = blob
    return _create(ledger, tenant, kind, request.name, named)


def _require_new(name: str, named: Mapping[str, Blob]) -> None:
    if name in named:
        raise InputError(f"Two files are named {name}. Give each its path inside the folder.")
    if len(named) == MAX_FILES:
        raise InputError(f"An upload has at most {MAX_FILES:,} files. Send more as a zip or tar.")


def _create(
    ledger: Ledger, tenant: str, kind: Kind, name: str | None, named: Mapping[str, Blob]
) -> Asset:
    """The same files make the same asset."""
    precheck(ledger, kind, named)
    contents = sorted((file, blob.sha256 or "") for file, blob in named.items())
    digest = hashlib.sha256(json.dumps([kind, contents]).encode()).hexdigest()
    with ledger.change(tenant) as change:
        same = assets.select().where(assets.c.tenant == tenant, assets.c.digest == digest)
        row = change.connection.execute(same).first()
        if row is None:
            insert = assets.insert().values(
                id=new_id(kind),
                tenant=tenant,
                kind=kind,
                name=name or posixpath.commonpath(list(named)) or kind,
                digest=digest,
                created=time.time(),
            )
            row = change.connection.execute(insert.returning(assets)).one()
            change.attach(row.id, "content", named)
        for _, sha256 in contents:
            uploads.forget(change, sha256)
        return _asset(row, files_of(change.connection, row.id, "content"))


def find_asset(connection: sa.Connection, tenant: str, kind: Kind, asset_id: str) -> Row:
    row = connection.execute(_mine(tenant, kind).where(assets.c.id == asset_id)).first()
    if row is None:
        raise Missing(kind, asset_id)
    return row


def get_asset(connection: sa.Connection, tenant: str, kind: Kind, asset_id: str) -> Asset:
    row = find_asset(connection, tenant, kind, asset_id)
    return _asset(row, files_of(connection, asset_id, "content"))


def list_assets(connection: sa.Connection, tenant: str, kind: Kind, window: Window) -> Page[Asset]:
    rows, cursor = read_page(connection, _mine(tenant, kind), window)
    held = files_of_each(connection, [row.id for row in rows], "content")
    return Page[Asset](items=[_asset(row, held[row.id]) for row in rows], next=cursor)


def delete_asset(ledger: Ledger, tenant: str, kind: Kind, asset_id: str) -> None:
    """An unfinished job holds its own inputs, so it goes on, and frees them when it ends."""
    with ledger.change(tenant) as change:
        find_asset(change.connection, tenant, kind, asset_id)
        change.connection.execute(assets.delete().where(assets.c.id == asset_id))
        change.detach(asset_id, "content")


def _mine(tenant: str, kind: Kind) -> Query:
    return assets.select().where(assets.c.tenant == tenant, assets.c.kind == kind)


def _asset(row: Row, held: Mapping[str, Blob]) -> Asset:
    size = sum(blob.size for blob in held.values())
    return Asset.model_validate({**row._asdict(), "size": size, "files": describe(held)})
