"""Gathers a job's figures into its report."""

from pathlib import Path

import torch
from torch import nn

from qatforge.kernels.backend import uses_triton
from qatforge.kernels.blocks import in_blocks, per_block
from qatforge.kernels.codes import Quantized, dequantize
from qatforge.qat.frozen import frozen_weights
from qatforge.qat.job.budget import overrun
from qatforge.qat.job.state import Job
from qatforge.qat.outcomes.drops import judge_outcome, measured_drop
from qatforge.qat.planning import plan_of
from qatforge.qat.targets import Verified
from qatforge.rendering import write_pages
from qatforge.report import Layer, Report


def make_report(job: Job, frozen: nn.Module, verified: Verified, samples: list[str]) -> Report:
    spec, task, work = job.spec, job.task, job.work
    plan, done, exported = plan_of(frozen), work.done, verified.score
    names = ("rounded", "initial", "refitted", "trained")
    stages = {name: done[name] for name in names if done.get(name)}
    scores = {name: score["value"] for name, score in stages.items()}
    kl = {name: score["kl"] for name, score in stages.items()}
    final = vars(exported) if exported else done["trained"]
    outcome = None
    if spec.asks_for_outcome:
        before = verified.float_score.value if verified.float_score else done["float"]["value"]
        drop = measured_drop(task.metric, before, final["value"])
        outcome = judge_outcome(spec, drop, verified.size_bytes.exported)
    return Report(
        outcome=outcome,
        name=spec.name,
        task=task.name,
        scheme=plan.scheme,
        target=plan.target,
        metric=task.metric,
        examples=done["float"]["examples"],
        scores=scores | {"float": done["float"]["value"], "exported": exported and exported.value},
        kl=kl | {"exported": exported and exported.kl},
        changed_answers=final["changed"],
        worst_kl=final["worst"],
        size_bytes=verified.size_bytes,
        latency_ms=verified.latency_ms,
        verification=verified.verification,
        backend="triton" if uses_triton(torch.empty(0, device=job.judge.device)) else "torch",
        layers=_measured_layers(job.base, frozen, done.get("weight_multipliers", {})),
        stage_seconds=work.stage_timer.measure_seconds(),
        seconds=work.seconds,
        peak_memory_bytes=work.memory_monitor.measure_peak(),
        notes=[*task.notes, *overrun(job)],
        samples=samples,
        **done["history"],
    )


def write_report(report: Report, out: Path) -> None:
    (out / "report.json").write_text(report.model_dump_json(indent=1), encoding="utf-8")
    write_pages(report, out)


@torch.no_grad()
def _measured_layers(
    base: nn.Module, frozen: nn.Module, multipliers: dict[str, torch.Tensor]
) -> list[Layer]:
    """The plan's rows, each with how far its weight has moved from the float one."""
    plan, weights = plan_of(frozen), frozen_weights(frozen)
    layers = plan.layers()
    for site, layer in zip(plan.sites, layers, strict=False):
        if quantized := weights.get(site.name):
            original = base.get_parameter(site.name).to(quantized.codes.device)
            if equaliser := getattr(frozen.get_submodule(site.module), "equaliser", None):
                original = original / equaliser.gain
            if site.name in multipliers:
                original = original * multipliers[site.name].to(original.device)
            distance = torch.dist(dequantize(quantized), original)
            layer.error = float(distance / original.norm().clamp(min=1e-30))
            layer.clipped = _clipped_share(original, quantized)
    return layers


def _clipped_share(weight: torch.Tensor, quantized: Quantized) -> float:
    format = quantized.format
    points = in_blocks(weight, format) / per_block(quantized.scale, format)
    if quantized.zero_point is not None:
        points += per_block(quantized.zero_point, format)
    outside = (points < format.lowest - 0.5) | (points > format.highest + 0.5)
    return int(outside.count_nonzero()) / max(outside.numel(), 1)
