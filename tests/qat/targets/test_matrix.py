"""Every cell of the matrix: no code differs, and the outputs agree in the runtime."""

import pytest
import tiny
import torch

from qatforge.qat.targets import load
from qatforge.qat.targets.contents import Contents
from qatforge.schemes import TARGETS

TORCH_SCHEMES = ["w8a8", "w4a8", "w4a16", "w3a16", "w2a16", "w4a4", "w2a4", "w9a9"]
TORCH_SCHEMES += ["fp8", "nvfp4", "mxfp4", "q4_0", "q8_0"]
CELLS = [(name, scheme) for name, row in TARGETS.items() for scheme in row.schemes or TORCH_SCHEMES]


@pytest.mark.parametrize(("target", "scheme"), CELLS)
def test_cell(ship, request, target, scheme):
    if target == "gguf":
        request.getfixturevalue("llama_cpp")
    if target == "onnx":
        shipped = ship(tiny.classifier, scheme, target, settings={"num_hidden_layers": 1})
    else:
        shipped = ship(tiny.llama, scheme, target)
    verified = shipped.verify()

    checks = verified.verification
    assert checks.passed and checks.mismatched_codes == 0
    assert checks.divergence <= checks.divergence_bound < verified.score.kl / 4
    assert not any("layers in float" in note for note in checks.notes)
    assert verified.size_bytes.exported < verified.size_bytes.float * 0.5
    assert verified.latency_ms.float > 0 and verified.latency_ms.exported > 0

    trained, again = (Contents(model).tensors for model in (shipped.frozen, load(shipped.out)))
    assert trained.keys() == again.keys()
    for name, tensor in trained.items():
        assert again[name].dtype == tensor.dtype
        assert torch.equal(again[name].float(), tensor.float()), name
