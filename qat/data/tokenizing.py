"""What all tasks on text need to know of a model's tokenizer."""

import copy
from typing import Any

from qatforge.errors import InputError
from qatforge.qat.models import Loaded

DEFAULT_LENGTH = 512


def own_tokenizer(loaded: Loaded) -> Any:
    """A copy: a tokenizer remembers its last truncation, and would be exported with it."""
    return copy.deepcopy(loaded.tokenizer)


def max_length(loaded: Loaded, asked: int | None, default: int = DEFAULT_LENGTH) -> int:
    limit = getattr(loaded.config.get_text_config(), "max_position_embeddings", None) or 2**31
    table = getattr(
        getattr(loaded.model.base_model, "embeddings", None), "position_embeddings", None
    )
    if (padding := getattr(table, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa counts positions from there
    if limit < 2:  # XLNet and others say -1 for no limit
        limit = 2**31
    if asked is not None and asked > limit:
        raise InputError(f"--max-length {asked} is more than the model's {limit}. Lower it.")
    return asked or int(min(default, limit, loaded.tokenizer.model_max_length))


def check_ids(largest: int, loaded: Loaded) -> None:
    """An id beyond the table is an obscure error on a CPU, and ends the process on a GPU."""
    size = getattr(loaded.config.get_text_config(), "vocab_size", None)
    if size is not None and largest >= size:
        raise InputError(
            f"The data has the token id {largest}, and the model knows only {size:,} tokens. "
            "Use the tokenizer that the model was trained with."
        )
