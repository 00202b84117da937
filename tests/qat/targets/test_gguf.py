import json

import gguf
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.targets.gguf.runtime import run

pytestmark = pytest.mark.usefixtures("llama_cpp")

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 10_000.0, "original_max_position_embeddings": 16}


def with_biases(folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.llama(folder, **settings))
    generator = torch.Generator().manual_seed(0)
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen2", "rope_parameters": SCALED | {"rope_type": "yarn", "factor": 4.0}},
        {"model_type": "qwen3", "head_dim": 64, "tie_word_embeddings": False},
        {"rope_parameters": SCALED | LLAMA_3, "attention_bias": True, "dtype": torch.bfloat16},
        {"model_type": "mistral", "vocab_size": 320},
    ],
    ids=["qwen2 with yarn", "untied qwen3", "llama 3 with biases", "mistral with spare rows"],
)
def test_llama_cpp_agrees(ship, settings):
    shipped = ship(with_biases, "q4_0", "gguf", settings=settings, skip=["layers.1.mlp.up_proj"])
    checks = shipped.verify().verification
    assert checks.passed and checks.divergence < 1e-4


def sentencepiece_tokenizer():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        (text for text, _ in tiny.sentences(50)), trainers.BpeTrainer(vocab_size=60)
    )
    learned = json.loads(learner.to_str())["model"]
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *learned["vocab"],
    ]
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = list(map(tuple, learned["merges"]))
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def qwen_tokenizer():
    plain = tiny.byte_tokenizer()
    merges = json.loads(plain.backend_tokenizer.to_str())["model"]["merges"]
    return transformers.Qwen2Tokenizer(vocab=plain.get_vocab(), merges=list(map(tuple, merges)))


@pytest.mark.parametrize("make", [sentencepiece_tokenizer, qwen_tokenizer, tiny.byte_tokenizer])
def test_llama_cpp_tokenizes_alike_and_generates(tmp_path, make):
    tokenizer = make()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.llama(tmp_path / "m", vocab_size=320)
    )
    qat.export(qat.freeze(qat.prepare(model, "q8_0", target="gguf")), tmp_path, tokenizer=tokenizer)

    file, text = (
        tmp_path / "model.gguf",
        "the film wasn't  quite 1984's Zürich 日本,\n\n  but here.",
    )
    ids = run("llama-tokenize", "-m", file, "-p", text, "--ids", "--log-disable").stdout
    assert ids.strip() == str(tokenizer.encode(text))
    assert gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents() == tiny.CHAT_TEMPLATE
    assert len(run("llama-simple", "-m", file, "-n", 8, "the film").stdout.partition("film")[2]) > 4


@pytest.mark.parametrize(
    ("settings", "tokenizer", "message"),
    [
        ({"model_type": "gemma2", "head_dim": 32}, tiny.byte_tokenizer, "not this Gemma2"),
        ({"hidden_act": "gelu"}, tiny.byte_tokenizer, "the activation gelu"),
        ({"model_type": "mistral", "sliding_window": 8}, tiny.byte_tokenizer, "sliding window"),
        ({}, tiny.word_tokenizer, "knows the tokenizers of"),
        ({}, lambda: None, "tokenizer="),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, settings, tokenizer, message):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.llama(tmp_path, **settings))
    frozen = qat.freeze(qat.prepare(model, "q4_0", target="gguf"))
    with pytest.raises(InputError, match=message):
        qat.export(frozen, tmp_path / "out", tokenizer=tokenizer())
    assert not (tmp_path / "out").exists()
