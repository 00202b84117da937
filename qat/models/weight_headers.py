"""What a model directory says of itself without transformers, and without reading a weight."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")


class WeightHeader(NamedTuple):
    shape: tuple[int, ...]
    float_dtype: torch.dtype | None


def read_weight_headers(directory: Path) -> dict[str, WeightHeader]:
    """Return the shape and type of each tensor in the directory's safetensors files, by name."""
    headers = {}
    for path in directory.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                float_dtype = _FLOAT_TYPES.get(tensor.get_dtype())
                headers[name] = WeightHeader(tuple(tensor.get_shape()), float_dtype)
    return headers


def find_stored_dtype(headers: dict[str, WeightHeader]) -> torch.dtype:
    """Return the float type of most of the weights. The dtype in config.json is often stale."""
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for shape, float_dtype in headers.values():
        if float_dtype:
            counts[float_dtype] += math.prod(shape)
    return counts.most_common(1)[0][0]


def has_tokenizer_files(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)
