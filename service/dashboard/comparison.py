"""Finished jobs side by side: size against quality."""

import math
from collections import defaultdict
from collections.abc import Sequence

from qatforge.rendering import charts, summary
from qatforge.resources import Job


def comparison_charts(jobs: Sequence[Job]) -> list[tuple[charts.Chart, Sequence[Job]]]:
    """One chart for each metric and one for KL, each with the job behind each of its points."""
    series: dict[tuple[str, bool], list[tuple[Job, tuple[float, float]]]] = defaultdict(list)
    for job in jobs:
        assert job.report is not None
        report, size = job.report, job.report.size_bytes.exported
        for measure, shares, value in (
            (
                summary.metric_name(report),
                report.metric in summary.SHARES,
                summary.final_score(report),
            ),
            ("KL from float", False, summary.final_kl(report)),
        ):
            if math.isfinite(value):
                series[measure, shares].append((job, (size, value)))
    drawn: list[tuple[charts.Chart, Sequence[Job]]] = []
    for (measure, shares), marks in series.items():
        shown, points = zip(*marks, strict=True)
        drawn.append((charts.size_chart(f"{measure} against size", points, shares=shares), shown))
    return drawn
