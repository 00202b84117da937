"""A folder or an S3 bucket of objects that are written once and never changed."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from qatforge.errors import InputError
from qatforge.service.settings import Settings

CHUNK_BYTES = 2**20
WRITE_BACK_BYTES = 2**25
STORE_ERRORS = (OSError, BaseError)

Write = Callable[[bytes], object]


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def create(self, key: str) -> Iterator[Write]:
        with self._new_path(key).open("xb") as file:
            started = 0

            def write(chunk: bytes) -> None:
                nonlocal started
                file.write(chunk)
                if sys.platform == "linux" and file.tell() - started > WRITE_BACK_BYTES:
                    # Sets the disk to work now, and not all at once at the final sync.
                    os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
                    started = file.tell()

            yield write
        self._sync(key)

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        with (self.root / key).open("rb", buffering=0) as file:
            file.seek(start)
            while start < end:
                chunk = file.read(min(CHUNK_BYTES, end - start))
                if not chunk:
                    raise OSError(f"The blob {key} is shorter than its record.")
                start += len(chunk)
                yield chunk

    def link_from(self, path: Path, key: str) -> bool:
        """Store a file without copying it, where the file system can."""
        linked = _link(path.resolve(), self._new_path(key))
        if linked:
            self._sync(key)
        return linked

    def link_to(self, key: str, path: Path) -> bool:
        return _link(self.root / key, path)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self.root / key).unlink(missing_ok=True)

    def check(self) -> None:
        if not os.access(self.root, os.W_OK):
            raise PermissionError(f"{self.root} is not writable.")

    def _new_path(self, key: str) -> Path:
        path = self.root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _sync(self, key: str) -> None:
        """The catalogue is about to say that the object exists, even after a power cut."""
        for path in (self.root / key, (self.root / key).parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _link(source: Path, destination: Path) -> bool:
    try:
        destination.hardlink_to(source)
    except OSError:
        return False
    return True


class Bucket:
    def __init__(self, url: str, largest: int) -> None:
        parts = urlsplit(url)
        # Signing the payload would hash each byte a second time.
        config: dict[str, Any] = {"unsigned_payload": "true", **dict(parse_qsl(parts.query))}
        if parts.username and parts.password:
            config["access_key_id"] = unquote(parts.username)
            config["secret_access_key"] = unquote(parts.password)
        self.store = S3Store(
            parts.hostname,
            prefix=parts.path.strip("/") or None,
            client_options={
                "allow_http": config.get("endpoint", "").startswith("http://"),
                # The default of 30 s covers a whole download.
                "timeout": timedelta(days=7),
                "read_timeout": timedelta(seconds=120),
            },
            retry_config={"max_retries": 6, "retry_timeout": timedelta(seconds=30)},
            **config,
        )
        # An object has at most 10,000 parts.
        self.part_bytes = max(8 * 2**20, -(-largest // 10_000))

    @contextmanager
    def create(self, key: str) -> Iterator[Write]:
        file = obstore.open_writer(self.store, key, buffer_size=self.part_bytes, max_concurrency=2)
        try:
            yield file.write
        except BaseException:
            # Parts of an unfinished object cannot be deleted by its key; the whole can.
            with suppress(*STORE_ERRORS):
                file.close()
            raise
        file.close()

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        if start < end:
            answer = self.store.get(key, options={"range": (start, end)})
            yield from map(bytes, answer.stream(CHUNK_BYTES))

    def link_from(self, path: Path, key: str) -> bool:
        return False

    def link_to(self, key: str, path: Path) -> bool:
        return False

    def delete(self, keys: Sequence[str]) -> None:
        self.store.delete(list(keys))

    def check(self) -> None:
        self.store.list_with_delimiter()


Store = Folder | Bucket


def open_store(settings: Settings) -> Store:
    url = settings.storage_url
    if url is None:
        return Folder(settings.home / "blobs")
    if url.startswith("file:///"):
        return Folder(Path(unquote(url.removeprefix("file://"))))
    if url.startswith("s3://"):
        with suppress(BaseError, ValueError):
            return Bucket(url, settings.max_upload_bytes)
    raise InputError(
        "QATFORGE_STORAGE_URL must be file:///PATH or "
        "s3://[KEY:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME]."
    )
