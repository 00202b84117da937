"""The training loop. It returns the checkpoint nearest to the float model, the start included."""

import math
import time
from typing import TYPE_CHECKING

from pydantic import BaseModel
from torch import nn

from qatforge.qat.distributed import ranks
from qatforge.qat.tasks import Task
from qatforge.qat.training.judge import Judge, is_clearly_nearer
from qatforge.qat.training.learner import Learner, learning
from qatforge.qat.training.recipe import Recipe, peak_rates
from qatforge.qat.training.strategy import PLAIN, Strategy
from qatforge.report import Point

if TYPE_CHECKING:
    from qatforge.qat.job.work import Work

JUDGEMENTS = 8
LEAST_STEPS_BETWEEN = 10
PATIENCE = 3
"""Judgements in a row with no gain, after which a job with no step count ends."""
CURVE_POINTS = 400


class History(BaseModel):
    steps: int = 0
    best_step: int = 0
    curve: list[Point] = []

    @property
    def judged(self) -> list[float]:
        return [point.kl for point in self.curve if point.kl is not None]

    @property
    def best_kl(self) -> float:
        return next(point.kl for point in self.curve if point.step == self.best_step) or 0.0


def train(
    student: nn.Module, judge: Judge, recipe: Recipe, work: "Work", strategy: Strategy = PLAIN
) -> History:
    """Distil from the float model. Goes on from `work`, and leaves `student` at its best.

    All ranks run this together. Each loss and judgement is the same on all, so whatever is decided
    from them is too. A clock is not: pass such a decision through `ranks.agreed`.
    """
    work.emit("train", step=0, total=recipe.steps)
    rates = ranks.on_first(lambda: peak_rates(student, recipe) if recipe.steps else {})
    saved = work.done.get("training")  # its best checkpoint counts, even with no steps left
    if not (rates or saved):
        return History()
    if saved:
        history = History(**saved["history"])
    else:
        history = History(curve=[Point(step=0, kl=sum(work.done["start"]))])
        work.emit("train", step=0, total=recipe.steps, kl=history.judged[0])
    with learning(student, judge, rates, recipe, strategy, work) as learner, work.uninterrupted():
        _take_steps(learner, history, recipe, work)
    return history


def steps_between_judgements(steps: int, task: Task) -> int:
    """Training sees at least as many examples as judging does, so most of the time is its own."""
    as_many = task.workload().selection // task.batch_size
    return max(LEAST_STEPS_BETWEEN, math.ceil(steps / JUDGEMENTS), as_many)


def _take_steps(learner: Learner, history: History, recipe: Recipe, work: "Work") -> None:
    between = steps_between_judgements(recipe.steps, learner.task)
    while history.steps < recipe.steps and not (recipe.stops_early and _stalled(history)):
        loss = learner(history.steps, recipe.rate_at(history.steps))
        history.steps += 1
        if not math.isfinite(loss):
            work.emit("train", message="Training diverged. The best checkpoint so far is kept.")
            return
        point = Point(step=history.steps, loss=loss)
        is_late = recipe.deadline < math.inf and ranks.agreed(time.monotonic() > recipe.deadline)
        if history.steps % between == 0 or history.steps == recipe.steps or is_late:
            parts = learner.selection()
            point.kl = kl if math.isfinite(kl := sum(parts)) else None
            if kl < history.best_kl and is_clearly_nearer(parts, work.done["start"]):
                history.best_step = history.steps
                learner.keep()
        if point.kl is not None or history.steps % math.ceil(recipe.steps / CURVE_POINTS) == 0:
            history.curve.append(point)
        work.emit("train", total=recipe.steps, **point.model_dump())
        save, stop = work.pause()
        if save:
            learner.save(history=history.model_dump())
        if stop or is_late:
            return


def _stalled(history: History) -> bool:
    judged = history.judged[1:]  # warm-up may lose against the start before it gains
    return len(judged) > PATIENCE and min(judged[-PATIENCE:]) > 0.99 * min(judged[:-PATIENCE])
