"""The work folder: one checkpoint, replaced atomically, from which a stopped job goes on.

A small record holds each stage's results and names the folder that holds the tensors. A new folder
is written whole before the record is replaced, so a job may be killed at any moment.
"""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatforge.errors import InputError
from qatforge.events import Emit, Event, Stage
from qatforge.qat.distributed import ranks
from qatforge.qat.job.checkpoint import Checkpoint, Parts
from qatforge.qat.job.signals import interrupted, on_signals
from qatforge.qat.job.usage import MemoryMonitor, StageTimer
from qatforge.spec import MAY_CHANGE, JobSpec

FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 120.0
WORK_PER_SAVE = 10
"""A large model is saved less often, so that saving takes a tenth of the time at most."""


class Work:
    """What a job has done so far, and its line to whoever runs it. Only the first rank speaks."""

    def __init__(self, folder: Path, spec: JobSpec, emit: Emit) -> None:
        self.folder, self.seed, self._is_first = folder, spec.seed, ranks.index() == 0
        self.record, self.scratch = folder / "record.pt", folder / "scratch" / str(ranks.index())
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.stopping = self._deferring = False
        self._emit = emit
        self._spec = spec.model_dump(mode="json", exclude_defaults=True, exclude=MAY_CHANGE)
        self._require_shared_folder()
        saved = ranks.on_first(lambda: self._read() if self.record.exists() else {})
        self.done: dict[str, Any] = saved.get("done", {})
        """Each stage's results so far: plain values and small tensors."""
        self._tensors: str | None = saved.get("tensors")
        self._began: float = time.monotonic() - saved.get("seconds", 0.0)
        self.stage_timer = StageTimer(saved.get("stage_seconds", {}))
        self.memory_monitor = MemoryMonitor(saved.get("peak_memory_bytes", {}))
        self._next_save = time.monotonic() + CHECKPOINT_SECONDS

    def _read(self) -> dict[str, Any]:
        saved: dict[str, Any] = torch.load(self.record, map_location="cpu", weights_only=True)
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.record} is from a newer qatforge. Upgrade to resume it.")
        if saved["spec"] != self._spec:
            raise InputError(
                f"{self.folder} holds a job with other settings. "
                "Use the same settings to resume it, or choose another folder."
            )
        return saved

    def _require_shared_folder(self) -> None:
        if ranks.count() == 1:
            return
        sign = self.scratch.with_name(ranks.agreed(secrets.token_hex(8)))
        ranks.on_first(sign.touch)
        if ranks.on_any(not sign.exists())[0]:
            raise InputError(
                f"Not all machines see the same {self.folder}. Put --out on a file system "
                "that they share."
            )

    @property
    def seconds(self) -> float:
        """The time that the job has run, over all its attempts."""
        return time.monotonic() - self._began

    @property
    def checkpoint(self) -> Checkpoint | None:
        return Checkpoint(self.folder / self._tensors) if self._tensors else None

    def emit(self, stage: Stage, **details: Any) -> None:
        self.send(Event(stage=stage, **details))

    def counter(self, stage: Stage) -> Callable[[int, int], None]:
        return lambda step, total: self.emit(stage, step=step, total=total)

    def send(self, event: Event) -> None:
        if self.stopping and not self._deferring:
            raise interrupted()
        if self._is_first:
            self.stage_timer.enter_stage(event.stage)
            self.memory_monitor.measure_peak()
            self._emit(event)

    def on_first[Result](self, stage: Callable[[], Result]) -> Result:
        """The first rank does this alone. The others learn its result, and what it has saved."""
        result = ranks.on_first(stage)
        self.done, self._tensors = ranks.agreed((self.done, self._tensors))
        return result

    def pause(self) -> tuple[bool, bool]:
        """Whether to save now, and whether then to stop. All ranks ask, and get one answer."""
        is_due, stop = ranks.on_any(time.monotonic() > self._next_save, self.stopping)
        if stop:
            self.stopping = True
        return is_due or stop, stop

    def restore(self, model: nn.Module) -> bool:
        """Load the checkpoint's weights, scales and random state, if there is a checkpoint."""
        if (checkpoint := self.checkpoint) is None:
            return False
        checkpoint.restore(model)
        return True

    def save(
        self, stage: Stage, model: nn.Module | None, tensors: Parts | None = None, **results: Any
    ) -> None:
        """Add `results` to `done`, and store it. With no model, the tensors stay as they are."""
        began = time.monotonic()
        self.done |= results
        with self.uninterrupted():
            if model is not None:
                name = ranks.agreed(f"tensors-{secrets.token_hex(4)}")
                Checkpoint(self.folder / name).write(model, tensors or {})
                self._tensors = name
            if self._is_first:
                self._commit()
            self.emit(stage, saved=True)
            ranks.agreed(None)  # a rank that stopped sooner would have the first one killed
        took = time.monotonic() - began
        self._next_save = began + max(CHECKPOINT_SECONDS, WORK_PER_SAVE * took)

    def _commit(self) -> None:
        saved = {
            "format_version": FORMAT_VERSION,
            "spec": self._spec,
            "stage_seconds": self.stage_timer.measure_seconds(),
            "seconds": self.seconds,
            "peak_memory_bytes": self.memory_monitor.measure_peak().model_dump(),
            "tensors": self._tensors,
            "done": self.done,
        }
        unfinished = self.record.with_suffix(".tmp")
        with unfinished.open("wb") as file:
            torch.save(saved, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.record)
        for folder in self.folder.glob("tensors-*"):
            if folder.name != self._tensors:
                shutil.rmtree(folder)

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Inside, a signal only sets `stopping`, and the job stops on the way out."""
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before
        if self.stopping and not before:
            raise interrupted()

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        def stop() -> None:
            self.stopping = True
            if not self._deferring:
                raise interrupted()

        try:
            with on_signals(stop):
                yield
        except Exception as error:
            if self.stopping:  # a library may have wrapped the interruption in an error of its own
                raise interrupted() from error
            raise
