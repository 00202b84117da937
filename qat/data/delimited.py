"""CSV and TSV as spreadsheets and scripts write them: find the separator and the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path

from qatforge.errors import InputError
from qatforge.qat.data.columns import (
    LABEL_NAMES,
    PAIR_NAMES,
    SAMPLE_ROWS,
    TEXT_NAMES,
    Row,
    Table,
    key_of,
)
from qatforge.qat.data.sources import MAX_ROW, read_lines

SEPARATORS = ",\t;|"
HEADER_WITHIN = 20
_KNOWN = frozenset((*TEXT_NAMES, *LABEL_NAMES, *chain(*PAIR_NAMES), "prompt", "instruction"))
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_TSV_CELL = r'( *"([^"]|"")*+"|(?! *")[^\t]*+)'
_WELL_QUOTED = re.compile(rf"{_TSV_CELL}(\t{_TSV_CELL})*+")

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int
    header: list[str]
    is_named: bool
    """The header has a name that we know."""
    fit: float
    """The share of the first rows that are as wide as the header."""

    @property
    def is_table(self) -> bool:
        return len(self.header) > 1 and self.fit >= 0.5


def find_layout(path: Path, chosen: Iterable[str]) -> Layout | None:
    """The reading under which the file's start looks most like a table. None if it is blank."""
    head = [line[:100_000] for line in islice(read_lines(path), SAMPLE_ROWS)]
    names = _KNOWN | set(map(key_of, chosen))
    usual = "," if ".csv" in path.name.lower() else "\t"
    layouts = filter(None, (_layout(head, separator, names) for separator in SEPARATORS))
    return max(
        layouts,
        key=lambda it: (it.is_table, it.is_named, it.fit, it.separator == usual),
        default=None,
    )


def _layout(head: list[str], separator: str, names: frozenset[str]) -> Layout | None:
    # An open quote in a TSV file may be plain text, so each of its lines is read alone.
    parts = [[line] for line in head] if separator == "\t" else [head]
    rows = []
    for start, part in enumerate(parts):
        reader = csv.reader(part, delimiter=separator, skipinitialspace=True)
        rows += [(start + reader.line_num, row) for row in reader if _filled(row)]
    if not rows:
        return None
    top = rows[:HEADER_WITHIN]
    known = [sum(key_of(cell) in names for cell in row) * _is_header(row) for _, row in top]
    if any(known):
        index = known.index(max(known))
    else:
        usual = min(2, Counter(_filled(row) for _, row in rows).most_common(1)[0][0])
        index = next((i for i, (_, row) in enumerate(top) if _filled(row) >= usual), 0)
    line, header = rows[index]
    fits = [len(row) == len(header) for _, row in rows[index + 1 :]]
    return Layout(separator, line, header, any(known), sum(fits) / len(fits) if fits else 1.0)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_header(row: list[str]) -> bool:
    return not any(_NUMBER.fullmatch(cell.strip()) or len(cell.split()) > 4 for cell in row)


def open_delimited(path: Path, layout: Layout, notes: list[str]) -> Table:
    keys = list(map(key_of, layout.header))
    is_named = layout.is_named or not _KNOWN.isdisjoint(keys)
    if not (is_named or _is_header(layout.header)):
        raise InputError(
            f"{path.name} has no header: line {layout.header_line} looks like data. "
            "Add a first line that names the columns, such as text and label."
        )
    if any(map(str.strip, islice(read_lines(path), layout.header_line - 1))):
        notes.append(
            f"{path.name}: the header is on line {layout.header_line}; what is above is left out."
        )
    if not is_named:
        notes.append(f"{path.name}: line {layout.header_line} is read as the columns' names.")
    if twice := [key for key, count in Counter(keys).items() if count > 1 and key in _KNOWN]:
        raise InputError(f'{path.name} has two columns named "{twice[0]}". Rename one.')
    return Table(path.name, "line", list(filter(None, keys)), partial(_read, path, layout))


def _read(path: Path, layout: Layout, columns: Sequence[str]) -> Iterator[Row]:
    keys = list(map(key_of, layout.header))
    places, width = [keys.index(column) for column in columns], len(keys)
    least = max(index for index, key in enumerate(keys) if key) + 1
    lines: Iterable[str] = islice(read_lines(path), layout.header_line, None)
    if layout.separator == "\t":
        lines = _with_bare_quotes_escaped(lines, width)
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=layout.separator,
        skipinitialspace=True,
        strict=True,
    )
    number = layout.header_line + 1
    try:
        for row in reader:
            if "".join(row).strip() not in ("", "```"):
                if len(row) != width and (len(row) < least or _filled(row[width:])):
                    raise InputError(
                        f"{path.name}, line {number}: the header has {width} cells, and this "
                        f"row has {len(row)}. Fill each column, and put quotes around text that "
                        f"holds {layout.separator!r}."
                    )
                yield number, [row[place] for place in places]
            number = layout.header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {number}: a quote is not closed where its cell ends. "
            'Close it, and write a quote inside quoted text as "".'
        ) from error


def _with_bare_quotes_escaped(lines: Iterable[str], width: int) -> Iterator[str]:
    """Spreadsheets quote TSV cells. Scripts do not, and there a quote is part of the text."""
    tabs = width - 1
    for line, following in pairwise(chain(lines, ["\t" * tabs])):
        stands_alone = '"' in line and line.count("\t") == tabs == following.count("\t")
        if stands_alone and not _WELL_QUOTED.fullmatch(line):
            line = '"' + line.replace('"', '""').replace("\t", '"\t"') + '"'
        yield line
