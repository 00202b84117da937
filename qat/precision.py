"""When bf16 arithmetic is both faster and precise enough."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from qatforge.qat.planning import Plan


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """bf16, where the hardware multiplies it faster than fp32."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast else None


def low_precision(plan: Plan, device: torch.device) -> torch.dtype | None:
    """The dtype that the model's own passes may be autocast to."""
    # At 8 bits, bf16's own rounding would be as large as the error that is to be removed.
    return fast_dtype(device) if plan.least_bits < 8 else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    # The cache would keep a weight's old value after the start has rewritten it.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextmanager
def fastest(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast, but not for attention where that is slower. A recomputed pass would differ."""
    # Without AMX, torch's CPU attention takes half as long in fp32 as in bf16.
    is_slower = (
        dtype is not None and device.type == "cpu" and not torch.cpu._is_amx_tile_supported()
    )
    with autocast(device, dtype), _FloatAttention() if is_slower else nullcontext():
        yield


class _FloatAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.scaled_dot_product_attention or not torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs or {})
        )
        with torch.autocast("cpu", enabled=False):
            output = function(*args, **kwargs)
        return output.to(torch.get_autocast_dtype("cpu"))
