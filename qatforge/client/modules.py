"""An in-memory module as files that the service accepts. Only this part of the SDK uses torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qatforge.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn

    ExampleInputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def save_module(
    module: "nn.Module", example_inputs: "ExampleInputs | None", processor: Any, scratch: Path
) -> Path:
    """A program if there are example inputs, and else a Hugging Face folder."""
    if example_inputs is not None:
        return _save_program(module, example_inputs, scratch / f"{type(module).__name__}.pt2")
    if not hasattr(module, "save_pretrained"):
        raise InputError(
            f"Cannot send this {type(module).__name__} as it is. Give a path, a hub name, or "
            "an nn.Module with example_inputs, such as example_inputs=torch.randn(2, 3, 224, 224)."
        )
    folder = scratch / type(module).__name__
    parts: list[Any] = [module] if processor is None else [module, processor]
    for part in parts:
        part.save_pretrained(folder)
    return folder


def _save_program(module: "nn.Module", example_inputs: "ExampleInputs", path: Path) -> Path:
    import copy

    import torch
    from torch.utils._pytree import tree_map

    def two_rows(example: "Tensor") -> "Tensor":
        # torch.export takes a batch of one for a constant.
        return torch.cat([example[:1], example[:1]]).cpu()

    examples = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    inputs = tree_map(two_rows, dict(examples) if isinstance(examples, Mapping) else (*examples,))
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    shapes = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    # A copy, so that the caller's module keeps its device and its mode.
    on_cpu = copy.deepcopy(module).cpu().eval()
    try:
        program = torch.export.export(on_cpu, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.export cannot trace {type(module).__name__} with a free batch size: {reason} "
            "Mend that, or train it in your own process with qatforge.qat."
        ) from error
    program.example_inputs = None  # they are the user's data, and a pickle
    torch.export.save(program, path)
    return path
