"""Scores a folder in its own runtime, the same way for us and for the peers."""

import argparse
import inspect
from functools import cache, partial

import onnxruntime
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from qatforge import qat

WINDOW = 512


@torch.no_grad()
def language_model(name, folder, data, device):
    """Mean KL in fp32 on the test text's first 8 windows, and on 2 of Python's own argparse.py."""
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    if (peer := folder / "peer.safetensors").exists():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.load_state_dict(model.state_dict() | load_file(peer))
    elif "quantization_config" in (folder / "config.json").read_text():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    else:
        model = qat.load(folder).float()
    model.to(device)
    texts = {
        "kl": ((data / "wikitext2/eval.txt").read_text("utf-8")[:50_000], 8),
        "code_kl": (inspect.getsource(argparse.HelpFormatter), 2),
    }
    tokenizer, figures = AutoTokenizer.from_pretrained(name), dict.fromkeys(texts, 0.0)
    for kind, (text, count) in texts.items():
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        for window in ids.to(device).split(WINDOW, dim=1)[:count]:
            expected = original(window).logits.log_softmax(-1)
            gap = expected - model(window).logits.log_softmax(-1)
            figures[kind] += float((expected.exp() * gap).sum(-1).mean()) / count
    return figures


@cache
@torch.no_grad()
def sentences(name, data):
    """SST-2's development set as inputs, its labels, the float logits, and the float size."""
    original = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    lines = (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]
    texts, labels = zip(*(line.split("\t") for line in sorted(lines, key=len)), strict=True)
    encode = partial(tokenizer, return_tensors="pt", return_token_type_ids=False, padding=True)
    batches = [encode(list(texts[at : at + 16])) for at in range(0, len(texts), 16)]
    logits = torch.cat([original(**batch).logits for batch in batches])
    labels = torch.tensor(list(map(int, labels)))
    return list(map(encode, texts)), batches, labels, logits, 4 * original.num_parameters()


@torch.no_grad()
def classifier(name, folder, data, _device):
    """An ONNX file gets one sentence at a time, since the peer's ranges span a whole batch."""
    singles, batches, labels, expected, size = sentences(name, data)
    if (file := folder / "model.onnx").exists():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)
        feeds = ({key: ids.numpy() for key, ids in inputs.items()} for inputs in singles)
        given = torch.cat([torch.from_numpy(session.run(None, feed)[0]) for feed in feeds])
    else:
        file, model = folder / "model.safetensors", qat.load(folder)
        given = torch.cat([model(**batch).logits for batch in batches])
    expected, given = expected.log_softmax(-1), given.log_softmax(-1)
    before, after = (100 * (x.argmax(1) == labels).double().mean() for x in (expected, given))
    return {
        "kl": float((expected.exp() * (expected - given)).sum(1).mean()),
        "flips": int((expected.argmax(1) != given.argmax(1)).sum()),
        "drop": float(before - after),
        "smaller": size / file.stat().st_size,
    }
