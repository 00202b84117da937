"""Lower the resident set size where many large tensors have been freed."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """Return freed memory to the system.

    glibc seldom reuses the hole that an aligned tensor leaves, and keeps its pages resident.
    """
    with suppress(AttributeError):  # Other C libraries have no malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)
