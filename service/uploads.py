"""Resumable uploads. Each request leaves one piece; an upload sent in one piece is never copied."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus

import sqlalchemy as sa

from qatforge.errors import InputError
from qatforge.resources import Upload, UploadRequest
from qatforge.service.database import Row
from qatforge.service.errors import BrokenUpload, Missing, Refusal
from qatforge.service.storage.batch import Batch
from qatforge.service.storage.ledger import Blob, Change, Ledger, files_of, find_content
from qatforge.service.tables import new_id, uploads

MAX_PIECES = 10_000
MAX_WAITING = 20_000


def begin(ledger: Ledger, tenant: str, request: UploadRequest) -> Upload:
    """Start an upload, or say how far the earlier one of the same content came."""
    ledger.require_upload(request.size)
    with ledger.change(tenant) as change:
        if done := _done(change.connection, tenant, request.sha256):
            return done
        upload = _find(change.connection, tenant, request.sha256)
        if upload is None or upload.size != request.size:
            forget(change, request.sha256)
            upload = _create(change, request)
        offset = _size(files_of(change.connection, upload.id, "piece").values())
        ledger.require_room(change.connection, tenant, upload.size - offset)
    return _join(ledger, upload) if offset == upload.size else _state(upload, offset)


def append(ledger: Ledger, tenant: str, sha256: str, start: int, body: Iterable[bytes]) -> Upload:
    with ledger.database.read() as connection:
        upload = _find(connection, tenant, sha256)
        if done := _done(connection, tenant, sha256):
            return done
        if upload is None:
            raise Missing("upload", sha256)
        _require_boundary(files_of(connection, upload.id, "piece"), start)

    with Batch(ledger, tenant, limited=True) as batch:
        piece = batch.write(_what_arrives(body, upload.size - start))
        with ledger.change(tenant) as change:
            offset = _add_piece(change, upload, start, piece)
    return _join(ledger, upload) if offset == upload.size else _state(upload, offset)


def forget(change: Change, sha256: str) -> None:
    mine = uploads.delete().where(uploads.c.tenant == change.tenant, uploads.c.sha256 == sha256)
    for upload_id in change.connection.scalars(mine.returning(uploads.c.id)).all():
        change.detach(upload_id, "piece")


def _create(change: Change, request: UploadRequest) -> Row:
    waiting = sa.select(sa.func.count()).where(uploads.c.tenant == change.tenant)
    if change.connection.execute(waiting).scalar_one() >= MAX_WAITING:
        raise Refusal(
            HTTPStatus.TOO_MANY_REQUESTS,
            f"You have {MAX_WAITING:,} uploads that are in no model or dataset. Use them, or wait "
            "until they expire.",
        )
    row = {"id": new_id("upload"), "tenant": change.tenant, "touched": time.time()}
    insert = uploads.insert().values(**row, **request.model_dump())
    return change.connection.execute(insert.returning(uploads)).one()


def _what_arrives(body: Iterable[bytes], room: int) -> Iterator[bytes]:
    with suppress(BrokenUpload):
        for chunk in body:
            room -= len(chunk)
            if room < 0:
                raise Refusal(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                    "The body goes past the size that the upload declared.",
                )
            yield chunk


def _add_piece(change: Change, upload: Row, start: int, piece: Blob) -> int:
    """Of two requests that overlap, such as a broken one and its retry, the longer one wins."""
    if _done(change.connection, upload.tenant, upload.sha256):
        return int(upload.size)
    touch = uploads.update().where(uploads.c.id == upload.id).values(touched=time.time())
    if not change.connection.execute(touch).rowcount:
        raise Refusal(HTTPStatus.CONFLICT, "The upload was dropped meanwhile. Begin it again.")
    pieces = files_of(change.connection, upload.id, "piece")
    _require_boundary(pieces, start)
    if start + piece.size <= _size(pieces.values()):
        return _size(pieces.values())
    if overlapped := [name for name in pieces if int(name) >= start]:
        change.detach(upload.id, "piece", names=overlapped)
    change.attach(upload.id, "piece", {f"{start:020}": piece})
    return start + piece.size


def _join(ledger: Ledger, upload: Row) -> Upload:
    """Make one blob of the pieces, if it is the content that was declared."""
    with ledger.database.read() as connection:
        pieces = list(files_of(connection, upload.id, "piece").values())
        if done := _done(connection, upload.tenant, upload.sha256):
            return done
    with Batch(ledger, upload.tenant) as batch:
        whole = pieces[0] if len(pieces) == 1 else batch.write(ledger.chunks(pieces))
        with ledger.change(upload.tenant) as change:
            current = _find(change.connection, upload.tenant, upload.sha256)
            if current and current.id == upload.id and whole.sha256 == upload.sha256:
                change.detach(upload.id, "piece")
                change.attach(upload.id, "piece", {f"{0:020}": whole})
            if done := _done(change.connection, upload.tenant, upload.sha256):
                return done
            forget(change, upload.sha256)
    raise InputError(
        "The bytes do not have the SHA-256 that was declared, so they were dropped. "
        "Did the file change meanwhile? Upload it again."
    )


def _require_boundary(pieces: dict[str, Blob], start: int) -> None:
    offset = _size(pieces.values())
    if start != offset and start not in map(int, pieces):
        raise Refusal(HTTPStatus.CONFLICT, f"The upload is at byte {offset}. Send it from there.")
    if start == offset and len(pieces) >= MAX_PIECES:
        raise InputError(
            f"An upload has at most {MAX_PIECES:,} pieces. Send it again from 0, in larger ones."
        )


def _find(connection: sa.Connection, tenant: str, sha256: str) -> Row | None:
    mine = uploads.select().where(uploads.c.tenant == tenant, uploads.c.sha256 == sha256)
    return connection.execute(mine).first()


def _done(connection: sa.Connection, tenant: str, sha256: str) -> Upload | None:
    blob = find_content(connection, tenant, sha256)
    return Upload(sha256=sha256, size=blob.size, offset=blob.size) if blob else None


def _state(upload: Row, offset: int) -> Upload:
    return Upload(sha256=upload.sha256, size=upload.size, offset=offset)


def _size(pieces: Iterable[Blob]) -> int:
    return sum(piece.size for piece in pieces)
