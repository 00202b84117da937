"""Exports a model with torch.export, so that it keeps its stubs and its dropout rates."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from qatforge.errors import InputError
from qatforge.qat.calls import without_cache
from qatforge.qat.graph.draft import Draft
from qatforge.qat.graph.reading import read_program
from qatforge.qat.graph.recipe import (
    Step,
    Value,
    WhileTraining,
)
from qatforge.qat.layers import Stub
from qatforge.qat.modules import evaluating, tensor_leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_RATE_AT = {"scaled_dot_product_attention": 4, "dropout": 1}


def as_arguments(example_inputs: Any) -> Arguments:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


def capture(model: nn.Module, example_inputs: Any) -> Draft:
    """The model's eval-mode computation, with the dropout rates of its training mode."""
    with evaluating(model), ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Stub):  # it would leave no trace in the program
                stack.enter_context(module.register_forward_hook(lambda _, __, x: x.clone()))
        draft = read_program(_export(model, example_inputs))
        if any(rate == 0 for _, rate in _rates(draft)) and _has_dropout(model):
            with suppress(InputError):
                _copy_rates(read_program(_export(model.train(), example_inputs)), draft)
    for path, module in model.named_modules():
        names = [base.__name__ for base in type(module).__mro__]
        draft.recipe.original_types[path] = names[: names.index("Module")]
    return draft


def _export(model: nn.Module, example_inputs: Any) -> ExportedProgram:
    args, kwargs = as_arguments(example_inputs)
    signature = inspect.signature(model.forward)
    kwargs = without_cache(model) | kwargs
    tensors = tensor_leaves((args, kwargs))
    # Export takes a size of 1 to be fixed.
    copies = 2 if all(tensor.shape[:1] == (1,) for tensor in tensors) else 1
    device = next((parameter.device for parameter in model.parameters()), None)
    free = torch.export.ShapesCollection()

    def example(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(device)
        if tensor.ndim:
            tensor = torch.cat([tensor] * copies)
            # An image's size stays fixed: models branch on it, and a graph keeps one branch.
            dimensions = range(tensor.ndim if tensor.ndim < 4 else 1)
            free[tensor] = dict.fromkeys(dimensions, torch.export.Dim.AUTO)
        return tensor

    args, kwargs = pytree.tree_map_only(Tensor, example, (args, kwargs))
    try:
        bound = signature.bind(*args, **kwargs)
        with torch.enable_grad():
            return torch.export.export(
                model, bound.args, bound.kwargs, dynamic_shapes=free, strict=False
            )
    except Exception as error:  # whatever the user's forward raises
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"torch.export cannot capture this model ({type(error).__name__}: {cause}). "
            "Check the example inputs, or turn graph mode off."
        ) from error


def _rates(draft: Draft) -> list[tuple[Step, Value]]:
    steps = draft.recipe.steps
    return [(step, step.args[_RATE_AT[step.op]]) for step in steps if step.op in _RATE_AT]


def _has_dropout(model: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0 and (name == "p" or "drop" in name)
        for module in model.modules()
        for name, value in vars(module).items()
    )


def _copy_rates(training: Draft, draft: Draft) -> None:
    """Attention picks its dropout rate in Python, so only a training capture shows it."""
    for op, position in _RATE_AT.items():
        steps = [step for step, _ in _rates(draft) if step.op == op]
        rates = [rate for step, rate in _rates(training) if step.op == op]
        for step, rate in zip(steps, rates, strict=True) if len(steps) == len(rates) else ():
            if isinstance(rate, float) and rate:
                step.args[position] = rate if op == "dropout" else WhileTraining(rate)
