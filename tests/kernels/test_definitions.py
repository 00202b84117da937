"""The definitions against other libraries' arithmetic, and against known faults."""

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from kernel_cases import assert_same, random_case
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from qatforge.errors import InputError
from qatforge.kernels import blocks
from qatforge.kernels.anchors import Anchored
from qatforge.kernels.codes import dequantize, quantize
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.pack import pack, unpack
from qatforge.kernels.ranges import update_ranges
from qatforge.kernels.scales import round_scale
from qatforge.kernels.search import search_scale
from qatforge.schemes import Format, parse_scheme

UINT8 = Format(span="unsigned", zero_point=True)
INT4 = Format(4, span="full", granularity="group", group_size=32)
SCHEMES = ["w8a8", "w4a16", "w2a4", "fp8", "nvfp4", "mxfp4", "q4_0", "q8_0"]


@pytest.fixture
def x():
    return torch.randn(48, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()


def with_gradients(y, *inputs):
    return y, *torch.autograd.grad(y, inputs, torch.linspace(-1, 1, y.numel()).view(y.shape))


def test_torch_fake_quantize_agrees(x):
    """Its scales are powers of two here, as it multiplies by a reciprocal."""
    scale, zero_point = torch.tensor(2.0**-7), torch.tensor(100.0)
    theirs = torch.fake_quantize_per_tensor_affine(x, scale, zero_point.int(), 0, 255)
    ours = fake_quantize(x, UINT8, scale, zero_point)
    assert_same(with_gradients(ours, x), with_gradients(theirs, x))
    scales, zeros = 2.0 ** -(torch.arange(64.0) % 5), torch.zeros(64, dtype=torch.int32)
    theirs = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -7, 7)
    ours = fake_quantize(x, Format(4, granularity="channel", axis=1), scales[None])
    assert_same(with_gradients(ours, x), with_gradients(theirs, x))


def test_learned_gradients_are_those_of_autograd(x):
    scale, offset = torch.tensor(0.21, requires_grad=True), torch.tensor(0.3, requires_grad=True)
    steps = ((x - offset) / scale).clamp(-8, 7)
    theirs = (steps + (steps.round() - steps).detach()) * scale + offset
    ours = fake_quantize(x, Format(4, span="full"), scale, offset=offset)
    results = (with_gradients(y, x, scale, offset) for y in (ours, theirs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_base_multiplies_the_size_of_the_scale(x):
    base, gain = quantize(x, INT4).scale, torch.linspace(-1.2, 1.2, 96).view(48, 2).requires_grad_()
    fused, plain = (
        fake_quantize(x, INT4, gain, base=base),
        fake_quantize(x, INT4, base * gain.abs()),
    )
    assert_same(with_gradients(fused, x, gain), with_gradients(plain, x, gain))


def test_an_anchored_gain_moves_values_and_no_code(x):
    start, gain = quantize(x, INT4), torch.linspace(0.5, 1.5, 96).view(48, 2).requires_grad_()
    ours = fake_quantize(x, Anchored(**vars(INT4)), gain, base=start.scale)
    plain = start.codes * (start.scale * gain).repeat_interleave(32, 1)
    torch.testing.assert_close(with_gradients(ours, gain), with_gradients(plain, gain))


def test_torchao_agrees(x):
    qat = pytest.importorskip("torchao.quantization.qat")
    by_token = Format(span="full", zero_point=True, granularity="token")
    for format, config in (
        (INT4, qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)),
        (by_token, qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)),
    ):
        peer = qat.IntxFakeQuantizer(config)
        theirs, ours = peer(x), quantize(x, format)
        assert_same(ours.scale, peer.scale.detach().view(ours.scale.shape))
        # It multiplies by a reciprocal, which moves a group's extreme off its tie at 7.5.
        clear = (blocks.in_blocks(x, format) / blocks.per_block(ours.scale, format)) % 1 - 0.5
        clear = clear.abs().view(x.shape) > 1e-4
        assert clear.float().mean() > 0.96
        assert_same(dequantize(ours)[clear], theirs.detach()[clear])


