"""Splits and batches for every task whose data is a list of examples."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np
from torch import Tensor

from qatforge.errors import InputError
from qatforge.qat.data.examples import Examples, Rows
from qatforge.qat.data.sources import Source
from qatforge.qat.tasks.base import Setup, Task, Workload
from qatforge.qat.tasks.batches import Batch, LazyBatches

FEWEST_ROWS = 4
FEWEST_KEPT = 32
POOL = 8
"""This many batches are drawn at once, and sorted by length among themselves."""


class RowTask(Task):
    selection_rows = 512
    calibration_rows = 256
    held_out_rows = 1024

    def __init__(self, setup: Setup, read: Callable[[Source], Examples]) -> None:
        super().__init__(setup)
        if setup.data is None:
            raise InputError(
                f"A job for {self.name} needs examples to learn from. Give some with --data; "
                "they need no labels."
            )
        self._seed = setup.spec.seed
        self.data = read(setup.data)
        self.scored = self.data if setup.eval is None else read(setup.eval)
        count = len(self.data)
        if count < FEWEST_ROWS:
            raise InputError(
                f"{self.data.name} has {count} examples, too few to train on some and judge on "
                f"others. Give at least {FEWEST_ROWS}; a few thousand are best."
            )
        self.usual_batch = 64 if setup.on_gpu else 16
        self._fit_to_model(setup)
        held_out = 0 if setup.eval else min(self.held_out_rows, math.ceil(count / 5))
        selected = min(self.selection_rows, math.ceil(count / 8))
        # Not the job's seed: jobs that differ in it are scored on the same rows.
        order = np.random.default_rng(0).permutation(count)
        self._evaluation, self._selection, self._training = np.split(
            order, [held_out, held_out + selected]
        )
        if setup.eval:
            self._evaluation = np.arange(len(self.scored))
        self.default_calibration_count = self.calibration_rows
        self._usual = self.calibration_rows, self._selection, self._evaluation
        self.train_size = len(self._training)
        self.batch_size = min(setup.spec.batch_size or self.usual_batch, self.train_size)
        self._epoch = lru_cache(2)(self._shuffled)
        self._pool = lru_cache(2)(self._sorted_pool)

    @abstractmethod
    def _fit_to_model(self, setup: Setup) -> None:
        """With the data read, set `measure`, and any size that does not suit the model."""

    def _batch(self, examples: Examples, rows: Rows) -> Batch:
        labels = examples.labels(rows) if examples.labelled else None
        return Batch(examples.inputs(rows), labels).to(self.device)

    def _batches(self, examples: Examples, rows: Rows) -> LazyBatches:
        rows, size = examples.by_length(rows), self.usual_batch
        return LazyBatches(
            math.ceil(len(rows) / size),
            lambda index: self._batch(examples, rows[index * size : (index + 1) * size]),
        )

    def _shuffled(self, epoch: int) -> Rows:
        return np.random.default_rng([self._seed, epoch]).permutation(self._training)

    def _sorted_pool(self, epoch: int, number: int) -> Rows:
        size = self.batch_size
        whole_batches = self._epoch(epoch)[: self.train_size // size * size]
        rows = self.data.by_length(whole_batches[number * POOL * size :][: POOL * size])
        return np.random.default_rng([self._seed, epoch, number]).permutation(
            rows.reshape(-1, size)
        )

    def train_batch(self, index: int) -> Batch:
        epoch, place = divmod(index, self.train_size // self.batch_size)
        number, place = divmod(place, POOL)
        return self._batch(self.data, self._pool(epoch, number)[place])

    def calibration(self, count: int | None = None) -> list[Batch]:
        # From the end, so that a short job trains on other rows than its start has seen.
        batches = self._batches(self.data, self._epoch(0)[-(count or self.calibration_rows) :])
        order = np.random.default_rng(self._seed).permutation(len(batches))
        return [batches[int(index)] for index in order]

    def thin(self, share: float) -> None:
        def kept(count: int) -> int:
            return max(FEWEST_KEPT, math.ceil(share * count))

        calibrating, selection, evaluation = self._usual
        self.calibration_rows, self._selection = (
            kept(calibrating),
            selection[: kept(len(selection))],
        )
        drawn = np.random.default_rng(0).permutation(evaluation)  # a file may be sorted
        self._evaluation = np.sort(drawn[: kept(len(drawn))])

    def workload(self) -> Workload:
        calibrating = min(self.calibration_rows, self.train_size)
        return Workload(self._typical, calibrating, len(self._selection), len(self._evaluation))

    @cached_property
    def _typical(self) -> Batch:
        batches = self._batches(self.data, self._training[: POOL * self.usual_batch])
        return batches[len(batches) // 2]

    @cached_property
    def example_inputs(self) -> dict[str, Tensor]:
        # A short one and a long one, so that a trace sees padding.
        rows = self.data.by_length(self._training[:16])[[0, -1]]
        return self._batch(self.data, rows).inputs

    @cached_property
    def selection(self) -> list[Batch]:
        return list(self._batches(self.data, self._selection))

    @cached_property
    def evaluation(self) -> Sequence[Batch]:
        return self._batches(self.scored, self._evaluation)
