"""A format's arithmetic for the kernels: bit for bit that of `grids` and `scales`."""
# mypy: disable-error-code="no-untyped-def"

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from qatforge.kernels import grids, scales
from qatforge.kernels.anchors import Anchored
from qatforge.kernels.fused.launch import inline
from qatforge.schemes import Format

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""The interpreter lacks a true fma, rounding casts and NaN-keeping reductions."""

INFINITY = tl.constexpr(float("inf"))
_ROUNDER = tl.constexpr(1.5 * 2**23)
_PAST_ANY_CODE = tl.constexpr(2.0**21)
_BELOW_HALF = tl.constexpr(grids.BELOW_HALF)
_EXPONENT_MASK = tl.constexpr(grids.EXPONENT_MASK)
_POW2_CARRY = tl.constexpr(scales.POW2_CARRY)
_MIN_E4M3, _MAX_E4M3 = tl.constexpr(scales.MIN_E4M3), tl.constexpr(scales.MAX_E4M3)


@dataclass(frozen=True)
class Grid:
    """The constants of a format. Kernels are compiled for these, whatever the granularity."""

    bits: int
    lowest: float
    highest: float
    mantissa_bits: int
    """0 for integers."""
    least_exponent: int
    greatest_exponent: int
    ties_away: bool
    zero_point: bool
    signed_scale: bool
    scale_type: str
    least_scale: float
    divisor: float
    anchored: bool


@cache
def grid_of(format: Format) -> Grid:
    mantissa_bits, least, greatest = grids.FLOAT_GRIDS.get(format.grid, (0, 0, 0))
    return Grid(
        format.bits,
        float(format.lowest),
        float(format.highest),
        mantissa_bits,
        least,
        greatest,
        format.ties == "away",
        format.zero_point,
        format.signed_scale,
        format.scale_type,
        scales.least_scale(format),
        scales.scale_divisor(format),
        isinstance(format, Anchored),
    )


@inline
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@inline
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@inline
def greatest(x, AXIS: tl.constexpr):
    """`tl.max` would hide a NaN."""
    if INTERPRETED:
        nans = tl.sum(tl.where(x == x, 0.0, x), AXIS, keep_dims=True)
        return tl.max(tl.where(x == x, x, 0.0), AXIS, keep_dims=True) + nans
    else:
        return tl.reduce(x, AXIS, maximum, keep_dims=True)


@inline
def _fma(a, b, c):
    if INTERPRETED:
        # What the sum in doubles lost must still break a tie when it is rounded again.
        product, addend = a.to(tl.float64) * b.to(tl.float64), c.to(tl.float64)
        total = product + addend
        lost = (product - (total - addend)) * total
        nudge = tl.where(lost > 0, 2.0**-52, tl.where(lost < 0, -(2.0**-52), 0.0))
        return (total * (nudge.to(tl.float64) + 1.0)).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@inline
def in_steps(x, scale):
    """`x / scale`, correctly rounded, in 4 instructions a value where `tl.div_rn` takes 11.

    A block shares one exact reciprocal, and the remainder corrects each quotient (Markstein's
    method). The clamp keeps an infinite `x` from becoming NaN.
    """
    reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    quotient = tl.clamp(x * reciprocal, -_PAST_ANY_CODE, _PAST_ANY_CODE)
    return _fma(_fma(quotient, -1.0 * scale, x), reciprocal, quotient)


@inline
def _round_to_integer(x, AWAY: tl.constexpr):
    if AWAY:
        size = tl.floor(tl.abs(x) + _BELOW_HALF)
        return tl.where(x < 0, -size, size)
    else:
        return (x + _ROUNDER) - _ROUNDER


@inline
def _round_to_float(
    x, BITS: tl.constexpr, LEAST: tl.constexpr, GREATEST: tl.constexpr, AWAY: tl.constexpr
):
    exponent = x.to(tl.int32, bitcast=True) & _EXPONENT_MASK
    exponent = tl.minimum(tl.maximum(exponent, (127 + LEAST) << 23), (127 + GREATEST) << 23)
    step = (exponent - (BITS << 23)).to(tl.float32, bitcast=True)
    per_step = ((254 << 23) - (exponent - (BITS << 23))).to(tl.float32, bitcast=True)
    return _round_to_integer(x * per_step, AWAY) * step


@inline
def round_to_grid(steps, GRID: tl.constexpr):
    if GRID.mantissa_bits == 0:
        return _round_to_integer(steps, GRID.ties_away)
    else:
        return _round_to_float(
            steps, GRID.mantissa_bits, GRID.least_exponent, GRID.greatest_exponent, GRID.ties_away
        )


@inline
def clamp(points, zero_point, GRID: tl.constexpr):
    return minimum(maximum(points, GRID.lowest - zero_point), GRID.highest - zero_point)


@inline
def cast(x, DTYPE: tl.constexpr):
    """From fp32, to nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@inline
