"""One kernel reduces, derives the scale, rounds, and stores values, codes or packed codes."""
# mypy: disable-error-code="no-untyped-def"

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatforge.kernels.blocks import Layout, new_scales
from qatforge.kernels.codes import bytes_of_floats
from qatforge.kernels.fused.arithmetic import (
    INFINITY,
    clamp,
    from_codes,
    greatest,
    grid_of,
    in_steps,
    round_to_grid,
    scale_from_range,
    store_as,
    to_codes,
)
from qatforge.kernels.fused.launch import inline
from qatforge.kernels.fused.tiles import (
    TILE,
    Tiling,
    load_per_block,
    load_scale,
    load_tile,
    locate,
    store_bits,
    tiling,
)
from qatforge.kernels.grids import code_bias, code_dtype
from qatforge.kernels.integer_ops import int8_shift
from qatforge.kernels.pack import pack
from qatforge.schemes import Format


@inline
def _ends(x, at):
    """(-min, max) of each block."""
    below = greatest(tl.where(at.inside, -x, -INFINITY), 1)
    return below, greatest(tl.where(at.inside, x, -INFINITY), 1)


@triton.jit
def range_kernel(x_ptr, ends_ptr, slots, shape, TILE: tl.constexpr):
    at = locate(shape, TILE)
    below, above = _ends(load_tile(x_ptr, at), at)
    tl.store(ends_ptr + at.slot, below, mask=at.present)
    tl.store(ends_ptr + slots + at.slot, above, mask=at.present)


