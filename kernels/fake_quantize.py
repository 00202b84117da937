"""Quantize and dequantize in one pass, with straight-through, clipped and learned gradients."""

from typing import Any

import torch
from torch import Tensor

from qatforge.kernels.blocks import Layout, dense, dense_scales, pieces
from qatforge.kernels.gradients import in_steps, laid_out_like, scale_backward, snapshot
from qatforge.kernels.grids import clamp, round_
from qatforge.kernels.masks import mask_gradient, new_flags, new_mask, store_flags
from qatforge.kernels.operators import operator
from qatforge.kernels.scales import (
    anchor_of,
    block_scales,
    own_global_scale,
    record_range_,
    times_base,
)
from qatforge.schemes import Format


@operator("quantize", "seen", "out", "mask")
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
    """Write the grid's value for each of `x`, and in `mask` a 1 where it did not clip."""
    layout, flags = Layout.of(x, format), new_flags(mask)
    scale = None if scale is None else times_base(scale, base)
    scales = *block_scales(x, format, scale, zero_point, global_scale), offset
    anchors = layout.per_block(anchor_of(base, format, global_scale))
    parts = pieces(*map(layout.view, (x, out, flags)), *map(layout.per_block, scales), anchors)
    for piece, result, inside, step, zero, shift, anchor in parts:
        piece = piece.float()
        if seen is not None:
            record_range_(seen, piece, piece)
        rounded = round_(in_steps(piece, step if anchor is None else anchor, shift), format)
        points = clamp(rounded, format, zero, rounded if inside is None else None)
        if inside is not None:
            inside.copy_(rounded.eq_(points))
        points *= step
        result.copy_(points if shift is None else points.add_(shift))
    store_flags(flags, mask)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        base: Tensor | None,
        zero_point: Tensor | None,
        global_scale: Tensor | None,
        seen: Tensor | None,
        format: Format,
        clip: bool,
        learned: bool,
        factor: float,
        dtype: torch.dtype,
    ) -> Tensor:
        # A tensor with several fixed scales is a weight, which costs nothing to keep.
        masked = clip and not learned and format.granularity == "tensor"
        out, mask = torch.empty_like(x, dtype=dtype), new_mask(x) if masked else None
        snap(x, format, scale, base, zero_point, global_scale, offset, seen, out, mask)
        ctx.format, ctx.dtype, ctx.strides, ctx.masked = format, x.dtype, x.stride(), masked
        ctx.clip, ctx.learned, ctx.factor = clip, learned, factor
        if masked:
            ctx.save_for_backward(mask)
        elif clip or learned:
            others = map(snapshot, (zero_point, global_scale, offset))
            ctx.save_for_backward(x, snapshot(scale), base, *others)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_scale, grad_offset = grad, None, None
        if ctx.masked:
            grad = laid_out_like(grad, ctx.strides)
            grad_x = torch.empty_like(grad, dtype=ctx.dtype)
            mask_gradient(grad, ctx.saved_tensors[0], grad_x)
        elif ctx.clip or ctx.learned:
            x, *scales = ctx.saved_tensors
            grad_x, grad_scale, grad_offset = scale_backward(
                grad, x, ctx.format, *scales, clip=ctx.clip, learned=ctx.learned, factor=ctx.factor
            )
        return grad_x, grad_scale, grad_offset, *[None] * 9


def fake_quantize(
    x: Tensor,
    format: Format,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    base: Tensor | None = None,
    global_scale: Tensor | None = None,
    clip_gradient: bool = True,
    scale_gradient: float = 1.0,
    offset: Tensor | None = None,
    seen: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The values that `x` takes in `format`.

    With no `scale`, each block's own range sets it and gradients pass straight through. With one,
    the gradient is zero where `x` clips, unless `clip_gradient` is off; a scale or an `offset` that
    requires a gradient gets LSQ's, times `scale_gradient`. With a `base`, the scale in effect is
    `base * |scale|`, and see `Anchored`. `seen` is raised to (-min x, max x).
    """
    if scale is None and (zero_point is not None or offset is not None):
        raise ValueError("A zero point or an offset belongs to a scale. Pass that too.")
    x, dtype = dense(x, format), out_dtype or x.dtype
    global_scale = own_global_scale(x, format, global_scale)
    given = scale, base, zero_point, offset
    scale, base, zero_point, offset = (dense_scales(each, x, format) for each in given)
    learned = any(t is not None and t.requires_grad for t in (scale, offset))
    if not (torch.is_grad_enabled() and (learned or x.requires_grad)):
        out = torch.empty_like(x, dtype=dtype)
        snap(x, format, scale, base, zero_point, global_scale, offset, seen, out, None)
        return out
    clip = clip_gradient and scale is not None and x.requires_grad
    tensors = x, scale, offset, base, zero_point, global_scale, seen
    result: Tensor = _FakeQuantize.apply(*tensors, format, clip, learned, scale_gradient, dtype)
    return result
