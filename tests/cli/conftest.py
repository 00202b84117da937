import os
import signal
from typing import NamedTuple

import pytest
import serving

from qatforge.cli import main
from qatforge.cli.progress import Progress


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def refused(self, *words):
        """As bad input must be: status 2 and one line, which has these words."""
        assert self.code == 2 and self.err.count("\n") == 1, self
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("QATFORGE_URL", "QATFORGE_KEY", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Outcome(exit.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def ctrl_c_at(monkeypatch):
    """Presses Ctrl-C, once, when this training step is shown."""

    def arrange(step):
        show, waiting = Progress.event, [step]

        def event(progress, event):
            show(progress, event)
            if event.stage == "train" and waiting and (event.step or 0) >= waiting[0]:
                waiting.clear()
                os.kill(os.getpid(), signal.SIGINT)

        monkeypatch.setattr(Progress, "event", event)

    return arrange


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with serving.serve(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture
def model(tmp_path):
    return serving.model_folder(tmp_path / "model")
