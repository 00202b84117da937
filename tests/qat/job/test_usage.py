"""A job's time by stage and its peak memory."""

import signal
import typing
from types import SimpleNamespace

import psutil
import pytest
import torch
from rank_programs import job

from qatforge.errors import Interrupted
from qatforge.events import Stage
from qatforge.qat.job import usage
from qatforge.qat.job.usage import MemoryMonitor, StageTimer

ALLOCATION_BYTES = 2**28
SETTINGS = {"scheme": "w8a8", "target": "torch", "steps": 3, "device": "cpu"}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(usage, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def allocate_and_free(device="cpu"):
    torch.ones(ALLOCATION_BYTES, dtype=torch.uint8, device=device)


def test_stage_timer_sums_repeated_stages_and_earlier_attempts(clock):
    timer = StageTimer({"load": 10.0, "initialise": 20.0})
    for stage in ("train", "train", "load", "export"):
        clock.seconds += 1
        timer.enter_stage(stage)
    clock.seconds += 5
    assert timer.measure_seconds() == {"load": 12, "initialise": 20, "train": 2, "export": 5}


def test_stage_timer_charges_queued_kernels_to_the_stage_that_launched_them(clock, monkeypatch):
    queued_seconds = [7.0]

    def synchronize(device_index):
        clock.seconds += queued_seconds.pop() if queued_seconds else 0

    monkeypatch.setattr(usage, "_list_active_gpus", lambda: [0])
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    timer = StageTimer({})
    timer.enter_stage("plan")
    assert timer.measure_seconds() == {"load": 7, "plan": 0}


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can reset a process's peak RSS")
def test_memory_monitor_counts_only_allocations_after_its_creation():
    allocate_and_free()
    initial_rss = psutil.Process().memory_info().rss
    monitor = MemoryMonitor({})
    assert monitor.measure_peak().host < initial_rss + 0.2 * ALLOCATION_BYTES
    allocate_and_free()
    assert monitor.measure_peak().host > initial_rss + 0.8 * ALLOCATION_BYTES
    assert monitor.measure_peak().device is None


def test_memory_monitor_samples_rss_below_a_peak_that_cannot_be_reset(monkeypatch):
    monkeypatch.setattr(usage, "_read_peak_rss", lambda: 2**50)
    expected = psutil.Process().memory_info().rss
    assert MemoryMonitor({}).measure_peak().host == pytest.approx(expected, rel=0.1)


@pytest.mark.gpu
def test_memory_monitor_counts_only_gpu_allocations_after_its_creation():
    allocate_and_free("cuda")
    monitor = MemoryMonitor({})
    assert monitor.measure_peak().device is None
    allocate_and_free("cuda")
    assert monitor.measure_peak().device == ALLOCATION_BYTES


@pytest.mark.parametrize("has_usage_fields", [True, False])
def test_resumed_job_reports_usage_of_all_attempts(reviews, tmp_path, has_usage_fields):
    stopped, _ = job(reviews, tmp_path, SETTINGS, ("freeze", None, signal.SIGTERM))
    assert isinstance(stopped, Interrupted)
    record = torch.load(tmp_path / "work/record.pt")
    record["peak_memory_bytes"]["host"] = 2**50
    if not has_usage_fields:
        del record["stage_seconds"], record["peak_memory_bytes"]
    torch.save(record, tmp_path / "work/record.pt")

    report, _ = job(reviews, tmp_path, SETTINGS)
    unattributed_seconds = 0 if has_usage_fields else record["seconds"]
    total_seconds = sum(report.stage_seconds.values()) + unattributed_seconds
    assert total_seconds == pytest.approx(report.seconds, rel=0.05)
    assert (list(report.stage_seconds) == list(typing.get_args(Stage))) == has_usage_fields
    assert (report.peak_memory_bytes.host == 2**50) == has_usage_fields
    assert report.peak_memory_bytes.device is None
