"""What is said about a finished job. A new field of the report needs a line here, and no other."""

from collections import Counter
from dataclasses import dataclass

from qatforge.rendering import units
from qatforge.rendering.tables import Table
from qatforge.report import Report

ACTIVITIES = {
    "load": "Loading",
    "plan": "Planning",
    "prepare": "Preparing",
    "initialise": "Running PTQ",
    "train": "Training",
    "freeze": "Freezing",
    "export": "Exporting",
    "verify": "Verifying",
    "report": "Writing the report",
}
_STAGES = {
    "float": "the original model",
    "rounded": "plain round-to-nearest",
    "initial": "before training",
    "refitted": "fitted on more examples",
    "trained": "the best checkpoint",
    "exported": "the file, in its runtime",
}
SHARES = ("accuracy", "agreement", "fidelity")


@dataclass(frozen=True)
class Headline:
    label: str
    value: str
    detail: str


def title(report: Report) -> str:
    return report.name or "Quantized model"


def score(report: Report, value: float | None) -> str:
    return units.percent(value) if report.metric in SHARES else units.number(value, 4)


def final_score(report: Report) -> float:
    """The file's score, or the trained model's where the runtime is absent."""
    return report.scores.trained if report.scores.exported is None else report.scores.exported


def final_kl(report: Report) -> float:
    return report.kl.trained if report.kl.exported is None else report.kl.exported


def score_table(report: Report) -> Table:
    kl, sizes, latencies = dict(report.kl), dict(report.size_bytes), dict(report.latency_ms)
    stages = [stage for stage in _STAGES if stage != "refitted" or kl[stage] is not None]
    rows = [
        [
            stage,
            _STAGES[stage],
            score(report, getattr(report.scores, stage)),
            units.number(kl.get(stage)),
            units.size(sizes.get(stage)),
            units.milliseconds(latencies.get(stage)),
        ]
        for stage in stages
    ]
    columns = ["Model", "", metric_name(report), "KL", "Size", "Latency"]
    bars = [kl.get(stage) for stage in stages]
    return Table(columns, rows, columns[2:], {"KL": bars}).trimmed()


def headlines(report: Report) -> list[Headline]:
    sizes, latencies = report.size_bytes, report.latency_ms
    found = [
        Headline(
            metric_name(report),
            score(report, final_score(report)),
            f"float {score(report, report.scores.float)}",
        ),
        Headline(
            "KL from float",
            units.number(final_kl(report)),
            f"plain rounding {units.number(report.kl.rounded)}",
        ),
        Headline(
            "Size",
            units.size(sizes.exported),
            _ratio(sizes.float, sizes.exported, "smaller", "larger"),
        ),
    ]
    if latencies.float and latencies.exported:
        speed = _ratio(latencies.float, latencies.exported, "faster", "slower")
        found.append(Headline("Latency", units.milliseconds(latencies.exported), speed))
    return found


def outcome(report: Report) -> str:
    ratios = [line.detail for line in headlines(report)[2:] if line.detail]
    return f"The file is {' and '.join(ratios)} than the float model." if ratios else ""


def promise(report: Report) -> str:
    """Whether the size or the drop that the user asked for was met. Empty if none was."""
    if not (asked := report.outcome):
        return ""
    parts, cures = [], []
    if asked.max_drop is not None:
        change = f"{'loses' if asked.drop >= 0 else 'gains'} {abs(asked.drop):.2f}"
        parts.append(f"{change} {units.drop_unit(report.metric)}, of {asked.max_drop:g} allowed")
        if asked.drop > asked.max_drop:
            cures.append("Give more data like that which is scored, or choose a wider scheme.")
    if asked.max_size is not None:
        size = report.size_bytes.exported
        parts.append(f"has {units.size(size)}, of {units.size(asked.max_size)} allowed")
        if size > asked.max_size:
            cures.append(f"It is the smallest that {report.target} holds under these rules.")
    said = f"The outcome was {'met' if asked.met else 'NOT met'}: the file {', and '.join(parts)}."
    return " ".join([said, *([] if asked.met else cures)])


def verdict(report: Report) -> str:
    check = report.verification
    if check.passed is None:
        return f"Not run in {check.runtime}, which is not installed: the file has no score."
    outcome = "Verified" if check.passed else "Failed verification"
    return f"{outcome} in {check.runtime}: {check.mismatched_codes:,} codes differ from training."


def notes(report: Report) -> list[str]:
    return [*report.verification.notes, *report.notes]


def facts(report: Report) -> dict[str, str]:
    check = report.verification
    divergence = units.number(check.divergence)
    if check.divergence is not None and check.divergence_bound is not None:
        divergence += f", of {units.number(check.divergence_bound)} allowed"
    found = {
        "Task": report.task,
        "Scheme": f"{report.scheme} for {report.target}",
        "Scored on": f"{report.examples:,} held-out examples",
        "Changed answers": units.percent(report.changed_answers),
        "Worst example's KL": units.number(report.worst_kl),
        "File against trained": divergence,
        "Steps": f"{report.steps:,}, best at {report.best_step:,}",
        "Kernels": report.backend,
        "Time": units.duration(report.seconds),
        "Peak memory": format_peak_memory(report),
    }
    return {label: text for label, text in found.items() if text != units.MISSING}


def format_peak_memory(report: Report) -> str:
    peak = report.peak_memory_bytes
    if peak is None:
        return units.MISSING
    host = f"{units.size(peak.host)} on the host"
    return host if peak.device is None else f"{host}, {units.size(peak.device)} on the GPU"


def format_resource_usage(report: Report) -> str:
    """One line: the job's duration, its slowest stages and its peak memory."""
    slowest = Counter(report.stage_seconds).most_common(3)
    stages = ", ".join(f"{stage} {units.duration(seconds)}" for stage, seconds in slowest)
    line = f"Time: {units.duration(report.seconds)}" + (f" ({stages})." if stages else ".")
    if report.peak_memory_bytes:
        line += f" Peak memory: {format_peak_memory(report)}."
    return line


def create_stage_table(report: Report) -> Table:
    durations = list(report.stage_seconds.values())
    rows = [
        [stage, f"{seconds:,.1f}", units.percent(seconds / (sum(durations) or 1))]
        for stage, seconds in report.stage_seconds.items()
    ]
    columns = ["Stage", "Seconds", "Share"]
    return Table(columns, rows, columns[1:], {"Seconds": [*durations]})


def metric_name(report: Report) -> str:
    return report.metric.replace("_", " ").capitalize()


def _ratio(before: float, after: float, better: str, worse: str) -> str:
    if not (before and after):
        return ""
    times, word = (before / after, better) if after <= before else (after / before, worse)
    return f"{times:.2f} times {word}"
