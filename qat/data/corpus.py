"""A language model's text as one file of tokens, no longer than the job can use."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qatforge.errors import InputError
from qatforge.intake.datasets import kind_of
from qatforge.qat.data.chat import chat_columns, document
from qatforge.qat.data.columns import Table, text_columns
from qatforge.qat.data.sources import Source, read_pieces
from qatforge.qat.data.store import Store
from qatforge.qat.data.tables import TEXT_FORMATS, TEXT_KINDS, open_table
from qatforge.qat.data.texts import CHARACTERS_PER_TOKEN, TextRow, enough_rows
from qatforge.qat.data.tokenizing import check_ids
from qatforge.qat.models import Loaded
from qatforge.spec import JobSpec

PIECE = 2**15
SPREAD = 4
"""A large file's tokens are drawn from this many times more text than they cover."""


def read_tokens(
    source: Source, loaded: Loaded, tokenizer: Any, spec: JobSpec, most: int
) -> NDArray[np.int32]:
    """About `most` tokens: the first ones of a `whole` source, else pieces from all over it."""
    ending = tokenizer.eos_token or "\n\n"

    def read(path: Path) -> Iterator[tuple[Table | None, int, TextRow]]:
        if kind_of(path) == "text":
            yield from ((None, 0, (piece,)) for piece in read_pieces(path, PIECE))
            if len(files) > 1:
                yield None, 0, (ending,)
            return
        table = open_table(path, spec, source.notes)
        columns = None if spec.text_column else chat_columns(table)
        for row, cells in table.read(columns or text_columns(table, spec.text_column)):
            text = document(cells, tokenizer, table, row)
            if text.strip() and not text.rstrip().endswith(ending):
                text += ending
            yield table, row, (text,)

    files = source.select(TEXT_KINDS, TEXT_FORMATS)
    characters = most * CHARACTERS_PER_TOKEN * (1 if source.whole else SPREAD)
    # Scores come from the start of the first file on, so there the files get no equal shares.
    rows = enough_rows(source, files, read, characters, in_order=source.whole)
    texts = Store(
        source.scratch / "text.arrow", ((it,) for it in _pieces(row[0] for row in rows)), (str,)
    )

    def encode(index: int) -> list[int]:
        text = texts.take(0, [index])[0]
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    if not any(texts.take(0, [index])[0].strip() for index in range(len(texts))):
        raise InputError(f"{source.name} is empty: it has no text. Give a file with some.")
    stride = 1 if source.whole else max(1.0, len(texts) * len(encode(0)) / most)
    path, count = source.scratch / "tokens.bin", 0
    path.unlink(missing_ok=True)  # an earlier task may still have it mapped
    with path.open("wb") as file:
        for index in np.arange(0, len(texts), stride).astype(int):
            ids = encode(index)
            check_ids(max(ids, default=0), loaded)
            file.write(np.array(ids, np.int32).tobytes())
            if (count := count + len(ids)) >= most and source.whole:
                break
    if stride > 1:
        source.notes.append(
            f"{source.name} has more text than this job needs: {count:,} tokens of it are used."
        )
    return np.memmap(path, np.int32, "r") if count else np.zeros(0, np.int32)


def _pieces(texts: Iterator[str]) -> Iterator[str]:
    """The same text in pieces of about one size, cut before a word so that tokens stay whole."""
    pending = ""
    for text in texts:
        pending, start = pending + text, 0
        while len(pending) - start > PIECE:
            space = pending.rfind(" ", start + PIECE // 2, start + PIECE)
            end = space if space > 0 else start + PIECE
            yield unicodedata.normalize("NFC", pending[start:end])
            start = end
        pending = pending[start:]
    if pending:
        yield unicodedata.normalize("NFC", pending)
