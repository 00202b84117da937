import io
import os
import re

import pytest
import reports
from rich.console import Console

from qatforge.cli.progress import show_progress
from qatforge.cli.terminal import Terminal, open_terminal
from qatforge.client import Transfer
from qatforge.events import Event


def screen(width):
    console = Console(file=io.StringIO(), force_terminal=True, width=width, _environ={})
    return Terminal(console), console.file


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (reports.SCRIPT, reports.SCRIPT),
        ("[/bold] :smile:", "[/bold] :smile:"),
        ("a\x1b[2Jb\nc\u202e", r"a\x1b[2Jb\nc\u202e"),
    ],
)
def test_users_text_stays_text(text, shown):
    terminal, written = screen(120)
    report = reports.report_saying(text)
    with show_progress(terminal) as progress:
        progress.upload(Transfer(text, 1, 2))
        progress.event(Event(stage="plan", plan=report.layers, message=text))
    terminal.result(report)
    for line in (f"Uploading {shown}", f"  {shown}  linear", f"{shown}: w8a8", f"label {shown} is"):
        assert line in written.getvalue()
    assert "\x1b[2J" not in written.getvalue()


def test_a_terminal_gets_bars_and_a_table_that_fits_80_columns():
    terminal, written = screen(80)
    with show_progress(terminal) as progress:
        progress.event(Event(stage="train", step=5, total=10, loss=0.25))
        progress.download(Transfer("", 5_000_000, 10_000_000))
    terminal.result(reports.report())
    plain = re.sub(r"\x1b\[[\d;?]*\w", "", written.getvalue())
    assert "Training: 5/10, loss 0.250" in plain
    assert re.search(r"Downloading ━+ +5.00 MB of 10.0 MB|Downloading [━╸╺]+", plain)
    assert re.search(r"exported +the file, in its runtime +90.25% +0.0120 +67.0 MB +12.0 ms", plain)
    assert "4.00 times smaller and 2.50 times faster" in plain


def test_result_shows_slowest_stages_and_peak_memory():
    terminal, written = screen(200)
    terminal.result(reports.report())
    assert "Time: 1 min 15 s (initialise 45 s, train 18 s, verify 9 s)." in written.getvalue()
    assert "Peak memory: 2.50 GB on the host, 1.20 GB on the GPU." in written.getvalue()


def test_what_libraries_print_is_dropped_during_a_job(capfd):
    with open_terminal(hush=True) as terminal:
        os.write(1, b"noise")
        os.write(2, b"noise")
        terminal.say("ours")
    os.write(2, b"after")
    assert capfd.readouterr() == ("ours\n", "after")
