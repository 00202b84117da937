import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import assert_same, on_both

from qatforge.kernels.anchors import Anchored
from qatforge.kernels.codes import quantize
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.integer_linear import Operand, fits_int8, frozen_linear, integer_linear
from qatforge.kernels.scales import find_range, scale_from_range
from qatforge.schemes import Format

pytestmark = pytest.mark.usefixtures("force_int8_product")

UINT8 = Format(span="unsigned", zero_point=True)
BY_ROW = Format(granularity="channel", axis=0)
INPUTS = {
    "per token": (Format(granularity="token"), "current"),
    "per token, zero point": (replace(UINT8, bits=4, granularity="token"), "current"),
    "per token, uint8": (replace(UINT8, granularity="token"), "current"),
    "per tensor": (Format(ties="away"), "current"),
    "static": (UINT8, "fixed"),
    "static, no zero point": (Format(span="unsigned"), "fixed"),
    "learned": (UINT8, "learned"),
}
WEIGHTS = {
    "per channel": (BY_ROW, "current"),
    "fixed": (BY_ROW, "fixed"),
    "learned": (replace(BY_ROW, bits=4, span="full", scale_type="bf16"), "learned"),
    "learned per tensor": (Format(), "learned"),
    "anchored": (Anchored(4, span="full", granularity="channel", axis=0), "learned"),
}
PAIRS = [(name, "per channel") for name in INPUTS] + [
    ("static", name) for name in list(WEIGHTS)[1:]
]


def operand(x, format, source):
    seen = torch.full((2,), -math.inf, device=x.device)
    if source == "current":
        return Operand(format)
    scale, zero_point = scale_from_range(*(end * 0.7 for end in find_range(x, format)), format)
    if source == "fixed":
        return Operand(format, scale, zero_point, True, 0.25, seen)
    gain = torch.full_like(scale, -1.1, requires_grad=True)
    return Operand(format, gain, zero_point, True, 0.25, seen, base=scale)


def simulated_linear(x, weight, bias, *operands):
    values = [
        fake_quantize(
            t, o.format, o.scale, o.zero_point, base=o.base, scale_gradient=0.25, seen=o.seen
        )
        for t, o in zip((x, weight), operands, strict=True)
    ]
    return F.linear(*values, bias)


def outputs_and_gradients(linear, pair, shape, device, autocast=None):
    generator = torch.Generator().manual_seed(0)
    *rows, inputs, outputs = shape
    sizes = (*rows, inputs), (outputs, inputs), (outputs,), (*rows, outputs)
    *leaves, grad = (torch.randn(size, generator=generator).to(device) for size in sizes)
    operands = operand(leaves[0], *INPUTS[pair[0]]), operand(leaves[1], *WEIGHTS[pair[1]])
    with torch.autocast(torch.device(device).type, autocast, enabled=autocast is not None):
        y = linear(*(leaf.requires_grad_() for leaf in leaves), *operands)
    y.backward(grad.to(y.dtype))
    scales = [o.scale.grad for o in operands if o.scale is not None and o.scale.requires_grad]
    seen = [o.seen for o in operands if o.seen is not None]
    return y.detach(), *(leaf.grad for leaf in leaves), *scales, *seen


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.double() - theirs).norm() <= tolerance * theirs.double().norm()


@pytest.mark.parametrize("shape", [(2, 9, 40, 24), (1, 7, 1), (300, 272, 264)], ids=str)
@pytest.mark.parametrize("pair", PAIRS, ids=" x ".join)
def test_equals_the_simulated_product(backend, pair, shape):
    runs = (
        outputs_and_gradients(f, pair, shape, backend) for f in (integer_linear, simulated_linear)
    )
    assert_near(*runs, 2e-5)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[4], PAIRS[-2]], ids=" x ".join)
