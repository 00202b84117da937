"""The operator's commands: `serve`, `worker` and `keys`."""

from pathlib import Path

import click

from qatforge.cli import options
from qatforge.extras import needs

home = click.option(
    "--home",
    type=options.PATH,
    metavar="DIR",
    help="The service's database and files. Default: QATFORGE_HOME, or ~/.local/share/qatforge.",
)


@click.command()
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Off loopback, keys are needed."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N")
@home
@click.option(
    "--workers",
    type=click.IntRange(0),
    metavar="N",
    help="Jobs at once; 0 serves the API alone. Default: one for each GPU, or 1.",
)
def serve(host: str, port: int, home: Path | None, workers: int | None) -> None:
    """Start the API, the dashboard and the workers."""
    with needs("server", "qatforge serve"):
        from qatforge.service import main

        main.serve(host, port, home, workers)


@click.command()
@home
def worker(home: Path | None) -> None:
    """Take jobs from a service's queue."""
    with needs("server", "qatforge worker"):
        from qatforge.service import main

        main.work(home)


@click.group()
@click.pass_context
def keys(context: click.Context) -> None:
    """Create, list and revoke a service's keys. Run it where the service runs."""
    context.with_resource(needs("server", "qatforge keys"))


@keys.command()
@click.option("--tenant", default="default", show_default=True, help="Whose jobs the key sees.")
@home
@options.as_json
def create(tenant: str, home: Path | None, as_json: bool) -> None:
    """Make a key, and print it this once."""
    from qatforge.cli.terminal import print_json, printable
    from qatforge.service import main

    key, secret = main.create_key(tenant, home)
    if as_json:
        return print_json({**dict(key), "secret": secret})
    click.echo(f"Key {key.id}, for {printable(key.tenant)}. It is not shown again:", err=True)
    click.echo(secret)


@keys.command("list")
@home
@options.as_json
def list_keys(home: Path | None, as_json: bool) -> None:
    """List the keys, without their secrets."""
    from qatforge.cli.terminal import open_terminal, print_json
    from qatforge.rendering.tables import Table
    from qatforge.rendering.units import ago
    from qatforge.service import main

    found = main.list_keys(home)
    if as_json:
        return print_json(found)
    rows = [[key.id, key.tenant, ago(key.created), ago(key.revoked)] for key in found]
    with open_terminal() as terminal:
        terminal.table(Table(["Id", "Tenant", "Created", "Revoked"], rows))


@keys.command()
@click.argument("id")
@home
def revoke(id: str, home: Path | None) -> None:
    """Stop a key from working."""
    from qatforge.service import main

    click.echo(f"Key {main.revoke_key(id, home).id}: revoked.")
