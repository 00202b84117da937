"""The warm process: it gives each job a process that has imported the engine, and sets it limits.

On a CPU it imports the engine once, and forks at each order. CUDA does not survive a fork, and
libraries start it merely by being imported. So beside a GPU this process imports none of them, and
forks each job's process ahead of its order, to import them while the worker is idle.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import psutil

from qatforge.service.worker.child import run_order
from qatforge.service.worker.messages import Failure, Message, Order, send

LOOK_SECONDS = 0.2


def main(channel: socket.socket, engine: str, fork_ahead: bool) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The runner says when to stop, by hanging up.
    if not fork_ahead:
        import_module(engine)
        gc.freeze()  # A child's collector would otherwise walk, and so copy, every inherited page.
    with suppress(ConnectionError, EOFError):
        spare = _fork(engine, channel) if fork_ahead else None
        send(channel, Message(ready=True))
        for line in filter(str.strip, channel.makefile()):
            order = Order.model_validate_json(line)
            child, pipe = spare or _fork(engine, channel)
            with pipe:
                pipe.send(order)
            send(channel, _watch(child, order, channel))
            spare = _fork(engine, channel) if fork_ahead else None
    os._exit(0)


def _fork(engine_name: str, channel: socket.socket) -> tuple[BaseProcess, Connection]:
    """A process that has imported the engine, and waits for its order on the pipe."""
    ours, theirs = multiprocessing.Pipe()

    def await_order() -> None:
        ours.close()
        engine = import_module(engine_name)
        with suppress(ConnectionError, EOFError):
            theirs.send(None)
            run_order(engine, theirs.recv(), channel)
        os._exit(1)

    child = multiprocessing.get_context("fork").Process(target=await_order)
    with theirs:
        child.start()
    ours.recv()
    return child, ours


def _watch(child: BaseProcess, order: Order, channel: socket.socket) -> Message:
    assert child.pid
    deadline = time.monotonic() + order.seconds
    failure = None
    # The runner says nothing during a job, so a channel that can be read means that it is dead.
    while not failure and not wait([child.sentinel, channel], LOOK_SECONDS) and child.is_alive():
        failure = _over_limit(child.pid, order, deadline)
    kill_group(child.pid)
    child.kill()
    child.join()
    return Message(exit_code=child.exitcode, failure=failure)


def _over_limit(pid: int, order: Order, deadline: float) -> Failure | None:
    if time.monotonic() > deadline:
        return Failure(
            fault="input",
            error=f"The job passed the limit of {order.seconds:g} seconds. Ask for fewer steps, "
            "or ask the operator to raise QATFORGE_JOB_SECONDS.",
        )
    if _memory(pid) > order.memory_bytes:
        return Failure(
            fault="input",
            error=f"The job passed the limit of {order.memory_bytes / 1e9:.3g} GB of memory. Lower "
            "its batch size or length, or ask the operator to raise QATFORGE_JOB_MEMORY_BYTES.",
        )
    return None


def _memory(pid: int) -> int:
    """Resident memory but for mapped files. A limit on address space would break CUDA."""
    total = 0
    with suppress(psutil.Error):
        job = psutil.Process(pid)
        for process in (job, *job.children(recursive=True)):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], fork_ahead=sys.argv[3] == "True")
