"""A linear layer whose operands fit int8: multiplied on integers, and saved as integers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatforge.kernels.backend import uses_triton
from qatforge.kernels.blocks import dense_scales
from qatforge.kernels.codes import Quantized, decode, dequantize
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.gradients import scale_backward, snapshot
from qatforge.kernels.integer_ops import (
    CPU_HAS_VNNI,
    encode_rows,
    int8_shift,
    masked_product,
    scaled_product,
    sum_rows,
)
from qatforge.kernels.masks import new_mask
from qatforge.kernels.scales import find_range, scale_from_range
from qatforge.schemes import Format

LONGEST_ROW = 2**15
"""A row stays in registers while it is quantized, and its products cannot overflow int32."""

_ROWS = Format(granularity="token")


@dataclass(frozen=True)
class Operand:
    """How one side of the product is quantized: the arguments of `fake_quantize`."""

    format: Format
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    clip_gradient: bool = True
    scale_gradient: float = 1.0
    seen: Tensor | None = None
    base: Tensor | None = None


def fits_int8(x_format: Format, weight_format: Format) -> bool:
    """Whether the scales factor out of a product of int8 codes. The weight is [out, in]."""
    weight = weight_format
    by_row = weight.granularity == "channel" and weight.axis in (0, -2)
    return (
        all(f.grid == "int" and f.bits <= 8 and f.scale_type != "e4m3" for f in (x_format, weight))
        and x_format.granularity in ("tensor", "token")
        and (by_row or weight.granularity in ("tensor", "token"))
        and not weight.zero_point
        and weight.span != "unsigned"
    )


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether this device has an integer product that beats the float one."""
    return uses_triton(x, "scaled_product") or (x.is_cpu and CPU_HAS_VNNI)


def product_dtype(x: Tensor) -> torch.dtype:
    """The precision that `F.linear` would compute in."""
    device = x.device.type
    autocast = not x.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


class _Rows(NamedTuple):
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    sums: Tensor | None
    mask: Tensor | None


