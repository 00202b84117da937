"""One bit for each value, in memory order: all that a clipped backward needs."""

import torch
from torch import Tensor

from qatforge.kernels.blocks import pieces
from qatforge.kernels.operators import operator

# Multiplying an int64 moves eight flags between their bytes and their bits at once.
_GATHER, _SPREAD, _DIAGONAL = 0x0102040810204080, 0x0101010101010101, 0x8040201008040201 - 2**64
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def new_mask(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


def new_flags(mask: Tensor | None) -> Tensor | None:
    """A byte for each bit of `mask`, for a definition to fill and `store_flags` to pack."""
    return None if mask is None else mask.new_zeros(8 * len(mask), dtype=torch.bool)


def store_flags(flags: Tensor | None, mask: Tensor | None) -> None:
    if flags is not None and mask is not None:
        mask.copy_(flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56))


@operator("gradients", "out")
def mask_gradient(grad: Tensor, mask: Tensor, out: Tensor) -> None:
    """`grad` where `mask` is set, else 0. `out` has the same strides, and may be `grad`."""
    flags = mask.long().mul_(_SPREAD).bitwise_and_(_DIAGONAL).view(torch.uint8).clamp_max_(1)
    # On a CPU, widening all-ones bytes for an `and` is four times as fast as a product.
    ones, words = flags.view(torch.int8).neg_(), _WORDS[out.itemsize]
    flat = (t.as_strided((grad.numel(),), (1,)) for t in (grad, ones, out))
    for piece, keep, result in pieces(*flat):
        source = piece if piece.dtype == out.dtype else result.copy_(piece)
        torch.bitwise_and(source.view(words), keep.to(words), out=result.view(words))
