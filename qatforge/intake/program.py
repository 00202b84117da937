"""Admits a `.pt2` program without torch: checks it, and writes a new archive of what was checked.

`torch.export.load` unpickles, evaluates and imports what a file tells it to, so it only ever
sees the new archive.
"""

import json
import math
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from qatforge.errors import InputError
from qatforge.intake.program_schema import ELEMENT_BYTES, Payloads, Program, TensorMeta

MAX_ENTRIES = 50_000
MAX_JSON_BYTES = 64 << 20
MAX_INPUT_ELEMENTS = 1 << 27
"""In one example."""
MAX_EXPANDED_BYTES = 256 << 20
"""What views and broadcasts may add to twice the bytes that are stored."""

_GRAPH = "models/model.json"
_CONFIGS = {
    "data/weights/": "data/weights/model_weights_config.json",
    "data/constants/": "data/constants/model_constants_config.json",
}
_FIXED = {
    "archive_format": b"pt2",
    "archive_version": b"0",
    "byteorder": b"little",
    ".data/version": b"6\n",
    ".data/serialization_id": b"0",
    "data/sample_inputs/model.pt": b"",  # a pickle, so it is never copied
}
_PAYLOAD = re.compile(r"data/(weights/weight|constants/tensor)_[0-9]{1,6}")
_SAVE_AGAIN = "Save it again with torch.export.save, in torch 2.11 or later."

Entries = dict[str, zipfile.ZipInfo]


class _Refused(Exception):
    """The message says why, and `_opened` adds the file's name."""


def check_program(path: Path) -> None:
    """Raise InputError unless this is a program that a job can train. Reads no weights."""
    with _opened(path) as archive:
        _checked(archive)


def admit_program(path: Path, destination: Path) -> Path:
    """Write the checked program to the new file `destination`, which is safe to load."""
    unfinished = destination.with_name(f"{destination.name}.tmp")
    with _opened(path) as archive:
        documents, payloads = _checked(archive)
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(unfinished, archive, documents, payloads)
            return unfinished.replace(destination)
        finally:
            unfinished.unlink(missing_ok=True)


def _write(
    path: Path, source: zipfile.ZipFile, documents: dict[str, BaseModel], payloads: Entries
) -> None:
    texts = {
        name: json.dumps(document.model_dump(exclude_unset=True)).encode()
        for name, document in documents.items()
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (_FIXED | texts).items():
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), content)
        for name, entry in payloads.items():
            copy = zipfile.ZipInfo(f"model/{name}")
            copy.file_size = entry.file_size
            with source.open(entry) as reader, archive.open(copy, "w") as writer:
                shutil.copyfileobj(reader, writer, 1 << 20)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.compress_size for entry in archive.infolist()) > path.stat().st_size:
                raise zipfile.BadZipFile("its entries overlap")
            yield archive
    except (zipfile.BadZipFile, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path.name} is cut short, damaged or not a .pt2 file ({error}). {_SAVE_AGAIN}"
        ) from error
    except _Refused as reason:
        raise InputError(f"{path.name} cannot be used. {reason}") from None


def _checked(archive: zipfile.ZipFile) -> tuple[dict[str, BaseModel], Entries]:
    """The JSON documents, cleaned, and the entries that hold the tensors they name."""
    entries = _entries(archive)
    program = _read(archive, entries[_GRAPH], Program)
    _check_inputs(program)
    documents: dict[str, BaseModel] = {_GRAPH: program}
    payloads: Entries = {}
    view_bytes: dict[tuple[str, str], int] = {}
    for folder, config in _CONFIGS.items():
        documents[config] = listed = _read(archive, entries[config], Payloads)
        for name, payload in listed.config.items():
            file, meta = folder + payload.path_name, payload.tensor_meta
            if file not in entries or not _fits(meta, entries[file].file_size):
                raise _Refused(f"It does not hold the values of {name}. {_SAVE_AGAIN}")
            payloads[file] = entries[file]
            elements = math.prod(size.example for size in meta.sizes)
            view_bytes[file, meta.model_dump_json()] = elements * ELEMENT_BYTES[meta.dtype]
    stored = sum(entry.file_size for entry in payloads.values())
    if sum(view_bytes.values()) > 2 * stored + MAX_EXPANDED_BYTES:
        raise _Refused("Its tensors are far larger than the bytes behind them. Save dense ones.")
    return documents, payloads


