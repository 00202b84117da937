"""One clear message where an optional part of qatforge is not installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from qatforge.errors import InputError

MAX_TRAIN_PYTHON = (3, 14)
"""The newest Python for which onnxruntime has a build."""


class MissingExtra(InputError, ImportError):
    """A package of the `train` or `server` extra is absent."""


@contextmanager
def needs(extra: Literal["train", "server"], purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if not error.name or "." in error.name:  # the package is there, so this is a fault
            raise
        python_hint = ""
        if sys.version_info[:2] > MAX_TRAIN_PYTHON:
            version = ".".join(map(str, MAX_TRAIN_PYTHON))
            python_hint = f"onnxruntime has no build for this Python, so use Python {version}. "
        raise MissingExtra(
            f"{purpose} needs the {extra} extra, and {error.name} is not installed. {python_hint}"
            f'In the qatforge source directory, run: pip install ".[{extra}]"'
        ) from None
