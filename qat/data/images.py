"""Images in class folders or in Parquet, decoded when a batch asks for them."""

import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from qatforge.errors import InputError
from qatforge.qat.data.columns import Table, listed
from qatforge.qat.data.examples import Examples, Rows
from qatforge.qat.data.labels import NO_LABEL, Classes, Labels
from qatforge.qat.data.sources import Source
from qatforge.qat.data.store import Store
from qatforge.qat.data.tables import open_table
from qatforge.spec import JobSpec

# Pillow reads others too, some of them by starting a program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
LEAST_READ = 20_000
USUAL_BATCH = 64
CONTENT, PLACE, LABEL = range(3)

Prepare = Callable[[Image.Image, str], Tensor]
"""Makes the model's input of one image. The string says where the image is, for errors."""


@contextmanager
def _opened(file: Path | io.BytesIO, place: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{place} has too many pixels to decode. Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{place} is cut short, or is not one of {', '.join(FORMATS)}. Replace or remove it."
        ) from error


class Images(Examples):
    def __init__(
        self,
        source: Source,
        spec: JobSpec,
        classes: Classes | None,
        argument: str,
        prepare: Prepare,
    ) -> None:
        self.name, self._argument, self._prepare = source.name, argument, prepare
        self._source, self._spec = source, spec
        self._classes = classes if source.scored else None
        needed = max(LEAST_READ, (spec.steps or 0) * (spec.batch_size or USUAL_BATCH))
        self._most = 2**62 if source.whole else needed
        self._in_files = source.holds("image")
        rows = self._from_folders() if self._in_files else self._from_parquet()
        self._store = Store(source.scratch / "images.arrow", rows, (bytes, str, int))

    def _from_folders(self) -> Iterator[tuple[bytes, str, int]]:
        source = self._source
        files = source.select(("image",), "images")
        numbers = self._folder_numbers(files)
        self.labelled = bool(numbers)
        if len(files) > self._most:
            source.notes.append(
                f"{source.name} is larger than this job needs: {self._most:,} of its "
                f"{len(files):,} images are used, evenly from all folders."
            )
            files = [files[index * len(files) // self._most] for index in range(self._most)]
        for file in files:
            name = file.relative_to(source.root)
            with _opened(file, place := f"{source.name}: {str(name)!r}"):
                yield os.fsencode(file), place, numbers.get(name.parts[0], NO_LABEL)

    def _folder_numbers(self, files: list[Path]) -> dict[str, int]:
        source, classes = self._source, self._classes
        names = [file.relative_to(source.root) for file in files]
        folders = sorted({name.parts[0] for name in names if len(name.parts) > 1})
        if classes is None or not folders:
            return {}
        if loose := [name for name in names if len(name.parts) == 1]:
            raise InputError(
                f"{source.name}: {str(loose[0])!r} is in no class folder, and other images are. "
                "Move it into one, or remove it."
            )
        found = {folder: classes.find(folder) for folder in folders}
        unknown = [folder for folder, number in found.items() if number is None]
        if not unknown:
            return {folder: number or 0 for folder, number in found.items()}
        if not (classes.are_unnamed and len(folders) == len(classes.names)):
            raise classes.unknown(f"{source.name}, a class folder", unknown[0])
        source.notes.append(
            "The model does not name its classes, so the folders are numbered in sorted order, "
            f"from {folders[0]!r} as 0, as torchvision does."
        )
        return {folder: number for number, folder in enumerate(folders)}

    def _from_parquet(self) -> Iterator[tuple[bytes, str, int]]:
        source = self._source
        labels = Labels(source, self._classes, self._spec.label_column)
        files = source.select(("parquet",), "images: class folders, an archive of them, or Parquet")
        count, is_cut = 0, False
        for done, path in enumerate(files):
            table = open_table(path, self._spec, source.notes)
            column, share = _image_column(table), (self._most - count) / (len(files) - done)
            for row, (cell, *label) in table.read([column, *labels.column(table, [column])]):
                if row > max(share, 1):
                    is_cut = True
                    break
                content, count = _image_bytes(cell) or b"", count + 1
                with _opened(io.BytesIO(content), place := f"The image at {table.place(row)}"):
                    yield content, place, labels.read(table, row, label)
        if is_cut:
            source.note_cut(count, "images")
        self.labelled = labels.finish()

    def __len__(self) -> int:
        return len(self._store)

    def _load(self, content: bytes, place: str) -> Tensor:
        file = Path(os.fsdecode(content)) if self._in_files else io.BytesIO(content)
        with _opened(file, place) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # convert() would clip these at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return self._prepare(image, place)

    def inputs(self, rows: Rows) -> dict[str, Tensor]:
        contents, places = self._store.take(CONTENT, rows), self._store.take(PLACE, rows)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(self._load, contents, places))
        if odd := [
            at for at, it in zip(places, images, strict=True) if it.shape != images[0].shape
        ]:
            raise InputError(
                f"{odd[0]} differs in size from {places[0]}, and the model's preprocessor leaves "
                "it so. Resize the images to one size."
            )
        return {self._argument: torch.stack(images)}

    def labels(self, rows: Rows) -> Tensor:
        return torch.tensor(self._store.take(LABEL, rows))


def _image_bytes(cell: object) -> bytes | None:
    """Hugging Face data sets wrap the bytes in a struct, with a path that is never followed."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def _image_column(table: Table) -> str:
    _, first = next(table.read(table.columns))
    found = [name for name, cell in zip(table.columns, first, strict=True) if _image_bytes(cell)]
    if len(found) == 1 or "image" in found:
        return "image" if "image" in found else found[0]
    raise InputError(
        f"{table.name} must have one column of image bytes, or one named image. "
        f"Its columns are {listed(table.columns)}."
    )
