"""Unpack zip and tar archives, which can neither leave their folder nor fill the disk."""

import gzip
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, NamedTuple

from qatforge.errors import InputError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
)
MAX_DEPTH = 32
MAX_NAME_BYTES = 255
MAX_TAR_HEADER = 2**20
MAX_TAR_PADDING = 2**24
DEFLATE64 = 9
TOOL_FOLDERS = {".git", "__MACOSX", ".ipynb_checkpoints"}


@dataclass(frozen=True)
class Limits:
    """On what one compressed file may become."""

    bytes: int = 400 * 10**9
    files: int = 2_000_000
    ratio: int = 100
    small: int = 2**28
    """Up to this many bytes, any ratio is allowed."""

    def room_for(self, packed: Path) -> int:
        return min(self.bytes, max(self.small, self.ratio * packed.stat().st_size))


LIMITS = Limits()


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None
    """None for a folder."""


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def is_clutter(name: str) -> bool:
    """What operating systems and version control leave among a user's files."""
    return name.startswith(".") or name.lower() in {"__macosx", "thumbs.db", "desktop.ini"}


def contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def unwrap(folder: Path) -> Path:
    """Step into folders that hold nothing but one folder."""
    while len(inside := contents(folder)) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder


def emptied(folder: Path) -> Path:
    """Make a scratch folder anew, without what an earlier attempt left in it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def unpack(archive: Path, folder: Path, limits: Limits = LIMITS) -> Path:
    """Write the archive's files under `folder`, and return the folder that holds the content."""
    folder.mkdir(parents=True, exist_ok=True)
    room = limits.room_for(archive)
    written = 0
    try:
        for count, member in enumerate(_members(archive), 1):
            written += member.size
            if count > limits.files:
                raise InputError(
                    f"{archive.name} holds more than {limits.files:,} files. Send fewer."
                )
            if written > room:
                raise InputError(
                    f"{archive.name} unpacks to more than {room:,} bytes, the limit for an archive "
                    "of its size. Send less, or pack it without compression."
                )
            parts = _safe_parts(archive, member.name)
            if member.open and parts and not is_clutter(parts[-1]) and not TOOL_FOLDERS & {*parts}:
                _write(member, folder.joinpath(*parts))
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{archive.name} uses one name twice. Pack it again.") from error
    except (*DAMAGE, UnicodeError, NotImplementedError, OSError) as error:
        if getattr(error, "errno", None):  # The system's fault. bz2's OSError has no number.
            raise
        raise InputError(
            f"{archive.name} is cut short, damaged, or not a zip or tar archive. Pack it again."
        ) from error
    # A folder that was packed by its whole path may lie under a hidden one, such as ~/.cache.
    while len(inside := contents(folder) or list(folder.iterdir())) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder


def _write(member: _Member, path: Path) -> None:
    """Both libraries stop at the size that a member declares, so the count above holds."""
    source = member.open() if member.open else None
    assert source is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    with source, path.open("xb") as target:
        shutil.copyfileobj(source, target, 2**20)


def _safe_parts(archive: Path, name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or PureWindowsPath(name).drive or ".." in path.parts:
        raise InputError(
            f"{archive.name} holds {name[:200]!r}, which lies outside its folder. "
            "Pack it again with relative names."
        )
    sizes = [len(part.encode(errors="replace")) for part in path.parts]
    if len(sizes) > MAX_DEPTH or max(sizes, default=0) > MAX_NAME_BYTES or sum(sizes) > 2048:
        raise InputError(
            f"{archive.name} holds a name that is too long or over {MAX_DEPTH} folders deep: "
            f"{name[:200]!r}. Shorten it."
        )
    return path.parts


def _not_a_file(archive: Path, name: str) -> InputError:
    return InputError(
        f"{archive.name} holds {name[:200]!r}, which is a link or a device. Pack the files "
        "themselves: tar --dereference --hard-dereference, or zip without --symlinks."
    )


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It reads extended headers into memory whole."""
        if self.size < 0 or (not self.isreg() and self.size > MAX_TAR_HEADER):
            raise tarfile.TarError("oversized header")
        return super()._proc_member(tar)  # type: ignore[misc, no-any-return]


def _members(archive: Path) -> Iterator[_Member]:
    if archive.suffix.lower() in (".zip", ".npz"):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise _not_a_file(archive, entry.filename)
                if entry.flag_bits & 1:
                    raise InputError(f"{archive.name} is encrypted. Pack it without a password.")
                if entry.compress_type == DEFLATE64:
                    raise InputError(
                        f"{archive.name} uses Deflate64, as Windows does for large files, which "
                        "cannot be read. Pack it with tar, or give the folder itself."
                    )
                is_folder = entry.filename.endswith(("/", "\\"))
                opener = None if is_folder else partial(zipped.open, entry)
                yield _Member(entry.filename, entry.file_size, opener)
        return
    with tarfile.open(archive, tarinfo=_BoundedTarInfo) as tar:
        for info in tar:
            if not (info.isreg() or info.isdir()):
                raise _not_a_file(archive, info.name)
            extract = partial(tar.extractfile, info) if info.isreg() else None
            yield _Member(info.name, info.size, extract)
        # tarfile takes a cut or damaged header for the end, and stops before gzip's checksum.
        padding = tar.fileobj.read(MAX_TAR_PADDING)
        if not padding or any(padding[: tarfile.BLOCKSIZE]):
            raise tarfile.ReadError("no mark of the end")
