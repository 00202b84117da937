"""`qatforge jobs`: the jobs on a service."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qatforge.cli import options

if TYPE_CHECKING:
    from qatforge.client import Client

STATUSES = ("queued", "running", "succeeded", "failed", "cancelled")
WIDE_TERMINAL = 120
SPARE_COLUMNS = ("Target", "Score", "Size")

job_id = click.argument("id")


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--url", metavar="URL", help="The service. Default: QATFORGE_URL, or http://127.0.0.1:8000."
    )
    @options.key
    @wraps(command)
    def connected(url: str | None, key: str | None, **arguments: Any) -> None:
        from qatforge.client import Client

        with Client(url, key) as client:
            command(client, **arguments)

    return connected


@click.group()
def jobs() -> None:
    """List, follow, cancel and download jobs on a service."""


@jobs.command("list")
@click.option("--status", type=click.Choice(STATUSES), help="Only these.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, metavar="N")
@options.as_json
@with_client
def list_jobs(client: "Client", status: Any, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    from qatforge.cli.terminal import open_terminal, print_json
    from qatforge.rendering.jobs import job_table

    found = [job.info for job in client.jobs(status, limit)]
    if as_json:
        return print_json(found)
    with open_terminal() as terminal:
        if found:
            narrow = terminal.console.width < WIDE_TERMINAL
            terminal.table(job_table(found).trimmed(*(SPARE_COLUMNS if narrow else ())))
        else:
            terminal.say(f"There are no {status + ' ' if status else ''}jobs at {client.url}.")


@jobs.command()
@job_id
@options.as_json
@with_client
def show(client: "Client", id: str, as_json: bool) -> None:
    """Show a job's state, and its result if it has one."""
    from qatforge.cli.terminal import open_terminal, print_json
    from qatforge.rendering import summary
    from qatforge.rendering.jobs import job_facts

    job = client.job(id).info
    if as_json:
        return print_json(job)
    with open_terminal() as terminal:
        terminal.facts(job_facts(job) | (summary.facts(job.report) if job.report else {}))
        if job.report:
            terminal.result(job.report)


@jobs.command()
@job_id
@with_client
def follow(client: "Client", id: str) -> None:
    """Show a job's progress until it ends. Exits as `run` does."""
    from qatforge.cli import remote
    from qatforge.cli.progress import show_progress
    from qatforge.cli.terminal import open_terminal

    job = client.job(id)
    with open_terminal() as terminal:
        with show_progress(terminal) as progress, remote.leaving(job, client):
            report = remote.follow(job, progress)
        terminal.result(report)


@jobs.command()
@job_id
@with_client
def logs(client: "Client", id: str) -> None:
    """Print what a job's process has printed."""
    from qatforge.cli.terminal import printable

    for line in client.job(id).log().splitlines():
        click.echo(printable(line, lines=True))


@jobs.command()
@job_id
@with_client
def cancel(client: "Client", id: str) -> None:
    """Stop a job."""
    job = client.job(id).cancel()
    click.echo(f"Job {job.id}: {job.status}.")


@jobs.command()
@job_id
@click.option("--out", type=options.PATH, help="The folder. Default: out/ID.")
@click.option("--overwrite", is_flag=True, help="Replace other files of the same names.")
@with_client
def download(client: "Client", id: str, out: Path | None, overwrite: bool) -> None:
    """Fetch a job's files. Run again, it goes on from where it stopped."""
    from qatforge.cli.progress import show_progress
    from qatforge.cli.terminal import open_terminal
    from qatforge.resources import check_file_name

    job = client.job(id)
    out = out or Path("out", check_file_name(job.id))
    with open_terminal() as terminal:
        with show_progress(terminal) as progress:
            job.download(out, overwrite=overwrite, progress=progress.download)
        terminal.say(f"The files are in {out}.")


@jobs.command()
@job_id
@with_client
def delete(client: "Client", id: str) -> None:
    """Remove a finished job and its files from the service."""
    job = client.job(id)
    job.delete()
    click.echo(f"Job {job.id}: deleted.")
