"""Load a checked torch.export program."""

from pathlib import Path

import torch

from qatforge.errors import InputError
from qatforge.qat.models.loaded import Loaded
from qatforge.spec import TaskName


def load_program(path: Path, task: TaskName | None) -> Loaded:
    from qatforge.qat.graph import from_program  # slow to import, and most jobs do without

    if task not in (None, "tensors", "image-classification"):
        raise InputError(
            f"A .pt2 program has no tokenizer, so it cannot do {task}. "
            "Leave --task out, and give its inputs as an .npz or safetensors file."
        )
    model, example_inputs = from_program(path)
    floats = [weight for weight in model.parameters() if weight.is_floating_point()]
    stored = max(floats, key=torch.numel).dtype if floats else torch.float32
    examples = {
        name: value.float() if value.is_floating_point() else value
        for name, value in example_inputs.items()
    }
    return Loaded(model.float().eval(), task or "tensors", None, None, stored, path, examples)
