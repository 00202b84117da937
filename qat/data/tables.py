"""Open a file of any tabular format as a `Table`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from qatforge.errors import InputError
from qatforge.intake.datasets import Kind, kind_of
from qatforge.qat.data.columns import Row, Table, key_of
from qatforge.qat.data.delimited import find_layout, open_delimited
from qatforge.qat.data.json_rows import open_json
from qatforge.qat.data.sources import read_lines
from qatforge.spec import JobSpec

TEXT_KINDS: tuple[Kind, ...] = ("delimited", "json", "parquet", "text")
TEXT_FORMATS = "text: CSV, TSV, JSONL, JSON, Parquet or .txt"


def open_table(path: Path, spec: JobSpec, notes: list[str]) -> Table:
    table = _open(path, spec, notes)
    if table is None or not table.columns or next(table.read([]), None) is None:
        raise InputError(f"{path.name} is empty: it has no rows of data. Give a file with some.")
    return table


def _open(path: Path, spec: JobSpec, notes: list[str]) -> Table | None:
    kind = kind_of(path)
    if kind == "json":
        return open_json(path)
    if kind == "parquet":
        return _open_parquet(path)
    chosen = [name for it in (spec.text_column, spec.label_column) if it for name in it.split(",")]
    layout = find_layout(path, chosen)
    if layout is None:
        return None
    # Excel saves tab-separated tables as .txt.
    is_table = layout.is_table and (layout.is_named or layout.separator == "\t")
    if kind == "text" and not is_table:
        return Table(path.name, "line", ["text"], partial(_read_plain, path))
    return open_delimited(path, layout, notes)


def _read_plain(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield number, [line] * len(columns)


@contextmanager
def _parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path.name} is cut short or is not Parquet. Copy it again.") from error


def _open_parquet(path: Path) -> Table:
    with _parquet(path) as file:
        schema = file.schema_arrow
    names = {key_of(name): name for name in schema.names}
    class_names = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        class_names = {
            key_of(name): list(map(str, feature["names"]))
            for name, feature in features.items()
            if "names" in feature
        }
    return Table(path.name, "row", list(names), partial(_read_parquet, path, names), class_names)


def _read_parquet(path: Path, names: dict[str, str], columns: Sequence[str]) -> Iterator[Row]:
    wanted, number = [names[column] for column in columns], 0
    with _parquet(path) as file:
        for batch in file.iter_batches(256, columns=list(dict.fromkeys(wanted)), use_threads=False):
            values = [batch.column(name).to_pylist() for name in wanted]
            for index in range(batch.num_rows):
                yield (number := number + 1), [column[index] for column in values]
