"""Tables and sentences on the terminal. Users' text is shown as text, whatever it holds."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click
import pydantic_core
from rich import box
from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from qatforge.rendering import summary, tables
from qatforge.rendering.tables import Table
from qatforge.report import Layer, Report

UNWRAPPED_WIDTH = 1000
"""In a file or a pipe, a row stays on one line."""


def printable(text: str, *, lines: bool = False) -> str:
    """With control characters spelt out, so that they cannot drive the terminal."""
    kept = "\n\t" if lines else ""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


def print_json(value: Any) -> None:
    click.echo(pydantic_core.to_json(value, indent=2, ensure_ascii=True, inf_nan_mode="null"))


class Terminal:
    def __init__(self, console: Console) -> None:
        self.console = console

    def say(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(printable(text), style))

    def table(self, data: Table, *, last_is_bold: bool = False) -> None:
        drawn = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        drawn.border_style = "dim"
        for column in data.columns:
            drawn.add_column(
                Text(printable(column)),
                justify="right" if column in data.numeric else "left",
                no_wrap=column not in ("", "Name"),  # on a narrow terminal, prose gives way
            )
        for row in data.rows:
            style = "bold" if last_is_bold and row is data.rows[-1] else None
            drawn.add_row(*(Text(printable(cell)) for cell in row), style=style)
        self.console.print(drawn)

    def facts(self, facts: dict[str, str]) -> None:
        width = max(map(len, facts))
        for label, text in facts.items():
            self.say(f"{label:<{width}}  {text}")

    def plan(self, layers: Sequence[Layer], *, grouped: bool = True) -> None:
        """Under a heading for each pair of formats, which as columns would not fit a terminal."""
        rows = tables.plan_rows(layers, grouped=grouped)
        width = max(len(printable(row.layer)) for row in rows)
        kind_width = max(len(row.kind) for row in rows)
        sections = defaultdict(list)
        for row in rows:
            line = f"{printable(row.layer):<{width}}  {row.kind:<{kind_width}}  {row.size:>8}"
            sections[row.weight, row.input].append(f"  {line}  {row.note}".rstrip())
        for (weight, input), lines in sections.items():
            self.say()
            self.say(f"Weight: {weight}. Input: {input}.", "bold")
            for line in lines:
                self.say(line)
        self.say()
        self.say(tables.plan_sentence(layers))

    def result(self, report: Report) -> None:
        self.say()
        self.say(f"{summary.title(report)}: {report.scheme} for {report.target}", "bold")
        self.say()
        self.table(summary.score_table(report), last_is_bold=True)
        self.say()
        self.say(summary.outcome(report))
        self.say(summary.format_resource_usage(report))
        if report.outcome:
            self.say(summary.promise(report), "green" if report.outcome.met else "red")
        self.say(summary.verdict(report), "green" if report.verification.passed else "yellow")
        for note in summary.notes(report):
            self.say(note, "yellow")


@contextmanager
def open_terminal(*, as_json: bool = False, hush: bool = False) -> Iterator[Terminal]:
    """Prints to stdout, or to stderr where stdout is for JSON.

    With `hush`, all else that this process and its children print is dropped meanwhile. That is
    done on the file descriptors, since runtimes write to them from C++.
    """
    stream = sys.stderr if as_json else sys.stdout
    with ExitStack() as stack:
        own = stack.enter_context(
            os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace")
        )
        console = Console(file=own, highlight=False)
        console.size = (console.width if console.is_terminal else UNWRAPPED_WIDTH, console.height)
        if hush:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            stack.callback(os.close, nowhere)
            stack.enter_context(_redirected(1, nowhere))
            stack.enter_context(_redirected(2, nowhere))
        elif as_json:
            stack.enter_context(_redirected(1, 2))
        yield Terminal(console)


@contextmanager
def _redirected(descriptor: int, destination: int) -> Iterator[None]:
    stream = sys.stdout if descriptor == 1 else sys.stderr
    stream.flush()
    original = os.dup(descriptor)
    os.dup2(destination, descriptor)
    try:
        yield
    finally:
        stream.flush()
        os.dup2(original, descriptor)
        os.close(original)
