"""`Graph`: an ordinary module that runs a recipe. It generates no code, so no name can be code."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qatforge.errors import InputError
from qatforge.qat.graph.recipe import (
    Fields,
    Own,
    Recipe,
    Ref,
    Step,
    TorchName,
    Value,
    WhileTraining,
    leaves,
    operator_named,
    refs,
)
from qatforge.qat.layers import Stub

WEIGHTED: dict[str, type[nn.Module]] = {
    layer.__name__: layer
    for layer in (
        *(nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
}
LAYERS: dict[str, type[nn.Module]] = WEIGHTED | {
    layer.__name__: layer
    for layer in (
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, Stub),
        *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout),
    )
}


@dataclass
class Run:
    """The state of one call."""

    results: dict[str, Any]
    like: Tensor
    training: bool = False

    def value(self, value: Value) -> Any:
        if isinstance(value, Ref):
            return self.results[value.ref]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return tuple(self.value(item) for item in value)
        if isinstance(value, Fields):
            return {key: self.value(item) for key, item in value.fields.items()}
        if isinstance(value, WhileTraining):
            return value.rate if self.training else 0.0
        return (
            getattr(self.like, value.own) if isinstance(value, Own) else getattr(torch, value.torch)
        )

    def call(self, function: Any, step: Step) -> Any:
        args = [self.value(argument) for argument in step.args]
        kwargs = {name: self.value(argument) for name, argument in step.kwargs.items()}
        if (
            step.autocast
            or self.like.is_meta
            or not torch.is_autocast_enabled(self.like.device.type)
        ):
            return function(*args, **kwargs)
        with torch.autocast(self.like.device.type, enabled=False):
            return function(*args, **kwargs)


class Scope(nn.Module):
    """Holds what one of the original model's modules held."""


