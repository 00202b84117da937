"""A base for modules whose tensors must not be cast with the model."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class ExactModule(nn.Module):
    """Follows `.to(device)` but not `.to(dtype)`: a scale that is cast is another scale."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        if recurse:
            for child in self.children():
                child._apply(fn)
        super()._apply(keeping_dtype, recurse=False)
        self._follow(fn, keeping_dtype)
        return self

    def _follow(
        self, convert: Callable[[Tensor], Tensor], keeping_dtype: Callable[[Tensor], Tensor]
    ) -> None:
        """Bring along any state that is neither a parameter nor a buffer."""
