"""Uploads and downloads. Both go on from where they broke, and both are checked by SHA-256."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from qatforge.client.connection import Busy, Connection, Retry
from qatforge.client.errors import ChecksumError, Refused
from qatforge.client.sources import sha256_of
from qatforge.errors import InputError
from qatforge.resources import Asset, File, Kind, Upload, check_file_name

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Transfer:
    """How far an upload or a download has come, in bytes."""

    name: str
    done: int
    total: int


Progress = Callable[[Transfer], None]


class _Meter:
    """Adds the files of one transfer up."""

    def __init__(self, name: str, files: Sequence[File], progress: Progress | None) -> None:
        self._name, self._progress = name, progress
        self._total = sum(file.size for file in files)
        self.finished = 0

    def reach(self, offset: int) -> None:
        if self._progress:
            self._progress(Transfer(self._name, self.finished + offset, self._total))


async def upload(
    connection: Connection,
    kind: Kind,
    name: str,
    paths: Mapping[str, Path],
    progress: Progress | None,
) -> Asset:
    """Send what the service lacks of `paths`, and make a model or a dataset of them."""
    digests = await asyncio.gather(*(asyncio.to_thread(sha256_of, path) for path in paths.values()))
    files = [
        File(name=check_file_name(file_name), size=path.stat().st_size, sha256=digest)
        for (file_name, path), digest in zip(paths.items(), digests, strict=True)
    ]
    meter = _Meter(name, files, progress)
    for file in files:
        await _upload_file(connection, file, paths[file.name], meter)
        meter.finished += file.size
    body = {"name": name, "files": [file.model_dump(exclude={"size"}) for file in files]}
    return await connection.ask(Asset, "POST", f"/v1/{kind}s", json=body)


async def _upload_file(connection: Connection, file: File, path: Path, meter: _Meter) -> None:
    async def chunks(offset: int) -> AsyncIterator[bytes]:
        with path.open("rb") as source:
            source.seek(offset)
            while offset < file.size:
                chunk = await asyncio.to_thread(source.read, min(CHUNK_BYTES, file.size - offset))
                if not chunk:
                    raise InputError(f"{path} changed during its upload. Submit it again.")
                yield chunk
                offset += len(chunk)
                meter.reach(offset)

    retry, furthest = Retry(connection), 0
    while True:
        wanted = file.model_dump(exclude={"name"})
        offset = (await connection.ask(Upload, "POST", "/v1/uploads", json=wanted)).offset
        meter.reach(offset)
        if offset == file.size:
            return
        if offset > furthest:
            furthest = offset
            retry.progressed()
        headers = {"Upload-Offset": str(offset), "Content-Length": str(file.size - offset)}
        route = f"/v1/uploads/{file.sha256}"
        async with retry:
            try:
                async with connection.stream(
                    "PATCH", route, headers=headers, content=chunks(offset)
                ) as response:
                    await response.aread()
                    return
            except Refused as error:
                if error.status != 409:
                    raise
                raise Busy(str(error), 409) from error  # the offset has moved: ask for it again


async def download(
    connection: Connection,
    route: str,
    files: Sequence[File],
    folder: Path,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    """Fetch the files that `folder` lacks. Each appears whole, and `report.json` comes last."""
    missing = []
    for file in sorted(files, key=lambda file: file.name == "report.json"):
        path = folder / check_file_name(file.name)
        if path.is_file() and await asyncio.to_thread(sha256_of, path) == file.sha256:
            continue
        if path.exists() and not overwrite:
            raise InputError(
                f"{path} exists, and is not this job's. Choose another folder, or overwrite it."
            )
        missing.append(file)
    meter = _Meter("the result", missing, progress)
    for file in missing:
        path = folder / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name[:200]}.part")
        # What an earlier run left may be what is wrong, so a second try starts from nothing.
        for _ in range(2):
            digest = await _fetch(connection, f"{route}/{quote(file.name)}", file, partial, meter)
            if digest == file.sha256:
                break
            partial.unlink()
        else:
            raise ChecksumError(
                f"{file.name} arrived twice with the wrong checksum. The service's copy, or "
                "something between here and there, is damaged."
            )
        partial.replace(path)
        meter.finished += file.size


async def _fetch(
    connection: Connection, route: str, file: File, partial: Path, meter: _Meter
) -> str:
    """Complete `partial`, and give its SHA-256."""
    retry = Retry(connection)
    with partial.open("a+b") as sink:
        sink.seek(0)
        digest = await asyncio.to_thread(hashlib.file_digest, sink, "sha256")
        while (offset := sink.tell()) < file.size:
            headers = {"Range": f"bytes={offset}-"} if offset else {}
            async with retry, connection.stream("GET", route, headers=headers) as response:
                if offset and response.status_code != 206:  # a proxy dropped the range
                    sink.truncate(sink.seek(0))
                    digest = hashlib.sha256()
                async for chunk in response.aiter_bytes():
                    sink.write(chunk)
                    digest.update(chunk)
                    meter.reach(sink.tell())
                    if sink.tell() > offset:
                        retry.progressed()
                break
    meter.reach(file.size)
    return digest.hexdigest()
