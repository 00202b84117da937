"""A tensor as the codes and scales that a file stores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qatforge.kernels.blocks import Layout, dense_scales, new_scales, pieces
from qatforge.kernels.gradients import in_steps
from qatforge.kernels.grids import code_dtype, from_codes, round_, to_codes
from qatforge.kernels.operators import operator
from qatforge.kernels.scales import block_scales, find_range, own_global_scale
from qatforge.schemes import Format


@dataclass(frozen=True)
class Quantized:
    """`(codes - zero_point) * scale`. An e4m3 scale is already divided by `global_scale`."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None
    format: Format


@operator("quantize", "codes", "scale_out", "zero_point_out")
def encode(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    codes: Tensor,
    scale_out: Tensor,
    zero_point_out: Tensor | None,
) -> None:
    """Write the codes, and the scales as stored. No code means NaN, so a block's scale does."""
    layout = Layout.of(x, format)
    steps, zeros = block_scales(x, format, scale, zero_point, global_scale)
    scale_out.copy_(steps)
    if scale is not None:
        scale_out.masked_fill_(find_range(x, format)[1].isnan(), torch.nan)
    if zero_point_out is not None and zeros is not None:
        zero_point_out.copy_(zeros)
    stored = codes.view(code_dtype(format))
    parts = pieces(*map(layout.view, (x, stored)), *map(layout.per_block, (steps, zeros)))
    for piece, result, step, zero in parts:
        points = round_(in_steps(piece, step), format)
        if zero is not None:
            points += zero
        result.copy_(to_codes(points.clamp_(format.lowest, format.highest), format))


@operator("quantize", "out")
def decode(
    codes: Tensor, format: Format, scale: Tensor, zero_point: Tensor | None, out: Tensor
) -> None:
    layout = Layout.of(codes, format)
    parts = pieces(*map(layout.view, (codes, out)), *map(layout.per_block, (scale, zero_point)))
    for piece, result, step, zero in parts:
        points = from_codes(piece, format)
        result.copy_((points if zero is None else points.sub_(zero)).mul_(step))


def encode_arguments(
    x: Tensor,
    format: Format,
    scale: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    codes: Tensor,
) -> tuple[tuple[Tensor, Format, Tensor | None, Tensor | None, Tensor | None], Quantized]:
    """The inputs of `encode` as it needs them, and the result that it will fill."""
    x = x.detach().contiguous()
    global_scale = own_global_scale(x, format, global_scale)
    has_zero_point = format.zero_point if scale is None else zero_point is not None
    scale, zero_point = (
        None if t is None else dense_scales(t.detach(), x, format) for t in (scale, zero_point)
    )
    scales = new_scales(x, format)
    zero_points = torch.empty_like(scales) if has_zero_point else None
    if x.numel() == 0:
        scales.fill_(1)
        zero_points = torch.zeros_like(scales) if has_zero_point else None
    result = Quantized(codes, scales, zero_points, global_scale, format)
    return (x, format, scale, zero_point, global_scale), result


def quantize(
    x: Tensor,
    format: Format,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    global_scale: Tensor | None = None,
) -> Quantized:
    """The codes behind `fake_quantize`, in the shape of `x`."""
    codes = x.new_empty(x.shape, dtype=code_dtype(format))
    inputs, result = encode_arguments(x, format, scale, zero_point, global_scale, codes)
    encode(*inputs, bytes_of_floats(codes), result.scale, result.zero_point)
    return result


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of the codes, equal to what `fake_quantize` gives."""
    codes, format = quantized.codes.contiguous(), quantized.format
    scale = dense_scales(quantized.scale, codes, format)
    assert scale is not None
    out = torch.empty_like(codes, dtype=dtype)
    zero_point = dense_scales(quantized.zero_point, codes, format)
    decode(bytes_of_floats(codes), format, scale, zero_point, out)
    return out


def bytes_of_floats(codes: Tensor) -> Tensor:
    """GPUs before Hopper have no FP8 type, so the operators take its bytes."""
    return codes.view(torch.uint8) if codes.dtype == torch.float8_e4m3fn else codes
