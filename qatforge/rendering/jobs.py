"""What is said about a job on a service, in the terminal and on the dashboard."""

from collections.abc import Sequence

from qatforge.rendering import summary, units
from qatforge.rendering.tables import Table
from qatforge.resources import Job


def state(job: Job) -> str:
    """The status, or what a running job is doing."""
    if job.status != "running" or job.stage is None:
        return job.status
    steps = f" {job.step:,}/{job.total:,}" if job.step is not None and job.total else ""
    return summary.ACTIVITIES.get(job.stage, job.stage).lower() + steps


def choice(job: Job, name: str) -> str:
    """The scheme or the target, which a job may leave open until it has seen the model."""
    return str(getattr(job.report, name, None) or job.request.get(name) or "")


def job_table(jobs: Sequence[Job]) -> Table:
    rows = [
        [
            job.id,
            job.name,
            state(job),
            choice(job, "scheme"),
            choice(job, "target"),
            summary.score(job.report, summary.final_score(job.report)) if job.report else "",
            units.size(job.report.size_bytes.exported) if job.report else "",
            units.ago(job.created),
        ]
        for job in jobs
    ]
    columns = ["Id", "Name", "Status", "Scheme", "Target", "Score", "Size", "Created"]
    return Table(columns, rows, ["Score", "Size"])


def job_facts(job: Job) -> dict[str, str]:
    options = (f"{name}={value}" for name, value in job.request.items() if name != "name")
    found = {
        "Id": job.id,
        "Name": job.name,
        "Status": state(job),
        "Error": job.error,
        "Request": ", ".join(options),
        "Revision": job.model_revision,
        "Created": units.ago(job.created),
        "Attempts": str(job.attempts) if job.attempts > 1 else None,
    }
    return {label: text for label, text in found.items() if text}
