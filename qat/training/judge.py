"""Scores a model against the float one, on the selection split or on the evaluation split."""

import math
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor, nn

from qatforge.qat.calls import Call
from qatforge.qat.streaming import streamed
from qatforge.qat.tasks import Batch, Predict, Score, Task
from qatforge.qat.training.output_cache import OutputCache

STANDARD_ERRORS, MIN_TESTED_BATCHES = 2, 3


def is_clearly_nearer(parts: list[float], other: list[float]) -> bool:
    """Whether one model's KL is below another's by more than chance, batch by batch.

    Any change to a model draws its rounding errors afresh, and a few examples carry most of a
    classifier's KL. So the lowest of several checkpoints is often only the luckiest.
    """
    gains = [theirs - ours for ours, theirs in zip(parts, other, strict=True)]
    if len(gains) < MIN_TESTED_BATCHES or not math.isfinite(sum(gains)):
        return sum(gains) > 0
    error = statistics.stdev(gains) / math.sqrt(len(gains))
    return statistics.fmean(gains) > STANDARD_ERRORS * error


class Judge:
    """Runs the float model once on each batch, while its outputs fit the cache."""

    def __init__(
        self,
        task: Task,
        teacher: nn.Module,
        device: torch.device | None = None,
        cache_directory: Path | None = None,
    ) -> None:
        """`device` is where to compute, if the task's models are too large to live there."""
        self.task, self.teacher, self.device = task, teacher, device or task.device
        # A GPU computes an output again faster than a disk reads it.
        self._outputs = OutputCache(cache_directory if self.device.type == "cpu" else None)

    @contextmanager
    def running(self, student: nn.Module) -> Iterator[None]:
        """Inside, both models compute on the device. Give them calls that are `on_device`."""
        self.task.selection, self.task.evaluation  # noqa: B018 (written now, by the plain teacher)
        with streamed(self.teacher, self.device), streamed(student, self.device):
            yield

    def on_device(self, batches: Iterable[Batch]) -> list[Call]:
        return [batch.to(self.device).call for batch in batches]

    def evaluate(self, model: nn.Module, split: str = "evaluation") -> dict[str, Score]:
        """Scores under "float" and "quantized". Nothing may be chosen by the evaluation split's."""
        candidates = {"quantized": self.task.predictor(model)}
        return self.task.compare(self.reference(split), candidates, getattr(self.task, split))

    def selection(self, model: nn.Module, stride: int = 1) -> list[float]:
        """Each batch's part of the KL on the selection split. The parts add up to the KL.

        With a `stride`, only one batch in that many is scored.
        """
        reference = self.reference("selection", stride)
        candidates, batches = {"it": self.task.predictor(model)}, self.task.selection[::stride]
        scores = [self.task.compare(reference, candidates, [batch])["it"] for batch in batches]
        examples = sum(score.examples for score in scores)
        return [score.kl * score.examples / examples for score in scores]

    def reference(self, split: str, stride: int = 1) -> Predict:
        """The float model, for one pass over every `stride`th batch of the split, in order."""
        predict, indices = self.task.predictor(self.teacher), count(step=stride)

        def predict_cached(batch: Batch) -> Tensor:
            return self._outputs.get_or_compute(f"{split}-{next(indices)}", partial(predict, batch))

        return predict_cached
