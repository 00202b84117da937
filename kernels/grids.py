"""Rounding onto a grid of integers or small floats. Functions that end in _ work in place."""

import torch
from torch import Tensor

from qatforge.schemes import Format

EXPONENT_MASK = 0x7F800000
FLOAT_GRIDS = {"e4m3": (3, -6, 8), "e2m1": (1, 0, 2)}
"""Mantissa bits, and the lowest and highest exponent."""

BELOW_HALF = 0.5 - 2.0**-25
"""Adding 0.5 itself would carry the float just below a half up to 1."""


def round_(values: Tensor, format: Format) -> Tensor:
    """The nearest point of the grid, which goes on past its ends so that clipping shows."""
    if format.grid == "int":
        return _round_to_integer_(values, format)
    mantissa_bits, lowest, highest = FLOAT_GRIDS[format.grid]
    power_of_two = (values.view(torch.int32) & EXPONENT_MASK).view(torch.float32)
    step = power_of_two.clamp_(2.0**lowest, 2.0**highest).mul_(2.0**-mantissa_bits)
    return _round_to_integer_(values.div_(step), format).mul_(step)


def _round_to_integer_(values: Tensor, format: Format) -> Tensor:
    if format.ties == "even":
        return values.round_()
    return values.add_(values.sign(), alpha=BELOW_HALF).trunc_()


def clamp(
    points: Tensor, format: Format, zero_point: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """The nearest value that a code reaches, counted in steps from the zero point."""
    if zero_point is None:
        return torch.clamp(points, format.lowest, format.highest, out=out)
    # On a CPU these two passes are five times as fast as one clamp with tensors for bounds.
    above = torch.maximum(points, format.lowest - zero_point, out=out)
    return torch.minimum(above, format.highest - zero_point, out=above)


def code_dtype(format: Format) -> torch.dtype:
    """The smallest type that holds the codes. FP4 codes are nibbles, one in each byte."""
    if format.grid != "int":
        return torch.float8_e4m3fn if format.grid == "e4m3" else torch.uint8
    if format.bits <= 8:
        return torch.uint8 if format.span == "unsigned" else torch.int8
    return torch.int16 if format.highest < 2**15 else torch.int32


def code_bias(format: Format) -> int:
    """What is added to a code to pack it without a sign."""
    return 1 << (format.bits - 1) if format.grid == "int" and format.span != "unsigned" else 0


def to_codes(points: Tensor, format: Format) -> Tensor:
    """Grid points as stored codes. NaN becomes 0, so the caller must keep it in the scale."""
    points = points.nan_to_num(0.0)
    if format.grid == "int":
        return points.to(code_dtype(format))
    if format.grid == "e4m3":
        return points.add_(0.0).to(code_dtype(format))  # adding 0 clears the sign of -0
    size = points.abs()
    index = torch.minimum(torch.minimum(size * 2, size + 2), size * 0.5 + 4)
    return (index + (points < 0) * 8).to(torch.uint8)


def from_codes(codes: Tensor, format: Format) -> Tensor:
    """Stored codes as fp32 grid points."""
    if format.grid != "e2m1":
        return (codes if format.grid == "int" else codes.view(code_dtype(format))).float()
    index = (codes & 7).float()
    size = torch.maximum(torch.maximum(index * 0.5, index - 2), index * 2 - 8)
    return torch.where(codes > 7, -size, size)
