"""Keeps one runner alive for each device."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from qatforge.service.logs import log
from qatforge.service.settings import Settings
from qatforge.service.worker.devices import POOL, find_gpus

MAX_RESTART_SECONDS = 30


def runner_environments(count: int | None, gpus: list[str]) -> list[dict[str, str]]:
    """GPUs are dealt out in turn, and several runners share the cores."""
    count = len(gpus) or 1 if count is None else count
    shared = {}
    if count > 1 and "OMP_NUM_THREADS" not in os.environ:
        linux = sys.platform == "linux"
        cores = len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1
        shared["OMP_NUM_THREADS"] = str(max(1, cores // count))
    return [
        shared | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(count)
    ]


@contextmanager
def supervise(settings: Settings, count: int | None, engine: str) -> Iterator[None]:
    """On leaving, each runner saves a checkpoint and hands its job back."""
    stopping, gpus = threading.Event(), find_gpus() if count != 0 else []
    # Not under the home, which may be shared with other machines and their GPUs.
    locks = tempfile.TemporaryDirectory(prefix="qatforge-gpus-") if gpus else None
    pool = {POOL: json.dumps([locks.name, gpus])} if locks else {}
    threads = [
        threading.Thread(target=_keep_running, args=(settings, engine, own | pool, stopping))
        for own in runner_environments(count, gpus)
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
        if locks:
            locks.cleanup()


def _keep_running(
    settings: Settings, engine: str, environment: dict[str, str], stopping: threading.Event
) -> None:
    pause = 0.0
    while not stopping.wait(pause):
        started = time.monotonic()
        with (
            suppress(BrokenPipeError),
            subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.runner", engine],
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,
                text=True,
                start_new_session=True,
            ) as runner,
        ):
            print(settings.model_dump_json(), file=runner.stdin, flush=True)
            while runner.poll() is None and not stopping.wait(0.1):
                pass
        if not stopping.is_set():
            log.warning("A worker ended with status %s, and is started again", runner.returncode)
        brief = time.monotonic() - started < MAX_RESTART_SECONDS
        pause = min(2 * pause + 0.1, MAX_RESTART_SECONDS) if brief else 0
