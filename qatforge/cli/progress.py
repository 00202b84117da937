"""A job's progress: bars on a terminal, and a line now and then in a file or a pipe."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.table import Column

from qatforge.cli.terminal import Terminal, printable
from qatforge.client import Transfer
from qatforge.events import Event
from qatforge.rendering import summary, units

LINE_SECONDS = 10
"""The least time between two plain lines about one activity."""


class Progress:
    """Shows one activity at a time. One that took a while leaves a line behind."""

    def __init__(self, terminal: Terminal, live: bars.Progress) -> None:
        self._terminal, self._live = terminal, live
        self._activity = self._detail = self._printed = ""
        self._task = bars.TaskID(-1)
        self._started = self._last_line = 0.0
        self._plan_shown = False
        self._measures: dict[str, str] = {}

    def show(
        self, activity: str, done: int | None = None, total: int | None = None, detail: str = ""
    ) -> None:
        now = time.monotonic()
        if activity != self._activity:
            self.finish()
            self._activity, self._started, self._last_line = activity, now, -LINE_SECONDS
            self._task = self._live.add_task(printable(activity), total=None, detail="")
        self._detail = detail or self._detail
        self._live.update(self._task, completed=done, total=total, detail=self._detail)
        if self._live.disable and now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            self._print_line()

    def say(self, text: str) -> None:
        self._terminal.say(text)

    def finish(self) -> None:
        if not self._activity:
            return
        self._live.remove_task(self._task)
        took = time.monotonic() - self._started
        if self._live.disable:
            self._print_line()
        elif took >= 1:
            self._terminal.say(f"{self._line()} ({units.duration(took)})", "dim")
        elif self._detail:
            self._terminal.say(self._line(), "dim")
        self._activity = self._detail = ""
        self._measures = {}

    def event(self, event: Event) -> None:
        activity = summary.ACTIVITIES.get(event.stage, event.stage)
        if activity != self._activity:
            self.finish()
        if event.step is None or not event.total:
            self.show(activity)
        else:
            measures = {"loss": event.loss, "KL": event.kl}
            for name, value in measures.items():
                if value is not None:
                    self._measures[name] = f"{name} {units.number(value)}"
            parts = [self._measures[name] for name in measures if name in self._measures]
            detail = ", ".join([f"{event.step:,}/{event.total:,}", *parts])
            self.show(activity, event.step, event.total, detail)
        if event.plan and not self._plan_shown:
            self._plan_shown = True
            self._terminal.plan(event.plan)
            self.say("")
        if event.estimate_seconds is not None:
            self.say(f"Estimated time: {units.roughly(event.estimate_seconds)}.")
        if event.message:
            self.say(event.message)

    def upload(self, transfer: Transfer) -> None:
        self._transfer(f"Uploading {transfer.name}", transfer)

    def download(self, transfer: Transfer) -> None:
        self._transfer("Downloading", transfer)

    def _transfer(self, activity: str, transfer: Transfer) -> None:
        detail = f"{units.size(transfer.done)} of {units.size(transfer.total)}"
        self.show(activity, transfer.done, transfer.total, detail)

    def _line(self) -> str:
        return f"{self._activity}: {self._detail}" if self._detail else self._activity

    def _print_line(self) -> None:
        if self._line() != self._printed:
            self._printed = self._line()
            self._terminal.say(self._printed)


@contextmanager
def show_progress(terminal: Terminal) -> Iterator[Progress]:
    live = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False, table_column=Column(max_width=36)),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        _Clock(),
        console=terminal.console,
        disable=not terminal.console.is_interactive,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress = Progress(terminal, live)
    with live:
        yield progress
        progress.finish()


class _Clock(bars.ProgressColumn):
    """The time left where that is known, and else the time spent."""

    def render(self, task: bars.Task) -> str:
        left = task.time_remaining
        return f"{units.duration(left)} left" if left else units.duration(task.elapsed)
