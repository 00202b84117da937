"""Finds the range of an activation that loses least, given all its calibration values."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.scales import scale_from_range
from qatforge.qat.ptq.hessian import require_finite
from qatforge.qat.quantizer import Quantizer
from qatforge.schemes import Format

BIN_COUNT = 4096
CLIP_RATIO_COUNT, MIN_CLIP_RATIO_LOG10 = 24, -1.3
"""Each end of a range is tried down to a twentieth of its extreme."""


class ActivationCalibrator:
    """Sets activation ranges from all the values that calibration brings to each quantizer."""

    def __init__(self, max_clipped_bits: int) -> None:
        """A format of more bits than `max_clipped_bits` covers every value."""
        self._max_clipped_bits = max_clipped_bits
        self._ranges: dict[Quantizer, tuple[Tensor, Tensor]] = {}

    def calibrate(self, quantizer: Quantizer, inputs: Sequence[Tensor]) -> None:
        """Set the range of `quantizer` from `inputs`, one tensor for each batch."""
        values = [x for x in inputs if x.numel() and x.is_floating_point()]
        method = quantizer.method
        if not values:
            return
        if method.paddle and quantizer.learned:
            quantizer.start(values[0])
            return
        lows, highs = zip(*map(torch.aminmax, values), strict=True)
        low, high = torch.stack(lows).amin().float(), torch.stack(highs).amax().float()
        require_finite(high - low)
        clips = method.source in ("moving_average", "learned", "pact")
        clips = clips and method.format.bits <= self._max_clipped_bits
        if clips and not (method.paddle or method.observe_only):
            low, high = _search_mse_range(values, low, high, method.format)
        if known := self._ranges.get(quantizer):  # it runs more than once in a forward pass
            low, high = low.minimum(known[0]), high.maximum(known[1])
        self._ranges[quantizer] = low, high
        quantizer.set_range(low, high, settled=True)


def _search_mse_range(
    values: Sequence[Tensor], low: Tensor, high: Tensor, format: Format
) -> tuple[Tensor, Tensor]:
    """The range with the least squared error, so that a few outliers do not set the scale."""
    if format.grid != "int" or low == high:
        return low, high
    # torch has no deterministic histogram on a GPU.
    device = "cpu" if torch.are_deterministic_algorithms_enabled() else low.device
    parts = (torch.histc(x.to(device).float(), BIN_COUNT, float(low), float(high)) for x in values)
    counts = sum(part.to(low.device) for part in parts)
    # Each bin stands at its center, except that zero, which every format holds, costs nothing.
    bin_width = (high - low) / BIN_COUNT
    centers = low + bin_width * (torch.arange(BIN_COUNT, device=low.device) + 0.5)
    centers = centers * (centers.abs() > bin_width / 2)

    ratios = torch.logspace(0, MIN_CLIP_RATIO_LOG10, CLIP_RATIO_COUNT, device=low.device)
    if format.zero_point:
        lows, highs = torch.cartesian_prod(low * ratios, high * ratios).unbind(1)
    else:
        lows, highs = low * ratios, high * ratios
    per_row = replace(format, granularity="token")
    scales = scale_from_range(lows[:, None], highs[:, None], per_row)
    quantized = fake_quantize(centers.expand(len(lows), BIN_COUNT), per_row, *scales)
    best = ((quantized - centers).square() * counts).sum(1).argmin()
    return lows[best], highs[best]
