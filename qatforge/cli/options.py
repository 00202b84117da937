"""Options that several commands share. A job's options are derived from `JobSpec`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qatforge.cli.imports import pause_gc

if TYPE_CHECKING:
    from qatforge.rendering.fields import Field

Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path)
_METAVARS = {"integer": "N", "number": "X", "object": "K=V,..."}

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
verbose = click.option("--verbose", is_flag=True, help="Show what the libraries print.")
key = click.option("--key", metavar="KEY", help="The service's key. Default: QATFORGE_KEY.")
recipe = click.option(
    "--recipe", type=PATH, help="A YAML or TOML file of options. Those given here win."
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class SpecCommand(click.Command):
    """Gains the spec's options when it is used, since pydantic takes most of help's time.

    Their values stay text, and are None if left out: the spec converts and checks them.
    """

    def __init__(self, *args: Any, only: Collection[str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._only = only
        self._sections: dict[str | None, str] = {}

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self._sections:
            with pause_gc():
                from qatforge.rendering.fields import spec_fields

            for field in spec_fields():
                if self._only is None or field.name in self._only:
                    self._sections[field.name] = field.section
                    _option(field)(self)
        return super().get_params(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                names = re.sub(r"^--(\S+) / --no-\S+", r"--[no-]\1", record[0])
                sections[self._sections.get(option.name, "Options")].append((names, record[1]))
        width = max(len(names) for rows in sections.values() for names, _ in rows)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl([(names.ljust(width), text) for names, text in rows])


def _option(field: "Field") -> Decorator:
    name = flag(field.name)
    if field.type == "boolean":
        return click.option(f"{name}/--no-{name[2:]}", field.name, default=None, help=field.help)
    names, text = [name], field.help
    if field.choices:
        text += f" One of {', '.join(field.choices)}."
    if field.many:
        names = list(dict.fromkeys([name.removesuffix("s"), name]))
        text += " May be repeated."
    elif field.default is not None:
        text += f" Default: {field.default}."
    convert = _pairs if field.type == "object" else str
    return click.option(
        *names,
        field.name,
        type=convert,
        multiple=field.many,
        callback=lambda _context, _option, value: None if value == () else value,
        metavar="NAME" if field.choices else _METAVARS.get(field.type, "TEXT"),
        help=text.strip(),
    )


def _pairs(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise click.BadParameter("write it as pairs, such as name=classifier,scheme=w8a8")
    return {name.strip().replace("-", "_"): value.strip() for name, _, value in pairs}
