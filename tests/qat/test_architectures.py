"""With no model-specific code, each prepares, trains a step, freezes and reloads."""

import pytest
import torch
import transformers as hf
from torch import nn

from qatforge import qat
from qatforge.qat.frozen import frozen_weights

TEXT = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 128}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.down = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU())
        self.up = nn.ConvTranspose2d(32, 16, 2, 2)
        self.leave = nn.Conv2d(32, 2, 1)

    def forward(self, x):
        skip = self.enter(x)
        return self.leave(torch.cat([skip, self.up(self.down(skip))], 1))


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.cube = nn.Conv3d(3, 16, (1, 3, 3), padding_mode="reflect", padding=(0, 1, 1))
        self.grouped = nn.Conv1d(16, 32, 5, groups=4, dilation=2, padding="same")
        self.up = nn.ConvTranspose1d(32, 16, 4, 2, groups=2)

    def forward(self, x):
        return self.up(self.grouped(self.cube(x[:, :, None]).flatten(2)))


def timm_model(name):
    import timm

    return timm.create_model(name, num_classes=10)


def images():
    return (torch.randn(4, 3, 32, 32),)


def pixels():
    return {"pixel_values": torch.randn(4, 3, 32, 32)}


def tokens(*names):
    return {name: torch.randint(3, 96, (4, 12)) for name in names or ["input_ids"]}


def speech():
    return tokens("decoder_input_ids") | {"input_features": torch.randn(4, 16, 32)}


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    sizes |= {"max_source_positions": 16, "max_target_positions": 16, "decoder_start_token_id": 2}
    config = hf.WhisperConfig(vocab_size=96, d_model=64, num_mel_bins=16, **sizes, **ids)
    return hf.WhisperForConditionalGeneration(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    return hf.ResNetForImageClassification(config)


def vit():
    sizes = {key: value for key, value in TEXT.items() if key != "vocab_size"}
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **sizes))


def qwen3_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(num_key_value_heads=2, **TEXT, **experts))


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=96, bos_token_id=1, eos_token_id=1, **sizes))


def t5():
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=96, **sizes))


# How to make the model and its inputs, and the least share of its parameters that is quantized.
MODELS = {
    "resnet": (resnet, pixels, 0.95),
    "mobilenet_v3": (lambda: timm_model("mobilenetv3_small_050"), images, 0.97),
    "vit": (vit, pixels, 0.96),
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), tokens, 0.98),
    "gpt2": (gpt2, tokens, 0.98),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), tokens, 0.99),
    "qwen3_moe": (qwen3_moe, tokens, 0.98),
    "t5": (t5, lambda: tokens("input_ids", "decoder_input_ids"), 0.99),
    "whisper": (whisper, speech, 0.98),
    "unet": (UNet, images, 0.97),
    "conv1d_and_conv3d": (Volumes, images, 0.97),
}


def output(model, inputs):
    result = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return getattr(result, "logits", result)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("name", MODELS)
def test_prepares_trains_freezes_and_reloads(name, scheme, tmp_path):
    torch.manual_seed(0)
    make, make_inputs, least_share = MODELS[name]
    original, inputs = make().eval(), make_inputs()
    start = {"example_inputs": inputs} if scheme == "w8a8" else {"calibration": [inputs]}
    model = qat.prepare(original, scheme, **start)

    output(model.train(), inputs).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert sum(p.numel() for p in model.parameters() if p.grad is not None) > 0.9 * sum(
        p.numel() for p in original.parameters()
    )
    torch.optim.SGD(model.parameters(), lr=1e-4).step()

    frozen = qat.freeze(model)
    codes = sum(weight.codes.numel() for weight in frozen_weights(frozen).values())
    share = codes / sum(parameter.numel() for parameter in original.parameters())
    assert share == pytest.approx(qat.plan_of(model).quantized_share) and share > least_share

    qat.export(frozen, tmp_path / "out")
    with torch.no_grad():
        trained = output(model.eval(), inputs)
        assert not torch.equal(trained, output(original, inputs))
        torch.testing.assert_close(output(frozen, inputs), trained)
        torch.testing.assert_close(output(qat.load(tmp_path / "out"), inputs), trained)


def test_tied_weights_stay_tied():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **TEXT))
    model = qat.prepare(model, "w4a16", calibration=[tokens()])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not [name for name in model.state_dict() if name.startswith("lm_head.weight_")]
    frozen = qat.freeze(model)
    assert frozen.lm_head.weight_quantizer is frozen.model.embed_tokens.weight_quantizer
    assert "lm_head.weight" not in frozen_weights(frozen)


@pytest.mark.parametrize(
    ("rule", "bits"),
    [
        ({"name": "lm_head"}, 3),
        ({"type": "embedding"}, 3),
        ({"type": "Linear"}, 8),
        ({"name": "model"}, 8),
    ],
)
def test_a_table_takes_8_bits_unless_a_rule_names_it(rule, bits):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **TEXT))
    model = qat.prepare(model, "w4a16", rules=[qat.Rule(scheme="w3a16", **rule)])
    assert model.lm_head.weight_quantizer.format.bits == bits
