"""A machine's GPUs, which its runners lend each other for a job that asks for several.

Each GPU is a file lock, which dies with its holder. A job on one GPU shares the lock of its
runner's own; a job on several takes whichever come free, and has them to itself.
"""

import fcntl
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from qatforge.errors import InputError

POOL = "QATFORGE_GPU_POOL"
"""The supervisor tells its runners of the locks' folder and of all GPUs in this variable."""
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
RENDER_DEVICES = Path("/dev/dri")


def find_gpus() -> list[str]:
    """Return each GPU's value for CUDA_VISIBLE_DEVICES, which ROCm reads too.

    Importing torch to ask it would cost seconds and a gigabyte.
    """
    return _find_amd_gpus() if _is_rocm_torch() else _find_nvidia_gpus()


def _is_rocm_torch() -> bool:
    spec = find_spec("torch")
    return bool(
        spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_hip.so").exists()
    )


def _read_device_list(variable: str) -> list[str] | None:
    if variable not in os.environ:
        return None
    names = os.environ[variable].replace(" ", "").split(",")
    return [name for name in names if name not in ("", "-1")]


def _find_nvidia_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    if (visible := _read_device_list("CUDA_VISIBLE_DEVICES")) is not None:
        return visible
    result = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return result.stdout.split() if result.returncode == 0 else []


def _find_amd_gpus() -> list[str]:
    gpu_count = sum(map(_is_accessible_gpu, KFD_NODES.glob("*/properties")))
    if not gpu_count:
        return []
    for variable in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if (visible := _read_device_list(variable)) is not None:
            return visible
    # The other two variables index into the GPUs that this one leaves.
    if (visible := _read_device_list("ROCR_VISIBLE_DEVICES")) is not None:
        gpu_count = min(gpu_count, len(visible))
    return [str(index) for index in range(gpu_count)]


def _is_accessible_gpu(properties_path: Path) -> bool:
    """CPUs are nodes too, and a container lists nodes whose render device it lacks."""
    with suppress(OSError, KeyError):
        properties = dict(map(str.split, properties_path.read_text().splitlines()))
        render_device = RENDER_DEVICES / f"renderD{properties['drm_render_minor']}"
        return properties["simd_count"] != "0" and os.access(render_device, os.R_OK | os.W_OK)
    return False


class Devices:
    def __init__(self, folder: Path, gpus: list[str], own: str | None) -> None:
        self.folder, self.gpus, self.own = folder, gpus, own

    @classmethod
    def of_runner(cls) -> Self:
        folder, gpus = json.loads(os.environ.get(POOL, '["", []]'))
        return cls(Path(folder), gpus, os.environ["CUDA_VISIBLE_DEVICES"] if gpus else None)

    def is_lent(self) -> bool:
        """Whether this runner's GPU is another's, or a job that waits for several may want it."""
        with ExitStack() as locks:
            needed = (self.own, None) if self.own else ()
            return not all(self._lock(gpu, fcntl.LOCK_SH, locks) for gpu in needed)

    def take(self, count: int, locks: ExitStack, wait: Callable[[], None]) -> list[str]:
        """The GPUs of one job, until `locks` closes. `wait` passes a moment, or raises."""
        if self.own is None:
            return []
        if count > len(self.gpus):
            raise InputError(
                f"The job asks for {count} devices, and its worker has {len(self.gpus)} GPUs. "
                "Ask for fewer."
            )
        mode, wanted = (fcntl.LOCK_SH, [self.own]) if count == 1 else (fcntl.LOCK_EX, self.gpus)
        taken: list[str] = []
        with ExitStack() as turn:
            # One job gathers at a time, or two could each hold half of what both need.
            while count > 1 and not self._lock(None, fcntl.LOCK_EX, turn):
                wait()
            while True:
                for gpu in sorted(wanted, key=lambda gpu: gpu != self.own):
                    if len(taken) < count and gpu not in taken and self._lock(gpu, mode, locks):
                        taken.append(gpu)
                if len(taken) == count:
                    return sorted(taken, key=self.gpus.index)
                wait()

    def _lock(self, gpu: str | None, mode: int, locks: ExitStack) -> bool:
        self.folder.mkdir(0o700, exist_ok=True)  # a cleaner of old temporary files may have been
        file = (self.folder / ("turn" if gpu is None else str(self.gpus.index(gpu)))).open("a")
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        locks.enter_context(file)
        return True
