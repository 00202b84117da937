"""Jobs that are killed, and jobs that run twice, give the same bytes."""

import pickle
import signal
import typing

import pytest
import rank_programs
from processes import in_process
from rank_programs import job

from qatforge.errors import InputError, Interrupted
from qatforge.events import Stage

SETTINGS = {"scheme": "w3a8", "target": "torch", "steps": 20, "lr": 1e-3}
SETTINGS |= {"weight_method": "abs_max", "activation_method": "moving_average_abs_max"}


def exported(folder):
    timed = ("report.json", "report.html", "README.md")
    return {p.name: p.read_bytes() for p in (folder / "out").iterdir() if p.name not in timed}


def test_a_job_killed_in_each_stage_exports_the_bytes_of_one_left_alone(reviews, tmp_path):
    alone, _ = in_process(job, reviews, tmp_path / "alone", SETTINGS)
    assert alone.best_step > 12
    order = reviews, tmp_path / "killed", SETTINGS
    for stage in typing.get_args(Stage):
        step = {"initialise": 3, "train": 12}.get(stage)
        if stage == "train":
            assert in_process(rank_programs.job_killed_while_saving, *order) == -9
            assert len(list(tmp_path.glob("killed/work/tensors-*"))) == 2
        run = rank_programs.job_saving_always if stage == "train" else job
        assert in_process(run, *order, (stage, step, signal.SIGKILL)) == -9, stage
    resumed, events = in_process(job, *order)
    assert exported(tmp_path / "killed") == exported(tmp_path / "alone")
    assert (resumed.curve, resumed.kl) == (alone.curve, alone.kl)
    assert not {"initialise", "train"} & {event.stage for event in events}
    assert len(list(tmp_path.glob("killed/work/tensors-*"))) == 1


def test_the_same_seed_gives_the_same_bytes_and_another_does_not(text, tmp_path):
    settings = {"steps": 4, "max_length": 32, "deterministic": True}
    for name, seed in (("first", 1), ("second", 1), ("other", 2)):
        in_process(job, text, tmp_path / name, settings | {"seed": seed})
    assert exported(tmp_path / "first") == exported(tmp_path / "second")
    assert exported(tmp_path / "first") != exported(tmp_path / "other")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_is_data_and_never_code(reviews, tmp_path):
    stopped, _ = job(reviews, tmp_path, SETTINGS, ("train", 1, signal.SIGTERM))
    assert isinstance(stopped, Interrupted)
    (description,) = tmp_path.glob("work/tensors-*/.metadata")
    description.write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    error, _ = job(reviews, tmp_path, SETTINGS)
    assert isinstance(error, InputError) and "which qatforge never writes" in str(error)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["reviews", "text"])
def test_a_deterministic_job_on_a_gpu_resumes_to_the_same_bytes(model, request, tmp_path):
    inputs = request.getfixturevalue(model)
    settings = {"device": "cuda", "deterministic": True, "scheme": "w4a8", "target": "torch"}
    settings |= {"steps": 20, "lr": 1e-3}
    alone, _ = job(inputs, tmp_path / "alone", settings)
    stopped, _ = job(inputs, tmp_path / "stopped", settings, ("train", 7, signal.SIGTERM))
    resumed, _ = job(inputs, tmp_path / "stopped", settings)
    assert isinstance(stopped, Interrupted) and resumed.curve == alone.curve
    assert exported(tmp_path / "stopped") == exported(tmp_path / "alone")
