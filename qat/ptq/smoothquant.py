"""Moves the magnitude of an input's outlier channels into the weight's columns, where that pays.

A few channels of a transformer's activations are tens of times larger than the rest, and set the
scale for all (SmoothQuant, Xiao et al. 2023). Clipping them ruins the model; scaling them does not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.schemes import Format

MIGRATION_STRENGTHS = (0.35, 0.5, 0.7, 0.85)
SAMPLE_ROWS = 512
MAX_ERROR_RATIO = 0.4
"""Smoothing costs a pass at run time, so it must leave less than this of the squared error."""
WEIGHT_ERROR_RATIO = 0.5
"""GPTQ afterwards removes about half of round-to-nearest's error."""


def search_smoothing_scale(
    inputs: Sequence[Tensor], weight: Tensor, input_format: Format, weight_format: Format
) -> Tensor:
    """Return a power of two for each input channel, so that only exponents change.

    Args:
        inputs: The layer's calibration inputs, each [..., channels].
        weight: [outputs, channels]. The caller divides it by the result.
        input_format: That the scaled inputs are quantized to.
        weight_format: That the divided weight is quantized to.
    """
    rows = torch.cat([x.reshape(-1, x.shape[-1]) for x in inputs]).float()
    extremes = torch.stack([rows.amin(0), rows.amax(0)])
    rows, weight = rows[:: max(1, len(rows) // SAMPLE_ROWS)], weight.float()
    input_power, column_power = rows.square().mean(0), weight.square().sum(0)

    def estimate_error(scale: Tensor) -> Tensor:
        x, w = torch.cat([extremes, rows]) * scale, weight / scale
        input_error = (fake_quantize(x, input_format) - x)[2:].square().mean(0)
        weight_error = (fake_quantize(w, weight_format) - w).square().sum(0)
        from_weight = weight_error @ (input_power * scale**2)
        return input_error @ (column_power / scale**2) + WEIGHT_ERROR_RATIO * from_weight

    # Small channels are not scaled up: they may be large on other data.
    magnitude = extremes.abs().amax(0)
    excess = (magnitude / magnitude.median().clamp(min=1e-20)).log2().clamp(0, 12)
    scales = [torch.exp2(-(excess * strength).round()) for strength in (0, *MIGRATION_STRENGTHS)]
    errors = torch.stack([estimate_error(scale) for scale in scales])
    best = int(errors.argmin()) if errors.min() < MAX_ERROR_RATIO * errors[0] else 0
    return scales[best]
