"""What a job needs of any task: batches, a loss and a score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.events import Emit
from qatforge.qat.data.sources import Source
from qatforge.qat.models import Loaded
from qatforge.qat.modules import evaluating, tensor_leaves
from qatforge.qat.tasks.batches import Batch
from qatforge.qat.tasks.measures import Measure, Score, Tally, total
from qatforge.spec import JobSpec, TaskName

Predict = Callable[[Batch], Tensor]
"""Gives a model's first output, as it is."""


@dataclass(frozen=True)
class Setup:
    """What a task is made from."""

    loaded: Loaded
    spec: JobSpec
    data: Source | None
    eval: Source | None
    device: torch.device
    keep: Path
    """A folder for what a resumed job must find again."""
    notes: list[str]
    emit: Emit | None
    accelerator: torch.device
    """`device`, or the GPU beside it that cannot hold the model in fp32."""
    on_gpu: bool
    """Whether splits and batches have the sizes that suit a GPU."""


class Workload(NamedTuple):
    """Examples in each part of a job, with their usual size in `typical`."""

    typical: Batch
    calibration: int
    selection: int
    evaluation: int
    written: int = 0
    """Those of the three that the model must write first."""


@torch.no_grad()
def try_model(loaded: Loaded, inputs: Mapping[str, Tensor], name: str) -> Tensor:
    """The first output for a user's inputs, which may not be what the model takes."""
    device = next(loaded.model.parameters(), torch.empty(0)).device
    try:
        output = tensor_leaves(Batch(dict(inputs)).to(device).call(loaded.model))[0]
    except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise
        shapes = ", ".join(f"{key} {list(value.shape)}" for key, value in inputs.items())
        raise InputError(
            f"The model cannot run on {name} ({shapes}): {' '.join(str(error).split())[:200]} "
            "Give the inputs that it was trained on."
        ) from error
    if not output.is_floating_point():
        raise InputError(
            f"The model's first output is {output.dtype}, which cannot be trained towards. "
            "Export it so that it returns its logits or values first."
        )
    return output


def predictor(model: nn.Module) -> Predict:
    """Runs the model in eval mode, without gradients, and leaves it in the mode that it was in."""

    @torch.no_grad()
    def predict(batch: Batch) -> Tensor:
        with evaluating(model):
            return tensor_leaves(batch.call(model))[0]

    return predict


class Task(ABC):
    """The training, selection and evaluation splits share no example."""

    name: ClassVar[TaskName]
    measure: Measure
    batch_size: int
    train_size: int
    """Examples that training draws from."""
    generated_count = 0
    """Those of them that the model must generate."""
    default_calibration_count: int
    """The workload's calibration examples before any `thin`."""

    predictor = staticmethod(predictor)

    def __init__(self, setup: Setup) -> None:
        self.device, self.on_gpu = setup.device, setup.on_gpu
        self.notes = setup.notes
        """What the user should know of how the data was read."""

    @property
    def metric(self) -> str:
        return self.measure.metric

    @property
    @abstractmethod
    def example_inputs(self) -> dict[str, Tensor]:
        """Two examples, to trace the model with."""

    @abstractmethod
    def train_batch(self, index: int) -> Batch:
        """Depends on nothing but the seed and `index`, so a resumed job sees the same batches."""

    @abstractmethod
    def calibration(self, count: int | None = None) -> list[Batch]:
        """The workload's examples from the training split, or `count` that include those."""

    def count_probed_examples(self, count: int) -> int:
        """Return how many of PTQ's `count` examples get a backward pass."""
        return count

    @property
    @abstractmethod
    def selection(self) -> list[Batch]:
        """Picks checkpoints and widths."""

    @property
    @abstractmethod
    def evaluation(self) -> Sequence[Batch]:
        """Gives the scores that are reported."""

    @abstractmethod
    def thin(self, share: float) -> None:
        """Calibrate, select and score on this share of the usual examples. Call it before those."""

    @abstractmethod
    def workload(self) -> Workload:
        """It takes no writing, and little reading."""

    def prepare_batches(self, steps: int) -> None:  # noqa: B027 (most tasks have nothing to do)
        """Do now whatever these steps' batches need the whole float model for."""

    def samples(self, model: nn.Module) -> list[str]:
        """A few things that the model writes, if it writes."""
        return []

    def loss(self, student: nn.Module, teacher: nn.Module, batch: Batch) -> Tensor:
        """The student's distance from the teacher. It can be captured in a CUDA graph."""
        with torch.no_grad():
            references = self._outputs(teacher, batch)
        return self.measure.loss(self._outputs(student, batch), references, batch)

    def _outputs(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        return [it for it in tensor_leaves(batch.call(model)) if it.is_floating_point()]

    @torch.no_grad()
    def compare(
        self, reference: Predict, candidates: Mapping[str, Predict], batches: Iterable[Batch]
    ) -> dict[str, Score]:
        """Each candidate's score, and the reference's as "float". One batch is held at a time."""
        tallies: dict[str, list[Tally]] = {name: [] for name in ("float", *candidates)}
        for batch in batches:
            expected = reference(batch).to(self.device, torch.float32)
            tallies["float"].append(self.measure.tally(expected, expected, batch))
            for name, predict in candidates.items():
                output = predict(batch).to(self.device, torch.float32)
                tallies[name].append(self.measure.tally(output, expected, batch))
        return {name: self.measure.score(total(sums)) for name, sums in tallies.items()}
