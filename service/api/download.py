"""A blob as an HTTP response, with Range."""

import itertools
import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import PurePosixPath
from urllib.parse import quote

from fastapi import HTTPException
from fastapi.responses import StreamingResponse

from qatforge.service.storage.ledger import Blob
from qatforge.service.storage.stores import Store

# A page holds the user's own words, so it may run nothing and reach nothing.
SANDBOX = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
MEDIA_TYPES = {".html": "text/html", ".json": "application/json", ".svg": "image/svg+xml"}


def download(store: Store, blob: Blob, name: str, asked: Mapping[str, str]) -> StreamingResponse:
    path, etag = PurePosixPath(name), f'"{blob.sha256}"'
    shown = "inline" if path.suffix == ".html" else "attachment"
    headers = {
        "Accept-Ranges": "bytes",
        "ETag": etag,
        "Cache-Control": "private",
        "Content-Security-Policy": SANDBOX,
        "Content-Disposition": f"{shown}; filename*=UTF-8''{quote(path.name)}",
    }
    part = (
        _range(asked.get("range", ""), blob.size) if asked.get("if-range", etag) == etag else None
    )
    start, end = part or (0, blob.size)
    headers["Content-Length"] = str(end - start)
    if part:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{blob.size}"
    chunks = store.read(blob.key, start, end)
    first = next(chunks, b"")  # While a failure can still be told by the status.
    return StreamingResponse(
        itertools.chain([first], chunks),
        HTTPStatus.PARTIAL_CONTENT if part else HTTPStatus.OK,
        headers,
        MEDIA_TYPES.get(path.suffix, "application/octet-stream"),
    )


def _range(header: str, size: int) -> tuple[int, int] | None:
    """One range of bytes. As RFC 9110 allows, any other kind is answered with the whole."""
    match = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header.strip(), re.IGNORECASE)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    start = int(first) if first else max(0, size - int(last))
    end = min(size, int(last) + 1) if first and last else size
    if start >= end:
        raise HTTPException(
            HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
            f"The file has {size} bytes",
            {"Content-Range": f"bytes */{size}"},
        )
    return start, end