def test_honours_autocast(backend, pair, autocast):
    shape = (2, 9000 if backend.type == "cuda" else 150, 272, 264)  # enough for the large tiles
    runs = [
        outputs_and_gradients(linear, pair, shape, backend, autocast)
        for linear in (integer_linear, simulated_linear)
    ]
    assert runs[0][0].dtype == autocast
    assert_near(*runs, 1e-2)
    assert torch.equal(runs[0][1] == 0, runs[1][1] == 0)


@pytest.mark.parametrize("pair", PAIRS, ids=" x ".join)
def test_the_kernels_give_the_same_bits(pair):
    shape = (3, 45, 200, 50)
    assert_same(*on_both(lambda on: outputs_and_gradients(integer_linear, pair, shape, on)[:1]))


@pytest.mark.parametrize("name", ["per token", "static"])
def test_frozen_equals_trained_and_nan_stays_in_its_row(backend, name):
    x, weight, bias = (torch.randn(size).to(backend) for size in [(5, 24), (8, 24), (8,)])
    inputs = operand(x, *INPUTS[name])
    x[2, 3] = math.nan
    y = integer_linear(x, weight, bias, inputs, Operand(BY_ROW))
    assert y.isnan().sum(1).tolist() == [0, 0, 8, 0, 0]
    assert_same(frozen_linear(x, inputs, quantize(weight, BY_ROW), bias), y)


@pytest.mark.parametrize("name", ["per token", "static"])
def test_frozen_linear_equals_integer_linear_on_a_cpu_without_vnni(monkeypatch, name):
    monkeypatch.setattr("qatforge.kernels.integer_linear.CPU_HAS_VNNI", False)
    x, weight, bias = (torch.randn(size) for size in [(5, 24), (8, 24), (8,)])
    inputs = operand(x, *INPUTS[name])
    expected = simulated_linear(x, weight, bias, inputs, Operand(BY_ROW))
    assert_same(integer_linear(x, weight, bias, inputs, Operand(BY_ROW)), expected)
    assert_same(frozen_linear(x, inputs, quantize(weight, BY_ROW), bias), expected)


def test_the_largest_codes_do_not_saturate(backend):
    x, weight = torch.full((20, 64), 255.0).to(backend), torch.full((8, 64), 127.0).to(backend)
    assert (integer_linear(x, weight, None, Operand(UINT8), Operand(BY_ROW)) == 2_072_640).all()


def test_saves_int8_and_one_bit(backend):
    x, weight = (torch.randn(size, device=backend, requires_grad=True) for size in [(64, 512)] * 2)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        integer_linear(x, weight, None, operand(x.detach(), UINT8, "fixed"), Operand(BY_ROW))
    assert sum(saved) == x.numel() * 9 // 8 + weight.numel() + 3 * 64 * 4


def test_state_may_move_before_the_backward(backend):
    x, weight = (torch.randn(4, 12, device=backend, requires_grad=True) for _ in range(2))
    inputs = operand(x.detach(), UINT8, "fixed")
    y = integer_linear(x, weight, None, inputs, Operand(BY_ROW)).sum()
    expected = torch.autograd.grad(y, (x, weight), retain_graph=True)
    inputs.scale.mul_(10)
    assert_same(torch.autograd.grad(y, (x, weight)), expected)


def test_empty_and_mismatched_inputs(backend):
    weight, operands = torch.ones(3, 8, device=backend), (Operand(UINT8), Operand(BY_ROW))
    assert integer_linear(weight[:0], weight, None, *operands).shape == (0, 3)
    with pytest.raises(ValueError, match="does not fit"):
        integer_linear(weight[:, :5], weight, None, *operands)


def test_only_scales_that_factor_out_fit():
    assert fits_int8(UINT8, BY_ROW)
    grouped = Format(granularity="group", group_size=32)
    for weight in (grouped, UINT8, replace(BY_ROW, axis=1), Format(9), Format(8, "e4m3")):
        assert not fits_int8(UINT8, weight)
