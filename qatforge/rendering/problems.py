"""Pydantic's validation errors as one plain message."""

import difflib
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

MAX_PROBLEMS = 5


def explain(
    errors: Iterable[Mapping[str, Any]],
    fields: Collection[str] = (),
    spell: Callable[[str], str] = str,
) -> str:
    """`fields` are offered for a misspelt name. `spell` writes a field as the user would."""
    sentences = list(dict.fromkeys(_sentence(error, fields, spell) for error in errors))
    return " ".join(sentences[:MAX_PROBLEMS])


def _sentence(
    error: Mapping[str, Any], fields: Collection[str], spell: Callable[[str], str]
) -> str:
    if error["type"] == "value_error":
        # Our own checks already name the cause and the cure.
        return str(error["msg"]).removeprefix("Value error, ")
    field, *inner = error["loc"] or ("The body",)
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inner)
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        close = [] if inner else difflib.get_close_matches(str(field), fields, n=1)
        return f'There is no option "{field}{path}".' + "".join(
            f' Did you mean "{name}"?' for name in close
        )
    where = spell(str(field)) + path
    if error["type"] == "missing":
        return f"{where} is missing."
    cure = "Give a list" if error["type"] == "tuple_type" else error["msg"]
    return f"{where} cannot be {reprlib.repr(error['input'])}. {cure}."
