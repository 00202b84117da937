import json
import os
import signal

import pytest
import tiny
import torch

from qatforge.errors import InputError, Interrupted
from qatforge.qat.job import Inputs, inspect_model, run_job, work
from qatforge.qat.training.judge import is_clearly_nearer
from qatforge.report import Report
from qatforge.spec import JobSpec

STAGES = ["load", "plan", "prepare", "initialise", "train", "freeze", "export", "verify", "report"]


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    return Inputs(tiny.classifier(folder / "model"), tiny.reviews(folder / "train.csv", 300))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model = tiny.llama(folder / "model", dtype=torch.bfloat16)
    return Inputs(model, tiny.text(folder / "train.txt"))


def run(inputs, folder, emit=lambda event: None, **settings):
    spec = JobSpec(device="cpu", **settings)
    return run_job(spec, inputs, folder / "out", folder / "work", emit)


def test_a_classifier_goes_to_onnx_by_default(reviews, tmp_path):
    events = []
    report = run(reviews, tmp_path, events.append, steps=3)
    assert list(dict.fromkeys(event.stage for event in events)) == STAGES
    assert (report.scheme, report.target, report.steps) == ("w8a8", "onnx", 3)
    assert report.verification.passed and report.verification.mismatched_codes == 0
    assert Report(**json.loads((tmp_path / "out/report.json").read_text())) == report
    planned = next(event.plan for event in events if event.plan)
    assert planned == inspect_model(JobSpec(), reviews.model).layers()
    assert all(0 < layer.error < 0.05 for layer in report.layers if layer.weight)
    first_step = next(index for index, event in enumerate(events) if event.loss)
    assert any(event.estimate_seconds for event in events[:first_step])


def test_a_language_models_start_beats_rounding(text, tmp_path):
    report = run(text, tmp_path, steps=0)
    assert (report.scheme, report.target) == ("w4a16", "compressed-tensors")
    assert report.verification.passed and report.samples
    assert report.kl.trained == report.kl.initial < 0.7 * report.kl.rounded


def test_training_improves_on_the_start(unbroken):
    report = Report.model_validate_json((unbroken / "out/report.json").read_text())
    assert report.best_step > 12 and report.kl.trained < 0.8 * report.kl.initial


def test_a_ruinous_rate_returns_the_start(reviews, tmp_path):
    settings = {"scheme": "w4a16", "target": "torch"}
    report = run(reviews, tmp_path / "ruined", steps=10, lr=10.0, **settings)
    run(reviews, tmp_path / "start", steps=0, **settings)
    assert report.best_step == 0 and report.kl.trained == report.kl.initial
    assert weights(tmp_path / "ruined") == weights(tmp_path / "start")


def weights(folder):
    return (folder / "out/model.safetensors").read_bytes()


RESUMED = {"scheme": "w3a8", "steps": 24, "lr": 1e-3}
RESUMED |= {"weight_method": "abs_max", "activation_method": "moving_average_abs_max"}


@pytest.fixture(scope="module")
def unbroken(reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(reviews, folder, **RESUMED)
    return folder


@pytest.mark.parametrize(("stage", "step"), [("initialise", 3), ("train", 12), ("export", None)])
def test_a_job_stopped_by_a_signal_resumes_to_the_same_bytes(
    reviews, unbroken, tmp_path, stage, step
):
    def stop(event):
        if (event.stage, event.step) == (stage, step):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        run(reviews, tmp_path, stop, **RESUMED)
    events = []
    run(reviews, tmp_path, events.append, **RESUMED)
    assert weights(tmp_path) == weights(unbroken)
    repeated = {"initialise": 24, "train": 12, "export": 0}[stage]
    assert sum(event.loss is not None for event in events) == repeated


def test_a_job_that_crashed_resumes_from_its_timed_checkpoint(
    reviews, unbroken, tmp_path, monkeypatch
):
    def crash(event):
        if event.stage == "train" and event.step == 15:
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(work, "CHECKPOINT_SECONDS", 0)
        patch.setattr(work, "WORK_PER_SAVE", 0)
        run(reviews, tmp_path, crash, **RESUMED)
    with pytest.raises(InputError, match="other settings"):
        run(reviews, tmp_path, **RESUMED | {"seed": 1})
    events = []
    run(reviews, tmp_path, events.append, **RESUMED)
    assert weights(tmp_path) == weights(unbroken)
    assert next(event.step for event in events if event.loss) == 15


def test_a_program_trains_as_a_graph(tmp_path):
    inputs = Inputs(tiny.program(tmp_path / "net.pt2"), tiny.arrays(tmp_path / "data.npz"))
    report = run(inputs, tmp_path, steps=2)
    assert report.verification.passed and report.target == "onnx"
    assert (tmp_path / "out/graph.svg").read_text().count("<svg") >= 1


def test_a_missing_device_is_refused_at_once(reviews, tmp_path):
    with pytest.raises(InputError, match="no device cuda:99"):
        run_job(JobSpec(device="cuda:99"), reviews, tmp_path, tmp_path, lambda event: None)


def test_a_gain_that_rests_on_one_batch_does_not_count():
    start = [1.0, 1.0, 9.0, 1.0, 1.0]
    assert not is_clearly_nearer([1.2, 1.1, 2.0, 1.3, 0.9], start)
    assert is_clearly_nearer([0.9, 0.8, 8.9, 0.85, 0.9], start)
    assert not is_clearly_nearer([0.0, 0.0, float("inf"), 0.0, 0.0], start)


def test_gguf_takes_its_own_default_scheme(text):
    layers = inspect_model(JobSpec(target="gguf"), text.model).layers()
    assert {layer.weight[:4] for layer in layers if layer.weight} == {"int4", "int8"}
