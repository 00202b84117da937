"""What a job does when it runs out of memory: it leaves smaller settings for its next try."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatforge.errors import InputError, QatforgeError
from qatforge.qat.distributed import ranks
from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.job.memory import room
from qatforge.qat.training.strategy import Strategy
from qatforge.spec import JobSpec

_CEILING = "ceiling.json"


class RanOutOfMemory(QatforgeError):
    """Training ran out of memory. The work folder now holds smaller settings for the next try."""


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, cuBLAS and cuDNN have no error class for it."""
    words = ("allocate memory", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    says_so = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def lowered(spec: JobSpec, folder: Path, device: torch.device) -> JobSpec:
    """The spec with what earlier tries on the same hardware have found too large taken down."""
    path, hardware = folder / _CEILING, _hardware(device)
    found = json.loads(path.read_bytes()) if path.exists() else {}
    if found.get("hardware") != hardware:
        return spec
    changes = found["settings"]
    changes["micro_batch_size"] = min(changes["micro_batch_size"], spec.micro_batch_size or 2**20)
    return spec.model_copy(update=changes)


@contextmanager
def stepping_down(
    model: nn.Module,
    strategy: Strategy,
    spec: JobSpec,
    batch_size: int,
    folder: Path,
    device: torch.device,
) -> Iterator[None]:
    """If the training inside runs out of memory, leave smaller settings for the next try."""
    hardware = _hardware(device)
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        rows = strategy.rows(batch_size)
        settings: dict[str, Any] = {"micro_batch_size": -(-rows // 2)}
        settings |= {"recompute": True} if strategy.recompute else {}
        if rows > 1:
            change = f"a micro-batch of {settings['micro_batch_size']}"
        elif not strategy.recompute and spec.recompute is None and find_blocks(model):
            settings["recompute"], change = True, "recomputed activations"
        elif strategy.parallel == "ddp" and spec.parallel is None:
            settings["parallel"], change = "fsdp", "fsdp"
        else:
            raise InputError(
                "Training ran out of memory with one example in each pass. Free the device of "
                "other programs, or try a lower --max-length or more --devices."
            ) from error
        unfinished = folder / f"ceiling-{ranks.index()}.tmp"
        unfinished.write_text(json.dumps({"hardware": hardware, "settings": settings}))
        unfinished.replace(folder / _CEILING)
        raise RanOutOfMemory(
            f"Training ran out of memory. From its checkpoint on, the job uses {change}, "
            "and the same batch."
        ) from error


def _hardware(device: torch.device) -> list[float]:
    return [ranks.count(), room(device)]
