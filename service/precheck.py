"""Refuse a bad upload at once, by what its names, sizes and first bytes show.

The job checks everything again, and also what is too slow to check here: archives and programs.
"""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from qatforge.errors import InputError
from qatforge.intake.archives import ARCHIVE_SUFFIXES
from qatforge.intake.datasets import data_files
from qatforge.intake.models import INDEX, SETTINGS, admit_model
from qatforge.resources import Kind
from qatforge.service.storage.ledger import Blob, Ledger, entry_point

MAX_HEAD_BYTES = 2**22


def precheck(ledger: Ledger, kind: Kind, named: Mapping[str, Blob]) -> None:
    folders = {str(parent) for name in named for parent in PurePosixPath(name).parents}
    if clash := folders.intersection(named):
        raise InputError(f"{clash.pop()} names both a file and a folder. Rename one of them.")
    if not any(blob.size for blob in named.values()):
        raise InputError(f"{next(iter(named))} is empty. Check that it was saved or copied whole.")
    slow = (ARCHIVE_SUFFIXES if len(named) == 1 else ()) + ((".pt2",) if kind == "model" else ())
    if any(name.lower().endswith(slow) for name in named):
        return
    heads = {name: _head_size(ledger, kind, name, blob) for name, blob in named.items()}
    if max(heads.values()) > MAX_HEAD_BYTES:
        return
    # The engine's own checks, on a skeleton: sparse files that hold only what those checks read.
    with TemporaryDirectory() as scratch:
        skeleton = Path(scratch, kind)
        for name, blob in named.items():
            path = skeleton / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(ledger.store.read(blob.key, 0, heads[name])))
            os.truncate(path, blob.size if heads[name] else min(blob.size, 1))
        check = admit_model if kind == "model" else data_files
        check(entry_point(skeleton, named), Path(scratch))


def _head_size(ledger: Ledger, kind: Kind, name: str, blob: Blob) -> int:
    if kind != "model":
        return 0
    if PurePosixPath(name).name in (*SETTINGS, INDEX):
        return blob.size
    if not name.lower().endswith(".safetensors"):
        return 0
    start = b"".join(ledger.store.read(blob.key, 0, min(blob.size, 9)))
    header = int.from_bytes(start[:8], "little") if start[8:] == b"{" else 0
    return min(blob.size, 9 + header)
