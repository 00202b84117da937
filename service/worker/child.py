"""The job's own process, just after the fork."""

import itertools
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError

from qatforge.errors import InputError, Interrupted, VerificationError
from qatforge.events import Emit, Event
from qatforge.rendering.problems import explain
from qatforge.service.worker.messages import Failure, Message, Order, send
from qatforge.spec import JobSpec


def run_order(engine: ModuleType, order: Order, channel: socket.socket) -> None:
    os.setsid()  # So that one signal ends whatever the job has started.
    send(channel, Message(pid=os.getpid()))
    try:
        _settle_in(order.folder)
        os.environ["QATFORGE_JOB_MEMORY_BYTES"] = str(order.memory_bytes)  # the job plans on it
        if order.gpus:  # for the ranks that it starts: this process may have started CUDA already
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(order.gpus)
        inputs = engine.Inputs(model=order.model, data=order.data, eval=order.eval)
        out, work = order.folder / "out", order.folder / "work"
        emit = _emitter(channel, work, order.folder / "snapshots")
        outcome = Message(report=engine.run_job(_spec(order), inputs, out, work, emit))
    except BaseException as error:
        outcome = Message(failure=_blame(error))
    with suppress(OSError):  # The log may be on a full disk.
        sys.stdout.flush()
        sys.stderr.flush()
    send(channel, outcome)
    os._exit(0)


def _settle_in(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Linux then kills the job first.
    with (folder / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder / "tmp")
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder / "tmp")


def _spec(order: Order) -> JobSpec:
    try:
        return JobSpec.model_validate(order.spec)
    except ValidationError as error:
        raise InputError(explain(error.errors())) from None


def _emitter(channel: socket.socket, work: Path, snapshots: Path) -> Emit:
    numbers = itertools.count()
    one_at_a_time = threading.Lock()

    def emit(event: Event) -> None:
        with one_at_a_time:
            snapshot = snapshots / str(next(numbers)) if event.saved else None
            if snapshot:
                _link_checkpoint(work, snapshot)
            send(channel, Message(event=event, snapshot=snapshot))

    return emit


def _link_checkpoint(work: Path, snapshot: Path) -> None:
    """Hold the files as they are now, so that training goes on while the runner stores them."""
    snapshot.mkdir(parents=True)
    for path in _checkpoint_files(work):
        link = snapshot / path.relative_to(work)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(path)


def _checkpoint_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name != "scratch" and path.suffix != ".tmp" and not path.is_symlink():
            yield from _checkpoint_files(path) if path.is_dir() else [path]


def _blame(error: BaseException) -> Failure:
    if isinstance(error, InputError):
        return Failure(fault="input", error=str(error))
    if isinstance(error, VerificationError):
        return Failure(fault="verification", error=str(error))
    if isinstance(error, Interrupted):
        return Failure(fault="service", error="The job's process was told to stop.")
    with suppress(OSError):
        traceback.print_exception(error)
    return Failure(fault="service", error=f"{type(error).__name__}: {error}")
