"""The end of a job: freeze, export, verify, report."""

from pathlib import Path

from torch import nn

from qatforge.qat import graph, targets
from qatforge.qat.freeze import freeze
from qatforge.qat.frozen import cache_dequantized_weights
from qatforge.qat.heap import trim_heap
from qatforge.qat.job.reporting import make_report, write_report
from qatforge.qat.job.state import Job
from qatforge.report import Report


def ship(job: Job, student: nn.Module, out: Path) -> Report:
    work = job.work
    work.emit("freeze")
    frozen = freeze(student)
    student.to("meta")  # Frees its memory for the runtime's copy of the model.
    is_subsampled = work.done.get("share", 1) < 1
    with cache_dequantized_weights(frozen):
        samples = [] if is_subsampled else job.task.samples(frozen)
    trim_heap()

    work.emit("export")
    job.export(frozen, out)
    work.emit("verify")
    reference = job.judge.reference("evaluation")
    verified = targets.verify(out, frozen, job.loaded, job.task, work.scratch, reference)
    work.emit("report")
    report = make_report(job, frozen, verified, samples)
    if isinstance(job.base, graph.Graph):
        (out / "graph.svg").write_text(graph.draw(job.base, frozen), encoding="utf-8")
    write_report(report, out)
    return report
