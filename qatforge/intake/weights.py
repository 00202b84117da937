"""Tell whole safetensors files from truncated ones, pickles and pointers, by their headers."""

import json
from pathlib import Path

from qatforge.errors import InputError

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib")
PICKLE_STARTS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))
MAX_HEADER = 100_000_000  # the format's own limit


def pickle_refusal(path: Path) -> InputError:
    return InputError(
        f"{path.name} is a pickle, which can run code when it is loaded, so it is not accepted. "
        "Save the model as safetensors with save_pretrained(), or as .pt2 with torch.export.save()."
    )


def check_safetensors(path: Path) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start.startswith(b"version h"):
            raise InputError(f"{path.name} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        if size > 8 and (start[8:] != b"{" or length > MAX_HEADER):
            raise pickle_refusal(path) if start.startswith(PICKLE_STARTS) else _damaged(path)
        expected = 8 + length
        if size > expected:
            expected += _data_size(path, start[8:] + file.read(length - 1))
    if size < expected or size <= 8:
        raise InputError(
            f"{path.name} is truncated: it has {size:,} bytes of at least {max(expected, 9):,}. "
            "Copy or download it again."
        )
    if size > expected:
        raise _damaged(path)


def _data_size(path: Path, header: bytes) -> int:
    try:
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        return max(int(tensor["data_offsets"][1]) for tensor in tensors.values())
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> InputError:
    return InputError(f"{path.name} is damaged, or is not a safetensors file. Save it again.")
