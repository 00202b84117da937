"""The `qatforge` command. Each command imports what it needs when it runs, to keep help quick."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import click

from qatforge.cli import jobs, models, service
from qatforge.cli.imports import skip_teardown
from qatforge.errors import InputError, Interrupted, QatforgeError


@click.group(
    commands=[
        models.run,
        models.inspect,
        models.export,
        jobs.jobs,
        service.serve,
        service.worker,
        service.keys,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="qatforge", message="qatforge %(version)s")
def command() -> None:
    """Quantization-aware training, in this process or as a service.

    \b
    qatforge run MODEL --data train.csv --scheme w8a8 --out DIR
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 2 if the user's input is at fault, and 1 otherwise."""
    # Huge pages for torch's large tensors, which Linux otherwise faults in 4 KB at a time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Destroying torch takes seconds, and these commands have closed their files by then.
    skips_teardown = arguments is None and sys.argv[1:2] in (["inspect"], ["export"], ["run"])
    try:
        with skip_teardown() if skips_teardown else nullcontext():
            command.main(arguments, prog_name="qatforge")
    except (QatforgeError, OSError) as error:
        from qatforge.cli.terminal import printable

        label = "Stopped." if isinstance(error, Interrupted) else "Error:"
        click.echo(f"{label} {printable(str(error), lines=True)}", err=True)
        sys.exit(2 if isinstance(error, InputError | PermissionError) else 1)
