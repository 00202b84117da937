"""Real failures to allocate, which the estimate did not foresee, and memory as the data grows."""

import sys

import pytest
import rank_programs
import tiny
import torch
from processes import in_process, on_ranks
from rank_programs import job

from qatforge.qat.job import Inputs, run_job
from qatforge.spec import JobSpec

SETTINGS = {"scheme": "w4a16", "target": "torch", "weight_method": "channel_wise_abs_max"}
SETTINGS |= {"steps": 1, "lr": 1e-3, "batch_size": 64, "precision": "fp32"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def retries(events):
    return [event.message for event in events if "ran out of memory" in (event.message or "")]


@on_linux
def test_a_job_goes_on_with_smaller_passes_and_the_same_batch(wide, tmp_path):
    report, events = in_process(rank_programs.cramped_job, wide, tmp_path / "cramped", SETTINGS)
    roomy, _ = job(wide, tmp_path / "roomy", SETTINGS)
    assert "a micro-batch of 32" in retries(events)[0]
    assert report.curve[1].loss == pytest.approx(roomy.curve[1].loss, rel=1e-5)
    assert sum(event.stage == "initialise" and event.saved for event in events) == 1


@on_linux
@pytest.mark.slow
def test_under_torchrun_the_next_try_takes_smaller_passes(wide, tmp_path):
    order = wide, tmp_path, SETTINGS | {"batch_size": 80}
    for error, _ in on_ranks(2, rank_programs.cramped_job, *order):
        assert "a micro-batch of 20" in str(error) and "Run the same command again" in str(error)
    (report, events), _ = on_ranks(2, job, *order)
    assert report.steps == 1 and any("micro-batch of 20" in (e.message or "") for e in events)


@pytest.mark.gpu
def test_a_job_on_a_crowded_gpu_goes_on_with_smaller_passes(text, tmp_path):
    events, total = [], torch.cuda.get_device_properties(0).total_memory

    def emit(event):
        if event.stage == "train" and not any(e.stage == "train" for e in events):
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e9) / total)
        events.append(event)

    spec = JobSpec(**SETTINGS | {"batch_size": 4096, "steps": 3})
    try:
        report = run_job(spec, text, tmp_path / "out", tmp_path / "work", emit)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert retries(events) and report.steps == 3 and report.verification.passed


def lines(write):
    def repeated(path, megabytes):
        first, _, rest = write(path, 5000).read_bytes().partition(b"\n")
        path.write_bytes(first + b"\n" + rest * (megabytes * 10**6 // len(rest)))
        return path

    return repeated


def images(path, megabytes):
    for image in list(tiny.images(path, 24, size=256).rglob("*.png")):
        for copy in range(megabytes * 10**6 // (24 * image.stat().st_size)):
            image.with_stem(f"{image.stem}-{copy}").hardlink_to(image)
    return path


DATA = {
    "data.csv": (tiny.classifier, lines(tiny.reviews)),
    "data.txt": (tiny.llama, lines(tiny.text)),
    "images": (tiny.vit, images),
    "data.npz": (
        lambda path: tiny.program(path.with_suffix(".pt2")),
        lambda path, megabytes: tiny.arrays(path, 325 * megabytes),
    ),
}


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("name", DATA)
def test_ten_times_the_data_takes_no_more_memory(name, tmp_path):
    """The 270 MB more would be over a quarter of the peak."""
    model, peaks = DATA[name][0](tmp_path / "model"), []
    for megabytes in (30, 300):
        (folder := tmp_path / str(megabytes)).mkdir()
        inputs = Inputs(model, DATA[name][1](folder / name, megabytes))
        settings = {"steps": 10, "target": "torch"}
        peaks.append(in_process(rank_programs.peak_of_job, inputs, folder, settings))
    print(name, peaks)
    assert peaks[1] < 1.1 * peaks[0]
