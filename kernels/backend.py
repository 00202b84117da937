"""Which of the two implementations runs: the torch definition, or its Triton kernel."""

import atexit
import gc
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from qatforge.errors import InputError

Backend = Literal["torch", "triton"]

launches: Counter[str] = Counter()
"""How often this process has launched each Triton kernel."""

MIN_CAPABILITY = 75
"""The oldest NVIDIA compute capability for which the tests compile the kernels."""
_MIN_CAPABILITY_BY_OPERATOR = {"scaled_product": 80}  # Triton has no int8 `tl.dot` for sm_75.

_HAS_TRITON = find_spec("triton") is not None
_forced = os.environ.get("QATFORGE_BACKEND") or None
_disabled_operators: set[str] = set()


class UnsupportedKernelError(RuntimeError):
    """A kernel does not compile for this GPU, or exceeds its launch limits."""


@atexit.register
def _unfreeze_gc() -> None:
    """After `gc.freeze`, Triton's objects outlive the interpreter and nanobind reports a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()


def get_compute_capability(x: Tensor) -> int | None:
    """Return 75 for sm_75 and so on, or None unless `x` is on an NVIDIA GPU."""
    if not x.is_cuda or torch.version.hip:
        return None
    # `torch.compile` folds this call into a constant.
    properties = torch.cuda.get_device_properties(x.device)
    return int(10 * properties.major + properties.minor)


def uses_triton(x: Tensor, operator_name: str = "") -> bool:
    """True on a GPU that has the kernel, unless `QATFORGE_BACKEND` or `use_backend` overrides it.

    Args:
        x: A tensor on the device in question.
        operator_name: An operator's name. By default, the result is for the kernels in general.
    """
    if _forced not in (None, "torch", "triton"):
        raise InputError(f'QATFORGE_BACKEND is "{_forced}". Set it to torch or triton.')
    if _forced == "triton" and x.is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("Triton needs a GPU. To interpret its kernels, set TRITON_INTERPRET=1.")
    is_selected = x.is_cuda and _HAS_TRITON if _forced is None else _forced == "triton"
    if not is_selected or operator_name in _disabled_operators:
        return False
    capability = get_compute_capability(x)
    min_capability = _MIN_CAPABILITY_BY_OPERATOR.get(operator_name, MIN_CAPABILITY)
    return capability is None or capability >= min_capability


def disable_kernel(operator_name: str, error: UnsupportedKernelError) -> None:
    """Run this operator's torch definition from now on, or raise `error` if Triton is forced."""
    if _forced == "triton":
        raise error
    _disabled_operators.add(operator_name)
    warnings.warn(f"{error} {operator_name} uses its slower torch definition.", stacklevel=2)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Force a backend in all threads, since autograd runs a GPU's backward in its own."""
    global _forced
    before, _forced = _forced, backend
    try:
        yield
    finally:
        _forced = before
