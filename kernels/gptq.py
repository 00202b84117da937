"""The column loop of GPTQ (Frantar et al. 2022), with a search for each row's scale.

A tile is T columns by R rows of a weight, stored transposed. Under a scale s, for j = 0 .. T-1:

    x[j] = target[j] / s - sum(feedback[j, i] * e[i] for i < j)
    q[j] = clamp(round(x[j]))
    e[j] = x[j] - q[j]

and the row's loss is s^2 * sum(cost[j] * e[j]^2), which is its part of tr(E H E.T).
"""

from dataclasses import replace

import torch
from torch import Tensor

from qatforge.kernels.grids import clamp, round_
from qatforge.kernels.operators import operator
from qatforge.kernels.scales import find_range, scale_from_range
from qatforge.schemes import Format

CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}
"""Values of all candidates in one pass. On a CPU its two buffers then stay in the L3 cache."""


@operator("gptq", "scale", "zero_point", "values")
def quantize_tiles(
    target: Tensor,
    format: Format,
    feedback: Tensor,
    cost: Tensor,
    nonzero: Tensor | None,
    clip_ratios: Tensor | None,
    global_scale: Tensor | None,
    scale: Tensor,
    zero_point: Tensor | None,
    values: Tensor,
) -> None:
    """Quantize N independent tiles. All tensors are contiguous, and fp32 but for `nonzero`.

    Args:
        target: The values to approximate, [N, T, R].
        format: The element type. Its granularity is not used.
        feedback: The fraction of column i's error that column j absorbs, at [N, j, i].
        cost: The loss of a unit error in each column, [N, T].
        nonzero: False where the result must be zero, [N, T, R].
        clip_ratios: The multiples of each row's range to try, [C]. Of equal losses the first wins.
            If None, `scale` and `zero_point` are inputs.
        global_scale: The tensor's scale, for a format whose scales are relative to one.
        scale: Receives each row's scale, [N, R].
        zero_point: Receives each row's zero point, if the format has them, [N, R].
        values: Receives the dequantized result, [N, T, R].
    """
    tile_count, _, row_count = target.shape
    if clip_ratios is None:
        scales = scale[:, None]
        zero_points = None if zero_point is None else zero_point[:, None]
    else:
        low, high = find_range(target, Format(granularity="group", group_size=len(cost[0]), axis=1))
        ratios = clip_ratios[:, None]
        per_row = replace(format, granularity="token", group_size=None)
        scales, zero_points = scale_from_range(low * ratios, high * ratios, per_row, global_scale)

    tile_elements = target[0].numel() * scales.shape[1]
    chunk_size = max(1, CHUNK_ELEMENTS["cpu" if target.is_cpu else "cuda"] // tile_elements)
    for start in range(0, tile_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        candidates = scales[chunk]  # [n, C, R]
        points = target[chunk, :, None] / candidates[:, None]  # [n, T, C, R]
        errors = _round_columns_(
            points,
            format,
            feedback[chunk],
            None if nonzero is None else nonzero[chunk],
            None if zero_points is None else zero_points[chunk],
        )
        loss = (cost[chunk, None] @ errors.square_()).view_as(candidates) * candidates.square()
        best = loss.min(1, keepdim=True).indices
        scale[chunk] = candidates.gather(1, best)[:, 0]
        if zero_point is not None and zero_points is not None:
            zero_point[chunk] = zero_points[chunk].gather(1, best)[:, 0]
        chosen = points.gather(2, best[:, None].expand(-1, points.shape[1], 1, row_count))
        torch.mul(chosen[:, :, 0], scale[chunk, None], out=values[chunk])


def _round_columns_(
    points: Tensor,
    format: Format,
    feedback: Tensor,
    nonzero: Tensor | None,
    zero_points: Tensor | None,
) -> Tensor:
    """Turn `points` [n, T, C, R] from target / s into q, and return e as [n, T, C * R]."""
    columns = points.flatten(2)
    errors = torch.empty_like(columns)
    shift = None if zero_points is None else zero_points.flatten(1)[:, None]
    views = zip(columns.split(1, 1), errors.split(1, 1), feedback.split(1, 1), strict=True)
    for index, (column, error, coefficients) in enumerate(views):
        torch.baddbmm(column, coefficients[..., :index], errors[:, :index], alpha=-1, out=error)
        clamp(round_(column.copy_(error), format), format, shift, out=column)
        if nonzero is not None:
            points[:, index] *= nonzero[:, index, None]
        error.sub_(column)
    return errors
