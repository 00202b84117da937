"""How much memory a job may plan on, and where its models therefore live.

Plans rest on a device's whole memory and not on what is free now, so that the same job on the same
machine always makes the same choices.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from pydantic import ByteSize, TypeAdapter
from torch import nn

from qatforge.errors import InputError
from qatforge.qat.data.sampling import CACHE_BYTES
from qatforge.qat.distributed import ranks
from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.precision import fast_dtype
from qatforge.rendering.units import size

USABLE = 0.85
"""The rest of a device is for CUDA itself, for gaps between allocations, and for error."""
WHOLE_MODELS = 9
"""Bytes for each parameter, below which no device can hold the student and its teacher."""


def room(device: torch.device) -> float:
    """The bytes that every rank may plan on. All ranks ask together."""
    if device.type == "cuda":
        return ranks.least(USABLE * torch.cuda.get_device_properties(device).total_memory)
    return ranks.least(_host_room() / ranks.on_this_machine())


def _host_room() -> float:
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # no container, or one with no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if given := os.environ.get("QATFORGE_JOB_MEMORY_BYTES"):
        try:
            limits.append(TypeAdapter(ByteSize).validate_python(given))
        except ValueError:
            raise InputError(f'QATFORGE_JOB_MEMORY_BYTES is "{given}". Write it as 16GB.') from None
    return USABLE * min(limits)


def home_of(model: nn.Module, device: torch.device) -> torch.device:
    """Where the whole models live: on the host, if only their shards or blocks fit a GPU."""
    need = WHOLE_MODELS * sum(parameter.numel() for parameter in model.parameters())
    if need <= (there := room(device)):
        return device
    is_called_by_blocks = ranks.count() > 1 or bool(find_blocks(model))
    fits_host = device.type == "cuda" and need <= _host_room()
    if fits_host and is_called_by_blocks:
        return torch.device("cpu")
    cure = "a larger GPU, several with --devices, or --device cpu" if fits_host else "more memory"
    raise InputError(
        f"The model and its teacher need about {size(need)} in one place, and the {device.type} "
        f"device has room for {size(there)}. Run the job with {cure}."
    )


def writer_of(model: nn.Module, device: torch.device) -> torch.device:
    """Where a language model writes its own text, which takes a copy of it, in bf16 if it can."""
    each = (fast_dtype(device) or torch.float32).itemsize
    need = each * sum(parameter.numel() for parameter in model.parameters()) + 2 * CACHE_BYTES
    return device if need <= room(device) else next(model.parameters()).device
