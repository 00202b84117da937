"""Copies each checkpoint to the store while the job goes on, so that any worker can resume it."""

import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from qatforge.service import leases
from qatforge.service.backend import Backend
from qatforge.service.logs import log
from qatforge.service.storage.batch import Batch
from qatforge.service.storage.ledger import Blob


def files_in(folder: Path) -> dict[str, Path]:
    paths = filter(Path.is_file, sorted(folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _identity(path: Path) -> tuple[int, int, int]:
    """Checkpoint files are replaced and never rewritten, so this stands for the content."""
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


class Checkpoints:
    def __init__(self, backend: Backend, lease: leases.Lease) -> None:
        self.backend = backend
        self.lease = lease
        self.stored: dict[tuple[int, int, int], Blob] = {}
        self.thread = ThreadPoolExecutor(1)
        self.newest: tuple[Future[None], Path] | None = None

    def restore(self, held: Mapping[str, Blob], work: Path) -> None:
        self.backend.ledger.fetch(held, work)
        self.stored = {_identity(work / name): blob for name, blob in held.items()}

    def save(self, snapshot: Path) -> None:
        """Returns at once. If the store is slower than the job, only the newest one waits."""
        if self.newest and self.newest[0].cancel():
            shutil.rmtree(self.newest[1], ignore_errors=True)
        self.newest = self.thread.submit(self._store, snapshot), snapshot

    def close(self, *, wait: bool) -> None:
        self.thread.shutdown(wait=wait, cancel_futures=not wait)

    def _store(self, snapshot: Path) -> None:
        try:
            paths = files_in(snapshot)
            with Batch(self.backend.ledger, self.lease.tenant) as batch:
                named = {
                    name: self.stored.get(_identity(path)) or batch.add_file(path, hashed=False)
                    for name, path in paths.items()
                }
                stored = {_identity(paths[name]): blob for name, blob in named.items()}
                with leases.holding(self.backend, self.lease) as change:
                    change.detach(self.lease.job, "checkpoint")
                    change.attach(self.lease.job, "checkpoint", named)
            self.stored = stored
            log.info("Checkpoint stored", extra=self.lease._asdict())
        except (leases.LeaseLost, FileNotFoundError):
            pass  # The attempt is over, and its folder may be gone.
        except Exception as error:
            self.stored = {}
            log.warning("A checkpoint was not stored: %s", error, extra=self.lease._asdict())
        finally:
            shutil.rmtree(snapshot, ignore_errors=True)