class Graph(nn.Module):
    """Callable as the model that it was captured from. Make one with `to_graph`."""

    _like: Tensor

    def __new__(cls, recipe: Recipe, *_: Any) -> "Graph":
        return super().__new__(_with_signature(tuple(recipe.arguments), recipe.positional))

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph.__new__, (Graph, self._recipe), self.__getstate__()

    def __init__(
        self,
        recipe: Recipe,
        tensors: Mapping[str, Tensor],
        output_spec: pytree.TreeSpec | None = None,
    ) -> None:
        super().__init__()
        self._recipe, self._output_spec = recipe, output_spec
        self._last_reads = _last_reads(recipe)
        self.original_types = recipe.original_types.get("", [])
        self.register_buffer("_like", like_parameters(tensors).new_empty(0), persistent=False)
        for step in recipe.steps:
            if step.kind == "module":
                self._module_at(step.target)
        for path, tensor in tensors.items():
            parent, _, name = path.rpartition(".")
            holder = self._module_at(parent)
            if name not in holder._parameters and name not in holder._buffers:
                _check_free(holder, name, path)
            if isinstance(tensor, nn.Parameter):
                holder.register_parameter(name, tensor)
            else:
                holder._parameters.pop(name, None)
                holder.register_buffer(name, tensor)

    def _module_at(self, path: str) -> nn.Module:
        if not path:
            return self
        parent, _, name = path.rpartition(".")
        holder = self._module_at(parent)
        if name not in holder._modules:
            _check_free(holder, name, path)
            layer = self._recipe.layers.get(path)
            options: dict[str, Any] = layer.options if layer else {}
            with torch.device("meta"):
                module: Any = (LAYERS[layer.type] if layer else Scope)(**options)
            for option, sizes in options.items():
                if isinstance(sizes, list):
                    setattr(module, option, tuple(sizes))
            module.original_types = self._recipe.original_types.get(path, [])
            if layer and layer.fed_by:
                module.fed_by = layer.fed_by
            holder.add_module(name, module)
        return holder.get_submodule(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = Run(self._bind(args, kwargs), self._like, self.training)
        for step, finished in zip(self._recipe.steps, self._last_reads, strict=True):
            if step.kind == "call":
                result = run.call(operator_named(step.target), step)
            else:
                result = functools.reduce(getattr, step.target.split("."), self)
                result = run.call(result, step) if step.kind == "module" else result
            run.results[step.name] = result
            for name in finished:
                del run.results[name]
        if self._output_spec is None:
            return run.value(self._recipe.output)
        flat = [run.value(leaf) for leaf in leaves(self._recipe.output)]
        return pytree.tree_unflatten(flat, self._output_spec)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        expected = self._recipe.arguments
        given = dict(zip(expected, args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if value is not None}
        missing = [name for name, value in expected.items() if name not in given and refs(value)]
        if missing or len(args) > self._recipe.positional or any(n not in expected for n in given):
            raise InputError(
                f"This graph was captured with {', '.join(expected)}, and is called with "
                f"{', '.join(given) or 'nothing'}. Give the example the arguments of each call."
            )
        results: dict[str, Any] = {}
        for name, value in given.items():
            self._take(name, expected[name], value, results)
        return results

    def _take(self, name: str, expected: Value, value: Any, results: dict[str, Any]) -> None:
        if isinstance(expected, Ref):
            sizes = self._recipe.inputs[expected.ref].shape
            fits = isinstance(value, Tensor) and value.ndim == len(sizes)
            if not fits or any(n is not None and value.shape[d] != n for d, n in enumerate(sizes)):
                wanted = ", ".join("any" if size is None else str(size) for size in sizes)
                raise InputError(
                    f"This graph takes {name} of shape [{wanted}], not "
                    f"{list(getattr(value, 'shape', ()))}. Resize the input, or export the model "
                    "with those dimensions dynamic and use that program."
                )
            results[expected.ref] = value
        elif isinstance(expected, list):
            for item, part in zip(expected, value, strict=True):
                self._take(name, item, part, results)
        elif isinstance(expected, Fields):
            for key, item in expected.fields.items():
                self._take(name, item, value[key], results)
        elif isinstance(value, Tensor) or value != expected:
            raise InputError(f"This graph was captured with {name}={expected!r}, which is fixed.")

    @property
    def inputs_spec(self) -> dict[str, tuple[torch.dtype, tuple[int | None, ...]]]:
        """Each tensor argument's dtype and shape, with None for a size that is free."""
        run, spec = Run({}, self._like), {}
        for name, argument in self._recipe.arguments.items():
            if isinstance(argument, Ref):
                input = self._recipe.inputs[argument.ref]
                spec[name] = run.value(input.dtype), input.shape
        return spec

    def blank_inputs(self) -> dict[str, Any]:
        """Arguments of the right types and shapes, filled with ones."""
        run = Run({}, self._like)
        for name, input in self._recipe.inputs.items():
            run.results[name] = self._like.new_ones(
                input.example_shape, dtype=run.value(input.dtype)
            )
        return {name: run.value(v) for name, v in self._recipe.arguments.items() if refs(v)}

    def layer_order(self) -> list[str]:
        """The paths of the layers with weights, in running order."""
        paths = (step.target for step in self._recipe.steps if step.kind == "module")
        return [path for path in dict.fromkeys(paths) if self._recipe.layers[path].type in WEIGHTED]


def like_parameters(tensors: Mapping[str, Tensor]) -> Tensor:
    """A tensor with the model's dtype and device."""
    floats = (t for t in tensors.values() if isinstance(t, nn.Parameter) and t.is_floating_point())
    return next(floats, torch.empty(0)).detach()


def torch_name(value: torch.dtype | torch.layout | torch.memory_format) -> TorchName:
    return TorchName(str(value).removeprefix("torch."))


def _check_free(holder: nn.Module, name: str, path: str) -> None:
    if hasattr(holder, name):
        raise InputError(f'A graph needs the name "{name}" for itself. Rename {path}.')


def _last_reads(recipe: Recipe) -> list[list[str]]:
    """For each step, the results that nothing needs after it."""
    needed, finished = set(refs(recipe.output)), []
    for step in reversed(recipe.steps):
        finished.append([name for name in dict.fromkeys(step.reads) if name not in needed])
        needed.update(step.reads)
    return finished[::-1]


@functools.cache
def _with_signature(names: tuple[str, ...], positional: int) -> type[Graph]:
    """Exporters take a model's input names from the signature of its class's `forward`."""

    def forward(self: Graph, *args: Any, **kwargs: Any) -> Any:
        return Graph.forward(self, *args, **kwargs)

    Parameter = inspect.Parameter
    parameters = [Parameter("_graph", Parameter.POSITIONAL_ONLY)]
    for index, name in enumerate(names):
        kind = Parameter.POSITIONAL_OR_KEYWORD if index < positional else Parameter.KEYWORD_ONLY
        parameters.append(Parameter(name, kind, default=None))
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return type("Graph", (Graph,), {"forward": forward, "__module__": __name__})
