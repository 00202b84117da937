"""Rows kept in a memory-mapped Arrow file, so that memory does not grow with the data."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

_ARROW_TYPES = {str: pa.large_string(), bytes: pa.large_binary(), int: pa.int64()}
_CHUNK_BYTES = 2**22


class Store:
    def __init__(self, path: Path, rows: Iterable[Sequence[Any]], types: Sequence[type]) -> None:
        """The first value of a row is its text or its bytes."""
        schema = pa.schema([(str(index), _ARROW_TYPES[kind]) for index, kind in enumerate(types)])
        path.unlink(missing_ok=True)  # an earlier store may still have it mapped
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
            chunk, size = [], 0
            for row in rows:
                chunk.append(row)
                if (size := size + len(row[0]) + 200) > _CHUNK_BYTES:
                    writer.write_batch(pa.record_batch(list(zip(*chunk, strict=True)), schema))
                    chunk, size = [], 0
            if chunk:
                writer.write_batch(pa.record_batch(list(zip(*chunk, strict=True)), schema))
        self._columns = pa.ipc.open_file(pa.memory_map(str(path))).read_all().columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def take(self, column: int, rows: Iterable[int]) -> list[Any]:
        # Arrow's own take would first join the chunks of the whole column in memory.
        values = self._columns[column]
        return [values[int(row)].as_py() for row in rows]
