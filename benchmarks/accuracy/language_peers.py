"""The peers' quantizers for a language model. This runs in the peers' own environment.

    python language_peers.py gptq|autoround|torchao MODEL train.txt BITS OUT [--device cuda]

All are symmetric, and quantize every linear layer but the head. OUT gets their weights as floats,
so that one scorer serves all, and the seconds of each stage.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW_LENGTH = 512
WINDOW_COUNT = {"cpu": 32, "cuda": 128}


def find_linear_layers(model):
    head = model.get_output_embeddings()
    modules = model.named_modules()
    return {n: m for n, m in modules if isinstance(m, torch.nn.Linear) and m is not head}


def split_windows(ids, device):
    count = WINDOW_COUNT[device]
    return ids[: count * WINDOW_LENGTH].view(count, WINDOW_LENGTH)


def run_gptq(model, tokenizer, ids, options):
    """llm-compressor's GPTQ, with static activation order and least-squares scales."""
    from compressed_tensors.compressors import decompress_module
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    layers = find_linear_layers(model)
    weights = {"num_bits": options.bits, "strategy": "group", "group_size": options.group_size}
    weights |= {"observer": "mse", "actorder": "static"}
    windows = split_windows(ids, options.device)
    data = {"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(data),
        recipe=GPTQModifier(config_groups={"all": {"targets": list(layers), "weights": weights}}),
        max_seq_length=WINDOW_LENGTH,
        num_calibration_samples=len(windows),
    )
    for layer in layers.values():
        if hasattr(layer, "weight_packed"):
            decompress_module(layer)
    return {name: layer.weight for name, layer in layers.items()}


def run_autoround(model, tokenizer, ids, options):
    """200 iterations for each block: at its default batch of 8 on a GPU, and at 1 on a CPU."""
    from auto_round import AutoRound

    names, windows = list(find_linear_layers(model)), split_windows(ids, options.device)
    on_cpu = {"batch_size": 1, "amp": False, "device_map": "cpu"}
    tuner = AutoRound(
        model,
        tokenizer=tokenizer,
        bits=options.bits,
        group_size=options.group_size,
        sym=True,
        iters=200,
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=WINDOW_LENGTH,
        low_cpu_mem_usage=False,  # its default moves finished blocks to disk, which is slower
        enable_torch_compile=False,
        **(on_cpu if options.device == "cpu" else {"device_map": 0}),
    )
    quantized = tuner.quantize()[0]
    return {name: quantized.get_submodule(name).weight for name in names}


def run_torchao(model, _tokenizer, ids, options):
    """40 steps of 2 x 256 tokens, distilled from the float model, at a peak rate of 2e-4."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    teacher, layers = copy.deepcopy(model), find_linear_layers(model)
    dtype = getattr(torch, f"int{options.bits}")
    weights = IntxFakeQuantizeConfig(dtype, group_size=options.group_size)
    quantize_(model, QATConfig(weight_config=weights, step="prepare"), lambda _, n: n in layers)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, weight_decay=0, fused=True)
    batches = ids[: 40 * 512].view(40, 2, 256)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-4, len(batches), pct_start=0.1)
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                target = teacher(batch).logits.float().log_softmax(-1)
            actual = model(batch).logits.float().log_softmax(-1)
        (target.exp() * (target - actual)).sum(-1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    modules = ((name, model.get_submodule(name)) for name in layers)
    return {name: module.weight_fake_quantizer(module.weight) for name, module in modules}


def check_quantized(weights, options):
    """A layer that a peer left in float would lower its KL unfairly."""
    for name, weight in weights.items():
        level_count = len(weight[0, : options.group_size].unique())
        if level_count > 2**options.bits:
            raise RuntimeError(f"{name} has {level_count} values in one group.")


PEERS = {"gptq": run_gptq, "autoround": run_autoround, "torchao": run_torchao}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("bits", type=int)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--device", default="cpu", choices=WINDOW_COUNT)
    parser.add_argument("--group-size", type=int, default=32)
    options = parser.parse_args()

    started_at = time.monotonic()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    dtype = torch.float32 if options.device == "cpu" else "auto"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, use_cache=False)
    text = options.text.read_text("utf-8")[: 12 * WINDOW_LENGTH * WINDOW_COUNT[options.device]]
    ids = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)
    loaded_at = time.monotonic()
    weights = PEERS[options.peer](model, tokenizer, ids, options)
    quantized_at = time.monotonic()
    check_quantized(weights, options)
    options.output_directory.mkdir()
    tensors = {f"{name}.weight": weight.detach().contiguous() for name, weight in weights.items()}
    save_file(tensors, options.output_directory / "peer.safetensors")
    seconds = {"load": loaded_at - started_at, "quantize": quantized_at - loaded_at}
    seconds["save"] = time.monotonic() - quantized_at
    (options.output_directory / "peer.json").write_text(json.dumps({"stage_seconds": seconds}))


if __name__ == "__main__":
    main()
