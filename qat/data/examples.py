"""What every kind of data set offers to a task."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.int64]


class Examples(ABC):
    name: str
    labelled: bool

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self, rows: Rows) -> dict[str, Tensor]:
        """The model's arguments for these rows, on the CPU."""

    @abstractmethod
    def labels(self, rows: Rows) -> Tensor:
        """Their class numbers, if `labelled`."""

    def by_length(self, rows: Rows) -> Rows:
        """The rows in an order in which neighbours pad each other little."""
        return rows
