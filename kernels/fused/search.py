"""Try every clipping on a tile while it is in registers."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatforge.kernels.blocks import Layout
from qatforge.kernels.fused.arithmetic import (
    clamp,
    grid_of,
    in_steps,
    round_to_grid,
    scale_from_range,
)
from qatforge.kernels.fused.tiles import TILE, load_per_block, load_tile, locate, tiling
from qatforge.schemes import Format


@triton.jit
def search_kernel(
    x_ptr,
    low_ptr,
    high_ptr,
    global_scale_ptr,
    importance_ptr,
    multiples_ptr,
    errors_ptr,
    slots,
    shape,
    TILE: tl.constexpr,
    GRID: tl.constexpr,
    CANDIDATES: tl.constexpr,
):
    at = locate(shape, TILE)
    x = load_tile(x_ptr, at)
    low, high = load_per_block(low_ptr, at.index, at), load_per_block(high_ptr, at.index, at)
    if importance_ptr is not None:
        importance = load_tile(importance_ptr, at)
    pointers = errors_ptr + at.slot
    for candidate in range(CANDIDATES):
        multiple = tl.load(multiples_ptr + candidate)
        scale, zero = scale_from_range(low * multiple, high * multiple, global_scale_ptr, GRID)
        error = clamp(round_to_grid(in_steps(x, scale), GRID), zero, GRID) * scale - x
        squares = error * error
        if importance_ptr is not None:
            squares *= importance
        tl.store(pointers, tl.sum(squares, 1, keep_dims=True), mask=at.present)
        pointers += slots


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
    tiles, count = tiling(Layout.of(x, format), TILE), len(multiples)
    shares = errors if tiles.holds_blocks else tiles.new_partials(low, count)
    arguments = x, low, high, global_scale, importance, multiples, shares, shares.numel() // count
    tiles.launch(search_kernel, *arguments, GRID=grid_of(format), CANDIDATES=count)
    if shares is not errors:
        torch.sum(shares, 1, out=errors)
