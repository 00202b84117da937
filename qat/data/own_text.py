"""Text that a language model writes itself, which covers what the user's data does not."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qatforge.events import Emit, Event, Stage
from qatforge.qat.data.sampling import sample

FORMAT_VERSION = 1
SHORTEST_PASSAGE, LONGEST_PASSAGE, PASSAGES_AT_ONCE = 32, 128, 64
"""A window is several passages: many short ones decode far faster than a few long ones."""


class OwnText:
    """An endless, seeded list of windows, written a round at a time when first asked for."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        length: int,
        start: list[int],
        first_round: int,
        later_rounds: int,
        seed: int,
        device: torch.device,
        folder: Path,
        emit: Emit | None,
    ) -> None:
        """`start` is what the model expects before any text. Rounds are counted in windows."""
        self._model, self._tokenizer, self._length, self._start = model, tokenizer, length, start
        self._first_round, self._later_rounds = first_round, later_rounds
        self._seed, self._device, self._folder, self._emit = seed, device, folder, emit
        self._rounds: dict[int, Tensor] = {}
        self.stage: Stage = "prepare"
        """That the time of generation is reported under."""

    def window(self, index: int) -> Tensor:
        """`length` tokens, without `start`."""
        number, place = 0, index
        if index >= self._first_round:
            earlier, place = divmod(index - self._first_round, self._later_rounds)
            number = earlier + 1
        if number not in self._rounds:
            self._rounds[number] = self._load_or_write(number)
        return self._rounds[number][place].long()

    def _load_or_write(self, number: int) -> Tensor:
        count = self._later_rounds if number else self._first_round
        name = f"own-text-v{FORMAT_VERSION}-{self._seed}-{number}-{count}x{self._length}"
        path = self._folder / f"{name}.safetensors"
        if not path.exists():
            if self._emit:
                text = "more text" if number else "text of its own"
                self._emit(Event(stage=self.stage, message=f"The model is writing {text}."))
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file({"tokens": self._write(number, count)}, path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
        return load_file(path)["tokens"]

    def _write(self, number: int, count: int) -> Tensor:
        draw = np.random.default_rng([self._seed, number])
        passage = np.clip(
            count * self._length / PASSAGES_AT_ONCE, SHORTEST_PASSAGE, LONGEST_PASSAGE
        )
        per_window = max(1, round(self._length / passage))
        rows, length = count * per_window, max(2, -(-self._length // per_window))
        vocabulary = min(len(self._tokenizer), self._model.config.get_text_config().vocab_size)
        ordinary = np.setdiff1d(np.arange(vocabulary), list(self._tokenizer.added_tokens_decoder))
        prompts = torch.tensor([[*self._start, first] for first in draw.choice(ordinary, rows)])
        chances = torch.from_numpy(draw.random((rows, length - 1), dtype=np.float32))
        passages = sample(self._model, prompts, chances, vocabulary, self._device)[:, -length:]
        if (ending := self._tokenizer.eos_token_id) is not None:
            passages[:, -1] = ending
        return passages.reshape(count, -1)[:, : self._length].int().contiguous()