@pytest.mark.parametrize(
    ("format", "onnx_type"),
    [
        (UINT8, TensorProto.UINT8),
        (Format(span="full", zero_point=True, granularity="channel", axis=1), TensorProto.INT8),
        (Format(16, span="full", granularity="channel", axis=0), TensorProto.INT16),
        (replace(INT4, axis=0, group_size=16), TensorProto.INT4),
        (replace(INT4, span="unsigned", zero_point=True), TensorProto.UINT4),
        (Format(8, "e4m3"), TensorProto.FLOAT8E4M3FN),
        (Format(4, "e2m1", granularity="group", group_size=16), TensorProto.FLOAT4E2M1),
    ],
    ids=str,
)
def test_the_onnx_reference_agrees(x, format, onnx_type):
    x = x.detach()
    start = quantize(x * 0.8, format)
    scale = start.scale.log2().round().exp2()
    x[::2] = (x[::2] * 256).round() / 256  # many exact ties
    zero_point = torch.zeros_like(scale) if start.zero_point is None else start.zero_point
    shape = [-1] if format.granularity == "channel" else scale.shape
    feeds = {"x": x.numpy(), "s": scale.reshape(shape).numpy()}
    feeds["z"] = (
        zero_point.reshape(shape).numpy().astype(helper.tensor_dtype_to_np_dtype(onnx_type))
    )
    layout = {"axis": format.axis % 2, "block_size": format.group_size or 0}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **layout),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **layout),
    ]
    inputs, outputs = (list(map(helper.make_empty_tensor_value_info, n)) for n in ("xsz", "y"))
    model = helper.make_model(helper.make_graph(nodes, "qdq", inputs, outputs))
    (theirs,) = ReferenceEvaluator(model).run(None, feeds)
    assert_same(fake_quantize(x, format, scale, start.zero_point), torch.from_numpy(theirs))


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_gguf_takes_the_same_scales(x, name):
    stored = gguf.quantize(x.detach().numpy(), gguf.GGMLQuantizationType[name.upper()])
    theirs = stored.reshape(48, 2, -1)[..., :2].copy().view(np.float16)[..., 0]
    assert_same(quantize(x, parse_scheme(name).weight.format).scale, torch.tensor(theirs).float())


def test_four_bit_float_scales_follow_their_specifications():
    largest = torch.tensor([1.0, 1.5, 1.74, 1.75, 3.9, 0.02]).view(-1, 1).expand(-1, 32)
    mx = quantize(largest, parse_scheme("mxfp4").weight.format)
    assert mx.scale.log2().flatten().tolist() == [-2, -2, -2, -1, 0, -8]
    nv = quantize(largest, parse_scheme("nvfp4").weight.format)
    assert_same(nv.global_scale, torch.tensor(2688.0) / torch.tensor(3.9))
    stored = (largest[:, :2] / 6 * nv.global_scale).to(torch.float8_e4m3fn)
    assert_same(nv.scale, stored.float() / nv.global_scale)


def test_ties_round_before_the_zero_point_is_added(backend):
    x, one = (
        torch.tensor([0.5, 1.5, 2.5, -2.5, 0.49999997], device=backend),
        torch.ones((), device=backend),
    )
    assert quantize(x[:3], UINT8, one, one).codes.tolist() == [1, 3, 3]
    assert quantize(x, Format(ties="away"), one).codes.tolist() == [1, 2, 3, -3, 0]


