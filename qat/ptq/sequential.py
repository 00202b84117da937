"""Runs many forward passes of a model as coroutines, and suspends them in front of each layer.

A layer can then be quantized on all its inputs before any pass continues through it. That takes
one forward pass in all, and no knowledge of the model's architecture.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from qatforge.qat.calls import Call


class SuspendedForward(greenlet):
    """One forward pass, suspended in front of `next_module`, which is None once it has ended."""

    def __init__(
        self, model: nn.Module, call: Call, index: int, attributes: Sequence[tuple[nn.Module, str]]
    ) -> None:
        """`attributes` are those that `forward` assigns. Each pass keeps its own values of them."""
        super().__init__()
        self.model, self.call, self.index, self.mask = model, call, index, call.mask
        self.next_module: nn.Module | None = None
        self.input: Any = None
        self.arguments: Any = None
        """The (args, kwargs) of `next_module`. `input` is the first of them."""
        self.norms: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        """For each shape, the input and output of the last normalization layer that took it."""
        self._attributes = {(module, name): vars(module)[name] for module, name in attributes}
        self._is_padded = self.mask is not None and not self.mask.all()

    def run(self) -> None:
        self.call(self.model)

    def resume(self) -> None:
        """Run up to the next suspension point, or to the end."""
        self.next_module = self.input = self.arguments = None
        for (module, name), value in self._attributes.items():
            vars(module)[name] = value
        self.switch()
        self._attributes = {key: vars(key[0]).get(key[1]) for key in self._attributes}

    def cancel(self) -> None:
        """End the pass and free its activations."""
        self.throw()
        self.next_module = self.input = self.arguments = None
        self.norms.clear()

    def drop_padding(self, x: Tensor) -> Tensor:
        """Return `x` as [tokens, features] without padding, if it has a row for each token."""
        if self.mask is None or x.shape[:-1] != self.mask.shape:
            return x
        return x[self.mask] if self._is_padded else x.flatten(0, -2)


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


@contextmanager
def suspend_at(
    modules: Sequence[nn.Module], passes: list[SuspendedForward], norms: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Make `passes` suspend in front of `modules` and record `norms`. Cancel them on exit."""
    with ExitStack() as scope:
        for module in modules:
            scope.enter_context(module.register_forward_pre_hook(_suspend, with_kwargs=True))
        for norm in norms:
            scope.enter_context(norm.register_forward_hook(_record_norm))
        for forward in passes:
            scope.callback(forward.cancel)
        yield


def _suspend(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    forward, inputs = getcurrent(), (*args, *kwargs.values())
    if isinstance(forward, SuspendedForward) and forward.parent and inputs:
        forward.next_module, forward.input, forward.arguments = module, inputs[0], (args, kwargs)
        forward.parent.switch()


def _record_norm(_norm: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    forward = getcurrent()
    if isinstance(forward, SuspendedForward) and inputs and isinstance(output, Tensor):
        forward.norms[tuple(output.shape)] = inputs[0], output
