"""The backward of a quantizer whose scale was given: clipped, and for a learned scale LSQ's.

With v = (x - offset) / scale and `inside` true where v lies between the end codes:
grad_x = grad * inside, grad_scale = sum(grad * (code - v * inside)), and
grad_offset = sum(grad * (1 - inside)). A fixed scale tests v after rounding, as torch.ao does.
So does an anchored one, whose v is under the base alone, and grad_scale = sum(grad * code).
"""

import torch
from torch import Tensor

from qatforge.kernels.blocks import Layout, pieces
from qatforge.kernels.grids import clamp, round_
from qatforge.kernels.operators import operator
from qatforge.kernels.scales import anchor_of, round_scale, times_base
from qatforge.schemes import Format


def in_steps(piece: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """A new fp32 tensor: the piece in units of its scale."""
    piece = piece.float()
    return (piece if offset is None else piece - offset) / scale


@operator("gradients", "grad_x", "grad_scale", "grad_offset")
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
    grad_scale: Tensor | None,
    grad_offset: Tensor | None,
) -> None:
    layout = Layout.of(x, format)
    sums = [None if total is None else total.zero_() for total in (grad_scale, grad_offset)]
    divisor = anchor = anchor_of(base, format, global_scale)
    if anchor is None:
        divisor = round_scale(times_base(scale, base), format, global_scale)
    scales = divisor, zero_point, offset, *sums
    parts = pieces(*map(layout.view, (x, grad, grad_x)), *map(layout.per_block, scales))
    for piece, incoming, outgoing, step, zero, shift, scale_sum, offset_sum in parts:
        steps = in_steps(piece, step, shift)
        if scale_sum is None or anchor is not None:
            round_(steps, format)
        clamped = clamp(steps, format, zero)
        inside, incoming = steps.eq_(clamped), incoming.float()
        if offset_sum is not None:
            offset_sum += layout.reduce(torch.sum, (1 - inside).mul_(incoming))
        if outgoing is not None:
            torch.mul(inside, incoming, out=outgoing)
        if scale_sum is not None:
            if anchor is None:
                unclipped = inside.mul_(clamped)
                round_(clamped, format).sub_(unclipped)
            scale_sum += layout.reduce(torch.sum, clamped.mul_(incoming))
    for total in sums:
        if total is not None and factor != 1:
            total *= factor
    if grad_scale is not None and base is not None:
        grad_scale.mul_(base).mul_(scale.detach().sign())


def laid_out_like(grad: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`grad` in the memory order of the tensor that it belongs to."""
    if grad.stride() == strides:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def scale_backward(
    grad: Tensor,
    x: Tensor,
    format: Format,
    scale: Tensor,
    base: Tensor | None,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    offset: Tensor | None,
    *,
    clip: bool,
    learned: bool,
    factor: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, of its scale and of its offset, from one pass over `x`."""
    new_sum = torch.empty_like if x.numel() else torch.zeros_like
    grad_x = torch.empty_like(x) if clip else None
    grad_scale = new_sum(scale) if learned else None
    grad_offset = new_sum(scale) if learned and offset is not None else None
    scales = scale, base, zero_point, global_scale, offset
    grad = laid_out_like(grad, x.stride())
    block_gradients(grad, x, format, *scales, factor, grad_x, grad_scale, grad_offset)
    return grad if grad_x is None else grad_x, grad_scale, grad_offset


def snapshot(values: Tensor | None) -> Tensor | None:
    """What to save of a scale: tracked state may be updated in place before the backward."""
    return values if values is None or values.requires_grad else values.clone()