@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_stay_zero_and_finite(backend, name):
    format, x = parse_scheme(name).weight.format, torch.zeros(2, 32, device=backend)
    start = quantize(x, format)
    scale = start.scale.requires_grad_()
    y = fake_quantize(x.requires_grad_(), format, scale, start.zero_point)
    assert not y.any() and not dequantize(start).any()
    assert all(g.isfinite().all() for g in (scale, *torch.autograd.grad(y.sum(), (x, scale))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_half_precision_values_keep_their_accuracy(backend, x, dtype):
    small = (x.detach() * 1e-4).to(backend, dtype)
    y = fake_quantize(small, Format(granularity="token"))
    assert y.dtype == dtype
    assert (y - small).float().norm() < 0.01 * small.float().norm()


def test_a_nan_never_becomes_a_number(backend):
    x, scale = (
        torch.tensor([[1.0, math.nan], [1.0, 2.0]], device=backend),
        torch.ones(2, 1, device=backend),
    )
    format, seen = Format(granularity="token"), torch.full((2,), -math.inf, device=backend)
    assert fake_quantize(x, format).isnan().tolist() == [[True, True], [False, False]]
    assert torch.equal(fake_quantize(x, format, scale, seen=seen).isnan(), x.isnan())
    assert seen.isnan().all()
    assert dequantize(quantize(x, format, scale)).isnan().tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("seed", range(48))
def test_pieces_change_no_result(monkeypatch, seed):
    case = random_case(seed + 4000, given=True, values=("normal",))

    def run():
        x, scale = (
            case.x.detach().requires_grad_(),
            case.scale.clone().requires_grad_(seed % 2 == 0),
        )
        y = fake_quantize(x, case.format, scale, case.zero_point, global_scale=case.global_scale)
        y.backward(torch.ones_like(y))
        return [y, x.grad, dequantize(quantize(x, case.format))], scale.grad

    whole = run()
    monkeypatch.setattr(blocks, "_PIECE", max(case.x.numel() // (5 * torch.get_num_threads()), 1))
    assert_same(run()[0], whole[0])
    torch.testing.assert_close(run()[1], whole[1], rtol=1e-3, atol=1e-4 * case.format.highest)
    stored = round_scale(case.scale, case.format, case.global_scale)
    assert_same(round_scale(stored, case.format, case.global_scale), stored)


@pytest.mark.parametrize("bits", range(2, 17))
def test_packing_is_low_bits_first(bits):
    format = Format(bits, span="full")
    codes = quantize(torch.linspace(-1, 1, 21), format).codes
    stream = sum((code - format.lowest) << (bits * i) for i, code in enumerate(codes.tolist()))
    packed = pack(codes, format)
    assert bytes(packed.tolist()) == stream.to_bytes(math.ceil(21 * bits / 8), "little")
    assert_same(unpack(packed, format, (21,)), codes)


def test_the_search_beats_abs_max_and_heeds_importance(x):
    def errors(*scales):
        return (fake_quantize(x, INT4, *scales) - x).detach().square()

    importance = torch.ones(64).index_fill(0, torch.arange(0, 64, 8), 100.0)
    plain, weighted = (errors(*search_scale(x, INT4, importance=i)) for i in (None, importance))
    assert plain.sum() < 0.9 * errors().sum()
    assert (weighted * importance).sum() < 0.8 * (plain * importance).sum()


@pytest.mark.parametrize(
    ("source", "highs"),
    [("moving_average", [4, 2, 2, 2, 2]), ("running_max", [4] * 5), ("window", [4, 4, 4, 2, 2])],
)
def test_ranges_follow_their_source(source, highs):
    state, history = torch.zeros(1, 5), torch.zeros(1, 2, 2) if source == "window" else None
    for largest, expected in zip([4, 1, math.nan, 2, -math.inf], highs, strict=True):
        update_ranges(
            state, torch.tensor([[largest, largest * 1.0]]), Format(), source, 0.5, history
        )
        assert state[0, :4].tolist() == pytest.approx([expected / 127, 0, -expected, expected])


def test_a_group_that_does_not_divide_is_refused(backend):
    with pytest.raises(InputError, match="Groups of 32 do not divide 40"):
        fake_quantize(torch.ones(4, 40, device=backend), INT4)
