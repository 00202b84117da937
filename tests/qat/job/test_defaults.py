"""What a job does by default: one PTQ pass, and gradient steps only where they pay."""

import pytest
import tiny
import torch

from qatforge.qat.job import Inputs, peaks, ptq_stage, run_job
from qatforge.qat.ptq import layer_reconstructor
from qatforge.qat.training import output_cache, recipe
from qatforge.spec import JobSpec


def run_llama_job(directory, **settings):
    """Return the report, and all the events' messages."""
    inputs = Inputs(tiny.llama(directory / "model"), tiny.text(directory / "text.txt", 600))
    spec, events = JobSpec(device="cpu", max_length=16, target="torch", **settings), []
    report = run_job(spec, inputs, directory / "out", directory / "work", events.append)
    assert report.verification.passed
    return report, " ".join(event.message or "" for event in events)


@pytest.mark.parametrize(("scheme", "example_count"), [("w4a16", 48), ("w8a16", 32)])
def test_job_takes_no_steps_from_4_bits_up(tmp_path, scheme, example_count):
    report, messages = run_llama_job(tmp_path, scheme=scheme)
    assert report.steps == 0 and f"Calibrating on {example_count} examples" in messages
    assert report.kl.trained == report.kl.initial < report.kl.rounded
    assert report.kl.exported == pytest.approx(report.kl.initial, rel=0.02)


def test_report_measures_a_rebalanced_weight_against_its_float_equivalent(tmp_path, monkeypatch):
    scale = torch.linspace(0.3, 3, 128)
    monkeypatch.setattr(layer_reconstructor, "compute_channel_scale", lambda *_: scale)
    layers = run_llama_job(tmp_path)[0].layers
    errors = [layer.error for layer in layers if "up_proj" in layer.name or "down" in layer.name]
    assert len(errors) == 4 and max(errors) < 0.25


@pytest.mark.parametrize("settings", [{"scheme": "w3a16"}, {"lr": 1e-4}], ids=str)
def test_job_trains_below_4_bits_or_when_given_a_learning_rate(tmp_path, settings):
    assert run_llama_job(tmp_path, **settings)[0].steps > 0


def test_job_keeps_ptq_unless_rtn_leads_by_more_than_chance():
    assert not ptq_stage.is_rtn_better([0.9], [1.0])
    assert ptq_stage.is_rtn_better([0.5], [1.0]) and ptq_stage.is_rtn_better([0.5], [torch.inf])
    assert ptq_stage.is_rtn_better([0.9, 0.89, 0.91], [1.0] * 3)


def test_job_reports_text_generation_as_preparation(tmp_path):
    events, inputs = [], Inputs(tiny.llama(tmp_path / "model"))
    run_job(JobSpec(device="cpu"), inputs, tmp_path / "out", tmp_path / "work", events.append)
    assert [event.stage for event in events if "writing" in (event.message or "")] == [
        "prepare"
    ] * 2


def test_job_calibrates_on_the_examples_that_memory_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("QATFORGE_JOB_MEMORY_BYTES", "4GB")  # half of what is usable: 1.7 GB
    monkeypatch.setattr(peaks, "start_peak", lambda _, load: 42e6 * load.calibration)
    messages = run_llama_job(tmp_path)[1]
    assert "Calibrating on 40 examples" in messages and "calibrate on 48 examples" in messages


def test_job_retries_ptq_on_fewer_examples_when_out_of_memory(tmp_path, monkeypatch):
    run_ptq = ptq_stage.run_ptq

    def fail_on_many_batches(model, calls, *args):
        multipliers = run_ptq(model, calls, *args)  # so that the retry must undo it
        if len(calls) > 8:  # of 4 windows each
            raise torch.OutOfMemoryError
        return multipliers

    with monkeypatch.context() as patch:
        patch.setattr(ptq_stage, "run_ptq", fail_on_many_batches)
        retried, messages = run_llama_job(tmp_path / "retried")
    assert "out of memory on 48 examples" in messages
    monkeypatch.setattr(recipe, "CPU_CALIBRATION_MULTIPLE", 1)
    assert retried.kl == run_llama_job(tmp_path / "direct")[0].kl


@pytest.mark.parametrize("has_directory", [True, False])
def test_output_cache_keeps_large_outputs_only_on_disk(tmp_path, monkeypatch, has_directory):
    monkeypatch.setattr(output_cache, "MAX_MEMORY_BYTES", 100)
    cache = output_cache.OutputCache(tmp_path if has_directory else None)
    for key, size in (("small", 20), ("large", 30)):
        first = cache.get_or_compute(key, lambda size=size: torch.zeros(size))
        second = cache.get_or_compute(key, lambda size=size: torch.ones(size))
        assert torch.equal(first, second) == (key == "small" or has_directory)
    assert len(list(tmp_path.iterdir())) == has_directory
