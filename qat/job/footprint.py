"""What a prepared model asks of memory, measured by two small passes that keep nothing."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.lora import adapter_shape
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.planning import Plan, plan_of
from qatforge.qat.precision import autocast
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.tasks import Batch


class Kept(NamedTuple):
    """The bytes that a forward pass keeps for the backward: copies of weights, and activations."""

    fixed: float
    per_example: float

    def of(self, examples: int) -> float:
        return self.fixed + examples * self.per_example

    def plus(self, fixed: float) -> "Kept":
        return Kept(self.fixed + fixed, self.per_example)


class Block(NamedTuple):
    parameters: int
    kept: Kept
    input: float
    """Bytes for each example, which are kept even if the block is recomputed."""


@dataclass(frozen=True)
class Footprint:
    plan: Plan
    parameters: int
    """Of the student, with its scales."""
    trained: int
    buffer_bytes: int
    blocks: tuple[Block, ...]
    rest: Kept
    widest: float
    """The largest activation's bytes for each example."""
    tokens: int = 0
    vocabulary: int = 0
    """Both are 0 but for a language model."""

    @property
    def float_parameters(self) -> int:
        return sum(site.parameters for site in self.plan.sites) + self.plan.small_parameters

    @property
    def inside_blocks(self) -> float:
        """The share of the parameters."""
        return sum(block.parameters for block in self.blocks) / self.parameters

    def with_adapters(self, rank: int) -> "Footprint":
        """Far less trains, but a learned scale's backward keeps each sum of weight and adapter."""
        shapes = {site: shape for site in self.plan.sites if (shape := adapter_shape(site, rank))}
        adapters = sum(rank * math.prod(s[:-2]) * (s[-2] + s[-1]) for s in shapes.values())
        sums = sum(4 * s.parameters for s in shapes if s.weight and s.weight.source == "learned")
        each, own = (total // max(len(self.blocks), 1) for total in (sums, adapters))
        return replace(
            self,
            parameters=self.parameters + adapters,
            trained=max(self.trained - sum(site.parameters for site in shapes), 0) + adapters,
            blocks=tuple(
                Block(b.parameters + own, b.kept.plus(each), b.input) for b in self.blocks
            ),
            rest=self.rest.plus(0 if self.blocks else sums),
        )


def measure(
    student: nn.Module,
    loss: Callable[[Batch], Tensor],
    example: Batch,
    dtype: torch.dtype | None,
    stretch: float = 1.0,
) -> Footprint:
    """The student's parameters say which train. Real examples are `stretch` times as long."""
    for quantizer in student.modules():
        if isinstance(quantizer, Quantizer):
            quantizer.started = True  # any scale keeps as much as the right one
    blocks = find_blocks(student)
    one, two = (_Pass(student, blocks, loss, example, rows, dtype) for rows in (1, 2))
    kept = [
        Kept(max(2 * few - many, 0), stretch * max(many - few, 0))
        for few, many in zip(one.kept, two.kept, strict=True)
    ]
    inputs = [stretch * (many - few) for few, many in zip(one.inputs, two.inputs, strict=True)]
    growth = (many - few for few, many in zip(one.sizes, two.sizes, strict=False))
    return Footprint(
        plan_of(student),
        _count(student),
        sum(parameter.numel() for parameter in student.parameters() if parameter.requires_grad),
        sum(buffer.nbytes for buffer in student.buffers()),
        tuple(map(Block, map(_count, blocks), kept, inputs)),
        kept[-1],
        stretch * max(growth, default=0),
    )


def _count(module: nn.Module) -> int:
    return sum(math.prod(parameter.shape) for parameter in module.parameters())


class _Pass:
    """One forward pass on copies of the first example. The last of `kept` is outside all blocks."""

    def __init__(
        self,
        student: nn.Module,
        blocks: list[nn.Module],
        loss: Callable[[Batch], Tensor],
        example: Batch,
        rows: int,
        dtype: torch.dtype | None,
    ) -> None:
        self.kept, self.inputs, self._place = [0] * (len(blocks) + 1), [0] * len(blocks), -1
        self.sizes: list[int] = []
        held = (*student.parameters(), *student.buffers())
        self._counted = weakref.WeakSet(tensor.untyped_storage() for tensor in held)
        batch = Batch({name: torch.cat([x[:1]] * rows) for name, x in example.inputs.items()})
        with ExitStack() as scope:
            for place, block in enumerate(blocks):
                scope.enter_context(block.register_forward_pre_hook(partial(self._enter, place)))
                scope.enter_context(block.register_forward_hook(self._leave))
            scope.enter_context(torch.autograd.graph.saved_tensors_hooks(self._count, _never))
            scope.enter_context(torch.enable_grad())
            scope.enter_context(autocast(held[0].device, dtype))
            loss(batch)

    def _enter(self, place: int, _block: nn.Module, arguments: Any) -> None:
        self._place = place
        self.inputs[place] += sum(tensor.nbytes for tensor in tensor_leaves(arguments)[:1])

    def _leave(self, *_: Any) -> None:
        self._place = -1

    def _count(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._counted:
            self._counted.add(storage)
            self.kept[self._place] += storage.nbytes()
            self.sizes.append(storage.nbytes())


def _never(_packed: None) -> Tensor:
    raise AssertionError("This pass has no backward.")
