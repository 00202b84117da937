"""JSON lines and JSON arrays, read as one stream of objects, whatever the suffix says."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from qatforge.errors import InputError
from qatforge.qat.data.columns import SAMPLE_ROWS, Row, Table, key_of
from qatforge.qat.data.sources import MAX_ROW, read_pieces, row_too_long

WRAPPERS = ("data", "rows", "records", "examples", "items")
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?://|```)[^\n]*(?:\n|\Z))*+")
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")
_LAST_COMMA = re.compile(r'("(?:[^"\\]++|\\.?)*+"?|//[^\n]*)|,(?=\s*[}\]])', re.DOTALL)
"""A comma before a closing bracket; or a string or a comment, in which such a comma stays."""
_decode = json.JSONDecoder(strict=False).raw_decode
_key = lru_cache(maxsize=1024)(key_of)


def open_json(path: Path) -> Table:
    keys = {key: None for _, record in islice(_records(path), SAMPLE_ROWS) for key in record}
    return Table(path.name, "line", list(keys), partial(_read, path))


def _read(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    for line, record in _records(path):
        yield line, [record.get(column) for column in columns]


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, row in _values(path):
        if isinstance(row, str):
            yield line, {"text": row}
        elif isinstance(row, dict):
            yield line, {_key(key): item for key, item in row.items()}
        else:
            raise InputError(
                f"{path.name}, line {line}: a row must be an object, "
                'such as {"text": "..."} or {"messages": [...]}.'
            )


def _wrapper_key(value: Any) -> str | None:
    if not isinstance(value, dict) or "text" in value:
        return None
    return next((name for name in WRAPPERS if isinstance(value.get(name), list)), None)


def _unwrapped(text: str, key: str, line: int) -> Iterator[tuple[int, Any]]:
    """The items under `key` in the valid object `text`, which starts on `line`, with their own."""

    def members(at: int) -> Iterator[tuple[int, Any]]:
        while (gap := _BETWEEN_MEMBERS.match(text, at)) and text[gap.end()] not in "]}":
            value, at = _decode(text, gap.end())
            yield gap.end(), value

    keys_and_values = members(1)
    pairs = zip(keys_and_values, keys_and_values, strict=True)
    counted = {name: at for (_, name), (at, _) in pairs}[key]
    line += text.count("\n", 0, counted)
    for at, item in members(counted + 1):
        line, counted = line + text.count("\n", counted, at), at
        yield line, item


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """The file's values, or those of the array that it is, each with the line that it starts on."""
    pieces = read_pieces(path, 2**20)
    text, start, line, is_first, in_array = next(pieces, ""), 0, 1, True, False
    while True:
        gap = _BETWEEN_VALUES.match(text, start)
        assert gap is not None
        at = gap.end()
        value_line = line + text.count("\n", start, at)
        if text.startswith("]" if in_array else "[", at) and (in_array or is_first):
            start, line, is_first, in_array = at + 1, value_line, False, not in_array
            continue
        try:
            value, end = _decode(text, at)
        except (ValueError, RecursionError) as error:
            if (mended := _LAST_COMMA.sub(r"\1", text[at:])) != text[at:]:
                text = text[:at] + mended
                continue
            # The value may only be cut by the end of what has been read. Read as much again.
            pending = len(text) - start
            is_cut = text.find("\n", getattr(error, "pos", at)) < 0 or "Unterminated" in str(error)
            if is_cut and pending > MAX_ROW:
                raise row_too_long(path, value_line) from error
            if is_cut and (more := "".join(islice(pieces, 1 + pending // 2**20))):
                text, start = text[start:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            cause = "the file ends early" if at == len(text) else getattr(error, "msg", "too deep")
            raise InputError(
                f"{path.name}, line {value_line}: the row that starts here is not valid JSON "
                f"({cause}). Mend it or remove it."
            ) from error
        if key := _wrapper_key(value):
            yield from _unwrapped(text[at:end], key, value_line)
        else:
            yield value_line, value
        start, line, is_first = end, value_line + text.count("\n", at, end), False
