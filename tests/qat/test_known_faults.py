"""Faults that users report against other quantization tools. See also graph/ and test_ranks."""

import copy

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from qatforge import qat
from qatforge.kernels.codes import dequantize
from qatforge.qat.frozen import frozen_activations, frozen_weights
from qatforge.qat.quantizer import HIGH
from qatforge.schemes import METHOD_NAMES

SCHEMES = ["w8a8", "w4a8", "w4a16", "w2a4", "w16a16", "fp8", "nvfp4", "mxfp4", "q4_0", "q8_0"]
AVERAGED = {"activation_method": "moving_average_abs_max"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for x in batches:
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()


def assert_same_state(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_e1_frozen_codes_are_the_trained_ones(dtype, calibrated, backend):
    x = torch.randn(32, 256, dtype=dtype, device=backend)
    layer = nn.Linear(256, 256).to(backend, dtype)
    layer = qat.prepare(layer, "w4a8", calibration=[x] if calibrated else None)
    train(layer, [x])
    frozen = qat.freeze(layer)
    assert torch.equal(frozen.weight, layer.weight_quantizer(layer.weight))
    assert frozen_weights(frozen)["weight"].codes.unique().numel() <= 16
    torch.testing.assert_close(frozen(x), layer.eval()(x))


def test_e2_ties_round_to_even_before_the_zero_point_is_added(backend):
    format = qat.Format(8, span="unsigned", zero_point=True)
    quantizer = qat.Quantizer(qat.Method(format, "learned")).to(backend)
    quantizer.set_scale(torch.tensor(1.0), torch.tensor(1.0))
    x = torch.tensor([0.5, 1.5, 2.5], device=backend)
    assert quantizer.quantize(x).codes.tolist() == [1, 3, 3]
    assert quantizer(x).tolist() == [0, 2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_e4_recomputation_updates_a_range_once(reentrant):
    rule = qat.Rule(activation=qat.Method(qat.Format(), "moving_average", rate=0.5))
    plain = qat.prepare(nn.Linear(4, 4), "w8a8", rules=[rule], calibration=[torch.ones(2, 4)])
    recomputed = copy.deepcopy(plain)
    x = torch.tensor([[3.0, 0.5, -0.2, 0.7]], requires_grad=True)
    plain(x).square().sum().backward()
    checkpoint(recomputed, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(recomputed.weight.grad, plain.weight.grad)
    assert recomputed.input_quantizer.state[HIGH] == 1
    recomputed(x)
    assert recomputed.input_quantizer.state[HIGH] == 2


@pytest.mark.parametrize("paddle", [False, True])
@pytest.mark.parametrize("method", ["moving_average_abs_max", "range_abs_max", "lsq", "pact"])
def test_e6_a_resumed_run_equals_an_unbroken_one(method, paddle):
    options = {"weight_method": "channel_wise_lsq", "activation_method": method, "paddle": paddle}
    batches = [torch.randn(8, 32) * (1 + step % 3) for step in range(6)]
    unbroken = qat.prepare(mlp(), "w4a4", **options)
    train(unbroken, batches[:3])
    resumed = qat.prepare(mlp(), "w4a4", **options)
    resumed.load_state_dict(unbroken.state_dict(), strict=True)
    train(unbroken, batches[3:])
    train(resumed, batches[3:])
    assert_same_state(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name != "channel_wise_lsq"])
def test_e7_validation_moves_no_range(method):
    model = qat.prepare(mlp(), "w8a8", activation_method=method)
    train(model, [torch.randn(8, 32)] * 2)
    state, frozen = copy.deepcopy(model.state_dict()), qat.freeze(model).state_dict()
    model.eval()(100 * torch.randn(8, 32))
    assert_same_state(model.state_dict(), state)
    assert_same_state(qat.freeze(model).state_dict(), frozen)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_e8_zeros_stay_zero(scheme, calibrated):
    layer, x = nn.Linear(64, 8, bias=False), torch.zeros(4, 64, requires_grad=True)
    layer.weight.data[0] = layer.weight.data[1, :32] = 0
    layer = qat.prepare(layer, scheme, calibration=[x] if calibrated else None)
    y = layer(x)
    y.sum().backward()
    assert not y.any()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))
    weight = frozen_weights(qat.freeze(layer))["weight"]
    assert weight.scale.isfinite().all()
    assert not dequantize(weight)[0].any() and not dequantize(weight)[1, :32].any()
    if weight.global_scale is not None:
        stored = (weight.scale * weight.global_scale).to(torch.float8_e4m3fn)
        assert not stored.float().isnan().any()


@pytest.mark.parametrize("paddle", [False, True])
@pytest.mark.parametrize("source", ["learned", "pact"])
def test_e9_a_learned_range_stays_positive(source, paddle):
    method = qat.Method(qat.Format(4), source)
    quantizer = qat.Quantizer(method.as_paddle() if paddle else method)
    quantizer.set_scale(torch.tensor(1e-3))
    optimizer, x = torch.optim.SGD(quantizer.parameters(), lr=1), torch.rand(256) + 0.1
    weights = torch.rand(256)
    seen = {quantizer.scale.item()}
    for _ in range(50):
        optimizer.zero_grad()
        (quantizer(x) * weights).sum().backward()  # pushes the range down, through zero
        optimizer.step()
        assert 0 < quantizer.quantize(x).scale < torch.inf
        seen.add(quantizer.scale.item())
    assert len(seen) > 1


@pytest.mark.parametrize("target", ["torch", "onnx"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_e11_half_precision_neither_crashes_nor_underflows(dtype, target, backend):
    layer = nn.Linear(64, 64, bias=False).to(backend)
    x = 1e-4 * torch.randn(32, 64, device=backend)
    quantized = qat.prepare(layer, "w8a8", target=target)
    with torch.autocast(backend.type, dtype):
        y, expected = quantized(x), layer(x)
    y.float().sum().backward()
    assert y.dtype == expected.dtype
    assert (y.float() - expected.float()).norm() < 0.03 * expected.float().norm()
    assert quantized.weight.grad.isfinite().all() and quantized.weight.grad.any()
    assert frozen_weights(qat.freeze(quantized))["weight"].scale.dtype == torch.float32


def test_e12_biases_are_kept_trained_and_exported(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.llama(tmp_path / "m", "qwen2"))
    names = [f"model.layers.0.self_attn.{part}_proj.bias" for part in "qkv"]
    before = {name: model.get_parameter(name).data.normal_().clone() for name in names}
    model = qat.prepare(model, "w4a16", target="compressed-tensors")
    assert all(torch.equal(model.get_parameter(name), before[name]) for name in names)
    ids = torch.randint(288, (2, 16))
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam(model.parameters(), lr=1e-3).step()
    frozen = qat.freeze(model)
    qat.export(frozen, tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for name in names:
        assert not torch.equal(frozen.get_parameter(name), before[name])
        assert torch.equal(loaded.get_parameter(name), model.get_parameter(name))


def test_e13_conv1d_is_scaled_along_its_outputs():
    layer = transformers.pytorch_utils.Conv1D(24, 64)
    layer.weight.data *= torch.logspace(-3, 1, 24)
    x = torch.randn(5, 64)
    frozen = qat.freeze(qat.prepare(layer, "w8a8"))
    assert frozen_weights(frozen)["weight"].scale.shape == (1, 24)
    error = (frozen(x) - layer(x)).norm(dim=0) / layer(x).norm(dim=0)
    assert 0 < error.max() < 0.03


@pytest.mark.parametrize("scheme", ["w3a16", "w4a4"])
def test_e13_attention_is_quantized_on_the_fast_path_too(scheme):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2), torch.randn(3, 7, 32)
    padding = torch.arange(7) >= torch.tensor([[7], [5], [3]])
    model = qat.prepare(encoder, scheme)
    assert all(site.weight for site in qat.plan_of(model).sites)
    trained = model(x, src_key_padding_mask=padding)[~padding]
    assert (trained - encoder(x, src_key_padding_mask=padding)[~padding]).abs().max() > 0.01
    with torch.no_grad():
        for evaluated in (model.eval(), qat.freeze(model)):
            y = evaluated(x, src_key_padding_mask=padding)[~padding]
            torch.testing.assert_close(y, trained, atol=1e-4, rtol=0)


def test_a_weight_that_a_parent_reads_is_quantized_too():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(32, 32)

        def forward(self, x):
            return nn.functional.linear(x, self.qkv.weight)

    reader, x = Reader(), torch.randn(4, 32)
    model = qat.prepare(reader, "w3a16")
    assert not torch.allclose(model(x), reader(x), atol=1e-3)
    assert torch.equal(qat.freeze(model)(x), model(x))


def test_a_skipped_or_overflowed_step_moves_no_range():
    model = qat.prepare(nn.Linear(4, 4), "w8a8", calibration=[torch.ones(2, 4)], **AVERAGED)
    for value, skipped, high in ((9.0, True, 1), (torch.inf, False, 1), (11.0, False, 2)):
        model(torch.full((2, 4), value))
        qat.update_ranges(model, skipped=skipped)
        assert model.input_quantizer.state[HIGH].item() == pytest.approx(high)


def test_two_forwards_may_precede_one_backward():
    model = qat.prepare(mlp(), "w8a8", **AVERAGED)
    (model(torch.randn(32, 32)) * model(3 * torch.randn(32, 32))).sum().backward()
    assert model[0].weight.grad.isfinite().all()


@pytest.mark.parametrize("scheme", ["w4a4", "fp8", "nvfp4"])
def test_no_scale_changes_with_a_copy_a_cast_or_eval_mode(scheme):
    method = "lsq" if scheme == "w4a4" else None
    model = qat.prepare(mlp(), scheme, activation_method=method, calibration=[torch.randn(64, 32)])
    train(model, [torch.randn(8, 32)] * 2)

    def scales(model):
        frozen = qat.freeze(model)
        weights = {name: weight.scale for name, weight in frozen_weights(frozen).items()}
        return weights | {n: a.state_dict() for n, a in frozen_activations(frozen).items()}

    expected = scales(model)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        changed = copy.deepcopy(model).to(dtype).eval()
        assert changed(torch.randn(2, 32, dtype=dtype)).dtype == dtype
        assert_same_state(scales(changed), expected)
        assert qat.freeze(model).to(dtype)(torch.randn(2, 32, dtype=dtype)).dtype == dtype
