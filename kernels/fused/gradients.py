"""The clipped backward from its bit mask, and LSQ's three gradients in one pass."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatforge.kernels.blocks import Layout
from qatforge.kernels.fused.arithmetic import clamp, grid_of, in_steps, round_to_grid, store_as
from qatforge.kernels.fused.launch import inline
from qatforge.kernels.fused.tiles import TILE, load_per_block, load_scale, load_tile, locate, tiling
from qatforge.schemes import Format


@inline
def keep_where_set(values, mask_bytes):
    """Those of [rows, 8 n] values whose bit in [rows, n] bytes is set, and 0 for the rest."""
    bits = (mask_bytes.to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
    return tl.where(tl.reshape(bits, values.shape) != 0, values, 0.0)


@triton.jit
def mask_kernel(grad_ptr, mask_ptr, out_ptr, shape, TILE: tl.constexpr):
    at = locate(shape, TILE)
    runs = tl.arange(0, TILE.span // 8)[None, :]
    mask_bytes = tl.load(mask_ptr + at.start // 8 + runs, mask=runs * 8 < at.remaining)
    values = keep_where_set(load_tile(grad_ptr, at), mask_bytes)
    store_as(out_ptr + at.start + at.offsets, values, at.inside)


@triton.jit
def gradients_kernel(
    grad_ptr,
    x_ptr,
    scale_ptr,
    base_ptr,
    zero_point_ptr,
    global_scale_ptr,
    offset_ptr,
    factor,
    grad_x_ptr,
    grad_scale_ptr,
    grad_offset_ptr,
    shape,
    TILE: tl.constexpr,
    GRID: tl.constexpr,
):
    at = locate(shape, TILE)
    x, grad = load_tile(x_ptr, at), load_tile(grad_ptr, at)
    if offset_ptr is not None:
        x -= load_per_block(offset_ptr, at.index, at)
    ANCHORED: tl.constexpr = GRID.anchored and base_ptr is not None
    if ANCHORED:
        divisor = load_scale(base_ptr, None, global_scale_ptr, at.index, at, GRID)
    else:
        divisor = load_scale(scale_ptr, base_ptr, global_scale_ptr, at.index, at, GRID)
    steps = in_steps(x, divisor)
    if grad_scale_ptr is None or ANCHORED:
        steps = round_to_grid(steps, GRID)
    clamped = clamp(steps, load_per_block(zero_point_ptr, at.index, at), GRID)
    inside = tl.where(clamped == steps, 1.0, 0.0)
    if grad_x_ptr is not None:
        store_as(grad_x_ptr + at.start + at.offsets, grad * inside, at.inside)
    if grad_scale_ptr is not None:
        slope = clamped if ANCHORED else round_to_grid(clamped, GRID) - clamped * inside
        total = tl.sum(grad * slope, 1, keep_dims=True)
        if base_ptr is not None:
            gain = load_per_block(scale_ptr, at.index, at)
            sign = tl.where(gain < 0, -1.0, tl.where(gain > 0, 1.0, 0.0))
            total *= load_per_block(base_ptr, at.index, at) * sign
        tl.store(grad_scale_ptr + at.slot, total * factor, mask=at.present)
    if grad_offset_ptr is not None:
        total = tl.sum(grad * (1.0 - inside), 1, keep_dims=True)
        tl.store(grad_offset_ptr + at.slot, total * factor, mask=at.present)


@triton.jit
def sum_kernel(x_ptr, sums_ptr, shape, TILE: tl.constexpr):
    at = locate(shape, TILE)
    tl.store(sums_ptr + at.slot, tl.sum(load_tile(x_ptr, at), 1, keep_dims=True), mask=at.present)


def sum_rows(x: Tensor, sums: Tensor) -> None:
    tiles = tiling(Layout(1, x.shape[1], x.shape[0], across=True), size=4 * TILE)
    shares = sums if tiles.holds_blocks else tiles.new_partials(sums)
    tiles.launch(sum_kernel, x, shares, per_thread=64)
    if shares is not sums:
        torch.sum(shares, 0, out=sums)


def mask_gradient(grad: Tensor, mask: Tensor, out: Tensor) -> None:
    tiling(Layout(1, 1, grad.numel()), TILE).launch(mask_kernel, grad, mask, out)


def block_gradients(
    grad: Tensor,
    x: Tensor,
    format: Format,
    scale: Tensor,
    base: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    offset: Tensor | None,
    factor: float,
    grad_x: Tensor | None,
    *totals: Tensor | None,
) -> None:
    tiles = tiling(Layout.of(x, format), TILE)
    # Each tile's share is stored and then summed: float atomics would not be reproducible.
    shares = [t if t is None or tiles.holds_blocks else tiles.new_partials(t) for t in totals]
    scales = scale, base, zero_point, global_scale, offset
    arguments = grad, x, *scales, float(factor), grad_x, *shares
    tiles.launch(gradients_kernel, *arguments, per_thread=16, GRID=grid_of(format))
    for total, share in zip(totals, shares, strict=True):
        if total is not None and share is not None and share is not total:
            torch.sum(share, 0, out=total.view(-1))
