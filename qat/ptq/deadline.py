"""Predicts whether PTQ will miss its deadline.

Giving every layer fewer samples costs far less accuracy than leaving the last layers unsolved.
"""

import time

MEASURED_FRACTION = 0.05
"""Of all weights. A shorter measurement would mistake a slow kind of layer for a slow pass."""


class DeadlineTracker:
    def __init__(self, weight_count: int, deadline: float) -> None:
        """`deadline`, on the monotonic clock, is when `weight_count` weights must be solved."""
        self._deadline, self._total = deadline, weight_count
        self._solved = 0
        self._measured_from: tuple[float, int] | None = None

    @property
    def has_expired(self) -> bool:
        return time.monotonic() > self._deadline

    def advance(self, weight_count: int) -> float:
        """Count a layer that is about to be solved.

        Return the fraction of the present work for each weight that meets the deadline. It is 1
        while PTQ is on time, and between measurements.
        """
        now, solved = time.monotonic(), self._solved
        self._solved += weight_count
        started_at, solved_before = self._measured_from = self._measured_from or (now, solved)
        if solved - solved_before <= MEASURED_FRACTION * self._total:
            return 1.0
        self._measured_from = now, solved
        needed = (now - started_at) * (self._total - solved) / (solved - solved_before)
        available = max(self._deadline - now, 0.0)
        return 1.0 if needed <= available else available / needed
