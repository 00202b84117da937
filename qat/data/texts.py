"""The rows of text in a source's tables, as many as the job can use."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from qatforge.errors import InputError
from qatforge.qat.data.columns import Table
from qatforge.qat.data.sources import Source
from qatforge.spec import JobSpec

LEAST_READ = 2**26
"""Characters read from a large data set, even by the shortest job."""
CHARACTERS_PER_TOKEN = 8  # twice the usual, to read too much rather than too little

TextRow = tuple[Any, ...]
"""A text first, then whatever goes with it."""


def tokens_trained(spec: JobSpec, batch_size: int, length: int) -> int:
    return (spec.steps or 0) * (spec.batch_size or batch_size) * length


def text_of(value: Any, table: Table, row: int) -> str:
    if isinstance(value, str):
        if value.isascii():
            return value
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return unicodedata.normalize("NFC", value.encode(errors="replace").decode())
    if value is None or isinstance(value, int | float):
        return "" if value is None or value != value else str(value)
    raise InputError(
        f"{table.place(row)}: the text is a {type(value).__name__}, not a string. "
        "Choose a column of strings with --text-column."
    )


def enough_rows(
    source: Source,
    files: Sequence[Path],
    read: Callable[[Path], Iterator[tuple[Table | None, int, TextRow]]],
    characters: float,
    *,
    in_order: bool = False,
) -> Iterator[TextRow]:
    """Rows up to `characters` in all: an equal share of each file, or else the first `in_order`.

    `read` gives each row with its table and its place; plain text has neither.
    """
    used, count, blanks, first_blank, is_cut = 0, 0, 0, "", False
    for index, path in enumerate(files):
        if used >= characters:
            is_cut = True
            break
        share = used + (characters - used) / (1 if in_order else len(files) - index)
        for table, number, row in read(path):
            if used >= share:
                is_cut = True
                break
            if table is None or row[0].strip():
                used, count = used + len(row[0]) + 16, count + 1
                yield row
            else:
                blanks, first_blank = blanks + 1, first_blank or table.place(number)
    if not count:
        raise InputError(f"{source.name} is empty: it has no text. Give a file with some.")
    if blanks:
        source.notes.append(f"Rows left out for having no text: {blanks:,}, from {first_blank}.")
    if is_cut and not in_order:
        source.note_cut(used, "characters")
