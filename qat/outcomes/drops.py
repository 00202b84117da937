"""A drop, in the unit of --max-drop: percent of perplexity, or else points of the metric."""

import math

from qatforge.qat.tasks import Score
from qatforge.report import Outcome
from qatforge.spec import JobSpec

STANDARD_ERRORS = 2


def measured_drop(metric: str, before: float, after: float) -> float:
    return 100 * (after / before - 1 if metric == "perplexity" else before - after)


def drop_to_expect(metric: str, before: Score, after: Score) -> float:
    """A cautious figure for other examples than the few that were scored."""
    drop = measured_drop(metric, before.value, after.value)
    if after.tokens:
        # On the model's own text a token's surprise rises by the KL, with twice that as variance.
        rise = after.kl + STANDARD_ERRORS * math.sqrt(2 * after.kl / after.tokens)
        return max(drop, 100 * math.expm1(min(rise, 100)))
    if metric != "accuracy" or after.changed is None:
        return drop
    # Changed answers may have cancelled by luck. At worst, all of them are lost.
    error = 100 * math.sqrt(after.changed / after.examples)
    return min(drop + STANDARD_ERRORS * error, 100 * after.changed)


def judge_outcome(spec: JobSpec, drop: float, size: int) -> Outcome:
    holds_drop = spec.max_drop is None or round(drop, 9) <= spec.max_drop
    holds_size = spec.max_size is None or size <= spec.max_size
    return Outcome(
        max_drop=spec.max_drop, drop=drop, max_size=spec.max_size, met=holds_drop and holds_size
    )
