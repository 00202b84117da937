"""The runner's handle on its warm process."""

import os
import queue
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from qatforge.service.worker import warm
from qatforge.service.worker.devices import POOL
from qatforge.service.worker.messages import Message, Order, send

_PASSED = re.compile(
    r"PATH|LANG|LC_\w+|TZ|CC|CXX|LD_LIBRARY_PATH|QATFORGE_BACKEND|(PYTHON|TORCH)\w+"
    r"|(CUDA|CUBLAS|NVIDIA|NCCL|PYTORCH|TRITON|OMP|MKL|ONEDNN|ATEN|MALLOC|THP)_\w+"
    r"|(HIP|HSA|ROCR|ROCM|RCCL|ROCBLAS|HIPBLASLT|MIOPEN)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL")


def job_environment(environment: Mapping[str, str], home: Path) -> dict[str, str]:
    """Only what computing needs, and a home that is not the operator's, with its token files."""
    passed = {
        name: value
        for name, value in environment.items()
        if _PASSED.fullmatch(name) and not _SECRET.search(name)
    }
    if POOL in environment:
        # It would override CUDA_VISIBLE_DEVICES, which holds the GPUs assigned to the job.
        passed.pop("HIP_VISIBLE_DEVICES", None)
    return passed | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def has_gpu() -> bool:
    drivers = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD
    return bool(shutil.which("nvidia-smi")) or any(Path(driver).exists() for driver in drivers)


class Launcher:
    """Starts a warm process. `engine` names a module with `Inputs` and `run_job`."""

    def __init__(self, engine: str, home: Path, *, fork_ahead: bool) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.channel, theirs = socket.socketpair()
        arguments = map(str, (theirs.fileno(), engine, fork_ahead))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", warm.__name__, *arguments],
                env=job_environment(os.environ, home),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.ready = threading.Event()
        self.busy = False
        self.pid: int | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def start(self, order: Order) -> None:
        send(self.channel, order)
        self.busy = True

    def receive(self, timeout: float) -> Message | None:
        """The job's next message. The last one has its exit code."""
        try:
            message = self.messages.get(timeout=timeout)
        except queue.Empty:
            if self.alive:
                return None
            if self.pid:
                warm.kill_group(self.pid)
            message = Message(exit_code=self.process.returncode)
        self.pid = message.pid or self.pid
        if message.exit_code is not None:
            self.busy, self.pid = False, None
        return message

    def interrupt(self) -> None:
        """Ask the job to save a checkpoint and stop."""
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        while self.busy:
            if self.pid:
                warm.kill_group(self.pid)
            self.receive(0.1)

    def _listen(self) -> None:
        with suppress(OSError):
            for line in filter(bytes.strip, self.channel.makefile("rb")):
                with suppress(ValidationError):
                    message = Message.model_validate_json(line)
                    if message.ready:
                        self.ready.set()
                    else:
                        self.messages.put(message)
