"""Move the tracked ranges of many quantizers at once, without leaving the device."""

from dataclasses import replace

import torch
from torch import Tensor

from qatforge.kernels.operators import operator
from qatforge.kernels.scales import scale_from_range
from qatforge.schemes import Format


def update_ranges(
    state: Tensor,
    seen: Tensor,
    format: Format,
    source: str,
    rate: float,
    history: Tensor | None = None,
) -> None:
    """Fold `seen` [N, 2] into `state` [N, 5] in place, and empty it.

    A row of `state` is (scale, zero point, low, high, count), and a row of `seen` or of `history`
    [N, window, 2] is (-min, max). A quantizer that saw nothing, or nothing finite, keeps its state.
    """
    if format.scale_type == "e4m3":  # a lone scale is its own global scale
        format = replace(format, scale_type="fp32")
    fold_ranges(state, seen, format, source == "moving_average", rate, history)


@operator("ranges", "state", "seen", "history")
def fold_ranges(
    state: Tensor, seen: Tensor, format: Format, averaged: bool, rate: float, history: Tensor | None
) -> None:
    valid = seen.isfinite().all(1, keepdim=True)
    new = seen if format.zero_point else seen.amax(1, keepdim=True).expand(-1, 2)
    old, count = torch.stack([-state[:, 2], state[:, 3]], 1), state[:, 4:]
    if averaged:
        count = count * rate + 1
        ends = old + (new - old) / count
    elif history is None:
        ends, count = torch.where(count > 0, torch.maximum(old, new), new), count + 1
    else:
        slot = (count.long() % history.shape[1]).unsqueeze(2).expand(-1, 1, 2)
        kept = history.gather(1, slot)
        history.scatter_(1, slot, torch.where(valid.unsqueeze(2), new.unsqueeze(1), kept))
        ends, count = history.amax(1), count + 1
    low, high = -ends[:, :1], ends[:, 1:]
    scale, zero_point = scale_from_range(low, high, format)
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    state.copy_(torch.where(valid, torch.cat([scale, zero_point, low, high, count], 1), state))
    seen.fill_(-torch.inf)
