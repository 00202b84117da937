"""A model's inputs as named arrays, one example a row, in .npz, .npy or safetensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qatforge.errors import InputError
from qatforge.intake.archives import emptied, unpack
from qatforge.qat.data.columns import LABEL_NAMES, key_of, listed
from qatforge.qat.data.examples import Examples, Rows
from qatforge.qat.data.sources import Source

CHECKED_ROWS = 2**16
CHECKED_VALUES = 2**27


@dataclass(frozen=True)
class Argument:
    """What a model takes under one name. None stands for "any"."""

    required: bool
    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None


@dataclass(frozen=True)
class _Array:
    name: str
    shape: tuple[int, ...]
    map: Callable[[], Any]
    """Called for each read, since a lasting map would keep every page that it had read."""

    def take(self, rows: Rows) -> Tensor:
        if isinstance(mapped := self.map(), np.ndarray):
            return torch.from_numpy(mapped[rows].astype(mapped.dtype.newbyteorder("=")))
        return torch.cat([mapped[row : row + 1] for row in rows.tolist()])


class Arrays(Examples):
    def __init__(
        self, source: Source, arguments: Mapping[str, Argument], label: str | None
    ) -> None:
        self.name, self._arguments, self._notes = source.name, arguments, source.notes
        arrays = _open_arrays(source)
        self._labels = self._find_labels(arrays, label)
        self._inputs = self._match([it for it in arrays if it is not self._labels])
        self.labelled = source.scored and self._labels is not None
        used = [*self._inputs.values(), *filter(None, [self._labels])]
        if len({array.shape[:1] for array in used}) > 1 or not used[0].shape:
            shapes = listed([f"{array.name} {list(array.shape)}" for array in used])
            raise InputError(
                f"{self.name} has the arrays {shapes}. Give each a first axis of one length, "
                "with one example a row."
            )
        self._count = used[0].shape[0]
        if not self._count:
            raise InputError(f"{self.name} is empty: its arrays have no rows. Give some.")
        for name, array in self._inputs.items():
            self._check(array, name, arguments[name])
        # Meet a NaN now and not hours into training, as far as a second's reading goes.
        width = max(1, sum(math.prod(array.shape[1:]) for array in self._inputs.values()))
        checked = np.arange(min(self._count, CHECKED_ROWS, CHECKED_VALUES // width + 1))
        for rows in np.array_split(checked, min(len(checked), 64)):
            self.inputs(rows)

    def _find_labels(self, arrays: list[_Array], chosen: str | None) -> _Array | None:
        by_key = {key_of(array.name): array for array in arrays}
        if chosen is not None and key_of(chosen) not in by_key:
            raise InputError(
                f'{self.name} has no array "{chosen}". Its arrays are {listed(list(by_key))}. '
                "Choose one with --label-column."
            )
        names = [key_of(chosen)] if chosen else set(LABEL_NAMES) - set(self._arguments)
        return next((array for key, array in by_key.items() if key in names), None)

    def _match(self, arrays: list[_Array]) -> dict[str, _Array]:
        by_key = {key_of(array.name): array for array in arrays}
        found = {name: by_key[key_of(name)] for name in self._arguments if key_of(name) in by_key}
        required = [name for name, argument in self._arguments.items() if argument.required]
        if not found and len(arrays) == len(required) == 1:
            return {required[0]: arrays[0]}
        if missing := [name for name in required if name not in found]:
            raise InputError(
                f'{self.name} has no array "{missing[0]}", which the model takes. Its arrays are '
                f"{listed([it.name for it in arrays]) or 'only labels'}. Name them as the model's "
                f"inputs: {listed(required)}."
            )
        if unused := [it.name for it in arrays if all(it is not used for used in found.values())]:
            self._notes.append(f"{self.name}: the model takes no {listed(unused)}; left out.")
        return found

    def _check(self, array: _Array, name: str, argument: Argument) -> None:
        shape, wanted = array.shape[1:], argument.shape and argument.shape[1:]
        if wanted is not None and (
            len(shape) != len(wanted)
            or any(size not in (None, given) for size, given in zip(wanted, shape, strict=True))
        ):
            raise InputError(
                f"{self.name}: a row of {array.name} has the shape {list(shape)}, and the model's "
                f"{name} needs {['any' if size is None else size for size in wanted]}. Reshape it."
            )
        given = array.take(np.zeros(1, np.int64)).dtype
        if argument.dtype and given.is_floating_point != argument.dtype.is_floating_point:
            raise InputError(
                f"{self.name}: {array.name} is {given}, and the model's {name} is "
                f"{argument.dtype}. Convert it, and scale it, as you did for training."
            )

    def __len__(self) -> int:
        return self._count

    def inputs(self, rows: Rows) -> dict[str, Tensor]:
        return {name: self._values(name, rows) for name in self._inputs}

    def _values(self, name: str, rows: Rows) -> Tensor:
        values = self._inputs[name].take(rows)
        if not values.is_floating_point():
            usual = torch.bool if values.dtype == torch.bool else torch.int64
            return values.to(self._arguments[name].dtype or usual)
        values = values.float()
        finite = values.isfinite().reshape(len(rows), -1).all(1).numpy()
        if not finite.all():
            raise InputError(
                f"{self.name}: row {rows[~finite][0]} of {self._inputs[name].name}, counting from "
                "0, holds NaN or infinity. Mend it or remove it."
            )
        return values

    def labels(self, rows: Rows) -> Tensor:
        assert self._labels is not None
        labels = self._labels.take(rows).reshape(len(rows), -1).double()
        return labels[:, 0].long() if labels.shape[1] == 1 else labels.argmax(1)

    def check_labels(self, classes: int) -> None:
        """Keep the labels if they are classes: one number a row, or one-hot rows."""
        if not self.labelled or self._labels is None:
            return
        for start in range(0, self._count, 4096):
            rows = np.arange(start, min(start + 4096, self._count))
            labels = self._labels.take(rows).reshape(len(rows), -1).double()
            is_one_hot = labels.shape[1] == classes and bool(((labels != 0).sum(1) == 1).all())
            is_number = labels.shape[1] == 1 and torch.equal(labels, labels.round())
            if classes < 2 or not (is_one_hot or is_number):
                self._notes.append(
                    f"{self.name}: {self._labels.name} does not give one of the model's classes "
                    "for each row, so the score is fidelity to the float model."
                )
                self.labelled = False
                return
            if is_number and len(wrong := rows[((labels < 0) | (labels >= classes))[:, 0].numpy()]):
                raise InputError(
                    f"{self.name}: row {wrong[0]} of {self._labels.name}, counting from 0, is "
                    f"{labels[wrong[0] - start, 0]:g}, and the model's classes are 0 to "
                    f"{classes - 1}. Mend it, or remove the labels."
                )


def _open_arrays(source: Source) -> list[_Array]:
    arrays: list[_Array] = []
    for number, path in enumerate(source.select(("arrays",), "arrays: .npz or safetensors")):
        if path.suffix.lower() == ".safetensors":
            arrays += _open_safetensors(path)
        elif path.suffix.lower() == ".npz":
            # Only a plain .npy file can be mapped.
            folder = unpack(path, emptied(source.scratch / f"arrays-{number}"))
            arrays += [_open_npy(member, path.name) for member in sorted(folder.glob("*.npy"))]
        else:
            arrays.append(_open_npy(path, source.name))
    if len({key_of(array.name) for array in arrays}) < len(arrays):
        raise InputError(f"{source.name} has two arrays of one name. Join them into one file.")
    return arrays


def _open_npy(path: Path, within: str) -> _Array:
    try:
        mapped = np.lib.format.open_memmap(path, "r")
        if mapped.dtype.kind not in "biuf":
            raise ValueError(mapped.dtype)
    except ValueError as error:
        raise InputError(
            f"{within}: {path.stem} is cut short, or holds something other than numbers; pickled "
            "objects are not accepted. Save a numeric array with numpy.savez()."
        ) from error
    return _Array(path.stem, mapped.shape, partial(np.lib.format.open_memmap, path, "r"))


def _open_safetensors(path: Path) -> list[_Array]:
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise InputError(
            f"{path.name} is cut short or is not safetensors. Copy it again."
        ) from error

    def mapped(name: str) -> Any:
        return safe_open(path, "pt").get_slice(name)

    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in sorted(file.keys())}
    return [_Array(name, shape, partial(mapped, name)) for name, shape in shapes.items()]
