"""A job's files as one zip, streamed as it is made."""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from qatforge.service.storage.ledger import Blob
from qatforge.service.storage.stores import Store


class _Outbox(io.RawIOBase):
    """It cannot seek, so zipfile writes each size after the data."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def zipped(store: Store, blobs: Mapping[str, Blob]) -> Iterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for name, blob in blobs.items():
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.file_size = blob.size  # decides on zip64
            entry.external_attr = 0o644 << 16
            with archive.open(entry, "w") as member:
                for chunk in store.read(blob.key, 0, blob.size):
                    member.write(chunk)
                    yield outbox.take()
    yield outbox.take()