def _entries(archive: zipfile.ZipFile) -> Entries:
    listed = [entry for entry in archive.infolist() if not entry.is_dir()]
    if len(listed) > MAX_ENTRIES:
        raise _Refused(f"It has over {MAX_ENTRIES:,} entries.")
    entries = {entry.filename.partition("/")[2]: entry for entry in listed}
    if "data.pkl" in entries:
        raise _Refused(
            "It is a pickle from torch.save or torch.jit.save, which could run code. "
            "Write it with torch.export.save(torch.export.export(model, ...), path)."
        )
    documents = (_GRAPH, *_CONFIGS.values())
    if not all(name in entries for name in (*documents, "archive_version", "byteorder")):
        raise _Refused(f"It is not laid out as a .pt2 file is. {_SAVE_AGAIN}")
    if len(entries) < len(listed) or len({e.filename.partition("/")[0] for e in listed}) > 1:
        raise _Refused(f"It has repeated entries, or several top folders. {_SAVE_AGAIN}")
    for name, entry in entries.items():
        known = name in _FIXED or name in documents or name.startswith("extra/")
        if not known and not _PAYLOAD.fullmatch(name):
            raise _Refused(f"It holds {name[:80]!r}, which is no graph or tensor. {_SAVE_AGAIN}")
        encrypted = entry.flag_bits & 1
        if entry.compress_type or encrypted or entry.file_size != entry.compress_size:
            raise _Refused("It was zipped again. Use the file as torch.export.save wrote it.")
    for name in ("archive_version", "byteorder"):
        with archive.open(entries[name]) as entry_file:
            if entry_file.read(16) != _FIXED[name]:
                raise _Refused(f"Its {name} is not {_FIXED[name].decode()}. {_SAVE_AGAIN}")
    return entries


def _read[Document: BaseModel](
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, schema: type[Document]
) -> Document:
    if entry.file_size > MAX_JSON_BYTES:
        raise _Refused(f"Its graph takes over {MAX_JSON_BYTES >> 20} MiB, the most that is read.")
    try:
        data = json.loads(archive.read(entry))
        if schema is Program:
            _check_eval_mode(data)
        return schema.model_validate(data)
    except ValidationError as error:
        raise _Refused(first_problem(error)) from None
    except (ValueError, RecursionError, LookupError, TypeError):
        raise _Refused(f"Its {Path(entry.filename).name} is damaged. {_SAVE_AGAIN}") from None


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    return f"At {'.'.join(map(str, problem['loc']))[:200]!r}: {problem['msg']}."


def _check_eval_mode(data: Any) -> None:
    """This comes before the schema, whose complaint would be about some operator of training."""
    for node in data["graph_module"]["graph"]["nodes"]:
        given = {argument["name"]: argument["arg"] for argument in node["inputs"]}
        drops = given.get("train") == {"as_bool": True} and given.get("p") != {"as_float": 0.0}
        tracks = given.get("training") == {"as_bool": True} and "as_tensor" in given["running_mean"]
        if drops or tracks:
            raise _Refused("It was exported in training mode. Export model.eval() instead.")


def _check_inputs(program: Program) -> None:
    module = program.graph_module
    shapes = {}
    for spec in module.signature.input_specs:
        if spec.user_input:
            tensor = spec.user_input.arg.as_tensor
            if tensor is None or tensor.name not in module.graph.tensor_values:
                raise _Refused("One of its inputs is not a tensor. Pass tensors alone.")
            shapes[tensor.name] = module.graph.tensor_values[tensor.name].sizes
    if not shapes:
        raise _Refused("It takes no tensor. Export it with an example batch.")
    for name, sizes in shapes.items():
        if not sizes or sizes[0].as_expr is None:
            raise _Refused(
                f"The batch size of {name} is fixed. Export it with a batch of 2 or more and: "
                f"torch.export.export(model.eval(), ({', '.join(shapes)},), dynamic_shapes="
                f"({', '.join(['{0: torch.export.Dim.DYNAMIC}'] * len(shapes))},))"
            )
        lengths = [size.example for size in sizes[1:]]
        if min(lengths, default=1) < 1 or math.prod(lengths) > MAX_INPUT_ELEMENTS:
            raise _Refused(f"One example of {name} must hold 1 to {MAX_INPUT_ELEMENTS:,} values.")


def _fits(meta: TensorMeta, file_bytes: int) -> bool:
    """Whether a stored tensor lies within its file. torch allocates any size for an empty one."""
    numbers = (*meta.sizes, *meta.strides, meta.storage_offset)
    if len(meta.sizes) != len(meta.strides) or any(
        n.as_int is None or n.as_int < 0 for n in numbers
    ):
        return False
    if any(size.example == 0 for size in meta.sizes):
        return True
    spans = (
        (n.example - 1) * step.example for n, step in zip(meta.sizes, meta.strides, strict=True)
    )
    return (meta.storage_offset.example + sum(spans) + 1) * ELEMENT_BYTES[meta.dtype] <= file_bytes
