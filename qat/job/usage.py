"""Measure a job's wall time by stage, and its peak memory on the host and on the GPU."""

import resource
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from qatforge.events import Stage
from qatforge.report import PeakMemory


class StageTimer:
    """Charges elapsed time to the stage that was entered last. A job begins in `load`."""

    def __init__(self, previous_seconds: Mapping[str, float]) -> None:
        self._seconds = dict(previous_seconds)
        self._stage: Stage = "load"
        self._measured_at = time.monotonic()

    def enter_stage(self, stage: Stage) -> None:
        if stage != self._stage:
            self.measure_seconds()
            self._stage = stage

    def measure_seconds(self) -> dict[str, float]:
        """Return the seconds of each stage so far, including those of earlier attempts."""
        for device_index in _list_active_gpus():
            torch.cuda.synchronize(device_index)  # Queued kernels belong to the current stage.
        now = time.monotonic()
        self._seconds[self._stage] = self._seconds.get(self._stage, 0.0) + now - self._measured_at
        self._measured_at = now
        return dict(self._seconds)


class MemoryMonitor:
    """Tracks this process's peak memory from construction on, so earlier peaks do not count."""

    def __init__(self, previous_peak: Mapping[str, int | None]) -> None:
        self._host_bytes = previous_peak.get("host") or 0
        self._device_bytes = previous_peak.get("device") or 0
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux: reset VmHWM to the current RSS.
        self._initial_peak_rss = _read_peak_rss()
        self._initial_device_bytes = {}
        for device_index in _list_active_gpus():
            torch.cuda.reset_peak_memory_stats(device_index)
            self._initial_device_bytes[device_index] = torch.cuda.memory_allocated(device_index)

    def measure_peak(self) -> PeakMemory:
        """Return the peaks so far, including those of earlier attempts.

        Where the kernel's peak RSS cannot be reset and the job stays below it, `host` is the
        largest RSS seen by a call of this method.
        """
        host_bytes = _read_peak_rss()
        if host_bytes <= self._initial_peak_rss:
            host_bytes = psutil.Process().memory_info().rss
        self._host_bytes = max(self._host_bytes, host_bytes)
        for device_index in _list_active_gpus():
            initial_bytes = self._initial_device_bytes.get(device_index, 0)
            device_bytes = torch.cuda.max_memory_allocated(device_index) - initial_bytes
            self._device_bytes = max(self._device_bytes, device_bytes)
        return PeakMemory(host=self._host_bytes, device=self._device_bytes or None)


def _list_active_gpus() -> list[int]:
    """The GPUs on which this process has allocated memory. This creates no CUDA context."""
    if not torch.cuda.is_initialized():
        return []
    indices = range(torch.cuda.device_count())
    return [index for index in indices if torch.cuda.max_memory_reserved(index)]


def _read_peak_rss() -> int:
    # VmHWM is preferred because Linux carries ru_maxrss over from the parent through exec.
    with suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return 1024 * int(line.split()[1])
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