class _Side(NamedTuple):
    """What autograd needs to know of an operand besides its tensors."""

    format: Format
    clip: bool
    learned: bool
    factor: float

    @classmethod
    def of(cls, x: Tensor, operand: Operand) -> "_Side":
        scale, training = operand.scale, torch.is_grad_enabled()
        clip = training and scale is not None and operand.clip_gradient and x.requires_grad
        learned = training and scale is not None and scale.requires_grad
        return cls(operand.format, clip, learned, operand.scale_gradient)

    def masks(self, x: Tensor) -> bool:
        """Whether one bit a value is enough for the backward, with each row on whole bytes."""
        return self.clip and not self.learned and x.shape[1] % 8 == 0

    def kept(self, x: Tensor, scale: Any, base: Any, zero_point: Any) -> tuple[Tensor | None, ...]:
        if self.masks(x) or not (self.clip or self.learned):
            return None, None, None, None
        return x, snapshot(scale), base, snapshot(zero_point)

    def backward(
        self, a: Tensor, b: Tensor, dtype: torch.dtype, mask: Tensor | None, *kept: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of an operand and its scale, given `a @ b` for its quantized value."""
        x, scale, base, zero_point = kept
        grad = a.new_empty(a.shape[0], b.shape[1], dtype=dtype if x is None else a.dtype)
        masked_product(a, b, mask, grad)
        if x is None:
            return grad, None
        scales = scale, base, zero_point, None, None
        return scale_backward(
            grad, x, self.format, *scales, clip=self.clip, learned=self.learned, factor=self.factor
        )[:2]


def _as_int8(
    x: Tensor, side: _Side, scale: Any, base: Any, zero_point: Any, seen: Any, with_sums: bool
) -> _Rows:
    format = side.format
    if scale is None and format.granularity == "tensor":
        scale, zero_point = scale_from_range(*find_range(x, format), format)
    has_zero_point = format.zero_point if scale is None else zero_point is not None
    scales = x.new_empty(x.shape[0], 1, dtype=torch.float32)
    rows = _Rows(
        torch.empty_like(x, dtype=torch.int8),
        scales,
        torch.empty_like(scales) if has_zero_point or int8_shift(format) else None,
        torch.empty_like(scales, dtype=torch.int32) if with_sums else None,
        new_mask(x) if side.masks(x) else None,
    )
    encode_rows(x, format, scale, base, zero_point, seen, *rows)
    return rows


def _values(codes: Tensor, scales: Tensor, zero_points: Tensor | None, like: Tensor) -> Tensor:
    out = torch.empty_like(codes, dtype=like.dtype)
    decode(codes, _ROWS, scales, zero_points, out)
    return out


class _IntegerLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x_scale: Tensor | None,
        weight: Tensor,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        x_base: Tensor | None,
        weight_base: Tensor | None,
        x_zero_point: Tensor | None,
        x_seen: Tensor | None,
        weight_seen: Tensor | None,
        x_side: _Side,
        weight_side: _Side,
        dtype: torch.dtype,
    ) -> Tensor:
        matrix = x.view(-1, x.shape[-1])
        rows = _as_int8(matrix, x_side, x_scale, x_base, x_zero_point, x_seen, False)
        shifted = rows.zero_points is not None
        columns = _as_int8(
            weight, weight_side, weight_scale, weight_base, None, weight_seen, shifted
        )
        out = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
        scaled_product(*rows[:3], columns.codes, columns.scales, columns.sums, bias, out)
        ctx.sides, ctx.dtypes, ctx.shape = (x_side, weight_side), (x.dtype, weight.dtype), x.shape
        ctx.trains_bias = bias is not None and bias.requires_grad
        # Each operand's codes serve the other's gradient alone.
        for_weight = weight.requires_grad or weight_side.learned
        for_x = x.requires_grad or x_side.learned
        ctx.save_for_backward(
            *(rows[:3] if for_weight else (None, None, None)),
            *(columns[:2] if for_x else (None, None)),
            rows.mask,
            *x_side.kept(matrix, x_scale, x_base, x_zero_point),
            columns.mask,
            *weight_side.kept(weight, weight_scale, weight_base, None),
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, zero_points, weight_codes, weight_scales, *kept = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1]).contiguous()
        grad_x = grad_x_scale = grad_weight = grad_weight_scale = grad_bias = None
        if weight_codes is not None:
            weight = _values(weight_codes, weight_scales, None, grad)
            grad_x, grad_x_scale = ctx.sides[0].backward(grad, weight, ctx.dtypes[0], *kept[:5])
            grad_x = grad_x.view(ctx.shape)
        if codes is not None:
            x = _values(codes, scales, zero_points, grad)
            grads = ctx.sides[1].backward(grad.T, x, ctx.dtypes[1], *kept[5:])
            grad_weight, grad_weight_scale = grads
        if ctx.trains_bias:
            grad_bias = grad.new_empty(grad.shape[1], dtype=torch.float32)
            sum_rows(grad, grad_bias)
        grads = grad_x, grad_x_scale, grad_weight, grad_weight_scale, grad_bias
        return *grads, *[None] * 8


def _simulated(x: Tensor, operand: Operand, dtype: torch.dtype) -> Tensor:
    return fake_quantize(
        x,
        operand.format,
        operand.scale,
        operand.zero_point,
        base=operand.base,
        clip_gradient=operand.clip_gradient,
        scale_gradient=operand.scale_gradient,
        seen=operand.seen,
        out_dtype=dtype,
    )


def _uses_int8_product(x: Tensor, weight: Tensor, operand: Operand, weight_format: Format) -> bool:
    """Training and inference share this predicate, since the two paths round differently."""
    scale_for_each_token = operand.scale is not None and operand.format.granularity == "token"
    return (
        pays(x, weight)
        and fits_int8(operand.format, weight_format)
        and not scale_for_each_token
        and x.numel() > 0
        and weight.numel() > 0
        and x.shape[-1] <= LONGEST_ROW
    )


def integer_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_operand: Operand, weight_operand: Operand
) -> Tensor:
    """`F.linear` of the fake-quantized operands, with all its gradients."""
    dtype = product_dtype(x)
    if not _uses_int8_product(x, weight, x_operand, weight_operand.format):
        operands = _simulated(x, x_operand, dtype), _simulated(weight, weight_operand, dtype)
        return F.linear(*operands, bias)
    _check_shapes(x, weight, bias)
    y: Tensor = _IntegerLinear.apply(
        x.contiguous(),
        dense_scales(x_operand.scale, x, x_operand.format),
        weight.contiguous(),
        dense_scales(weight_operand.scale, weight, weight_operand.format),
        None if bias is None else bias.contiguous(),
        dense_scales(x_operand.base, x, x_operand.format),
        dense_scales(weight_operand.base, weight, weight_operand.format),
        dense_scales(x_operand.zero_point, x, x_operand.format),
        x_operand.seen,
        weight_operand.seen,
        _Side.of(x, x_operand),
        _Side.of(weight, weight_operand),
        dtype,
    )
    return y


@torch.no_grad()
def frozen_linear(x: Tensor, x_operand: Operand, weight: Quantized, bias: Tensor | None) -> Tensor:
    """The same product for inference, on a weight that is already codes."""
    dtype, codes = product_dtype(x), weight.codes.contiguous()
    if not _uses_int8_product(x, codes, x_operand, weight.format):
        return F.linear(_simulated(x, x_operand, dtype), dequantize(weight, dtype), bias)
    _check_shapes(x, codes, bias)
    format = x_operand.format
    given = x_operand.scale, x_operand.base, x_operand.zero_point
    scale, base, zero_point = (dense_scales(each, x, format) for each in given)
    matrix = x.reshape(-1, x.shape[-1]).contiguous()
    rows = _as_int8(matrix, _Side.of(x, x_operand), scale, base, zero_point, x_operand.seen, False)
    sums = None if rows.zero_points is None else codes.sum(1, keepdim=True, dtype=torch.int32)
    weight_scales = weight.scale.float().expand(len(codes), 1).contiguous()
    out = x.new_empty((*x.shape[:-1], len(codes)), dtype=dtype)
    scaled_product(*rows[:3], codes, weight_scales, sums, bias, out)
    return out


def _check_shapes(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """A kernel would read past the end of a tensor that is too short."""
    if x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(
            f"An input of shape {tuple(x.shape)} does not fit a weight of shape "
            f"{tuple(weight.shape)} and its bias."
        )
