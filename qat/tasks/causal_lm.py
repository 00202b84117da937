"""Predict the next token, on windows of the user's text and of the model's own."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.kernels.distillation import distillation_loss
from qatforge.qat.data.chat import adds_bos
from qatforge.qat.data.corpus import read_tokens
from qatforge.qat.data.own_text import OwnText
from qatforge.qat.data.texts import tokens_trained
from qatforge.qat.data.tokenizing import max_length, own_tokenizer
from qatforge.qat.tasks.base import Setup, Task, Workload
from qatforge.qat.tasks.batches import Batch
from qatforge.qat.tasks.heads import can_split, logit_scale, split
from qatforge.qat.tasks.measures import TokenMeasure
from qatforge.qat.tasks.samples import write_samples

CALIBRATION_WINDOWS = 32
CPU_OWN_POOL = 128
SHORTEST_WINDOW = 16
FEWEST_WINDOWS = 4
HURRIED_TOKENS = 128
MIN_PROBED_BATCHES, WINDOWS_PER_PROBE = 6, 6
"""On a CPU a backward pass costs more than the rest of a window's calibration, and gains less."""
WINDOWS_PER_GENERATED = 4
"""Of those past the workload's. Where they are few, the user's text gives them all."""


def count_calibration_windows(length: int, on_gpu: bool) -> int:
    """Return the windows of `length` tokens in a calibration batch. A CPU's has 512 tokens."""
    return 4 if on_gpu else min(max(512 // length, 1), 4)


class Windows(Sequence[Tensor]):
    """Consecutive windows of a file of tokens."""

    def __init__(self, tokens: np.ndarray, length: int) -> None:
        self._windows = tokens[: len(tokens) // length * length].reshape(-1, length)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: Any) -> Any:
        return torch.from_numpy(self._windows[index].astype(np.int64))


class CausalLM(Task):
    name = "causal-lm"
    measure = TokenMeasure()
    default_calibration_count = CALIBRATION_WINDOWS

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        loaded, spec, on_gpu = setup.loaded, setup.spec, setup.on_gpu
        self._seed, self._tokenizer = spec.seed, own_tokenizer(loaded)
        self._start = [self._tokenizer.bos_token_id] if adds_bos(self._tokenizer) else []
        self._scale = logit_scale(loaded.model)
        self._scored_batch = 4 if on_gpu else 1
        self.batch_size = spec.batch_size or (8 if on_gpu else 2)
        scored, selected, own_pool = (64, 16, 2048) if on_gpu else (8, 4, CPU_OWN_POOL)

        length = max_length(loaded, spec.max_length) - len(self._start)
        tokens = np.zeros(0, np.int32)
        if setup.data:
            most = max(2**23 if on_gpu else 2**19, tokens_trained(spec, self.batch_size, length))
            tokens = read_tokens(setup.data, loaded, self._tokenizer, spec, most)
            length = self._fitted(length, len(tokens), setup.data.name)
        self._windows = Windows(tokens, length)
        self._eval_windows = self._read_eval(setup, scored)

        self._is_scored_on_own = not (setup.eval or setup.data)
        self._holds_out, self._usual = not setup.eval, (CALIBRATION_WINDOWS, selected, scored)
        self.generated_count, self._selects_widths = own_pool, spec.max_drop is not None
        self._own_text = partial(
            OwnText,
            loaded.model,
            self._tokenizer,
            length=length,
            start=self._start,
            later_rounds=128 if on_gpu else 16,  # on a GPU, one batch of passages
            seed=spec.seed,
            device=setup.accelerator,
            folder=setup.keep,
            emit=setup.emit,
        )
        self._length = length
        self._calibration_batch = count_calibration_windows(length, on_gpu)
        self.thin(1.0)
        if self._is_scored_on_own:
            self.notes.append(
                "With no data, the model is trained and scored on text that it wrote."
            )

    def thin(self, share: float) -> None:
        calibrating, selected, scored = (max(1, round(share * count)) for count in self._usual)
        self._calibration_windows, self._scored = max(2, calibrating), scored

        # The user's windows: the first are scored, some pick checkpoints, and the rest train.
        count = len(self._windows)
        self._held_out = min(scored, count // 4) if self._holds_out else 0
        rest = self._held_out + np.random.default_rng(0).permutation(count - self._held_out)
        self._selected, training = np.split(rest, [min(-(-selected // 2), -(-count // 8))])
        self._training = np.random.default_rng(self._seed).permutation(training)

        # The model's own windows make up what is missing, in the same order.
        self._own_held_out = scored if self._is_scored_on_own else 0
        self._own_first = self._own_held_out + selected - len(self._selected)
        self._calibrating = min(self._calibration_windows // 2, len(self._training))
        self._written_first = self._own_first + self._calibration_windows - self._calibrating
        self.train_size = len(self._training) + self.generated_count
        self._own = self._own_text(first_round=self._written_first)

    def workload(self) -> Workload:
        typical = self._batch(self._any_windows(self._scored_batch, self._length))
        selected = len(self._selected) + self._own_first - self._own_held_out
        scored = len(self._eval_windows[: self._scored]) + self._held_out + self._own_held_out
        return Workload(typical, self._calibration_windows, selected, scored, self._written_first)

    def _fitted(self, length: int, tokens: int, name: str) -> int:
        """The window's length, shortened where the text is too short to split otherwise."""
        fitted = min(length, tokens // FEWEST_WINDOWS)
        if fitted < min(length, SHORTEST_WINDOW):
            raise InputError(
                f"{name} has {tokens} tokens of text, too few to train on some and judge on "
                "others. Give more, or leave --data out and the model writes its own."
            )
        if fitted < length:
            self.notes.append(f"{name} has only {tokens:,} tokens, so a window has {fitted}.")
        return fitted

    def _read_eval(self, setup: Setup, count: int) -> list[Tensor]:
        if setup.eval is None:
            return []
        length = max_length(setup.loaded, setup.spec.max_length) - len(self._start)
        tokens = read_tokens(setup.eval, setup.loaded, self._tokenizer, setup.spec, count * length)
        if len(tokens) < 2:
            raise InputError(f"{setup.eval.name} has too little text to score. Give more.")
        return list(Windows(tokens, min(length, len(tokens)))[:count])

    def _batch(self, windows: Sequence[Tensor]) -> Batch:
        start = torch.tensor(self._start, dtype=torch.long).expand(len(windows), -1)
        ids = torch.cat([start, torch.stack(list(windows))], 1)
        return Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids)}).to(self.device)

    def _batches(self, windows: Sequence[Tensor], size: int) -> list[Batch]:
        return [self._batch(windows[at : at + size]) for at in range(0, len(windows), size)]

    def _users_window(self, place: int) -> Tensor:
        window: Tensor = self._windows[self._training[place % len(self._training)]]
        return window

    def _own_window(self, place: int) -> Tensor:
        return self._own.window(self._own_first + place % self.generated_count)

    def _training_window(self, index: int) -> Tensor:
        """The user's and the model's own by turns, from behind those that calibrate."""
        if len(self._training):
            index, is_own = divmod(index, 2)
            if not is_own:
                return self._users_window(self._calibrating + index)
        return self._own_window(self._written_first - self._own_first + index)

    def train_batch(self, index: int) -> Batch:
        first, self._own.stage = index * self.batch_size, "train"
        return self._batch([self._training_window(first + i) for i in range(self.batch_size)])

    def prepare_batches(self, steps: int) -> None:
        for index in range(min(steps, 2 * self.train_size // self.batch_size + 1)):
            self.train_batch(index)

    def calibration(self, count: int | None = None) -> list[Batch]:
        count = count or self._calibration_windows
        own = self._written_first - self._own_first
        further = max(count - self._calibration_windows, 0)
        generated = own + (
            further // WINDOWS_PER_GENERATED if further >= CALIBRATION_WINDOWS else 0
        )
        users = min(max(count - generated, count // 2), len(self._training))
        # Further ones count back from the end, where the steps come last.
        indices = range(own - 1, own - 1 - (count - users), -1)
        windows = [self._own_window(index % CPU_OWN_POOL) for index in indices]
        for turn in range(users):
            windows.insert(2 * turn, self._users_window(self._calibrating - 1 - turn))
        return self._batches(windows, self._calibration_batch)

    def count_probed_examples(self, count: int) -> int:
        probed = max(MIN_PROBED_BATCHES * self._calibration_batch, count // WINDOWS_PER_PROBE)
        return count if self.on_gpu else min(count, probed)

    @cached_property
    def selection(self) -> list[Batch]:
        own = map(self._own.window, range(self._own_held_out, self._own_first))
        windows = [*self._windows[self._selected], *own]
        # One window can show only a gross fault, and a part of it shows that as well.
        if len(windows) == 1 and not self._selects_widths:
            windows = [windows[0][:HURRIED_TOKENS]]
        return self._batches(windows, self._scored_batch)

    @cached_property
    def evaluation(self) -> list[Batch]:
        own = map(self._own.window, range(self._own_held_out))
        windows = [*self._eval_windows[: self._scored], *self._windows[: self._held_out], *own]
        return self._batches(windows, self._scored_batch)

    @cached_property
    def example_inputs(self) -> dict[str, Tensor]:
        return self._batch(self._any_windows(2, min(self._length, 64))).inputs

    def _any_windows(self, count: int, length: int) -> list[Tensor]:
        """Where any tokens will do, these need no text to be written first."""
        ids = self._tokenizer("An example.", add_special_tokens=False)["input_ids"]
        return list(torch.from_numpy(np.resize(ids, (count, length))))

    def loss(self, student: nn.Module, teacher: nn.Module, batch: Batch) -> Tensor:
        if self._scale is None or not (can_split(student) and can_split(teacher)):
            return super().loss(student, teacher, batch)
        ids = batch.inputs["input_ids"]
        with torch.no_grad():
            teacher_hidden, teacher_head, teacher_bias = split(teacher, ids, self._scale)
        hidden, head, bias = split(student, ids, self._scale)
        return distillation_loss(
            hidden,
            head,
            teacher_hidden,
            teacher_head.detach(),
            student_bias=bias,
            teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
        )

    def samples(self, model: nn.Module) -> list[str]:
        return write_samples(model, self._tokenizer, self.device)
