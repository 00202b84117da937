"""Search for the clipping with the least squared error."""

import torch
from torch import Tensor

from qatforge.kernels.blocks import Layout, pieces
from qatforge.kernels.gradients import in_steps
from qatforge.kernels.grids import clamp, round_
from qatforge.kernels.operators import operator
from qatforge.kernels.scales import find_range, own_global_scale, scale_from_range
from qatforge.schemes import Format


@operator("search", "errors")
def clipping_errors(
    x: Tensor,
    format: Format,
    low: Tensor,
    high: Tensor,
    global_scale: Tensor | None,
    importance: Tensor | None,
    multiples: Tensor,
    errors: Tensor,
) -> None:
    """The squared error of each block, for each multiple of its range: [multiples, blocks]."""
    layout = Layout.of(x, format)
    for multiple, total in zip(multiples, errors.zero_(), strict=True):
        scales = *scale_from_range(low * multiple, high * multiple, format, global_scale), total
        parts = pieces(*map(layout.view, (x, importance)), *map(layout.per_block, scales))
        for piece, weight, step, zero, error in parts:
            points = round_(in_steps(piece, step), format)
            clamp(points, format, zero, out=points)
            squares = points.mul_(step).sub_(piece).square_()
            error += layout.reduce(torch.sum, squares if weight is None else squares.mul_(weight))


def search_scale(
    x: Tensor,
    format: Format,
    *,
    importance: Tensor | None = None,
    lowest: float = 0.5,
    highest: float = 1.0,
    candidates: int = 16,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each block's best scale and zero point, among evenly spaced multiples of its range.

    `importance` broadcasts to `x` and weighs each error. Of equal errors, the widest range wins.
    """
    x = x.detach().contiguous()
    global_scale = own_global_scale(x, format, global_scale)
    low, high = find_range(x, format)
    if importance is not None:
        importance = importance.detach().float().expand(x.shape).contiguous()
    multiples = torch.linspace(highest, lowest, candidates, device="cpu").to(x.device)
    errors = low.new_zeros(candidates, low.numel())
    clipping_errors(x, format, low, high, global_scale, importance, multiples, errors)
    best = multiples[errors.min(0).indices].view(low.shape)
    return scale_from_range(low * best, high * best, format, global_scale)
