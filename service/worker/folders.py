"""Each runner's folder under home/work. Its lock, which dies with the runner, says it is in use."""

import fcntl
import shutil
from pathlib import Path
from typing import IO

from qatforge.service.backend import Backend
from qatforge.service.housekeeping import retire_workers
from qatforge.service.tables import workers


def occupy(folder: Path) -> IO[str]:
    """Keep the result open. The folder gets its name only once it is locked."""
    hidden = folder.with_name(f".{folder.name}")
    hidden.mkdir(parents=True)
    lock = (hidden / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    hidden.rename(folder)
    return lock


def clear_abandoned(backend: Backend, root: Path) -> None:
    """Remove dead neighbours' folders, and queue their jobs without waiting for a timeout."""
    dead = [folder for folder in root.glob("worker_*") if _is_abandoned(folder)]
    for folder in dead:
        shutil.rmtree(folder, ignore_errors=True)
    if dead:
        retire_workers(backend, workers.c.id.in_([folder.name for folder in dead]))


def _is_abandoned(folder: Path) -> bool:
    try:
        with (folder / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except OSError:
        return False
    return True
