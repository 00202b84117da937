"""Faults that users report against other exporters and their runtimes."""

import collections
import platform
import subprocess
import sys

import gguf
import numpy as np
import onnx
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.frozen import frozen_weights
from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.onnx.runtime import Opened, open_session, run


def to_onnx(model, x, out, scheme="w8a8", **options):
    model = qat.prepare(model.eval(), scheme, target="onnx", example_inputs=x, **options)
    model.train()(x)
    frozen = qat.freeze(model)
    qat.export(frozen, out)
    return frozen


def outputs(out, x):
    session = open_session(out / "model.onnx", out / "optimized.onnx")
    return run(session, {session.get_inputs()[0].name: x})


def optimized_nodes(out):
    graph = onnx.load(out / "optimized.onnx", load_external_data=False).graph
    return collections.Counter(node.op_type for node in graph.node)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def llama(tmp_path):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.llama(tmp_path / "model"))


def test_x1_a_large_bias_on_tiny_weights_fits_int32(tmp_path):
    conv, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        conv.weight[0], conv.bias[0] = 1e-7, 5
    frozen = to_onnx(nn.Sequential(conv), x, tmp_path)
    (y,) = outputs(tmp_path, x)
    assert optimized_nodes(tmp_path)["QLinearConv"] == 1
    assert torch.allclose(y[:, 0], torch.tensor(5.0), atol=0.03)
    assert torch.equal(y[:, 0], frozen(x)[:, 0])


