"""Quantization-aware training in a plain PyTorch loop: a language model to 4-bit weights.

    python examples/plain_loop.py HuggingFaceTB/SmolLM2-135M-Instruct train.txt out/plain

The loop is an ordinary one. Only the two lines that call `qat` are new.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

from qatforge import qat

CALIBRATION_BATCHES = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face folder or hub name")
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="tokens in each window")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    teacher = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8")).input_ids)
    batches = tokens.to(device).unfold(0, options.length, options.length).split(2)

    calibration = batches[:CALIBRATION_BATCHES]
    model = qat.prepare(teacher, "w4a16", target="compressed-tensors", calibration=calibration)

    # Made after `prepare`, so that it also trains the scales.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)
    model.train()
    for step in range(options.steps):
        batch = batches[(CALIBRATION_BATCHES + step) % len(batches)]
        with torch.no_grad():
            target = teacher(batch).logits.flatten(0, 1).log_softmax(-1)
        log_probs = model(batch).logits.flatten(0, 1).log_softmax(-1)
        loss = kl_div(log_probs, target, log_target=True, reduction="batchmean")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step + 1}: KL from float {loss.item():.4g}")

    qat.export(qat.freeze(model), options.out, tokenizer=tokenizer)
    print(f"AutoModelForCausalLM.from_pretrained opens {options.out}.")


if __name__ == "__main__":
    main()
