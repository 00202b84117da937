"""One data set as the user gave it, and the reading of its text files."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

from qatforge.errors import InputError
from qatforge.intake.archives import LIMITS
from qatforge.intake.datasets import Kind, data_files, kind_of

MAX_ROW = 2**26
"""Characters in one line, cell or JSON value."""


@dataclass(frozen=True)
class Source:
    name: str
    root: Path
    files: list[Path]
    scratch: Path
    scored: bool
    """Whether scores come from it, so that its labels are read."""
    whole: bool
    """Whether every row is used, however many there are."""
    notes: list[str]

    @classmethod
    def open(
        cls, path: Path, scratch: Path, notes: list[str], *, scored: bool, whole: bool
    ) -> Self:
        scratch.mkdir(parents=True, exist_ok=True)
        return cls(path.name, *data_files(path, scratch), scratch, scored, whole, notes)

    def holds(self, kind: Kind) -> bool:
        return any(kind_of(file) == kind for file in self.files)

    def select(self, kinds: tuple[Kind, ...], wanted: str) -> list[Path]:
        """The files of these kinds. The user is told of any others."""
        files = [file for file in self.files if kind_of(file) in kinds]
        if not files:
            raise InputError(f"{self.name} is not data for this model, which needs {wanted}.")
        if others := [file for file in self.files if kind_of(file) not in kinds]:
            self.notes.append(
                f"{self.name}: left out {len(others):,} files of other kinds, "
                f"such as {others[0].name}."
            )
        return files

    def note_cut(self, count: int, unit: str) -> None:
        self.notes.append(
            f"{self.name} is larger than this job needs: its first {count:,} {unit} are used. "
            "If it is sorted, shuffle it."
        )


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path.name} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path.name} is cut short or is not gzip. Copy it again.") from error


def read_pieces(path: Path, size: int) -> Iterator[str]:
    """The file's text in pieces of `size` characters, with every kind of line end as \\n."""
    room = LIMITS.room_for(path)
    with _open_text(path) as file:
        while piece := file.read(size):
            if (room := room - len(piece)) < 0:
                raise InputError(
                    f"{path.name} unpacks to over {LIMITS.ratio} times its size, which is the "
                    "limit. Give it without compression."
                )
            yield piece


def read_lines(path: Path) -> Iterator[str]:
    """Each line, without its end."""
    count, rest = 0, ""
    for piece in read_pieces(path, 2**20):
        *lines, rest = (rest + piece).split("\n")
        count += len(lines)
        yield from lines
        if len(rest) > MAX_ROW:
            raise row_too_long(path, count + 1)
    if rest:
        yield rest


def row_too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path.name}, line {line}: the row has more than {MAX_ROW:,} characters, which is the "
        "limit. Split it into rows, one a line."
    )
