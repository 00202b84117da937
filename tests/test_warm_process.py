"""The warm process by itself. Outside tests/service, since it runs without the server extra."""

import sys
from pathlib import Path

import pytest

from qatforge.service.worker.launcher import Launcher, has_gpu
from qatforge.service.worker.messages import Order

FUSSY_ENGINE = """
import os, cheap_job
from cheap_job import Inputs
IMPORTED_IN = os.getpid()
def run_job(*arguments):
    assert os.getpid() == IMPORTED_IN, "as CUDA refuses to work after a fork"
    return cheap_job.run_job(*arguments)
"""


def run(launcher, folder, model, data=None, seconds=600, **spec):
    """The messages of one job."""
    for name in ("out", "work", "tmp"):
        (folder / name).mkdir(parents=True)
    paths = {"model": model, "data": data, "eval": None, "folder": folder}
    launcher.start(Order(spec=spec, **paths, memory_bytes=10**12, seconds=seconds))
    messages = []
    while launcher.busy:
        messages += filter(None, [launcher.receive(1)])
    return messages


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", ":".join([str(tmp_path), str(Path(__file__).parent), *sys.path])
    )
    launchers = []

    def start(engine, fork_ahead):
        launchers.append(Launcher(engine, tmp_path / "home", fork_ahead=fork_ahead))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()
        launcher.process.kill()
        launcher.process.wait()


@pytest.mark.parametrize("fork_ahead", [False, True])
def test_a_job_past_its_time_is_ended_and_the_next_one_runs(launch, tmp_path, fork_ahead):
    launcher = launch("cheap_job", fork_ahead)
    failure = run(launcher, tmp_path / "a", tmp_path, seconds=0.3, steps=1, lr=100)[-1].failure
    assert failure.fault == "input" and "limit of 0.3 seconds" in failure.error
    assert run(launcher, tmp_path / "b", tmp_path)[-2].report.steps == 3


def test_beside_a_gpu_no_job_is_forked_from_a_process_that_imported_the_engine(launch, tmp_path):
    (tmp_path / "fussy.py").write_text(FUSSY_ENGINE)
    for fork_ahead in (True, False):
        launcher = launch("fussy", fork_ahead)
        for name in ("first", "second"):
            outcome = run(launcher, tmp_path / f"{name}-{fork_ahead}", tmp_path)[-2]
            assert bool(outcome.report) == fork_ahead


@pytest.mark.gpu
def test_one_job_after_another_can_use_the_gpu(launch, tmp_path):
    import tiny

    launcher = launch("qatforge.service.worker.engine", has_gpu())
    model, data = tiny.classifier(tmp_path / "model"), tiny.reviews(tmp_path / "train.csv")
    for name in ("first", "second"):
        outcome = run(launcher, tmp_path / name, model, data, steps=2, target="torch")[-2]
        assert outcome.report, (outcome, (tmp_path / name / "log").read_text())
        assert outcome.report.backend == "triton"
