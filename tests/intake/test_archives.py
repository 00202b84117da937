import gzip
import io
import random
import stat
import tarfile
import zipfile

import pytest

from qatforge.errors import InputError
from qatforge.intake.archives import Limits, unpack


def packed(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.fixture(params=["a.zip", "a.tar.gz"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_wrapping_folder_and_clutter_are_left_behind(archive, tmp_path):
    files = {"./my data/a.csv": b"a", "my data/b/c.csv": b"c", "my data/.DS_Store": b"x"}
    root = unpack(packed(archive, files | {"__MACOSX/my data/._a.csv": b"x"}), tmp_path / "out")
    found = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.*")}
    assert found == {"a.csv": b"a", "b/c.csv": b"c"}


@pytest.mark.parametrize("name", ["../left", "a/../../left", "..\\left", "C:left", "{here}/left"])
def test_nothing_leaves_the_folder(archive, tmp_path, name):
    with pytest.raises(InputError, match="outside its folder"):
        unpack(packed(archive, {name.format(here=tmp_path): b"x"}), tmp_path / "out")
    assert not list(tmp_path.rglob("*left"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"zeros": bytes(2**20)}, "unpacks to more than"),
        ({str(number): b"" for number in range(11)}, "more than 10 files"),
        ({"a/" * 40 + "b": b""}, "folders deep"),
        ({"a" * 300: b""}, "too long"),
        ({"a": b"", "a/b": b""}, "one name twice"),
    ],
)
def test_limits(archive, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        unpack(packed(archive, files), tmp_path / "out", Limits(files=10, small=1000))
    assert not any(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_tar_links_and_devices_are_refused(tmp_path, kind):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        info = tarfile.TarInfo("link")
        info.type, info.linkname = kind, str(tmp_path)
        archive.addfile(info)
    with pytest.raises(InputError, match="link or a device"):
        unpack(tmp_path / "a.tar", tmp_path / "out")


def test_zip_links_are_refused(tmp_path):
    info = zipfile.ZipInfo("link")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(InputError, match="link or a device"):
        unpack(packed(tmp_path / "a.zip", {info: b".."}), tmp_path / "out")


def test_a_huge_tar_header_is_not_read(tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        info = tarfile.TarInfo("a")
        info.pax_headers = {"comment": "x" * 2**21}
        archive.addfile(info)
    with pytest.raises(InputError, match="damaged"):
        unpack(tmp_path / "a.tgz", tmp_path / "out")


def test_a_truncated_archive_says_so(archive, tmp_path):
    whole = packed(archive, {"a": str(list(range(5000))).encode()}).read_bytes()
    archive.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="cut short"):
        unpack(archive, tmp_path / "out")


def test_a_tar_that_is_cut_anywhere_never_passes_for_a_shorter_one(tmp_path):
    whole = gzip.decompress(packed(tmp_path / "a.tgz", {"a": b"a", "b": b"b"}).read_bytes())
    damaged = [whole[:size] for size in range(256, 2048, 256)]
    damaged.append(whole[:1024] + b"c" + whole[1025:])  # the second name, under its checksum
    for number, content in enumerate(damaged):
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(InputError, match="cut short"):
            unpack(tmp_path / "a.tar", tmp_path / str(number))


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz"])
def test_a_flipped_bit_in_compressed_weights_is_noticed(tmp_path, kind):
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(200_000))
    archive = tmp_path / f"a.tar.{kind}"
    small_blocks = {"compresslevel": 1} if kind == "bz2" else {}
    with tarfile.open(archive, f"w:{kind}", **small_blocks) as tar:
        tar.add(tmp_path / "weights", "weights")
    assert (unpack(archive, tmp_path / "whole") / "weights").stat().st_size == 200_000
    content = bytearray(archive.read_bytes())
    content[150_000] ^= 1
    archive.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        unpack(archive, tmp_path / "out")


def test_a_folder_that_was_packed_by_its_path_through_a_hidden_one(archive, tmp_path):
    files = {"home/me/.cache/model/a.json": b"a", "home/me/.cache/model/.git/HEAD": b"x"}
    root = unpack(packed(archive, files), tmp_path / "out")
    assert [path.name for path in root.iterdir()] == ["a.json"]


def test_the_compression_that_windows_gives_large_files_is_named(tmp_path):
    content = bytearray(packed(tmp_path / "a.zip", {"a": b"a"}).read_bytes())
    content[content.index(b"PK\x01\x02") + 10] = 9
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(InputError, match="Deflate64"):
        unpack(tmp_path / "a.zip", tmp_path / "out")
