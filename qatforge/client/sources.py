"""What a user names as a model or a dataset, as the files that it is made of."""

import hashlib
import os
import tarfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from qatforge.errors import InputError
from qatforge.intake.archives import is_archive
from qatforge.intake.datasets import data_files
from qatforge.intake.hub import is_hub_name
from qatforge.intake.models import admit_model, model_files, unwrap_model
from qatforge.intake.program import check_program

PathLike = str | os.PathLike[str]

MAX_LOOSE_FILES = 32
"""A dataset of more files travels as one archive, since each file costs two requests."""


def find_model(model: PathLike) -> Path | str:
    """A local path, or else a hub name."""
    path = Path(model).expanduser()
    if os.fspath(model) and path.exists():
        return path
    if isinstance(model, str) and is_hub_name(model):
        return model
    raise InputError(
        f'There is no model at "{model}". Name a Hugging Face or timm folder, a .pt2 file, or a '
        "model on the hub as owner/name."
    )


def find_data(data: PathLike) -> Path:
    path = Path(data).expanduser()
    if not (os.fspath(data) and path.exists()):
        raise InputError(f'There is no file "{data}". Check the path, from {Path.cwd()}.')
    return path


def name_of(source: Path | str) -> str:
    """What a model or a dataset is called in lists and reports."""
    name = source if isinstance(source, str) else Path(os.path.abspath(source)).name  # noqa: PTH100
    return "".join(filter(str.isprintable, name))[:256] or "unnamed"


def files_of_model(path: Path) -> dict[str, Path]:
    """The files that a job reads. A bad model is refused here, before it is sent or loaded."""
    path = unwrap_model(path)
    if path.is_file() and path.suffix.lower() == ".pt2":
        check_program(path)
    elif not is_archive(path):
        with TemporaryDirectory(prefix="qatforge-") as scratch:
            admit_model(path, Path(scratch))  # it links the weights, so it is quick
    return _by_name(path, model_files(path) if path.is_dir() else [path])


def files_of_data(path: Path) -> dict[str, Path]:
    """Likewise for a dataset. An archive is left closed."""
    if is_archive(path):
        return _by_name(path, [path])
    with TemporaryDirectory(prefix="qatforge-") as scratch:
        return _by_name(*data_files(path, Path(scratch)))


def _by_name(root: Path, files: list[Path]) -> dict[str, Path]:
    for file in files:
        if not file.is_file():  # a pipe can be read only once
            raise InputError(f"{file} is not a regular file. Save its content, and name that file.")
    base = root if root.is_dir() else root.parent
    return {file.relative_to(base).as_posix(): file for file in sorted(files)}


def packed(files: Mapping[str, Path], scratch: Path) -> Mapping[str, Path]:
    """Many files as one archive, whose bytes depend on their names and content alone."""
    if len(files) <= MAX_LOOSE_FILES:
        return files
    archive = scratch / "data.tar"
    with tarfile.open(archive, "w") as tar:
        for name, path in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(entry, content)
    return {archive.name: archive}


def sha256_of(path: Path) -> str:
    """Remembered while the file is unchanged, so that a large model is read once."""
    status = path.stat()
    return _sha256(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _sha256(path: Path, _version: tuple[int, ...]) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
