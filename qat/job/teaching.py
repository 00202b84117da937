"""A job's training: gradient steps end to end, or block by block."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn

from qatforge.qat.job import budget
from qatforge.qat.job.ceiling import stepping_down
from qatforge.qat.job.ptq_stage import round_as_shipped
from qatforge.qat.job.state import Job
from qatforge.qat.training.blockwise import train_blocks
from qatforge.qat.training.judge import is_clearly_nearer
from qatforge.qat.training.loop import History, train
from qatforge.qat.training.recipe import Recipe
from qatforge.qat.training.strategy import Strategy


def teach(job: Job, student: nn.Module, recipe: Recipe, strategy: Strategy) -> None:
    work = job.work
    if recipe.blocks and "blocks" not in work.done:
        work.on_first(partial(_block_by_block, job, student, recipe.blocks))
    recipe = budget.shortened(job, recipe)
    with stepping_down(
        student, strategy, job.spec, job.task.batch_size, work.folder, job.judge.device
    ):
        work.on_first(partial(job.task.prepare_batches, recipe.steps))
        history = train(student, job.judge, recipe, work, strategy)
    work.on_first(partial(_conclude, job, student, history))


def _block_by_block(job: Job, student: nn.Module, recipe: Recipe) -> None:
    """Its result replaces the start, if it is clearly the nearer."""
    work, judge = job.work, job.judge
    work.emit("train", message="Training block by block.")
    batches = map(job.task.train_batch, range(recipe.batches))
    calls, recipe = judge.on_device(batches), replace(recipe, deadline=budget.fitting_deadline(job))
    with judge.running(student):
        train_blocks(student, judge.teacher, calls, recipe, work.counter("train"))
        parts = judge.selection(student)
    if is_clearly_nearer(parts, work.done["start"]):
        work.save("train", student, blocks=True, start=parts)
    else:
        work.restore(student)
        work.save("train", None, blocks=False)


def _conclude(job: Job, student: nn.Module, history: History) -> None:
    work = job.work
    trained = work.done.get("refitted") or work.done["initial"]
    if history.best_step or work.done.get("blocks"):
        round_as_shipped(job, student)
        trained = _score(job, student)
    work.done |= {"trained": trained, "training": None, "history": history.model_dump()}
    if history.steps:
        work.save("train", student)


def _score(job: Job, student: nn.Module) -> dict[str, Any]:
    with job.judge.running(student):
        return asdict(job.judge.evaluate(student)["quantized"])
