"""A batch, and a list of batches that are made only when they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, overload

import torch
from torch import Tensor

from qatforge.qat.calls import Call


@dataclass(frozen=True, eq=False)
class Batch:
    inputs: dict[str, Tensor]
    labels: Tensor | None = None

    @property
    def mask(self) -> Tensor | None:
        """1 for a real token and 0 for padding."""
        return self.inputs.get("attention_mask")

    @property
    def call(self) -> Call:
        return Call((), self.inputs)

    @property
    def size(self) -> int:
        return len(next(iter(self.inputs.values())))

    def to(self, device: torch.device) -> Self:
        inputs = {name: value.to(device) for name, value in self.inputs.items()}
        return type(self)(inputs, None if self.labels is None else self.labels.to(device))


class LazyBatches(Sequence[Batch]):
    def __init__(self, count: int, make: Callable[[int], Batch]) -> None:
        self._indices, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return list(map(self._make, self._indices[index]))
        return self._make(self._indices[index])
