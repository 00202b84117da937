"""A job's PTQ stage, and the scores that it is measured against."""

import math
from dataclasses import asdict

import torch
from torch import nn

from qatforge.qat.job.budget import fitting_deadline, limit_calibration_count
from qatforge.qat.job.ceiling import is_out_of_memory
from qatforge.qat.job.estimate import COMPARISON_STRIDE
from qatforge.qat.job.state import Job
from qatforge.qat.ptq import calibrate_ranges, run_ptq
from qatforge.qat.training.judge import MIN_TESTED_BATCHES, is_clearly_nearer
from qatforge.qat.training.recipe import Recipe
from qatforge.schemes import TARGETS

MAX_KL_RATIO = 1.5
"""Of PTQ's KL to RTN's, that chance can explain on one or two batches."""


def is_rtn_better(rtn_kl: list[float], ptq_kl: list[float]) -> bool:
    """Compare each batch's KL. Not any lead counts: RTN is often ahead by chance."""
    if len(rtn_kl) < MIN_TESTED_BATCHES:
        return MAX_KL_RATIO * sum(rtn_kl) < sum(ptq_kl)
    return is_clearly_nearer(rtn_kl, ptq_kl)


def run_ptq_stage(job: Job, student: nn.Module, recipe: Recipe) -> None:
    """Score round-to-nearest (RTN), run PTQ, and leave `student` as the better of the two."""
    if job.work.restore(student):
        return
    count = limit_calibration_count(job, recipe.calibration_count)
    min_count = job.task.workload().calibration
    try:
        return _quantize_and_score(job, student, count, recipe.trains)
    except Exception as error:
        if count <= min_count or not is_out_of_memory(error):
            raise
    # Outside the handler, so that the traceback no longer holds the activations.
    job.work.emit("initialise", message=f"PTQ ran out of memory on {count:,} examples.")
    job.reset(student)
    return _quantize_and_score(job, student, min_count, recipe.trains)


def _quantize_and_score(job: Job, student: nn.Module, count: int, will_train: bool) -> None:
    work, judge, task = job.work, job.judge, job.task
    calls = judge.on_device(task.calibration(count))

    def count_batches(example_count: int) -> int:
        return math.ceil(len(calls) * example_count / count)

    range_calls = calls[: count_batches(task.workload().calibration)]
    probe_count = count_batches(task.count_probed_examples(count))
    # Training compares its checkpoints with PTQ batch by batch, so it needs the whole split.
    stride = 1 if will_train else COMPARISON_STRIDE
    work.emit("initialise", message=f"Calibrating on {count:,} examples.")
    with judge.running(student):
        calibrate_ranges(student, range_calls)
        scores, rtn_kl = judge.evaluate(student), judge.selection(student, stride)
        progress = work.counter("initialise")
        multipliers = run_ptq(student, calls, progress, fitting_deadline(job), probe_count)
        round_as_shipped(job, student)
        batch_kl = judge.selection(student, stride)
        prefers_rtn = is_rtn_better(rtn_kl, batch_kl)
        initial = (scores if prefers_rtn else judge.evaluate(student))["quantized"]
    if prefers_rtn:
        work.emit("initialise", message="Round-to-nearest is closer to float, and replaces PTQ.")
        job.reset(student)
        with judge.running(student):
            calibrate_ranges(student, range_calls)
    work.save(
        "initialise",
        student,
        float=asdict(scores["float"]),
        rounded=asdict(scores["quantized"]),
        initial=asdict(initial),
        start=rtn_kl if prefers_rtn else batch_kl,
        weight_multipliers={} if prefers_rtn else multipliers,
    )


@torch.no_grad()
def round_as_shipped(job: Job, student: nn.Module) -> None:
    """Biases and norms take the precision of the file, so that the score is the file's."""
    if TARGETS[job.plan.target].scales_in_model_dtype:
        for parameter in student.parameters():
            if parameter.ndim == 1:
                parameter.copy_(parameter.to(job.loaded.stored_dtype))
