"""The way of a job: load, plan, prepare, initialise, train, freeze, export, verify, report."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from qatforge.events import Emit, Event
from qatforge.intake.models import admit_model
from qatforge.qat import targets
from qatforge.qat.distributed import ranks
from qatforge.qat.job import memory
from qatforge.qat.job.attempts import attempt_until_it_fits
from qatforge.qat.job.budget import thin_examples
from qatforge.qat.job.choices import choose_device, plan_job
from qatforge.qat.job.estimate import time_an_example
from qatforge.qat.job.fitting import NotWhole, fit_job
from qatforge.qat.job.ptq_stage import run_ptq_stage
from qatforge.qat.job.settings import deterministic, with_precision
from qatforge.qat.job.shipping import ship
from qatforge.qat.job.state import Job
from qatforge.qat.job.teaching import teach
from qatforge.qat.job.widths import with_chosen_widths
from qatforge.qat.job.work import Work
from qatforge.qat.models import load_model
from qatforge.qat.modules import aliased, copied
from qatforge.qat.tasks import make_task
from qatforge.qat.training.judge import Judge
from qatforge.qat.training.recipe import Recipe, by_blocks_alone, choose_recipe
from qatforge.qat.training.strategy import Strategy
from qatforge.report import Report
from qatforge.spec import JobSpec


@dataclass(frozen=True)
class Inputs:
    """Local paths: each a folder, an archive or one file."""

    model: Path
    data: Path | None = None
    eval: Path | None = None


def run_job(spec: JobSpec, inputs: Inputs, out: Path, work: Path, emit: Emit) -> Report:
    """Quantize a model into `out` and prove the file in its runtime. Resumes from `work`.

    Under torchrun every rank calls this. Only the first emits events and writes to `out`.
    """
    return attempt_until_it_fits(partial(_attempt, spec, inputs, out, work), spec, emit)


def _attempt(spec: JobSpec, inputs: Inputs, out: Path, work: Path, emit: Emit) -> Report:
    progress = Work(work, spec, emit)
    with progress.stopped_by_signals(), deterministic(spec.deterministic):
        return _run(spec, inputs, out, progress)


def _run(spec: JobSpec, inputs: Inputs, out: Path, work: Work) -> Report:
    """All ranks load, plan and train. What is given to `on_first`, the first rank does alone."""
    job, (recipe, strategy, planned) = _placed(spec, inputs, work)  # refuses before any search
    if spec.asks_for_outcome:
        job = with_chosen_widths(job)
        recipe, strategy, planned = _fit(job)
    work.send(planned.model_copy(update={"plan": job.plan.layers()}))

    work.emit("prepare", estimate_seconds=min(job.times.job(recipe), spec.time_budget or math.inf))
    # PTQ gives each solved weight new memory, while training and restoring write in place.
    writes_in_place = recipe.trains or work.checkpoint is not None
    # The other ranks read their shards from the checkpoint, and need only the model's form.
    is_placeholder = strategy.is_sharded and ranks.index()
    student = job.prepared(copied if writes_in_place and not is_placeholder else aliased)
    work.on_first(partial(run_ptq_stage, job, student, recipe))
    if "trained" not in work.done:
        teach(job, student, recipe, strategy)
    return work.on_first(partial(ship, job, student, out))


def _placed(
    spec: JobSpec, inputs: Inputs, work: Work
) -> tuple[Job, tuple[Recipe, Strategy, Event]]:
    """Whether the start fits a GPU whole is known only once the job is loaded and planned."""
    done = dict(work.done)
    with suppress(NotWhole):
        return (job := _load(spec, inputs, work)), _fit(job)
    job.loaded.model.to("meta")
    work.done = done
    return (job := _load(spec, inputs, work, on_host=True)), _fit(job)


def _load(spec: JobSpec, inputs: Inputs, work: Work, *, on_host: bool = False) -> Job:
    work.emit("load")
    torch.manual_seed(spec.seed)
    device = ranks.own_device(choose_device(spec.device))
    loaded = load_model(admit_model(inputs.model, work.scratch), spec.task)
    home = torch.device("cpu") if on_host else memory.home_of(loaded.model, device)
    teacher = loaded.model.to(home).requires_grad_(False)
    task = make_task(
        loaded,
        spec,
        inputs.data,
        inputs.eval,
        home,
        work.scratch,
        keep=work.folder / "text",
        emit=work.send,
        # A job that resumes on another kind of device keeps its splits and batches.
        on_gpu=work.done.setdefault("on_gpu", home.type == "cuda"),
        accelerator=memory.writer_of(teacher, device),
    )
    base, plan, config = plan_job(loaded, spec, task.example_inputs, task.notes)
    targets.check_exportable(loaded, plan, task, base)
    seconds = work.on_first(partial(time_an_example, teacher, task, device))
    judge = Judge(task, teacher, device, work.scratch)
    job = Job(spec, work, loaded, judge, base, plan, config, seconds)
    thin_examples(job)
    for note in task.notes:
        work.emit("load", message=note)
    return job


def _fit(job: Job) -> tuple[Recipe, Strategy, Event]:
    spec, task, device = job.spec, job.task, job.judge.device
    recipe = with_precision(choose_recipe(spec, job.plan, task, device), spec, device)
    if device != task.device and ranks.count() == 1:
        recipe = by_blocks_alone(recipe, task)
    return fit_job(job, recipe)
