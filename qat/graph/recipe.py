"""A graph as plain data: its inputs, its steps in running order, and what holds its tensors."""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ConfigDict


@dataclass(frozen=True)
class Ref:
    """The result of an earlier step, or an input."""

    ref: str


@dataclass(frozen=True)
class TorchName:
    """A dtype, layout or memory format."""

    torch: str


@dataclass(frozen=True)
class Own:
    """The graph's own device or dtype at the time of the call, so that `.to()` works."""

    own: Literal["device", "dtype"]


@dataclass(frozen=True)
class WhileTraining:
    """A dropout rate that is 0 in eval mode."""

    rate: float


@dataclass(frozen=True)
class Fields:
    fields: "dict[str, Value]"


Constant = bool | int | float | str | None
type Value = Ref | TorchName | Own | WhileTraining | Fields | list[Value] | Constant


@dataclass
class Step:
    name: str
    kind: Literal["call", "module", "tensor"]
    target: str
    """An operator's full name, or the path of a module or a tensor."""
    args: list[Value] = field(default_factory=list)
    """For an operator, all that it takes by position, defaults included."""
    kwargs: dict[str, Value] = field(default_factory=dict)
    rank: int | None = None
    """None unless the result is a floating-point tensor."""
    autocast: bool = True

    @property
    def op(self) -> str | None:
        """The operator's short name, such as add."""
        if self.kind != "call":
            return None
        return self.target.split(".")[-2 if self.target.startswith("torch.ops.") else -1]

    @property
    def reads(self) -> list[str]:
        return refs([*self.args, *self.kwargs.values()])

    @property
    def first(self) -> str | None:
        """The result that the first argument names."""
        return self.args[0].ref if self.args and isinstance(self.args[0], Ref) else None


@dataclass
class Input:
    dtype: TorchName | Own
    example_shape: list[int]
    dynamic: list[int]
    """The dimensions that may take other sizes."""

    @property
    def shape(self) -> tuple[int | None, ...]:
        """With None for a size that is free."""
        return tuple(None if d in self.dynamic else n for d, n in enumerate(self.example_shape))


@dataclass
class Layer:
    type: str
    options: dict[str, Value] = field(default_factory=dict)
    fed_by: str | None = None
    """The stub that has already quantized this layer's input."""


@dataclass
class Stored:
    dtype: TorchName
    shape: list[int]
    role: Literal["parameter", "fixed parameter", "buffer"]
    tied_to: str | None = None


@dataclass
class Recipe:
    __pydantic_config__ = ConfigDict(extra="forbid")

    arguments: dict[str, Value]
    """Each argument of `forward`: an input, a structure of them, or a constant."""
    positional: int
    inputs: dict[str, Input]
    steps: list[Step]
    output: Value
    layers: dict[str, Layer] = field(default_factory=dict)
    tensors: dict[str, Stored] = field(default_factory=dict)
    original_types: dict[str, list[str]] = field(default_factory=dict)
    """The class names of each module of the model that was captured."""
    format_version: Literal[1] = 1


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, list | Fields):
        for item in value if isinstance(value, list) else value.fields.values():
            yield from leaves(item)
    else:
        yield value


def refs(value: Value) -> list[str]:
    return [leaf.ref for leaf in leaves(value) if isinstance(leaf, Ref)]


def renamed(value: Value, names: dict[str, str]) -> Value:
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    if isinstance(value, Fields):
        return Fields({key: renamed(item, names) for key, item in value.fields.items()})
    return Ref(names.get(value.ref, value.ref)) if isinstance(value, Ref) else value


@functools.cache
def operator_named(target: str) -> Callable[..., Any]:
    module, *path = target.split(".")
    found: Any = functools.reduce(getattr, path, importlib.import_module(module))
    return found  # type: ignore[no-any-return]
