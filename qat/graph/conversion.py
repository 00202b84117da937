"""From a model or a `.pt2` program to a graph: capture, lift, fold, mark."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from qatforge.errors import InputError
from qatforge.intake.program import admit_program
from qatforge.qat.graph.capture import capture
from qatforge.qat.graph.draft import Draft
from qatforge.qat.graph.folding import fold_in_graph
from qatforge.qat.graph.lifting import lift_layers, lift_modes
from qatforge.qat.graph.module import Graph
from qatforge.qat.graph.points import Points, mark_points
from qatforge.qat.graph.reading import read_program


def to_graph(
    model: nn.Module | ExportedProgram,
    example_inputs: Any = None,
    *,
    points: Points = (),
    fold: bool = True,
    record_outputs: bool = False,
) -> Graph:
    """A float module that computes what `model` does, with stubs at the given kinds of point.

    It shares the model's parameters, but for those that folding or transposing makes anew.
    `record_outputs` also marks the outputs of weightless operators, to record their ranges.
    """
    if hasattr(model, "quantization_plan"):
        raise InputError("This model has quantizers already. Capture the float model.")
    if isinstance(model, Graph):
        draft = Draft.of(model)
    else:
        if isinstance(model, ExportedProgram):
            draft = read_program(model)
            draft.recipe.positional = len(draft.recipe.arguments)
        elif example_inputs is None:
            raise InputError("Graph mode runs the model once. Give example_inputs or calibration.")
        else:
            draft = capture(model, example_inputs)
        lift_layers(draft)
        if fold:
            fold_in_graph(draft)
        if isinstance(model, nn.Module):
            lift_modes(draft, model)
        draft.prune()
    mark_points(draft, points, record_outputs=record_outputs)
    graph = draft.build()
    if isinstance(model, ExportedProgram):
        return graph.eval()
    _copy_flags(model, graph)
    return graph


def _copy_flags(model: nn.Module, graph: Graph) -> None:
    originals = dict(model.named_modules(remove_duplicate=False))
    for path, module in graph.named_modules():
        original = originals.get(path)
        module.training = (model if original is None else original).training
        if getattr(original, "skip_quant", False):
            module.skip_quant = True


def from_program(path: Path | str) -> tuple[Graph, dict[str, Tensor]]:
    """A `.pt2` file, which need not be trusted, as a graph with example inputs."""
    path = Path(path)
    with tempfile.TemporaryDirectory() as scratch:
        admitted = admit_program(path, Path(scratch, "model.pt2"))
        try:
            graph = to_graph(torch.export.load(admitted))
            example_inputs = graph.blank_inputs()
            with torch.no_grad():
                graph(**graph.blank_inputs())  # fresh ones: a program may write to its inputs
        except InputError:
            raise
        except Exception as error:  # a program can be well formed and still make no sense
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(
                f"{path.name} does not run in torch {torch.__version__} "
                f"({type(error).__name__}: {cause!r}). Export it again with that version."
            ) from error
    if nested := [name for name, value in example_inputs.items() if not isinstance(value, Tensor)]:
        raise InputError(
            f"{path.name} takes several tensors as {nested[0]}. Make each an argument of its own."
        )
    return graph, example_inputs
