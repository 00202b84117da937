"""PaddlePaddle 2.6.2's own outputs, under the Paddle setting. QATFORGE_GOLDEN names others."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from qatforge.kernels.backend import launches, uses_triton
from qatforge.qat import Format, Method, Quantizer
from qatforge.qat.graph.folding import fold_batch_norm
from qatforge.schemes import named_method

FILE = Path(os.environ.get("QATFORGE_GOLDEN") or Path(__file__).with_name("golden.json"))
CASES = json.loads(FILE.read_text(encoding="utf-8"))["cases"]
INPUTS = {"x", "shape", "training", "grad_out"}


def method_of(name, params):
    span = "full" if params.get("signed", True) else "unsigned"
    format = Format(params.get("bits", 8), span=span, axis=params.get("axis") or 0)
    if name == "output_scale":
        method = Method(format, "moving_average", observe_only=True, initial=params["initial"])
    elif name in ("lsq_weight", "lsq_act"):
        method = named_method("lsq" if params.get("axis") is None else "channel_wise_lsq", format)
        method = replace(method, learn_offset="offset" in params)
    else:
        method = named_method(name, format)
    settings = {key: params[key] for key in ("rate", "window") if key in params}
    return replace(method, **settings).as_paddle()


def quantizer_for(case, x):
    params = case["params"]
    like = x.requires_grad_() if case["method"] == "lsq_weight" else None
    quantizer = Quantizer(method_of(case["method"], params), like).to(x.device)
    if params.get("scale") is not None:
        quantizer.start(x)  # the first tensor fixes the gradient's factor
        quantizer.set_scale(torch.tensor(params["scale"]).view_as(quantizer.base))
    if params.get("offset") is not None:
        quantizer.offset.data.fill_(*params["offset"])
    return quantizer


def run_quantizer(quantizer, x, step):
    quantizer.train(step["training"]).zero_grad()
    y = quantizer(x.requires_grad_())
    scale = quantizer.quantize(x).scale
    got = {"y": y, "offset": quantizer.offset}
    got["scale"] = scale if quantizer.learned else scale * quantizer.format.highest
    if "grad_out" in step:
        y.backward(torch.tensor(step["grad_out"], device=x.device).view_as(y))
        got["grad_x"] = x.grad
        if quantizer.learned:
            got["grad_scale"] = quantizer.gain.grad
        if quantizer.offset is not None:
            got["grad_offset"] = quantizer.offset.grad
    return got


def run_fold(params, weight):
    tensors = {
        key: None if params[key] is None else torch.tensor(params[key], device=weight.device)
        for key in ("bias", "gamma", "beta", "mean", "var")
    }
    folded = fold_batch_norm(weight, eps=params["eps"], groups=params["groups"], **tensors)
    return {"y": folded.weight, "scale": folded.factor, "bias": folded.bias}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden(case, backend):
    quantizer, tolerance, launched = None, case["tolerance"], launches.total()
    for step in case["steps"]:
        x = torch.tensor(step["x"], dtype=torch.float32, device=backend).view(step["shape"])
        if case["method"] == "conv_bn_fold":
            got = run_fold(case["params"], x)
        else:
            quantizer = quantizer or quantizer_for(case, x)
            got = run_quantizer(quantizer, x, step)
        for key in step.keys() - INPUTS:
            want = torch.tensor(step[key], dtype=torch.float32)
            actual = got[key].detach().flatten().cpu()
            assert actual.isfinite().all(), key
            if key == "scale":  # for a tensor of zeros, any finite scale will do
                actual = torch.where(want == 0, want, actual)
            atol = tolerance["sum_atol" if key in ("grad_scale", "grad_offset") else "atol"]
            torch.testing.assert_close(
                actual, want, atol=atol, rtol=tolerance["rtol"], msg=lambda m, k=key: f"{k}: {m}"
            )
    if quantizer and uses_triton(x):
        assert launches.total() > launched
