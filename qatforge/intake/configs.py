"""The JSON settings of a model folder, some of which make transformers run or fetch things."""

import json
import re
from pathlib import Path
from typing import Any

from qatforge.errors import InputError

MAX_BYTES = 2**26
MAX_DEPTH = 32

_CODE = "asks for code from outside transformers"
_FILE = "names another file to load"
REFUSED = {
    "auto_map": _CODE,
    "experts_implementation": _CODE,
    "_experts_implementation": _CODE,
    "_experts_implementation_internal": _CODE,
    "configuration_files": _FILE,
    "transformers_weights": _FILE,
    "fast_tokenizer_files": _FILE,
    "checkpoint_path": _FILE,
    "pretrained_path": _FILE,
    "init_inputs": _FILE,
}
_BUILT_IN_ATTENTION = ("eager", "sdpa")
_TIMM_SOURCE = re.compile(r"(hf[-_]hub|local[-_]dir):", re.IGNORECASE)
# Tokenizers save the paths of the machine that wrote them. Those files are found by name anyway.
_STALE_PATH = ("_file", "_path", "_dir")
# Keys here are the user's own words, not settings.
_WORD_TABLES = ("label2id", "id2label", "weight_map")


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} is larger than {MAX_BYTES >> 20} MiB, the limit for it.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path.name} is not valid JSON ({error}). Copy or save the model again."
        ) from error


def checked_settings(path: Path) -> dict[str, Any]:
    """The file's settings, without paths. Raises if one of them is not plain data."""
    settings = read_json(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path.name} must hold a JSON object. Save the model again.")
    return dict(_checked(settings, path.name, 0))


def _checked(value: Any, file: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"{file} is nested more than {MAX_DEPTH} deep. Save the model again.")
    if isinstance(value, list):
        return [_checked(item, file, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        _check_setting(key, item, file)
    return {
        key: item if key in _WORD_TABLES else _checked(item, file, depth + 1)
        for key, item in value.items()
        if not (isinstance(item, str) and key.endswith(_STALE_PATH))
    }


def _check_setting(key: str, value: Any, file: str) -> None:
    if not value:
        return
    if key in ("quantization_config", "compression_config"):
        raise InputError(f"{file} describes a model that is already quantized. Give the float one.")
    reason = REFUSED.get(key)
    if key.lstrip("_") in ("attn_implementation", "attn_implementation_internal"):
        reason = None if value in _BUILT_IN_ATTENTION else _CODE
    elif isinstance(value, str) and (key in ("vocab", "merges") or _TIMM_SOURCE.match(value)):
        reason = _FILE
    if reason:
        raise InputError(
            f"{file} sets {key[:100]!r}, which {reason}; a job loads only data. Remove that "
            "setting, or call qatforge.qat.prepare() on the model in your own process."
        )
