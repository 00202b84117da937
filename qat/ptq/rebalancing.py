"""Moves precision between the channels of a gated MLP, down(act(gate(x)) * up(x)).

Columns of `down` share a scale, but their errors differ in cost. Multiplying column j by s[j] and
dividing row j of `up` by it changes no output (as in AWQ, Lin et al. 2023). Each row of `up` has
scales of its own, so it absorbs the division with the same quantized values.

A group's loss is about sum(power * s^2) * sum(cost / s^2), least at s = (cost / power)^(1/4).
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qatforge.kernels.codes import dequantize
from qatforge.kernels.scales import round_scale
from qatforge.qat.planning import Site
from qatforge.qat.ptq.hessian import EPSILON, HessianFactor
from qatforge.qat.ptq.reconstruction import InputStatistics

EXPONENT = 0.2
"""Below 1/4, since a group's scale follows its largest value, which grows faster than its power."""
MAX_CHANNEL_SCALE = 4.0
"""And its reciprocal is the least, so that a channel that calibration never woke stays usable."""


def can_rebalance(up: Site, down: Site) -> bool:
    """Whether the two layers' formats allow it. No quantizer may stand between them."""
    if not (up.swapped and down.swapped and up.weight and down.weight):
        return False
    format = up.weight.format
    has_row_scales = format.granularity != "tensor" and format.scale_type not in ("e4m3", "pow2")
    is_direct = not (up.output or up.integer_bias or down.input or down.input_from)
    # From 8 bits on, rounding the scales of `up` again would cost as much as `down` gains.
    has_few_bits = max(format.bits, down.weight.format.bits) < 8
    return has_row_scales and is_direct and has_few_bits and down.weight.format.grid == "int"


def compute_channel_scale(weight: Tensor, factor: HessianFactor) -> Tensor:
    """Return s, [channels], for the `weight` of `down`, [1, outputs, channels]."""
    squares = weight[0].square()
    power = (squares / (squares.mean(1, keepdim=True) + EPSILON)).mean(0)
    # What a column's error costs after the later columns have absorbed what they can.
    cost = factor.upper[0].diagonal().square()[factor.order[0].argsort()]
    log_scale = (cost.log() - (power + EPSILON).log()) * EXPONENT
    return (log_scale - log_scale.median()).exp().clamp(1 / MAX_CHANNEL_SCALE, MAX_CHANNEL_SCALE)


def divide_inputs(statistics: InputStatistics, scale: Tensor) -> InputStatistics:
    """Return the statistics of the same inputs divided by `scale`, [channels]."""
    factor, correction = statistics.factor, statistics.correction * scale
    sorted_scale = scale[factor.order]
    upper, diagonal = factor.upper / sorted_scale[..., None], factor.diagonal / sorted_scale**2
    return replace(
        statistics,
        factor=HessianFactor(factor.order, upper, diagonal),
        correction=correction / scale[:, None] if statistics.is_shareable else correction,
        means=statistics.means / scale,
    )


@torch.no_grad()
def divide_outputs_(layer: Any, scale: Tensor) -> None:
    """Divide the outputs of the solved linear `layer` by `scale`, up to its scales' precision."""
    quantizer = layer.weight_quantizer
    quantized = quantizer.quantize(layer.weight)
    scales = round_scale(quantized.scale / scale[:, None], quantizer.format)
    layer.weight.copy_(dequantize(replace(quantized, scale=scales)))
    quantizer.set_scale(scales)
    if layer.bias is not None:
        layer.bias /= scale
