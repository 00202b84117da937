"""The commands that work on a model: `run`, `inspect` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qatforge.cli import options
from qatforge.cli.imports import import_job_libraries
from qatforge.extras import needs
from qatforge.schemes import TARGETS

if TYPE_CHECKING:
    from qatforge.report import Report

PLAN_FIELDS = (
    "task",
    "scheme",
    "target",
    "group_size",
    "weight_method",
    "activation_method",
    "paddle",
    "graph",
    "record_outputs",
    "skip",
    "rules",
)


@click.command(cls=options.SpecCommand)
@click.argument("model", required=False)
@click.option("--data", metavar="PATH", help="What to train on. Labels are optional.")
@click.option("--eval", metavar="PATH", help="What to score on. Default: a part of --data.")
@click.option("--out", metavar="DIR", help="A new or empty folder. Default: out/MODEL-SCHEME.")
@click.option("--url", metavar="URL", help="Run on this service, and not in this process.")
@options.key
@options.recipe
@options.as_json
@options.verbose
def run(
    url: str | None,
    key: str | None,
    recipe: Path | None,
    as_json: bool,
    verbose: bool,
    **arguments: Any,
) -> None:
    """Quantize a model, train it, and verify the file.

    MODEL is a Hugging Face or timm folder, a hub name, a .pt2 file, or a recipe.
    Run again with the same --out, a job goes on from where it stopped.
    """
    from qatforge.cli.local import run_here
    from qatforge.cli.order import read_order
    from qatforge.cli.progress import show_progress
    from qatforge.cli.remote import run_there
    from qatforge.cli.terminal import open_terminal
    from qatforge.client import Client

    if url == "" or (key and not url):
        raise click.UsageError("Name the service, as in --url http://127.0.0.1:8000.")
    order = read_order(recipe, arguments)
    with (
        open_terminal(as_json=as_json, hush=not verbose) as terminal,
        show_progress(terminal) as progress,
    ):
        if url is None:
            report = run_here(order, progress)
        else:
            with Client(url, key) as client:
                report = run_there(order, client, progress)
    _close(report, order.out, as_json)


@click.command(cls=options.SpecCommand, only=PLAN_FIELDS)
@click.argument("model", required=False)
@options.recipe
@click.option("--all", "every", is_flag=True, help="List each layer, where like ones share a row.")
@options.as_json
@options.verbose
def inspect(
    recipe: Path | None, every: bool, as_json: bool, verbose: bool, **arguments: Any
) -> None:
    """Print the plan for a model, without training.

    It gives each layer's format, what stays float and why, and the size to expect.
    """
    from qatforge.cli.local import plan_here
    from qatforge.cli.order import read_order
    from qatforge.cli.progress import show_progress
    from qatforge.cli.terminal import open_terminal, print_json

    order = read_order(recipe, arguments)
    with open_terminal(as_json=as_json, hush=not verbose) as terminal:
        with show_progress(terminal) as progress:
            plan = plan_here(order, progress)
        if not as_json:
            terminal.say()
            terminal.say(f"{order.spec.name}: {plan.scheme} for {plan.target}", "bold")
            terminal.plan(plan.layers(), grouped=not every)
    if as_json:
        print_json({"scheme": plan.scheme, "target": plan.target, "layers": plan.layers()})


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--target", required=True, type=click.Choice(list(TARGETS)), help="The new target.")
@click.option("--out", required=True, type=options.PATH, help="A new or empty folder.")
@options.as_json
@options.verbose
def export(folder: Path, target: str, out: Path, as_json: bool, verbose: bool) -> None:
    """Write a finished job for another target.

    FOLDER holds the job's files. Nothing is trained or rounded again, so a target that cannot
    hold the very same codes and scales is refused.
    """
    from qatforge.cli.progress import show_progress
    from qatforge.cli.terminal import open_terminal

    with (
        open_terminal(as_json=as_json, hush=not verbose) as terminal,
        show_progress(terminal) as progress,
        needs("train", "qatforge export"),
    ):
        progress.show(f"Exporting for {target}")
        with import_job_libraries(folder):
            from qatforge.qat.targets.again import export_again

        report = export_again(folder, out, target)
    _close(report, out, as_json)


def _close(report: "Report", out: Path, as_json: bool) -> None:
    from qatforge.cli.terminal import open_terminal, print_json

    with open_terminal(as_json=as_json) as terminal:
        terminal.result(report)
        terminal.say(f"The files are in {out}. The full report is {out / 'report.html'}.")
    if as_json:
        print_json(report)
