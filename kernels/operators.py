"""Registers a torch definition and its Triton kernel as one `torch.library` operator.

An operator fills tensors that its caller made, so the two implementations and the compiler's
fake tensors share one piece of code for shapes. The first argument is a tensor.
"""

import ast
import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import cache, wraps
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from qatforge.kernels.anchors import Anchored
from qatforge.kernels.backend import UnsupportedKernelError, disable_kernel, uses_triton
from qatforge.schemes import Format

_FIELDS = tuple(field.name for field in fields(Format))


def format_to_text(format: Format) -> str:
    """An operator's schema has no place for a dataclass."""
    values = [isinstance(format, Anchored), *[getattr(format, name) for name in _FIELDS]]
    return ", ".join([f"{value!r}" for value in values])


@cache
def _format_from_text(text: str) -> Format:
    anchored, *values = ast.literal_eval(text)
    return (Anchored if anchored else Format)(*values)


@cache
def _launcher(module: str, name: str) -> Any:
    # Triton exists on Linux alone, and is slow to import.
    return getattr(import_module(f"qatforge.kernels.fused.{module}"), name)


def is_traced(x: Tensor) -> bool:
    """The dispatcher costs more host time than a launch, so only tracers go through it."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def operator[Definition: Callable[..., None]](
    module: str, *written: str
) -> Callable[[Definition], Definition]:
    """Pair a definition with its namesake in `fused.<module>`. `written` names its outputs."""

    def register(definition: Definition) -> Definition:
        name, signature = definition.__name__, inspect.signature(definition)
        is_format = [each.annotation is Format for each in signature.parameters.values()]

        def run(x: Tensor, *rest: Any) -> None:
            if not x.numel():
                return
            if uses_triton(x, name):
                try:
                    _launcher(module, name)(x, *rest)
                    return
                except UnsupportedKernelError as error:
                    disable_kernel(name, error)
            definition(x, *rest)

        def run_from_text(*args: Any) -> None:
            pairs = zip(args, is_format, strict=True)
            x, *rest = (_format_from_text(arg) if encoded else arg for arg, encoded in pairs)
            run(cast(Tensor, x), *rest)

        run_from_text.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[
                each.replace(annotation=str) if each.annotation is Format else each
                for each in signature.parameters.values()
            ]
        )
        torch.library.custom_op(f"qatforge::{name}", run_from_text, mutates_args=written)
        registered = getattr(torch.ops.qatforge, name).default

        @wraps(definition)
        def call(*args: Any) -> None:
            if is_traced(args[0]):
                registered(*[format_to_text(a) if isinstance(a, Format) else a for a in args])
            else:
                run(*args)

        return cast(Definition, call)

    return register
