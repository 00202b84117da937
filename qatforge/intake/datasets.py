"""Which kind of data a file holds, by its name, and which files make up a data set."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Literal

from qatforge.errors import InputError
from qatforge.intake.archives import contents, emptied, is_archive, unpack, unwrap

Kind = Literal["delimited", "json", "parquet", "text", "arrays", "image"]
SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "delimited": (".csv", ".tsv", ".tab"),
    "json": (".jsonl", ".ndjson", ".json"),
    "parquet": (".parquet", ".pq"),
    "text": (".txt", ".text", ".md", ".rst", ".py", ".raw", ".tokens"),
    "arrays": (".npz", ".npy", ".safetensors"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm"),
}
FORMATS = (
    "CSV, TSV, JSONL, JSON or .txt (gzipped or not), Parquet, .npz, safetensors, "
    "or a folder of images; or a zip or tar of these"
)
_KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|citation|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


def kind_of(path: PurePath) -> Kind | None:
    name = path.name.lower()
    kind = _KINDS.get(PurePath(name.removesuffix(".gz")).suffix)
    return None if name.endswith(".gz") and kind not in ("delimited", "json", "text") else kind


def data_files(path: Path, scratch: Path) -> tuple[Path, list[Path]]:
    """The folder that holds a file, a folder or an archive's content, and every file of it."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file() and path.stat().st_size == 0:
        raise InputError(f"{path.name} is empty. Give a file with data in it.")
    if is_archive(path):
        root = unpack(path, emptied(scratch / "unpacked"))
    elif path.is_dir():
        root = unwrap(path)
    elif kind_of(path):
        return path.parent, [path]
    else:
        raise InputError(
            f"By its suffix, {path.name} is not a kind of file that can be read. Give {FORMATS}."
        )
    _refuse_mixed_splits(path.name, contents(root))
    files = [file for file in _walk(root, set()) if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not any(map(kind_of, files)):
        raise InputError(f"{path.name} holds no data files. Give {FORMATS}.")
    return root, files


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Links are followed, since data sets are often put together from them."""
    above = above | {folder.resolve()}
    for path in contents(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from _walk(path, above)


def _refuse_mixed_splits(name: str, inside: list[Path]) -> None:
    """Reading both would train on the user's test set."""
    # ImageNet has the classes "bullet train" and "test tube".
    parts = [path.name for path in inside if len(inside) < 10 or kind_of(path) == "parquet"]
    training = [part for part in parts if _TRAINING.search(part)]
    held_out = [part for part in parts if _HELD_OUT.search(part) and part not in training]
    if training and held_out:
        raise InputError(
            f"{name} holds more than one split: {training[0]} and {held_out[0]}. "
            "Give one as --data and the other as --eval."
        )
