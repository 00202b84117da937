"""A job that names a size or a drop: finds each layer's width."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from qatforge.qat.freeze import freeze
from qatforge.qat.job.budget import trial_deadline
from qatforge.qat.job.estimate import TRIAL_SHARE
from qatforge.qat.job.state import Job
from qatforge.qat.modules import aliased
from qatforge.qat.outcomes import search
from qatforge.qat.outcomes.allocation import allocate, total
from qatforge.qat.outcomes.drops import drop_to_expect
from qatforge.qat.outcomes.ladder import Ladder
from qatforge.qat.ptq import calibrate_ranges, run_ptq
from qatforge.qat.targets.verification import exported_bytes
from qatforge.rendering import units

GAIN_NODE = 512
"""Bytes, beside its values, for each input gain that the start may yet add to a file."""


def with_chosen_widths(job: Job) -> Job:
    ladder = Ladder(job.base, job.config)
    if "rungs" not in job.work.done:
        job.work.on_first(lambda: job.work.save("plan", None, rungs=_choose_rungs(job, ladder)))
    return _on(job, ladder, job.work.done["rungs"])


def _on(job: Job, ladder: Ladder, rungs: Sequence[int]) -> Job:
    return replace(job, plan=ladder.plan(rungs), config=ladder.configured(rungs))


def _choose_rungs(job: Job, ladder: Ladder) -> list[int]:
    spec, judge, metric, say = job.spec, job.judge, job.task.metric, partial(job.work.emit, "plan")
    say(message="Measuring how sensitive each layer is.")
    batches = job.task.calibration()
    batches = batches[: max(2, len(batches) // TRIAL_SHARE)]
    calls = [batch.call for batch in batches]
    options = ladder.options(calls)

    def file_size(rungs: Sequence[int]) -> int:
        trial = _on(job, ladder, rungs)
        calibrate_ranges(student := trial.prepared(aliased), calls[:1])
        gains = sum(4 * site.shape[1] + GAIN_NODE for site in trial.plan.sites if site.equalised)
        # A torch file keeps a bias in 16 bits only while training has not changed it.
        widened = (4 - trial.plan.float_size) * trial.plan.small_parameters
        later = gains + (widened if job.plan.target == "torch" else 0)
        with tempfile.TemporaryDirectory(dir=job.work.scratch) as folder:
            job.export(freeze(student).cpu(), Path(folder))
            return exported_bytes(Path(folder), job.plan.target) + later

    def drop(rungs: Sequence[int]) -> float:
        with judge.running(student := _on(job, ladder, rungs).prepared()):
            progress = job.work.counter("plan")
            run_ptq(student, judge.on_device(batches), progress, trial_deadline(job))
            scores = judge.evaluate(student, "selection")
        found = drop_to_expect(metric, scores["float"], scores["quantized"])
        size, unit = units.size(total(options, rungs).bytes), units.drop_unit(metric)
        say(message=f"At {size} of quantized weights, the start may lose {found:.2f} {unit}.")
        return found

    rungs = allocate(options, float("inf"))
    if spec.max_size is not None:
        rungs = search.within_size(options, spec.max_size, file_size)
    if spec.max_drop is not None:
        rungs = search.within_drop(options, spec.max_drop, rungs, drop)
    return rungs
