"""A spec's devices, precision and determinism, checked against this machine and put in force."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from qatforge.errors import InputError
from qatforge.qat.distributed import ranks
from qatforge.qat.job.choices import choose_device
from qatforge.qat.training.recipe import Recipe
from qatforge.spec import JobSpec

MOST_PROCESSES_FOR_A_CORE = 2
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_devices(spec: JobSpec) -> None:
    """Before any rank is started, or else on each one that has been."""
    device, count = choose_device(spec.device), spec.devices or 1
    if ranks.together():
        if spec.devices not in (None, ranks.count()):
            raise InputError(
                f"--devices is {count}, and torchrun has started {ranks.count()} processes. "
                "Leave out --devices."
            )
        count = ranks.on_this_machine()
    elif spec.parallel and count == 1:
        raise InputError("--parallel shares a job among several devices. Give --devices too.")
    if count > 1 and device.index is not None:
        raise InputError(
            f"--device {device} names one GPU, for {count} devices. Leave it out, and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    cores = os.cpu_count() or 1
    most = _gpus() if device.type == "cuda" else MOST_PROCESSES_FOR_A_CORE * cores
    if count > most and (device.type == "cuda" or not ranks.together()):
        has = f"{most} GPUs" if device.type == "cuda" else f"{cores} CPU cores"
        raise InputError(
            f"The job asks for {count} devices, and this machine has {has}. Lower --devices, "
            "or run it on several machines with torchrun --nnodes."
        )


def _gpus() -> int:
    """That the ranks see. A process that has started CUDA no longer looks at the variable."""
    visible = None if ranks.together() else os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else torch.cuda.device_count()


def with_precision(recipe: Recipe, spec: JobSpec, device: torch.device) -> Recipe:
    if spec.precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError("This GPU has no bf16. Choose --precision fp16 or fp32.")
    return replace(recipe, autocast=_DTYPES[spec.precision]) if spec.precision else recipe


@contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """torch then picks only kernels that add up in a fixed order."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    timed, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operator, lacks_one, _ = str(error).partition(" does not have a deterministic")
        if not lacks_one:
            raise
        raise InputError(
            f"torch cannot make this model's {operator} deterministic. Leave out --deterministic, "
            "or choose --device cpu."
        ) from error
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = timed
