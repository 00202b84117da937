"""How a weight is stored in an ONNX file, and the nodes that give it each kernel's layout.

It is stored once, a row for each output. Nodes whose inputs are all constant run when the
session starts, so a tied table costs no second copy in the file and no time in a call.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qatforge.kernels.blocks import in_blocks, per_block
from qatforge.kernels.codes import Quantized
from qatforge.kernels.pack import pack
from qatforge.qat.planning import Site
from qatforge.qat.targets.contents import narrowed
from qatforge.qat.targets.onnx.builder import Builder
from qatforge.schemes import Format


def stored_width(bits: int, row: int) -> int:
    """The bits that a code takes: 2 or 4 where that fills whole bytes of a row, else 8."""
    return next(width for width in (2, 4, 8) if bits <= width and row * width % 8 == 0)


def byte_table(width: int) -> np.ndarray[Any, Any]:
    """The signed codes that each of the 256 bytes holds, low bits first."""
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, width)) & ((1 << width) - 1)
    return (fields - (1 << (width - 1))).astype(np.int8)


class StoredWeight:
    def __init__(self, build: Builder, site: Site, weight: Quantized) -> None:
        self.build, self.name = build, site.name
        self.flipped = site.kind == "transposed_linear"
        codes, scale, format = weight.codes.cpu(), weight.scale.cpu(), weight.format
        if self.flipped:
            codes, scale = codes.T, scale.T if scale.ndim else scale
            format = replace(format, axis=1 - format.axis % 2)
        self.format, self.shape = format, tuple(codes.shape)
        self.block_shape = tuple(in_blocks(codes, format).shape)
        self.scale_shape = tuple(per_block(scale, format).shape)
        self.by_output = scale.numel() == 1 or (scale.numel() == scale.shape[0] == len(codes))
        self.width = stored_width(format.bits, math.prod(self.shape[1:]))
        self.stored = self._store_codes(codes)
        scale = scale.flatten() if self.by_output else scale
        halved = narrowed(scale, torch.float16) if format.scale_type == "fp16" else scale
        self.stored_scale = build.store(f"{self.name}.scale", halved.contiguous().numpy())

    def _store_codes(self, codes: Tensor) -> ir.Value:
        if self.width == 8:
            return self.build.store(f"{self.name}.codes", codes.contiguous().numpy())
        shape = (len(codes), codes[0].numel() * self.width // 8)
        if self.block_size and self.block_size * self.width % 8 == 0:
            shape = (*self.block_shape[:2], self.block_size * self.width // 8)  # type: ignore[assignment]
        packed = ir.LazyTensor(
            lambda: ir.tensor(pack(codes, Format(self.width, span="full")).reshape(shape).numpy()),
            ir.DataType.UINT8,
            ir.Shape(shape),
        )
        return self.build.store(f"{self.name}.packed", packed)

    @property
    def block_size(self) -> int | None:
        """The size of the groups, where they run along the inputs of a matrix."""
        along_inputs = len(self.shape) == 2 and self.format.axis % 2 == 1
        return self.format.group_size if along_inputs else None

    def labelled(self, value: ir.Value) -> ir.Value:
        """Mark a derived form, so that it can be found in onnxruntime's optimized graph."""
        if value is not self.stored:
            value.name = self.build.fresh_name(f"[{self.name}]")
        return value

    def scale(self) -> ir.Value:
        return self.build.cast(self.stored_scale)

    def codes(self, stored: ir.Value | None = None) -> ir.Value:
        """int8, in the weight's shape; or the codes of some `stored` rows."""
        stored = stored or self.stored
        if self.width == 8:
            return stored
        table = self.build.store(f"codes_in_byte_{self.width}", byte_table(self.width))
        codes = self.build.op("Gather", table, self.build.cast(stored, ir.DataType.INT32))
        return self.labelled(self.build.reshape(codes, -1, *self.shape[1:]))

    def unsigned(self, codes: ir.Value) -> ir.Value:
        """The codes plus 128, as uint8."""
        shifted = self.build.op("Add", self.build.cast(codes, ir.DataType.INT32), np.int32(128))
        return self.labelled(self.build.cast(shifted, ir.DataType.UINT8))

    def blocks(self) -> ir.Value:
        """MatMulNBits' B."""
        if self.width < 8:
            return self.stored
        return self.labelled(self.build.reshape(self.unsigned(self.stored), *self.block_shape))

    def values(self, ids: ir.Value | None = None) -> ir.Value:
        """The float weight, or its rows at `ids`.

        Not DequantizeLinear: onnxruntime would fuse that with a MatMul, and round the input.
        """
        build = self.build
        stored, scale, scale_shape = self.stored, self.stored_scale, self.scale_shape
        if ids is not None:
            stored = build.op("Gather", stored, ids)
            if scale_shape and scale_shape[0] > 1:
                scale, scale_shape = build.op("Gather", scale, ids), (-1, *scale_shape[1:])
        codes = build.cast(self.codes(stored))
        if self.format.group_size:
            codes = build.reshape(codes, -1, *self.block_shape[1:])
        values = build.op("Mul", codes, build.reshape(build.cast(scale), *scale_shape))
        return build.reshape(values, -1, *self.shape[1:]) if self.format.group_size else values


def read_weight(stored: Mapping[str, Any], site: Site) -> Iterator[tuple[str, Tensor]]:
    """A weight's codes and scales from a file's initializers, if the graph uses it."""
    assert site.weight is not None
    if f"{site.name}.scale" not in stored:
        return
    flipped = site.kind == "transposed_linear"
    shape = site.shape[::-1] if flipped else site.shape
    width = stored_width(site.weight.format.bits, math.prod(shape[1:]))
    if width == 8:
        codes = stored[f"{site.name}.codes"].numpy()
    else:
        codes = byte_table(width)[stored[f"{site.name}.packed"].numpy()].reshape(shape)
    scale = stored[f"{site.name}.scale"].numpy()
    for part, array in (("codes", codes), ("scale", scale)):
        yield f"{site.name}.{part}", torch.tensor(array.T if flipped else array)