@inline
def _raise(seen_ptr, ends):
    """Most tiles hold no new extreme, and skip the atomic. A positive NaN outranks all."""
    end = greatest(ends, 0)
    pointer = seen_ptr + tl.zeros((1, 1), tl.int32)
    wanted = ~(end <= tl.load(pointer))
    nan = tl.full((1, 1), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
    tl.atomic_max(pointer, tl.where(end == end, end, nan), mask=wanted, sem="relaxed")


@triton.jit
def quantize_kernel(
    x_ptr,
    out_ptr,
    scale_ptr,
    base_ptr,
    zero_point_ptr,
    global_scale_ptr,
    offset_ptr,
    below_ptr,
    above_ptr,
    seen_ptr,
    mask_ptr,
    scale_out_ptr,
    zero_point_out_ptr,
    sums_ptr,
    shape,
    TILE: tl.constexpr,
    GRID: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    CODE_SHIFT: tl.constexpr,
    PACK_PERIOD: tl.constexpr,
):
    """One read and one write. A pointer that is None removes its part when this is compiled."""
    # The end of x was written last, so it is still in cache; and the next reader starts at the top.
    at = locate(shape, TILE, True)
    x = load_tile(x_ptr, at)
    if seen_ptr is not None:
        below, above = _ends(x, at)
        _raise(seen_ptr, below)
        _raise(seen_ptr + 1, above)
    if below_ptr is not None:
        below = load_per_block(below_ptr, at.index, at)
        above = load_per_block(above_ptr, at.index, at)
    elif seen_ptr is None:  # the padding is 0, which every scale covers anyway
        if GRID.zero_point or GRID.signed_scale:
            below, above = greatest(-x, 1), greatest(x, 1)
        else:
            below = greatest(tl.abs(x), 1)
            above = below

    if scale_ptr is None:
        scale, zero_point = scale_from_range(-below, above, global_scale_ptr, GRID)
        divisor = scale
    else:
        index = at.index * 0 if ONE_SCALE else at.index
        scale = load_scale(scale_ptr, base_ptr, global_scale_ptr, index, at, GRID)
        divisor = scale
        if GRID.anchored and base_ptr is not None:
            divisor = load_scale(base_ptr, None, global_scale_ptr, index, at, GRID)
        zero_point = load_per_block(zero_point_ptr, index, at)
    if offset_ptr is not None:
        offset = load_per_block(offset_ptr, at.index, at)
        x -= offset
    rounded = round_to_grid(in_steps(x, divisor), GRID)
    points = clamp(rounded, zero_point, GRID)
    if mask_ptr is not None:
        store_bits(mask_ptr, (points == rounded).to(tl.int32), shape, at, 1, 8)

    if scale_out_ptr is None:
        values = points * scale
        if offset_ptr is not None:
            values += offset
        store_as(out_ptr + at.start + at.offsets, values, at.inside)
    else:
        tl.store(scale_out_ptr + at.index, tl.where(above == above, scale, above), mask=at.present)
        zero_point += CODE_SHIFT * 1.0
        codes = to_codes(points + zero_point, GRID)
        if zero_point_out_ptr is not None:
            stored = zero_point - CODE_SHIFT if PACK_PERIOD else zero_point
            tl.store(zero_point_out_ptr + at.index, stored, mask=at.present)
        if sums_ptr is not None:
            tl.store(sums_ptr + at.index, tl.sum(codes, 1, keep_dims=True), mask=at.present)
        if PACK_PERIOD:
            store_bits(out_ptr, codes & ((1 << GRID.bits) - 1), shape, at, GRID.bits, PACK_PERIOD)
        else:
            stored_codes = codes.to(out_ptr.dtype.element_ty)
            tl.store(out_ptr + at.start + at.offsets, stored_codes, mask=at.inside)


@triton.jit
def dequantize_kernel(
    codes_ptr, out_ptr, scale_ptr, zero_point_ptr, shape, TILE: tl.constexpr, GRID: tl.constexpr
):
    at = locate(shape, TILE)
    points = from_codes(tl.load(codes_ptr + at.start + at.offsets, mask=at.inside, other=0), GRID)
    if zero_point_ptr is not None:
        points -= load_per_block(zero_point_ptr, at.index, at)
    values = points * load_per_block(scale_ptr, at.index, at)
    store_as(out_ptr + at.start + at.offsets, values, at.inside)


def _find_ends(x: Tensor, format: Format) -> Tensor:
    """(-min, max) of each block: [2, blocks]."""
    tiles = tiling(Layout.of(x, format), TILE)
    ends = tiles.new_partials(new_scales(x, format), 2)
    tiles.launch(range_kernel, x, ends, ends.numel() // 2)
    return ends[:, 0] if tiles.holds_blocks else ends.amax(1)


def block_range(x: Tensor, format: Format, low: Tensor, high: Tensor) -> None:
    below, above = _find_ends(x, format)
    torch.neg(below, out=low.view(-1))
    high.view(-1).copy_(above)


def _quantize(
    x: Tensor,
    format: Format,
    tiles: Tiling,
    out: Tensor,
    scales: tuple[Tensor | None, ...],
    records: tuple[Tensor | None, Tensor | None] = (None, None),
    row_outputs: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    *,
    shift: int = 0,
    period: int = 0,
) -> None:
    scale = scales[0]
    needs_range = scale is None or row_outputs[0] is not None
    ends: Any = _find_ends(x, format) if needs_range and not tiles.holds_blocks else (None, None)
    tiles.launch(
        quantize_kernel,
        *(x, out, *scales, *ends, *records, *row_outputs),
        GRID=grid_of(format),
        ONE_SCALE=scale is not None and scale.numel() == 1,
        CODE_SHIFT=shift,
        PACK_PERIOD=period,
    )


def snap(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    base: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    offset: Tensor | None,
    seen: Tensor | None,
    out: Tensor,
    mask: Tensor | None,
) -> None:
    layout = Layout.of(x, format)
    tiles = tiling(layout) if scale is None else tiling(layout, TILE)
    _quantize(x, format, tiles, out, (scale, base, zero_point, global_scale, offset), (seen, mask))


def encode(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    codes: Tensor,
    scale_out: Tensor,
    zero_point_out: Tensor | None,
    **packing: int,
) -> None:
    scales = scale, None, zero_point, global_scale, None
    outputs = scale_out, zero_point_out, None
    tiles = tiling(Layout.of(x, format))
    _quantize(x, format, tiles, codes, scales, (None, None), outputs, **packing)


def encode_packed(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    packed: Tensor,
    scale_out: Tensor,
    zero_point_out: Tensor | None,
) -> None:
    layout, period = Layout.of(x, format), 8 // math.gcd(format.bits, 8)
    inputs, outputs = (x, format, scale, zero_point, global_scale), (scale_out, zero_point_out)
    if not layout.across and (layout.length % period == 0 or layout.length == x.numel()):
        encode(*inputs, packed, *outputs, shift=code_bias(format), period=period)
        return
    # Where blocks meet inside a byte, two programs would write it.
    codes = bytes_of_floats(torch.empty_like(x, dtype=code_dtype(format)))
    encode(*inputs, codes, *outputs)
    packed.copy_(pack(codes, format))


def encode_rows(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    base: Tensor | None,
    zero_point: Tensor | None,
    seen: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    sums: Tensor | None,
    mask: Tensor | None,
) -> None:
    tiles = tiling(Layout(1, x.shape[0], x.shape[1]), 2 * x.shape[1] + 8)
    given, outputs = (scale, base, zero_point, None, None), (scales, zero_points, sums)
    _quantize(x, format, tiles, codes, given, (seen, mask), outputs, shift=int8_shift(format))


def decode(
    codes: Tensor, format: Format, scale: Tensor, zero_point: Tensor | None, out: Tensor
) -> None:
    tiles = tiling(Layout.of(codes, format), TILE)
    tiles.launch(dequantize_kernel, codes, out, scale, zero_point, GRID=grid_of(format))