class Saturating(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(64, 16, False), nn.Conv2d(64, 16, 1, bias=False)
        for weight in self.parameters():
            nn.init.constant_(weight, 127)

    def forward(self, x):
        return self.linear(x), self.conv(x[:, :, None, None])


SUMS = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(*(y.min() for y in session.run(None, {"x": np.full((4, 64), 255, np.float32)})))
plain = onnxruntime.InferenceSession(sys.argv[2])
feed = {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 4), 127, np.int8)}
print(plain.run(None, feed)[0].min())
"""
PLAIN_PRODUCT = """
<ir_version: 10, opset_import: ["" : 21]>
product (uint8[4, 64] a, int8[64, 4] b) => (int32[4, 4] y) { y = MatMulInteger(a, b) }
"""


def test_x2_sums_do_not_saturate_on_a_cpu_without_vnni(tmp_path, valgrind):
    x = torch.full((4, 64), 255.0)
    to_onnx(Saturating(), x, tmp_path, weight_method="channel_wise_abs_max")
    assert [y.min().item() for y in outputs(tmp_path, x)] == [2_072_640] * 2

    onnx.save(onnx.parser.parse_model(PLAIN_PRODUCT), tmp_path / "plain.onnx")
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", SUMS]
    command += [tmp_path / "model.onnx", tmp_path / "plain.onnx"]
    *ours, plain = map(float, subprocess.check_output(command, text=True).split())
    assert ours == [2_072_640] * 2
    if platform.machine() == "x86_64":
        assert plain == 1_048_544, "this CPU should show the fault"


class Fusable(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.q, self.k, self.v, self.head = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 2)
        x = (self.inner(x) + x).relu().mean((2, 3))
        return self.head(self.q(x) * self.k(x).sigmoid() * self.v(x).tanh())


def test_x3_onnxruntime_keeps_every_quantized_layer_on_integers(tmp_path):
    x = torch.randn(4, 3, 8, 8)
    frozen = to_onnx(Fusable(), x, tmp_path, graph=True)
    assert torch.allclose(outputs(tmp_path, x)[0], frozen(x), atol=2e-3)
    nodes = optimized_nodes(tmp_path)
    assert (nodes["QLinearConv"], nodes["QLinearAdd"], nodes["MatMulIntegerToFloat"]) == (2, 1, 4)
    assert not nodes.keys() & {"Conv", "FusedConv", "Gemm", "MatMul", "Add", "Relu"}
    assert Opened(tmp_path, Contents(frozen), tmp_path, torch.device("cpu")).notes == []


def test_x4_a_transposed_convolution_is_scaled_on_axis_1_and_named_as_float(tmp_path):
    x = torch.randn(2, 3, 5, 5)
    model = nn.Sequential(collections.OrderedDict(up=nn.ConvTranspose2d(3, 8, 3)))
    frozen = to_onnx(model, x, tmp_path)
    assert frozen_weights(qat.load(tmp_path))["up.weight"].scale.shape == (1, 8, 1, 1)
    assert torch.allclose(outputs(tmp_path, x)[0], frozen(x), atol=1e-5)
    notes = Opened(tmp_path, Contents(frozen), tmp_path, torch.device("cpu")).notes
    assert notes == ["onnxruntime runs these layers in float: up."]


@pytest.mark.parametrize("target", ["compressed-tensors", "onnx", "torch"])
def test_x5_a_group_that_does_not_divide_is_settled_by_the_plan(target):
    model = qat.prepare(nn.Sequential(nn.Linear(576, 8)), "w4a16", target=target, group_size=128)
    (site,) = qat.plan_of(model).sites
    assert site.weight.format.group_size == 64 and "do not divide" in site.note


@pytest.mark.parametrize(
    ("target", "scheme", "file"),
    [
        ("torch", "w4a16", "model.safetensors"),
        ("compressed-tensors", "w4a16", "model.safetensors"),
        ("gguf", "q4_0", "model.gguf"),
        ("onnx", "w8a8", "model.onnx"),
    ],
)
def test_x6_a_tied_table_is_stored_once(llama, tmp_path, target, scheme, file):
    ids = {"input_ids": torch.randint(288, (2, 8))}
    model = qat.prepare(llama, scheme, target=target, example_inputs=ids)
    model.train()(**ids)
    frozen, out = qat.freeze(model), tmp_path / "out"
    qat.export(frozen, out, tokenizer=tiny.byte_tokenizer())

    if target == "gguf":
        shapes = [tensor.data.shape for tensor in gguf.GGUFReader(out / file).tensors]
    elif target == "onnx":
        shapes = [tensor.dims for tensor in onnx.load(out / file).graph.initializer]
        assert (outputs(out, ids["input_ids"])[0] - frozen(**ids).logits).abs().median() < 1e-3
    else:
        shapes = [tensor.shape for tensor in load_file(out / file).values()]
    assert sum(np.prod(shape) >= 288 * 64 for shape in shapes) == 1
    assert torch.equal(qat.load(out)(**ids).logits, frozen(**ids).logits)


def test_x7_fused_layers_share_a_scheme(llama, tmp_path):
    model = qat.prepare(llama, "w4a16", target="compressed-tensors", skip=["k_proj"])
    qat.export(qat.freeze(model), tmp_path / "out")
    ignored = transformers.AutoConfig.from_pretrained(tmp_path / "out").quantization_config[
        "ignore"
    ]
    assert {name.rpartition(".")[2] for name in ignored} == {
        "q_proj",
        "k_proj",
        "v_proj",
        "lm_head",
    }

    mixed = qat.freeze(qat.prepare(llama, "w4a16", skip=["k_proj", "embed_tokens"]))
    with pytest.raises(InputError, match="as one layer"):
        qat.export(mixed, tmp_path / "mixed", target="compressed-tensors")


@pytest.mark.parametrize("calibrated", [False, True])
def test_x8_fused_nvfp4_layers_share_their_global_scales(llama, tmp_path, calibrated):
    attention = llama.model.layers[0].self_attn
    attention.q_proj.weight.data *= 10
    ids = {"input_ids": torch.randint(288, (2, 32))}
    calibration = [ids] if calibrated else None
    model = qat.prepare(llama, "nvfp4", target="compressed-tensors", calibration=calibration)
    model.train()(**ids)
    qat.export(qat.freeze(model), tmp_path / "out")

    stored, attention = (
        load_file(tmp_path / "out/model.safetensors"),
        model.model.layers[0].self_attn,
    )
    for role in ("weight", "input"):
        scales = {
            stored[f"model.layers.0.self_attn.{n}_proj.{role}_global_scale"].item() for n in "qkv"
        }
        trained = {
            attention.get_buffer(f"{n}_proj.{role}_quantizer.global_scale").item() for n in "qkv"
        }
        assert len(scales) == 1 and scales == trained


def test_x9_a_gguf_block_holds_the_trained_codes_and_scale(llama, tmp_path):
    frozen = qat.freeze(qat.prepare(llama, "q4_0", target="gguf"))
    weight = frozen_weights(frozen)["model.layers.0.mlp.down_proj.weight"]
    codes = torch.arange(32) % 11 - 5  # rounding their values again would stretch them to -8
    weight.codes[0, :32], weight.scale[0, 0] = codes, torch.tensor(0.01).half()
    qat.export(frozen, tmp_path / "out", tokenizer=tiny.byte_tokenizer())

    tensors = {
        tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    }
    block = np.array(tensors["blk.0.ffn_down.weight"].data[0, :18])
    assert block[:2].view(np.float16) == np.float16(0.01)
    assert (
        np.concatenate([block[2:] & 15, block[2:] >> 4]).astype(int) - 8
    ).tolist() == codes.tolist()
