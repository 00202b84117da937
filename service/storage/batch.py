"""Writing new blobs."""

import hashlib
import secrets
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

from qatforge.service.database import OUTAGES
from qatforge.service.logs import log
from qatforge.service.storage.hashing import BackgroundHash
from qatforge.service.storage.ledger import Blob, Ledger
from qatforge.service.storage.stores import CHUNK_BYTES
from qatforge.service.tables import blobs

LAYOUT = "v1"
CHARGE_BYTES = 256 * 2**20


class Batch:
    """New blobs of one tenant. Those that nothing holds when the batch ends are deleted.

    With `limited`, writing stops at the tenant's storage limit. What a job makes is never refused.
    """

    def __init__(self, ledger: Ledger, tenant: str, *, limited: bool = False) -> None:
        self.ledger = ledger
        self.tenant = tenant
        self.limited = limited
        self.charged: dict[str, int] = {}
        self.touched = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.charged:
            return
        try:
            with self.ledger.change(self.tenant) as change:
                change.let_go.update(self.charged)
        except OUTAGES:
            # The objects may be what fills the database's disk, but without the database
            # nothing says which of them are held.
            log.warning("New blobs are left to the housekeeping", extra={"tenant": self.tenant})

    def write(self, chunks: Iterable[bytes], *, hashed: bool = True) -> Blob:
        return self._write(self._new_key(), chunks, hashed)

    def add_file(self, path: Path, *, hashed: bool = True) -> Blob:
        key = self._new_key()
        with path.open("rb") as file:
            if not self.ledger.store.link_from(path, key):
                return self._write(key, iter(partial(file.read, CHUNK_BYTES), b""), hashed)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest() if hashed else None
        return self._record(Blob(key, path.stat().st_size, sha256))

    def _new_key(self) -> str:
        name = secrets.token_hex(16)
        key = f"{LAYOUT}/{name[:2]}/{name}"
        with self.ledger.database.write() as connection:
            connection.execute(
                blobs.insert().values(
                    key=key, tenant=self.tenant, size=0, state="new", touched=time.time()
                )
            )
        self.charged[key] = 0
        return key

    def _write(self, key: str, chunks: Iterable[bytes], hashed: bool) -> Blob:
        try:
            with ThreadPoolExecutor(1) as thread, self.ledger.store.create(key) as write:
                digest, size = BackgroundHash(thread), 0
                for chunk in chunks:
                    write(chunk)
                    if hashed:
                        digest.update(chunk)
                    size += len(chunk)
                    if self._silent() or size - self.charged[key] > CHARGE_BYTES:
                        self._record(Blob(key, size, None))
        except OSError:
            # On a full disk the database may have no room until these bytes are gone.
            self.ledger.store.delete([key])
            raise
        return self._record(Blob(key, size, digest.hexdigest() if hashed else None))

    def _silent(self) -> bool:
        return time.monotonic() - self.touched > self.ledger.new_seconds / 4

    def _record(self, blob: Blob) -> Blob:
        """Charge what has been written, and show that the batch is alive."""
        growth = blob.size - self.charged[blob.key]
        with self.ledger.change(self.tenant) as change:
            if self.limited:
                self.ledger.require_room(change.connection, self.tenant, growth)
            new = blobs.update().where(blobs.c.state == "new", blobs.c.tenant == self.tenant)
            if self._silent():
                ours = new.where(blobs.c.key.in_(self.charged))
                change.connection.execute(ours.values(touched=time.time()))
                self.touched = time.monotonic()
            alive = change.connection.execute(
                new.where(blobs.c.key == blob.key).values(size=blob.size, sha256=blob.sha256)
            ).rowcount
            if alive:
                change.charge(growth)
        if not alive:
            self.ledger.store.delete([blob.key])  # Its row was collected while we were paused.
        self.charged[blob.key] = blob.size
        return blob
