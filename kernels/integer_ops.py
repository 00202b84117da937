"""The operators behind the integer forward: rows to int8, their product, and its backward."""

import torch
from torch import Tensor

from qatforge.kernels.blocks import pieces
from qatforge.kernels.gradients import in_steps
from qatforge.kernels.grids import round_
from qatforge.kernels.masks import mask_gradient, new_flags, store_flags
from qatforge.kernels.operators import operator
from qatforge.kernels.scales import (
    anchor_of,
    record_range_,
    round_scale,
    scale_from_range,
    times_base,
)
from qatforge.schemes import Format

CPU_HAS_VNNI = torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
"""Without VNNI, `torch._int_mm` is a scalar loop, about 50 times slower than fp32."""
_PRODUCT_PIECE = 2**20
"""Outputs of one CPU product: enough rows to repay repacking the weight, and still in cache."""


def int8_shift(format: Format) -> int:
    """What moves this format's codes, and their zero point, into int8."""
    return -128 if format.highest > 127 else 0


@operator("quantize", "seen", "codes", "scales", "zero_points", "sums", "mask")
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
    """A matrix as int8, with a scale, a zero point and a sum of codes for each row, [rows, 1].

    A given scale is one for all rows, or one for each. A row that holds a NaN gets a NaN scale.
    """
    shift, flags = int8_shift(format), new_flags(mask)
    ends = format.lowest + shift, format.highest + shift
    if scale is not None:
        scale = round_scale(times_base(scale, base), format).view(-1, 1)
        zero_point = None if zero_point is None else zero_point.view(-1, 1)
    inside_rows = None if flags is None else flags[: x.numel()].view(x.shape)
    anchors = anchor_of(None if base is None else base.view(-1, 1), format, None)
    parts = pieces(x, codes, inside_rows, scale, anchors, zero_point, scales, zero_points, sums)
    for piece, result, inside, step, anchor, zero, row_scale, row_zero, row_sum in parts:
        piece = piece.float()
        high = piece.amax(1, keepdim=True)
        if seen is not None:
            record_range_(seen, piece, high)
        if step is None:
            step, zero = scale_from_range(piece.amin(1, keepdim=True), high, format)
        torch.where(high.isnan(), high, step, out=row_scale)
        rounded = round_(in_steps(piece, step if anchor is None else anchor), format)
        if row_zero is not None:
            rounded += row_zero.fill_(shift) if zero is None else row_zero.copy_(zero + shift)
        points = torch.clamp(rounded, *ends, out=rounded if inside is None else None)
        if inside is not None:
            inside.copy_(rounded.eq_(points))
        if row_sum is not None:
            row_sum.copy_(points.sum(1, keepdim=True))
        result.copy_(points)
    store_flags(flags, mask)


@operator("matmul", "out")
def scaled_product(
    x: Tensor,
    x_scales: Tensor,
    x_zero_points: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    weight_sums: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`(x - x_zero_points) @ weight.T` exactly, times both scales, plus the bias."""
    out = out.view(len(x), -1)
    rows = max(_PRODUCT_PIECE // len(weight), 256)
    for start in range(0, len(x), rows):
        part = slice(start, start + rows)
        zeros = None if x_zero_points is None else x_zero_points[part].int()
        whole = _int8_product(x[part], weight)
        for totals, result, scale, zero in pieces(whole, out[part], x_scales[part], zeros):
            if zero is not None and weight_sums is not None:
                totals.addcmul_(zero, weight_sums.T, value=-1)
            values = totals.float().mul_(scale).mul_(weight_scales.T)
            result.copy_(values if bias is None else values.add_(bias))


def _int8_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu and CPU_HAS_VNNI and min(*x.shape, len(weight)) > 1:
        return torch._int_mm(x, weight.T)
    # `_int_mm` rejects most shapes on a GPU. float64 holds these sums exactly.
    return (x.double() @ weight.double().T).int()


@operator("matmul", "out")
def masked_product(a: Tensor, b: Tensor, mask: Tensor | None, out: Tensor) -> None:
    """`a @ b`, zero where `mask` is, in the precision of `out`."""
    same = a.dtype == out.dtype
    product = torch.mm(a, b, out=out) if same else a @ b
    if mask is not None:
        mask_gradient(product, mask, out)
    elif not same:
        out.copy_(product)


@operator("gradients", "sums")
def sum_rows(x: Tensor, sums: Tensor) -> None:
    """A bias's gradient."""
    sums.copy_(x.sum(0))
