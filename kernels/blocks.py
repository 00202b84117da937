"""A block is the set of values that share a scale. Every format's blocks fit one layout."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatforge.errors import InputError
from qatforge.schemes import Format

_PIECE = 2**17
"""Values for each CPU thread: a few fp32 temporaries of this size stay in cache."""


def scale_shape(shape: Sequence[int], format: Format) -> tuple[int, ...]:
    """The shape of the scales, and of the zero points, for a tensor of this shape."""
    if format.granularity == "tensor" or not shape:
        return ()
    if format.granularity == "token":
        return (*shape[:-1], 1)
    axis = format.axis % len(shape)
    if format.group_size is None:
        return tuple(size if index == axis else 1 for index, size in enumerate(shape))
    return (*shape[:axis], _groups(shape[axis], format.group_size), *shape[axis + 1 :])


def _groups(size: int, group_size: int) -> int:
    if size % group_size:
        raise InputError(
            f"Groups of {group_size} do not divide {size} values. Choose a group size that does."
        )
    return size // group_size


def in_blocks(x: Tensor, format: Format) -> Tensor:
    """A view of `x` with an axis for the values of a group, if the format has groups."""
    if format.group_size is None:
        return x
    groups = _groups(x.shape[format.axis], format.group_size)
    return torch.unflatten(x, format.axis, (groups, format.group_size))


def per_block(values: Tensor, format: Format) -> Tensor:
    """A view of scales or zero points that broadcasts against `in_blocks`."""
    return values.unsqueeze(format.axis % values.ndim + 1) if format.group_size else values


def new_scales(x: Tensor, format: Format) -> Tensor:
    """An empty fp32 tensor with one value for each block of `x`."""
    return x.new_empty(scale_shape(x.shape, format), dtype=torch.float32)


def dense(x: Tensor, format: Format) -> Tensor:
    """`x`, copied only if `Layout` cannot describe its memory."""
    whole_axes = format.granularity in ("tensor", "channel")
    if whole_axes and x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x.contiguous()


def dense_scales(values: Tensor | None, x: Tensor, format: Format) -> Tensor | None:
    """A caller's scales or zero points as contiguous fp32, one for each block of `x`."""
    if values is None:
        return None
    shape = scale_shape(x.shape, format)
    if values.shape != shape:
        values = values.reshape(()) if not shape else values.expand(shape)
    return values.float().contiguous()


class Layout(NamedTuple):
    """A dense tensor as [outer, blocks, length], with a block along the last axis."""

    outer: int
    blocks: int
    length: int
    across: bool = False
    """Memory is [outer, length, blocks], so neighbouring values lie in different blocks."""
    shared: bool = False
    """A block also spans the outer axis, as a channel spans the batch."""

    @classmethod
    def of(cls, x: Tensor, format: Format) -> "Layout":
        if format.granularity == "tensor" or x.ndim == 0:
            return cls(1, 1, x.numel())
        shape = list(x.shape)
        axis = (-1 if format.granularity == "token" else format.axis) % x.ndim
        if not x.is_contiguous():
            shape, axis = [*shape[:1], *shape[2:], shape[1]], (0, 3, 1, 2)[axis]
        before, size, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if format.granularity == "channel":
            if after == 1 and before > 1:
                return cls(1, size, before, across=True)
            return cls(before, size, after, shared=before > 1)
        length = format.group_size or size
        runs = before * _groups(size, length)
        return cls(1, runs, length) if after == 1 else cls(runs, after, length, across=True)

    def view(self, x: Tensor | None) -> Any:
        """The three axes, less the leading ones of size 1."""
        if x is None:
            return None
        strides = (
            self.blocks * self.length,
            *((1, self.blocks) if self.across else (self.length, 1)),
        )
        return x.as_strided(self[self._first_axis : 3], strides[self._first_axis :])

    def per_block(self, values: Tensor | None) -> Any:
        """Scales, or anything else of their shape, as a view that broadcasts against `view`."""
        if values is None:
            return None
        return values.view((1 if self.shared else self.outer, self.blocks, 1)[self._first_axis :])

    def reduce(self, reduce: Callable[..., Tensor], piece: Tensor) -> Tensor:
        """One value for each block that a piece of a `view` touches."""
        return reduce(piece, (0, 2) if self.shared else -1, keepdim=True)

    @property
    def _first_axis(self) -> int:
        return 0 if self.outer > 1 else 1 if self.blocks > 1 else 2


def pieces(x: Tensor, *others: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Matching slices of the first axis, small enough that the next pass finds them in cache."""
    count = x.numel() // (_PIECE * torch.get_num_threads()) if x.is_cpu else 1
    if count <= 1:
        yield x, *others
        return
    rows = -(-len(x) // count)
    parts = x.split(rows)
    yield from zip(
        parts,
        *(t.split(rows) if t is not None and len(t) > 1 else [t] * len(parts) for t in others),
        strict=True,
    )
