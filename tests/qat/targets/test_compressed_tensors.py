import json

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.targets import shards

TARGET = "compressed-tensors"
LAYER = "model.layers.0.mlp.down_proj"
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PACKED = {"weight_packed": torch.int32, "weight_scale": BF16, "weight_shape": torch.int64}
GLOBAL = {"weight_global_scale": torch.float32, "input_global_scale": torch.float32}

# What vLLM's `_get_scheme_from_parts` dispatches on, and the tensors that each scheme creates:
# the format, (type, bits, strategy, group) of the weights, and that and `dynamic` of the inputs.
VLLM = {
    "w4a16": ("pack-quantized", ("int", 4, "group", 32), None, PACKED),
    "w8a16": ("pack-quantized", ("int", 8, "channel", None), None, PACKED),
    "w4a8": (
        "pack-quantized",
        ("int", 4, "channel", None),
        ("int", 8, "token", None, True),
        PACKED,
    ),
    "w8a8": (
        "int-quantized",
        ("int", 8, "channel", None),
        ("int", 8, "token", None, True),
        {"weight": torch.int8, "weight_scale": BF16},
    ),
    "fp8": (
        "float-quantized",
        ("float", 8, "channel", None),
        ("float", 8, "token", None, True),
        {"weight": E4M3, "weight_scale": BF16},
    ),
    "nvfp4": (
        "nvfp4-pack-quantized",
        ("float", 4, "tensor_group", 16),
        ("float", 4, "tensor_group", 16, "local"),
        {"weight_packed": torch.uint8, "weight_scale": E4M3, **GLOBAL},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        ("float", 4, "group", 32),
        ("float", 4, "group", 32, True),
        {"weight_packed": torch.uint8, "weight_scale": torch.uint8},
    ),
}


@pytest.mark.parametrize("scheme", VLLM)
def test_the_config_and_tensors_are_those_that_vllm_reads(tmp_path, scheme):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.llama(tmp_path / "m", dtype=BF16)
    )
    model, ids = qat.prepare(model, scheme, target=TARGET), torch.randint(288, (2, 16))
    model.train()(ids)
    frozen, out = qat.freeze(model), tmp_path / "out"
    qat.export(frozen, out)

    layout, weights, inputs, tensors = VLLM[scheme]
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    keys = "type", "num_bits", "strategy", "group_size", "dynamic", "symmetric"
    assert (config["quant_method"], config["format"], config["ignore"]) == (
        TARGET,
        layout,
        ["lm_head"],
    )
    assert tuple(map(group["weights"].get, keys)) == (*weights, False, True)
    given = group["input_activations"]
    assert (given and tuple(map(given.get, keys))) == (inputs and (*inputs, True))
    stored = load_file(out / "model.safetensors")
    assert {
        n.removeprefix(f"{LAYER}."): t.dtype for n, t in stored.items() if LAYER in n
    } == tensors
    assert [path.name for path in out.glob("*.safetensors")] == ["model.safetensors"]

    served = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert served.generate(ids[:1], max_new_tokens=3, min_new_tokens=3).shape == (1, 19)


def test_mixed_schemes_in_shards_verify(ship, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 40_000)
    rules = [
        qat.Rule(name="layers.0.mlp", scheme="w8a8", activation_method="moving_average_abs_max"),
        qat.Rule(name="layers.1.mlp", scheme="fp8"),
        qat.Rule(name="layers.1.self_attn", scheme="w4a8", group_size=64),
    ]
    shipped = ship(tiny.llama, "w4a16", TARGET, settings={"model_type": "qwen2"}, rules=rules)
    assert len(list(shipped.out.glob("model-*-of-*.safetensors"))) > 2
    assert shipped.verify().verification.passed


def test_an_encoder_verifies(ship):
    assert ship(tiny.classifier, "w8a8", TARGET).verify().verification.passed


def test_scales_that_loading_would_round_are_refused(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.llama(tmp_path))
    frozen = qat.freeze(qat.prepare(model, "w4a16", skip=["embed_tokens"]))
    with pytest.raises(InputError, match="would round"):
        qat.export(frozen, tmp_path / "out", target=TARGET, dtype=BF16)
