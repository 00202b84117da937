"""From a tensor's range to its scales and zero points, all in fp32."""

import torch
from torch import Tensor

from qatforge.kernels.anchors import Anchored
from qatforge.kernels.blocks import Layout, dense, new_scales, pieces
from qatforge.kernels.grids import EXPONENT_MASK
from qatforge.kernels.operators import operator
from qatforge.schemes import Format

MIN_SCALE = 2.0**-40
"""Keeps a block of zeros finite, and the product of two scales a normal number."""
MIN_E4M3, MAX_E4M3 = 2.0**-9, 448.0
POW2_CARRY = 0x800000 - 0x155555
"""Carries a mantissa of 7/6 or more into the exponent: MXFP4's rule, 1.75, divided by 6."""


def find_range(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The least and greatest value of each block. A NaN makes both NaN; no values give 0."""
    low, high = new_scales(x, format), new_scales(x, format)
    if x.numel() == 0:
        return low.zero_(), high.zero_()
    block_range(dense(x.detach(), format), format, low, high)
    return low, high


@operator("quantize", "low", "high")
def block_range(x: Tensor, format: Format, low: Tensor, high: Tensor) -> None:
    layout = Layout.of(x, format)
    ends = layout.per_block(low.fill_(torch.inf)), layout.per_block(high.fill_(-torch.inf))
    for piece, least, greatest in pieces(layout.view(x), *ends):
        piece = piece.float()
        torch.minimum(least, layout.reduce(torch.amin, piece), out=least)
        torch.maximum(greatest, layout.reduce(torch.amax, piece), out=greatest)


def least_scale(format: Format) -> float:
    return 2.0**-24 if format.scale_type == "fp16" else MIN_SCALE


def scale_divisor(format: Format) -> float:
    """The number of steps that a block's range is divided into."""
    if format.zero_point:
        return float(format.highest - format.lowest)
    if format.signed_scale:
        return float(format.lowest)
    return format.highest + (0.5 if format.grid == "int" and format.span == "full" else 0.0)


def _extent(low: Tensor, high: Tensor, format: Format) -> Tensor:
    """The part of a range that the scale must cover."""
    if format.zero_point:
        return high.clamp(min=0) - low.clamp(max=0)
    if format.signed_scale:
        return torch.where(high > -low, high, low)
    return torch.maximum(-low, high)


def scale_from_range(
    low: Tensor, high: Tensor, format: Format, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The scale, at its stored precision, and the zero point that cover low..high and 0."""
    low, high = low.float(), high.float()
    if format.scale_type == "e4m3" and global_scale is None:
        global_scale = global_scale_for(torch.maximum(-low, high).amax(), format.highest)
    # CUDA would divide by a Python number through its reciprocal.
    divisor = low.new_full((), scale_divisor(format))
    scale = round_scale(_extent(low, high, format) / divisor, format, global_scale)
    if not format.zero_point:
        return scale, None
    zero_point = format.lowest - (low.clamp(max=0) / scale).round()
    return scale, zero_point.clamp(format.lowest, format.highest)


def round_scale(scale: Tensor, format: Format, global_scale: Tensor | None = None) -> Tensor:
    """The nearest scale that the format can store. It is never 0, and has no gradient."""
    scale = scale.detach().float()
    size = scale.abs() if format.signed_scale else scale
    size = size.clamp(min=least_scale(format))
    match format.scale_type:
        case "fp16":
            size = size.half().float()
        case "bf16":
            size = size.bfloat16().float()
        case "pow2":
            bits = (size.view(torch.int32) + POW2_CARRY) & EXPONENT_MASK
            size = torch.where(size.isnan(), size, bits.view(torch.float32))
        case "e4m3":
            if global_scale is None:
                raise ValueError("An e4m3 scale is relative to a global scale. Pass one.")
            stored = (size * global_scale).clamp(MIN_E4M3, MAX_E4M3).to(torch.float8_e4m3fn)
            size = stored.float() / global_scale
    return torch.where(scale < 0, -size, size) if format.signed_scale else size


def global_scale_for(largest: Tensor, highest_code: int = 6) -> Tensor:
    """NVFP4's G, which gives the block that holds `largest` the largest e4m3 scale."""
    largest = largest.detach().float().clamp(min=MIN_SCALE)
    return largest.new_full((), MAX_E4M3 * highest_code) / largest


def own_global_scale(x: Tensor, format: Format, given: Tensor | None) -> Tensor | None:
    """The global scale that `x` is quantized with, if its format has one."""
    if format.scale_type != "e4m3":
        return None
    if given is not None:
        return given.detach()
    low, high = find_range(x, Format())
    return global_scale_for(torch.maximum(-low, high), format.highest)


def times_base(scale: Tensor, base: Tensor | None) -> Tensor:
    """A learned scale may be a gain on a fixed base. The kernels multiply, which saves launches."""
    return scale if base is None else base * scale.detach().abs()


def anchor_of(base: Tensor | None, format: Format, global_scale: Tensor | None) -> Tensor | None:
    """The scale that the codes are found under, where that is not the values' own."""
    anchored = base is not None and isinstance(format, Anchored)
    return round_scale(base, format, global_scale) if anchored else None  # type: ignore[arg-type]


def block_scales(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The scales that `x` is quantized with: the given ones as stored, or else its own."""
    if scale is None:
        return scale_from_range(*find_range(x, format), format, global_scale)
    return round_scale(scale, format, global_scale), zero_point


def record_range_(seen: Tensor, low: Tensor, high: Tensor) -> None:
    """Raise `seen` to (-least, greatest)."""
    torch.maximum(seen, torch.stack([-low.amin(), high.amax()]), out=seen)
