"""Keeps a job within `--time-budget`: it cuts steps first, then scoring, then calibration."""

import math
import time
from dataclasses import replace

from qatforge.qat.job.state import Job
from qatforge.qat.outcomes.search import TRIALS
from qatforge.qat.training.recipe import Recipe, choose_calibration_count
from qatforge.rendering import units

SHARES = tuple(sixteenths / 16 for sixteenths in (16, 12, 8, 6, 4, 3, 2, 1))
MAX_CALIBRATION_MULTIPLE = 4
"""A share is chosen so that PTQ can take this many times its examples: scoring shrinks first."""
FEWEST_STEPS = 10
"""Fewer would not repay the judgement that follows them."""


def thin_examples(job: Job) -> None:
    """The most examples with which the start and the export fit. A resumed job takes as many."""
    if job.spec.time_budget is None:
        return
    share = job.work.on_first(lambda: job.work.done.setdefault("share", _largest_share(job)))
    job.task.thin(share)
    if share < 1:
        count = job.task.workload().evaluation
        job.task.notes.append(
            f"To keep its time budget, the job scores only {count:,} of its examples."
        )


def _largest_share(job: Job) -> float:
    for share in SHARES:
        job.task.thin(share)
        count = MAX_CALIBRATION_MULTIPLE * job.task.workload().calibration
        count = min(count, choose_calibration_count(job.plan, job.task))
        if _searching(job) + job.times.ptq(count) < _seconds_left(job):
            break
    return share


def _searching(job: Job) -> float:
    """Sensitivities cost about one trial, and a size usually takes two files."""
    trials = job.spec.asks_for_outcome + TRIALS * (job.spec.max_drop is not None)
    return trials * job.times.trial + 2 * job.times.shipping * (job.spec.max_size is not None)


def _seconds_left(job: Job) -> float:
    """Until the export must begin."""
    return (job.spec.time_budget or math.inf) - job.work.seconds - job.times.shipping


def fitting_deadline(job: Job) -> float:
    """When, on the monotonic clock, a model must be ready for its last scores."""
    return time.monotonic() + _seconds_left(job) - job.times.scoring


def trial_deadline(job: Job) -> float:
    """Trials of widths leave the job's own PTQ its time."""
    return fitting_deadline(job) - job.times.ptq(job.task.workload().calibration)


def limit_calibration_count(job: Job, count: int) -> int:
    """Return how many of `count` examples PTQ has time for, and at least the workload's."""
    least, seconds = job.task.workload().calibration, _seconds_left(job)
    counts = range(count, least, -1)
    return next((each for each in counts if job.times.ptq(each) <= seconds), min(count, least))


def shortened(job: Job, recipe: Recipe) -> Recipe:
    """With the steps that still fit, so that the rate has fallen when the time is up."""
    if job.spec.time_budget is None:
        return recipe

    def fitting() -> int:
        left = _seconds_left(job) - job.times.training(recipe.steps) + recipe.steps * job.times.step
        steps = min(recipe.steps, int(left / job.times.step))
        return steps if steps >= min(FEWEST_STEPS, recipe.steps) else 0

    steps = job.work.on_first(lambda: job.work.done.setdefault("steps", fitting()))
    return replace(recipe, steps=steps, deadline=fitting_deadline(job))


def overrun(job: Job) -> list[str]:
    """A note, if the job has taken clearly longer than it was given."""
    if job.work.seconds <= 1.1 * (budget := job.spec.time_budget or math.inf):
        return []
    return [
        f"The job took {units.duration(job.work.seconds)}, over its budget of "
        f"{units.duration(budget)}. Loading, scoring, export and verification cannot be left out."
    ]
