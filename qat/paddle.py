"""PaddlePaddle's initial state, for quantizers under the Paddle setting."""

import math

import torch
from torch import Tensor

from qatforge.schemes import Format, Method

FIRST_THRESHOLD = 0.001


def first_state(method: Method) -> Tensor:
    """A tracked range before any batch. Its scale is not yet that of its average."""
    count = method.initial if method.source == "moving_average" else 0.0
    average = 1.0 if count else 0.0
    threshold = 0.0 if method.source == "running_max" else FIRST_THRESHOLD
    return torch.tensor([threshold / method.format.highest, 0.0, -average, average, count])


def first_step(x: Tensor, format: Format, *, is_weight: bool) -> tuple[Tensor, Tensor]:
    """LSQ's first step size and offset."""
    x = x.float()
    if not is_weight:
        step = (x.amax() - x.amin()) / (format.highest - format.lowest)
        return step, x.amin() - step * format.lowest
    per_channel = format.granularity == "channel"
    shared = [d for d in range(x.ndim) if not per_channel or d != format.axis % x.ndim]
    deviation, mean = torch.std_mean(x, shared, keepdim=per_channel)
    return (mean.abs() + 3 * deviation) / (2**format.bits - 1), x.new_zeros(())


def scale_gradient(x: Tensor, format: Format) -> float:
    return 1 / math.sqrt(x.numel() * format.highest)
