"""Tiny seeded models, saved as users save them, and data to match. Nothing is downloaded.

Each builder writes to the path that it is given, and returns it. Keywords override the config.
"""

import csv
import json
import random

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

GOOD = ["good", "great", "fine", "moving", "clever", "warm"]
BAD = ["bad", "dull", "poor", "tired", "flat", "cold"]
PLAIN = ["the", "a", "film", "story", "cast", "was", "is", "and", "very", "quite", "but", "it"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}


def word_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *PLAIN, ".", ",", '"']
    vocab = {word: index for index, word in enumerate(words)}
    return transformers.BertTokenizer(vocab=vocab, model_max_length=64)


def byte_tokenizer():
    """Byte-level BPE with 288 entries, which reads any text."""
    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [("h", "e"), ("i", "n"), ("e", "r"), ("o", "n")]
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = transformers.GPT2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=merges,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="</s>",
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def _save(folder, auto_class, model_type, settings, companion, dtype=torch.float32):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    model.to(dtype).save_pretrained(folder)
    companion.save_pretrained(folder)
    return folder


_BERT = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,  # wide enough that the answer depends on the text
}


def classifier(folder, **config):
    """BERT with the labels NEGATIVE and POSITIVE."""
    settings = _BERT | {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}} | config
    auto_class = transformers.AutoModelForSequenceClassification
    return _save(folder, auto_class, "bert", settings, word_tokenizer())


def embedder(folder, pooling="mean_tokens", **config):
    """BERT in the layout of sentence-transformers."""
    _save(folder, transformers.AutoModel, "bert", _BERT | config, word_tokenizer())
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    return folder


def llama(folder, model_type="llama", dtype=torch.float32, **config):
    """A causal language model of 64 positions. `model_type` may be qwen2, gemma2 and the like."""
    settings = {
        "vocab_size": 288,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    auto_class = transformers.AutoModelForCausalLM
    return _save(folder, auto_class, model_type, settings | config, byte_tokenizer(), dtype)


def vit(folder, **config):
    """A vision transformer for 16 x 16 images, with the labels of COLOURS."""
    settings = {key: value for key, value in _BERT.items() if "vocab" not in key}
    settings |= {"image_size": 16, "patch_size": 4, "id2label": dict(enumerate(COLOURS))}
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    auto_class = transformers.AutoModelForImageClassification
    return _save(folder, auto_class, "vit", settings | config, processor)


def timm_resnet(folder):
    """A timm folder as the hub holds it, for 32 x 32 images, with the labels of COLOURS."""
    import timm
    from safetensors.torch import save_file

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {
        "architecture": "test_resnet",
        "num_classes": 3,
        "label_names": list(COLOURS),
        "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def program(path):
    """A .pt2 file: a CNN from (batch, 3, 16, 16) to 3 classes, whose input is named `input`."""
    nn = torch.nn
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(512, 3)).eval()
    dynamic = ({0: torch.export.Dim("batch")},)
    example = (torch.zeros(2, 3, 16, 16),)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=dynamic), path)
    return path


def sentences(count, seed=0):
    """Pairs of a made-up review and its label, 0 or 1."""
    draw = random.Random(seed)
    for _ in range(count):
        label = draw.randrange(2)
        words = draw.choices(PLAIN, k=draw.randint(3, 14)) + draw.choices([BAD, GOOD][label], k=2)
        draw.shuffle(words)
        yield " ".join(words), label


def reviews(path, count=96, seed=0, labels=True):
    """A CSV file (TSV by that suffix) with the columns text and label."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        rows = [("text", "label"), *sentences(count, seed)]
        writer.writerows(row if labels else row[:1] for row in rows)
    return path


def text(path, count=150, seed=0):
    """Plain text, a sentence a line: about 40 tokens of `llama` for each."""
    path.write_text("".join(f"{sentence}.\n" for sentence, _ in sentences(count, seed)))
    return path


def images(folder, count=24, size=16, seed=0):
    """Class folders of noisy PNG files, one folder for each of COLOURS."""
    from PIL import Image

    draw = np.random.default_rng(seed)
    for index in range(count):
        name, colour = list(COLOURS.items())[index % 3]
        pixels = draw.integers(0, 56, (size, size, 3)) + colour
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


def arrays(path, count=64, seed=0, labels=True):
    """An .npz file for `program`."""
    draw = np.random.default_rng(seed)
    named = {"input": draw.random((count, 3, 16, 16), dtype=np.float32)}
    np.savez(path, **named, **({"labels": draw.integers(0, 3, count)} if labels else {}))
    return path
