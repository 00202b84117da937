"""Distil any model's outputs on given inputs. Class labels, if there are any, give accuracy."""

import inspect

import numpy as np
import torch

from qatforge.qat.data.arrays import Argument, Arrays
from qatforge.qat.models import Loaded
from qatforge.qat.tasks.base import Setup, try_model
from qatforge.qat.tasks.measures import ClassMeasure, ValueMeasure
from qatforge.qat.tasks.rows import RowTask

BATCH_VALUES = 2**21
"""About this many numbers go into and out of the model in a batch, on a CPU."""


def arguments_of(loaded: Loaded) -> dict[str, Argument]:
    if loaded.example_inputs is not None:
        taken = loaded.model.inputs_spec.items()  # type: ignore[union-attr, operator]
        return {name: Argument(True, dtype, tuple(shape)) for name, (dtype, shape) in taken}
    main = str(loaded.model.main_input_name)
    # With labels, the model's first output would be its loss.
    names = [it for it in inspect.signature(loaded.model.forward).parameters if it != "labels"]
    first = Argument(True, torch.int64 if main == "input_ids" else torch.float32)
    return {name: first if name == main else Argument(False) for name in names}


class Tensors(RowTask):
    name = "tensors"

    def __init__(self, setup: Setup) -> None:
        arguments, label = arguments_of(setup.loaded), setup.spec.label_column
        super().__init__(setup, lambda source: Arrays(source, arguments, label))

    def _fit_to_model(self, setup: Setup) -> None:
        assert isinstance(self.scored, Arrays)
        for examples in (self.data, self.scored):
            inputs = examples.inputs(np.arange(2) % len(examples))
            output = try_model(setup.loaded, inputs, examples.name)
        self.scored.check_labels(output.shape[1] if output.ndim == 2 else 0)
        self.measure = (
            ClassMeasure.for_output(output, True) if self.scored.labelled else ValueMeasure()
        )
        values = sum(tensor.numel() for tensor in (output, *inputs.values())) // 2
        self.usual_batch = int(np.clip(BATCH_VALUES * (8 if setup.on_gpu else 1) // values, 2, 64))
        self.selection_rows = min(self.selection_rows, 16 * self.usual_batch)
        self.calibration_rows = min(self.calibration_rows, 8 * self.usual_batch)
