"""The `--out` folder: whose it is, its hidden work folder, and the move of finished files into it.

A job holds the folder only while there is something to lose: a checkpoint, a job on a service,
or its files. So a job that fails to start leaves the folder free.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from qatforge.cli.options import flag
from qatforge.errors import InputError
from qatforge.report import Report
from qatforge.resources import FileName

HIDDEN = ".qatforge"
_LITTER = (HIDDEN, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "lost+found")


class _State(BaseModel):
    format_version: Literal[1] = 1
    job: dict[str, Any]
    checkpointed: bool = False
    revision: str | None = None
    """The commit of a hub model."""
    remote_id: str | None = None
    files: list[FileName] = []
    """The finished job's files."""


def work_folders(path: Path) -> tuple[Path, Path]:
    """Where files are written, so that `path` never shows one unverified, and the checkpoint."""
    return path / HIDDEN / "out", path / HIDDEN / "work"


class OutFolder:
    def __init__(self, path: Path, state: _State) -> None:
        self.path = path
        self.state = state
        self.staging, self.work = work_folders(path)

    def remember(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        temporary = self.path / HIDDEN / "job.tmp"
        temporary.write_text(self.state.model_dump_json(indent=2), encoding="utf-8")
        temporary.replace(temporary.with_suffix(".json"))

    def publish(self) -> Report:
        """Move the staged files into the folder, and drop the checkpoints."""
        self.remember(files=sorted(path.name for path in self.staging.iterdir()))
        report = self.result()
        assert report is not None
        return report

    def result(self) -> Report | None:
        """The finished job's report. It also completes a move that was cut short."""
        names = sorted(self.state.files, key=lambda name: name == "report.json")
        places = (self.staging, self.path)
        if not names or not all(any((at / name).exists() for at in places) for name in names):
            return None
        for name in names:
            if not (self.path / name).exists():
                (self.staging / name).replace(self.path / name)
        self.clear()
        if self.state.checkpointed:
            self.remember(checkpointed=False)
        return Report.model_validate_json((self.path / "report.json").read_bytes())

    def clear(self) -> None:
        for folder in (self.work, self.staging):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def open_folder(
    path: Path, job: dict[str, Any], is_alive: Callable[[str], bool] = lambda _: True
) -> Iterator[OutFolder]:
    """Lock `path` for this job, or refuse it. `is_alive` asks after a job on a service."""
    if not (path / HIDDEN).is_dir():
        _refuse_files(path)
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        (path / HIDDEN).mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / HIDDEN / "lock", blocking=False)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is using {path}. Wait, or choose another --out.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {path}: {error.strerror}. Choose another --out."
        ) from None
    folder = None
    try:
        folder = _take(path, job, is_alive)
        yield folder
    finally:
        lock.release()
        if folder and not (
            folder.state.checkpointed or folder.state.remote_id or folder.state.files
        ):
            shutil.rmtree(path / HIDDEN, ignore_errors=True)
            for made in created:
                with suppress(OSError):
                    made.rmdir()


def _take(path: Path, job: dict[str, Any], is_alive: Callable[[str], bool]) -> OutFolder:
    state = _read_state(path) or _State(job=job)
    folder = OutFolder(path, state)
    if not folder.result() and state.files and not _visible(path):  # the files were taken away
        state = folder.state = _State(job=job)
    if state.job != job:
        if state.files or state.checkpointed or (state.remote_id and is_alive(state.remote_id)):
            changed = sorted(
                name for name in job | state.job if job.get(name) != state.job.get(name)
            )
            names = ", ".join("MODEL" if name == "model" else flag(name) for name in changed)
            raise InputError(
                f"{path} holds another job, which differs in {names}. "
                "Choose another --out, or delete that folder."
            )
        folder.state = _State(job=job)
    if folder.result() is None:
        _refuse_files(path)
        if not (folder.state.checkpointed or folder.state.remote_id):
            folder.clear()
        folder.remember()
    return folder


def _read_state(path: Path) -> _State | None:
    try:
        return _State.model_validate_json((path / HIDDEN / "job.json").read_bytes())
    except FileNotFoundError:
        if {entry.name for entry in (path / HIDDEN).iterdir()} - {"lock", "job.tmp"}:
            raise InputError(f"{path / HIDDEN} is not a job's. Choose another --out.") from None
        return None
    except ValidationError:
        raise InputError(
            f"{path} holds a job that this version of qatforge cannot read. Choose another --out."
        ) from None


def _visible(path: Path) -> list[str]:
    return sorted(entry.name for entry in path.iterdir() if entry.name not in _LITTER)


def _refuse_files(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Name a new or empty folder with --out.")
    if names := _visible(path):
        some = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise InputError(
            f"{path} holds other files ({some}). Name a new or empty folder with --out."
        )
