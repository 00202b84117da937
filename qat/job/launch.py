"""Runs a job as several ranks on this machine, and is the program that each of them runs.

The ranks get torchrun's environment but meet through a private file, so no port is open beyond the
loopback. Each holds a socket to the caller, and ends when that closes.
"""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch

from qatforge.errors import QatforgeError
from qatforge.events import Emit, Event
from qatforge.qat.distributed import ranks
from qatforge.qat.job.signals import interrupted, on_signals
from qatforge.report import Report

_PROGRAM = f"from {__name__} import serve; serve()"


def run_ranks(job: Callable[[Emit], Report], count: int, emit: Emit) -> Report:
    """Call `job`, which must pickle, in each of `count` new processes."""
    stops: list[int] = []
    with tempfile.TemporaryDirectory() as folder, _started(count) as processes:
        first = next(iter(processes.values()))

        def stop() -> None:
            stops.append(1)
            first.send_signal(signal.SIGTERM)  # it tells the others, between two steps

        with on_signals(stop):
            try:
                for line in processes:
                    line.send((job, f"file://{folder}/store"))
                return _follow(processes, emit)
            except Exception as error:
                if stops:
                    raise interrupted() from error
                raise


@contextmanager
def _started(count: int) -> Iterator[dict[Connection, subprocess.Popen[bytes]]]:
    loopback = socket.if_indextoname(1)
    shared = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    processes = {}
    with ExitStack() as scope:
        for index in range(count):
            ours, theirs = map(scope.enter_context, Pipe())
            processes[ours] = process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                env=shared | {"RANK": str(index), "LOCAL_RANK": str(index)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            scope.callback(process.wait)
            scope.callback(process.kill)
        yield processes


def _follow(processes: dict[Connection, subprocess.Popen[bytes]], emit: Emit) -> Report:
    """Pass on the first rank's events. The first rank to fail is the cause of all that follow."""
    while True:
        ready: Sequence[Any] = wait(list(processes))
        messages = [(line, _receive(line, processes[line])) for line in ready]
        for line, message in messages:
            if isinstance(message, Exception):
                raise message
            if isinstance(message, Report):
                return message
            emit(message)
            if message.saved:
                line.send(None)


def _receive(line: Connection, process: subprocess.Popen[bytes]) -> Any:
    try:
        return line.recv()
    except (EOFError, ConnectionError):
        status = process.wait()
    how = f"by signal {-status}" if status < 0 else f"with status {status}"
    hint = " Most often that is the system, out of memory." if status == -9 else ""
    raise QatforgeError(f"One of the job's processes was ended {how}.{hint}")


def serve() -> None:
    """One rank. It reports before it leaves its group, whose end the others would report."""
    line = Connection(int(sys.argv[1]))
    job, store = line.recv()
    receipts: queue.SimpleQueue[None] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                receipts.put(line.recv())
        os._exit(1)

    def emit(event: Event) -> None:
        line.send(event)
        if event.saved:
            receipts.get()  # the caller may be copying the checkpoint

    listener = threading.Thread(target=listen)
    listener.start()
    with ExitStack() as scope:
        try:
            scope.enter_context(ranks.joined(store))
            report = job(emit)
            if ranks.index() == 0:
                line.send(report)
        except (QatforgeError, OSError) as error:
            line.send(error)
        except BaseException:
            line.send(RuntimeError(f"In rank {os.environ['RANK']}:\n{traceback.format_exc()}"))
        listener.join()
