"""Codes as a stream of bytes at their true width: row-major, low bits first.

A signed integer is stored as code + 2^(bits-1), as GGUF, MatMulNBits and compressed-tensors do.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qatforge.kernels.codes import Quantized, bytes_of_floats, encode, encode_arguments
from qatforge.kernels.grids import code_bias, code_dtype
from qatforge.kernels.operators import operator
from qatforge.schemes import Format


def packed_size(count: int, format: Format) -> int:
    return (count * format.bits + 7) // 8


def _regroup(fields: Tensor, width: int, new_width: int) -> Tensor:
    """Read a stream of `width`-bit fields as `new_width`-bit fields, padding its end with 0."""
    period = math.lcm(width, new_width)
    old = F.pad(fields, (0, -len(fields) % (period // width))).view(-1, period // width)
    new = old.new_zeros(len(old), period // new_width)
    for target, start in enumerate(range(0, period, new_width)):
        for source in range(start // width, (start + new_width - 1) // width + 1):
            shift = source * width - start
            new[:, target] |= old[:, source] << shift if shift >= 0 else old[:, source] >> -shift
    return new.bitwise_and_((1 << new_width) - 1).flatten()


def pack(codes: Tensor, format: Format) -> Tensor:
    """A flat uint8 tensor of ceil(count * bits / 8) bytes."""
    fields = bytes_of_floats(codes).flatten()
    fields = fields.to(torch.uint8 if format.bits <= 8 else torch.int32) + code_bias(format)
    fields &= (1 << format.bits) - 1  # a code out of range must not spoil its neighbour
    return _regroup(fields, format.bits, 8)[: packed_size(len(fields), format)].to(torch.uint8)


def unpack(packed: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """The codes that `pack` was given."""
    stream = packed.flatten().to(torch.uint8 if format.bits <= 8 else torch.int32)
    fields = _regroup(stream, 8, format.bits)[: math.prod(shape)] - code_bias(format)
    dtype = code_dtype(format)
    return (fields.view(dtype) if format.bits <= 8 else fields.to(dtype)).reshape(tuple(shape))


@operator("quantize", "packed", "scale_out", "zero_point_out")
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
    codes = bytes_of_floats(torch.empty_like(x, dtype=code_dtype(format)))
    encode(x, format, scale, zero_point, global_scale, codes, scale_out, zero_point_out)
    packed.copy_(pack(codes, format))


def quantize_and_pack(
    x: Tensor,
    format: Format,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    global_scale: Tensor | None = None,
) -> Quantized:
    """As `quantize`, but with the codes already packed."""
    packed = x.new_empty(packed_size(x.numel(), format), dtype=torch.uint8)
    inputs, result = encode_arguments(x, format, scale, zero_point, global_scale, packed)
    encode_packed(*inputs, packed, result.scale, result.zero_point)
    return result
