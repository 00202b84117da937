"""The one place that launches a kernel."""

from typing import Any

import numpy as np
import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError

from qatforge.kernels.backend import UnsupportedKernelError, launches

MAX_THREADS_PER_BLOCK = 1024
_MAX_WARP_SIZE = 64  # AMD's CDNA GPUs


def inline(function: Any) -> Any:
    """A part of a kernel. The interpreter runs it as it is, ten times as fast as under `jit`."""
    return function if triton.knobs.runtime.interpret else triton.jit(function)


def _limit_warp_count(warp_count: int) -> int:
    if warp_count * _MAX_WARP_SIZE <= MAX_THREADS_PER_BLOCK:
        return warp_count
    warp_size: int = triton.runtime.driver.active.get_current_target().warp_size
    return min(warp_count, MAX_THREADS_PER_BLOCK // warp_size)


def _is_target_error(error: Exception) -> bool:
    """Whether the GPU is the cause. A failed compiler pass has no exception type of its own."""
    return isinstance(error, OutOfResources | PTXASError) or "PassManager::run failed" in str(error)


def launch(kernel: Any, programs: int, first: Any, *args: Any, **options: Any) -> None:
    """Run `programs` copies of a kernel on the device that holds `first`.

    `num_warps` is lowered to the device's limit. Raise `UnsupportedKernelError`, before the kernel
    writes anything, if it cannot run on the device.
    """
    name = kernel.fn.__name__
    # The interpreter is NumPy, which warns of each NaN and overflow that a kernel lets through.
    interpreted = triton.knobs.runtime.interpret
    tensor = first if isinstance(first, torch.Tensor) else first.base  # of a descriptor
    with np.errstate(all="ignore") if interpreted else torch.cuda.device_of(tensor):
        if "num_warps" in options and not interpreted:
            options["num_warps"] = _limit_warp_count(options["num_warps"])
        try:
            # Fused into the add that rounds it, a product would move values that lie near a tie.
            kernel[(programs,)](first, *args, enable_fp_fusion=False, **options)
        except Exception as error:
            if not _is_target_error(error):
                raise
            raise UnsupportedKernelError(f"{name} cannot run on this GPU ({error}).") from error
    launches[name] += 1