def store_as(pointers, x, mask):
    tl.store(pointers, cast(x, pointers.dtype.element_ty), mask=mask)


@inline
def round_scale(scale, global_scale_ptr, GRID: tl.constexpr):
    size = maximum(tl.abs(scale) if GRID.signed_scale else scale, GRID.least_scale)
    if GRID.scale_type == "fp16":
        size = size.to(tl.float16).to(tl.float32)
    elif GRID.scale_type == "bf16":
        size = cast(size, tl.bfloat16).to(tl.float32)
    elif GRID.scale_type == "pow2":
        bits = (size.to(tl.int32, bitcast=True) + _POW2_CARRY) & _EXPONENT_MASK
        size = tl.where(size == size, bits.to(tl.float32, bitcast=True), size)
    elif GRID.scale_type == "e4m3":
        global_scale = tl.load(global_scale_ptr)
        size = minimum(maximum(size * global_scale, _MIN_E4M3), _MAX_E4M3)
        size = tl.div_rn(_round_to_float(size, 3, -6, 8, False), global_scale)
    return tl.where(scale < 0, -size, size) if GRID.signed_scale else size


@inline
def scale_from_range(low, high, global_scale_ptr, GRID: tl.constexpr):
    if GRID.zero_point:
        extent = maximum(high, 0.0) - minimum(low, 0.0)
    elif GRID.signed_scale:
        extent = tl.where(high > -low, high, low)
    else:
        extent = maximum(-low, high)
    scale = round_scale(tl.div_rn(extent, GRID.divisor), global_scale_ptr, GRID)
    zero_point = tl.zeros_like(scale)
    if GRID.zero_point:
        below = _round_to_integer(tl.div_rn(minimum(low, 0.0), scale), False)
        zero_point = clamp(GRID.lowest - below, 0.0, GRID)
    return scale, zero_point


@inline
def to_codes(points, GRID: tl.constexpr):
    """Grid points as int32 codes. NaN gives an arbitrary code."""
    if GRID.mantissa_bits == 0:
        # The low bits of the rounding sum are the integer, and a conversion is four times slower.
        return (points + _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000
    else:
        # Scaled so that the exponents' biases agree, a small float is the top of an fp16.
        half = (tl.abs(points) * 2.0 ** (-14 - GRID.least_exponent)).to(tl.float16)
        size = half.to(tl.int16, bitcast=True).to(tl.int32) >> (10 - GRID.mantissa_bits)
        sign: tl.constexpr = 1 << (GRID.bits - 1)
        return (size & (sign - 1)) | tl.where(points < 0, sign, 0)


@inline
def from_codes(codes, GRID: tl.constexpr):
    codes = codes.to(tl.int32)
    if GRID.mantissa_bits == 0:
        return (codes + 0x4B400000).to(tl.float32, bitcast=True) - _ROUNDER
    else:
        sign: tl.constexpr = 1 << (GRID.bits - 1)
        half = ((codes & (sign - 1)) << (10 - GRID.mantissa_bits)).to(tl.int16)
        size = half.to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (14 + GRID.least_exponent)
        return tl.where(codes >= sign, -size, size)
