"""Limits on the shape of JSON, checked on its bytes, before a parser spends memory on it."""

import itertools

from qatforge.errors import InputError
from qatforge.service.settings import Settings

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_STEPS = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def check_json_shape(body: bytes, settings: Settings) -> None:
    """A validator keeps half a kilobyte for each wrong value, so their number is limited too."""
    most = settings.max_json_values
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    pieces = unescaped.split(b'"', 4 * most + 1)  # A value and its key have four quotes.
    structure = b"".join(pieces[::2])
    if len(pieces) > 4 * most + 1 or sum(map(structure.count, b",]}")) > most:
        raise InputError(f"JSON may hold at most {most:,} values.")
    depths = itertools.accumulate(_STEPS.get(byte, 0) for byte in structure)
    if any(depth > settings.max_json_depth for depth in depths):
        raise InputError(f"JSON may be nested at most {settings.max_json_depth} deep.")
