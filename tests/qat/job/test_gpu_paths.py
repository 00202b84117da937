"""Whole jobs on a GPU, through the paths that no CPU test can reach."""

import pytest
import tiny

from qatforge.kernels.backend import launches
from qatforge.qat.job import Inputs, run_job
from qatforge.qat.training import hidden, step
from qatforge.spec import JobSpec

pytestmark = pytest.mark.gpu


def run_gpu_job(directory, **settings):
    inputs = Inputs(tiny.llama(directory / "model"), tiny.text(directory / "text.txt", 1500))
    spec = JobSpec(device="cuda", **settings)
    report = run_job(spec, inputs, directory / "out", directory / "work", lambda event: None)
    assert report.verification.passed and report.backend == "triton"
    assert report.peak_memory_bytes.device > 0
    return report


def test_default_job_solves_with_the_gptq_kernel(tmp_path):
    launch_count = launches["gptq_kernel"]
    report = run_gpu_job(tmp_path)
    assert launches["gptq_kernel"] > launch_count
    assert report.kl.exported < 0.7 * report.kl.rounded


def test_job_trains_fixed_code_scales_on_hidden_states_in_a_cuda_graph(tmp_path, monkeypatch):
    graph_counts, hidden_errors = [], []
    take_step, compute_hidden_error = step.Step.__call__, hidden.hidden_error

    def record_step(self, *args):
        loss = take_step(self, *args)
        graph_counts.append(len(self.graphs))
        return loss

    def record_hidden_error(*args):
        hidden_errors.append(args[0].device.type)
        return compute_hidden_error(*args)

    monkeypatch.setattr(step.Step, "__call__", record_step)
    monkeypatch.setattr(hidden, "hidden_error", record_hidden_error)
    report = run_gpu_job(tmp_path, scheme="w2a16", target="torch", steps=60)
    assert graph_counts[-1] == 1 and set(hidden_errors) == {"cuda"}
    # Only scales and norms train, so a gain shows that the fixed-code gradient is right.
    assert report.best_step > 0 and report.kl.exported < report.kl.initial
