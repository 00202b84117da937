"""A graph without its weights, as a JSON file. Loading one checks it as an upload is checked."""

import json
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.intake import program_strings as strings
from qatforge.intake.program import MAX_JSON_BYTES, first_problem
from qatforge.qat.graph.module import LAYERS, Graph
from qatforge.qat.graph.recipe import Recipe, TorchName, leaves, refs

_RECIPE = TypeAdapter(Recipe)


def check_savable(graph: Graph) -> None:
    """Raise InputError if `load_graph` would refuse this graph."""
    try:
        _check(graph._recipe)
    except ValueError as error:
        raise InputError(f"This graph cannot be saved; turn graph mode off. {error}") from None


def save_graph(graph: Graph, path: Path) -> None:
    """Write what rebuilds the float form of a float, prepared or frozen graph."""
    check_savable(graph)
    path.write_text(json.dumps(_RECIPE.dump_python(graph._recipe), separators=(",", ":")))


def load_graph(path: Path) -> Graph:
    """The float graph in eval mode, with zeros in place of its tensors."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"It takes over {MAX_JSON_BYTES >> 20} MiB.")
        recipe = _RECIPE.validate_json(path.read_bytes())
        _check(recipe)
        tensors: dict[str, Tensor] = {}
        for name, stored in recipe.tensors.items():
            if stored.tied_to:
                tensors[name] = tensors[stored.tied_to]
                continue
            tensors[name] = torch.zeros(stored.shape, dtype=getattr(torch, stored.dtype.torch))
            if stored.role != "buffer":
                tensors[name] = nn.Parameter(tensors[name], stored.role == "parameter")
        return Graph(recipe, tensors).eval()
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{path.name} is not a graph that can be loaded. {problem}") from error


def _check(recipe: Recipe) -> None:
    for name in recipe.arguments:
        strings.identifier(name)
    for path in (*recipe.layers, *recipe.tensors):
        strings.dotted_path(path)
    for layer in recipe.layers.values():
        if layer.type not in LAYERS or {"device", "dtype"} & layer.options.keys():
            raise ValueError(f"It holds a layer of the type {layer.type[:80]!r}.")
    known = set(recipe.inputs)
    values = [recipe.output, *recipe.arguments.values()]
    values += [held.dtype for held in (*recipe.inputs.values(), *recipe.tensors.values())]
    for step in recipe.steps:
        if step.kind == "call":
            strings.operator(step.target)
        elif step.target not in (recipe.layers if step.kind == "module" else recipe.tensors):
            raise ValueError(f"It uses {step.target[:80]!r}, which it does not hold.")
        if not known.issuperset(step.reads):
            raise ValueError(f"The step {step.name[:80]!r} reads what no earlier step makes.")
        known.add(step.name)
        values += [*step.args, *step.kwargs.values()]
    if not known.issuperset(refs(recipe.output)):
        raise ValueError("It returns what no step makes.")
    for leaf in leaves(values):
        allowed = torch.dtype | torch.layout | torch.memory_format
        if isinstance(leaf, TorchName) and not isinstance(vars(torch).get(leaf.torch), allowed):
            raise ValueError(f"{leaf.torch[:80]!r} is no dtype, layout or memory format.")
