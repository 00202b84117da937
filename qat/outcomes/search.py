"""Finds an allocation that meets a size or a drop. Measurements decide."""

import math
from collections.abc import Callable, Sequence

from qatforge.qat.outcomes.allocation import Options, allocate, total

TRIALS = 4


def within_size(
    options: Options, limit: int, file_size: Callable[[Sequence[int]], int]
) -> list[int]:
    """The nearest to float whose file has at most `limit` bytes, or else the smallest.

    A file also holds a graph or a vocabulary, so `file_size` writes one to measure it.
    """
    smallest, rungs, caution = allocate(options, 0), allocate(options, limit), 1.1
    while rungs != smallest and (excess := file_size(rungs) - limit) > 0:
        rungs = allocate(options, total(options, rungs).bytes - caution * excess)
        caution *= 2
    return rungs


def within_drop(
    options: Options, allowed: float, widest: list[int], drop: Callable[[Sequence[int]], float]
) -> list[int]:
    """The smallest that `drop` finds within what is allowed, or else `widest`.

    It bisects the size: a drop on a few hundred examples is too noisy to extrapolate from.
    """
    meeting, failing = widest, None
    low, high = total(options, allocate(options, 0)).bytes, total(options, widest).bytes
    for trial in range(1, TRIALS + 1):
        limit = low if trial == TRIALS and failing is None else math.sqrt(low * high)
        rungs = allocate(options, limit)
        if rungs == meeting:
            break
        if rungs != failing and drop(rungs) <= allowed:
            meeting, high = rungs, total(options, rungs).bytes
        else:
            failing, low = rungs, round(limit)
    return meeting
