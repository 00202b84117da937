"""A whole job on the kernels: on a GPU if there is one, else under the interpreter."""

from contextlib import nullcontext

import pytest
import tiny
from kernel_cases import DEVICE, GPU, assert_same

from qatforge import qat
from qatforge.kernels.backend import launches, use_backend
from qatforge.qat.frozen import frozen_weights
from qatforge.qat.job import Inputs, run_job
from qatforge.spec import JobSpec

JOBS = {
    "w8a8": (tiny.classifier, tiny.reviews, "data.csv", {"matmul_kernel", "dequantize_kernel"}),
    "w4a16": (tiny.llama, tiny.text, "data.txt", {"divergence_kernel"}),
}


@pytest.mark.parametrize("scheme", JOBS)
def test_a_job_on_the_kernels_gives_the_codes_of_the_torch_path(tmp_path, monkeypatch, scheme):
    pytest.importorskip("triton")
    # Both sides multiply on integers, even on a device where torch would be faster in floats.
    for module in ("qatforge.qat.layers", "qatforge.kernels.integer_linear"):
        monkeypatch.setattr(f"{module}.pays", lambda x, weight: True)
    monkeypatch.setattr("qatforge.qat.ptq.gptq.MAX_ROW_BLOCKS", 2)  # the interpreter pays by tile
    make_model, make_data, data, kernels = JOBS[scheme]
    model = make_model(tmp_path / "model", num_hidden_layers=1)
    inputs = Inputs(model, make_data(tmp_path / data, count=40), None)
    spec = JobSpec(scheme=scheme, target="torch", steps=2, device=DEVICE)
    codes, losses, launched = {}, {}, {}
    for name in ("torch", "triton"):
        before, out = launches.copy(), tmp_path / name
        # A GPU needs no setting, and the part of its job that runs on the CPU stays with torch.
        with nullcontext() if GPU and name == "triton" else use_backend(name):
            report = run_job(spec, inputs, out, tmp_path / f"{name}-work", lambda event: None)
        launched[name] = set(launches - before)
        assert report.backend == name and report.verification.passed
        weights = frozen_weights(qat.load(out))
        codes[name] = {key: each.codes.cpu() for key, each in weights.items()}
        losses[name] = [point.loss for point in report.curve if point.loss is not None]
    assert launched["torch"] == set()
    assert launched["triton"] >= {"quantize_kernel", "gradients_kernel", "search_kernel"} | kernels
    assert "gptq_kernel" in launched["triton"]
    assert codes["torch"] and len(losses["torch"]) == 2
    assert_same(codes["triton"], codes["torch"])
    assert losses["triton"] == pytest.approx(losses["torch"], rel=0.05, abs=1e-6)
