"""Keeps the float model's outputs between scoring passes: small ones in memory, logits on disk."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

MAX_MEMORY_BYTES = 2**26
MAX_DISK_BYTES = 2**32
MAX_DISK_FRACTION = 0.1
"""Of the free space, so that the checkpoint and the export still fit."""


class OutputCache:
    def __init__(self, directory: Path | None) -> None:
        """Outputs that do not fit in memory go to `directory`. If it is None, they are not kept."""
        self._directory = directory
        self._entries: dict[str, Tensor | Path] = {}
        self._free_memory = MAX_MEMORY_BYTES
        free_disk = shutil.disk_usage(directory).free if directory else 0
        self._free_disk = min(MAX_DISK_BYTES, MAX_DISK_FRACTION * free_disk)

    def get_or_compute(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return the output stored under `key`, or else the result of `compute`."""
        if (entry := self._entries.get(key)) is not None:
            return entry if isinstance(entry, Tensor) else torch.load(entry, mmap=True)
        output = compute()
        if output.nbytes <= self._free_memory:
            self._free_memory -= output.nbytes
            self._entries[key] = output.cpu()
        elif self._directory and output.nbytes <= self._free_disk:
            self._free_disk -= output.nbytes
            self._entries[key] = path = self._directory / f"{key}.pt"
            torch.save(output, path)
        return output
