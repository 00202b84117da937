"""Sentences or pairs of them, with optional labels, tokenized when a batch asks for them."""

import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatforge.errors import InputError
from qatforge.qat.data.columns import Table, text_columns
from qatforge.qat.data.examples import Examples, Rows
from qatforge.qat.data.labels import Classes, Labels
from qatforge.qat.data.sources import Source
from qatforge.qat.data.store import Store
from qatforge.qat.data.tables import TEXT_FORMATS, TEXT_KINDS, open_table
from qatforge.qat.data.texts import (
    CHARACTERS_PER_TOKEN,
    LEAST_READ,
    TextRow,
    enough_rows,
    text_of,
    tokens_trained,
)
from qatforge.qat.data.tokenizing import check_ids, own_tokenizer
from qatforge.qat.models import Loaded
from qatforge.spec import JobSpec

TEXT, PAIR, LABEL = range(3)
USUAL_BATCH = 64
TOTALS = ("total", "totals", "grand total", "sum")


def padded_length(length: int, coarse: bool) -> int:
    """A multiple of 8. CUDA graphs want fewer shapes: `coarse` is 16, 32, 48, 64, 96, 128..."""
    step = max(16, 2 ** ((length - 1).bit_length() - 2)) if coarse else 8
    return int(math.ceil(length / step) * step)


class Sentences(Examples):
    def __init__(
        self,
        source: Source,
        loaded: Loaded,
        spec: JobSpec,
        length: int,
        *,
        coarse: bool,
        classes: Classes | None = None,
        pairs: bool = True,
    ) -> None:
        """Without `pairs`, the two texts of a pair are two examples."""
        self.name, self._loaded, self._length, self._coarse = source.name, loaded, length, coarse
        self._tokenizer = own_tokenizer(loaded)
        if length <= self._tokenizer.num_special_tokens_to_add(pair=True):
            raise InputError(f"--max-length {length} leaves no room for text. Raise it.")
        # A decoder finds its last token by the config's id, whatever the tokenizer would pad with.
        if (padding := getattr(loaded.config, "pad_token_id", None)) in range(len(self._tokenizer)):
            self._tokenizer.pad_token_id = padding
        elif self._tokenizer.pad_token is None:
            self._tokenizer.pad_token_id = self._tokenizer.eos_token_id
        self._arguments = inspect.signature(loaded.model.forward).parameters
        labels = Labels(source, classes, spec.label_column)

        def read(path: Path) -> Iterator[tuple[Table, int, TextRow]]:
            table = open_table(path, spec, source.notes)
            columns = text_columns(table, spec.text_column)
            most = 64 * length  # no token is this long on average; the rest would be cut anyway
            for row, cells in table.read([*columns, *labels.column(table, columns)]):
                text = text_of(cells[0], table, row).strip()[:most]
                pair = text_of(cells[1], table, row).strip()[:most] if len(columns) > 1 else ""
                if text.casefold() in TOTALS and labels.is_sum(cells[len(columns) :]):
                    source.notes.append(f"Left out the row of totals at {table.place(row)}.")
                    continue
                label = labels.read(table, row, cells[len(columns) :]) if text else 0
                yield table, row, (text, pair if pairs else "", label)
                if pair and not pairs:
                    yield table, row, (pair, "", label)

        needed = CHARACTERS_PER_TOKEN * tokens_trained(spec, USUAL_BATCH, length)
        files = source.select(TEXT_KINDS, TEXT_FORMATS)
        rows = enough_rows(
            source, files, read, math.inf if source.whole else max(LEAST_READ, needed)
        )
        self._store = Store(source.scratch / "sentences.arrow", rows, (str, str, int))
        self.labelled = labels.finish()

    def __len__(self) -> int:
        return len(self._store)

    def _encode(self, rows: Rows) -> Any:
        texts, pairs = self._store.take(TEXT, rows), self._store.take(PAIR, rows)
        return self._tokenizer(
            texts, pairs if any(pairs) else None, truncation=True, max_length=self._length
        )

    def by_length(self, rows: Rows) -> Rows:
        chunks = np.array_split(rows, math.ceil(len(rows) / 1024))
        lengths = [len(ids) for chunk in chunks for ids in self._encode(chunk)["input_ids"]]
        return rows[np.argsort(lengths, kind="stable")]

    def inputs(self, rows: Rows) -> dict[str, Tensor]:
        encoded = self._encode(rows)
        longest = max(map(len, encoded["input_ids"]))
        length = min(padded_length(longest, self._coarse), self._length)
        padded = self._tokenizer.pad(
            encoded, padding="max_length", max_length=length, return_attention_mask=True
        )
        inputs = {name: torch.tensor(padded[name]) for name in self._arguments if name in padded}
        check_ids(int(inputs["input_ids"].max()), self._loaded)
        return inputs

    def labels(self, rows: Rows) -> Tensor:
        return torch.tensor(self._store.take(LABEL, rows))
