"""The estimator's figures for models too large to run here.

The models are built from tensors that have shapes and no memory.
"""

from dataclasses import replace

import torch
import transformers
from torch._subclasses import FakeTensorMode

from qatforge.kernels.distillation import distillation_loss
from qatforge.qat.job import peaks
from qatforge.qat.job.fitting import MOST_DEVICES, choose_strategy, language_load
from qatforge.qat.job.footprint import measure
from qatforge.qat.job.memory import USABLE
from qatforge.qat.planning import Config, make_plan
from qatforge.qat.prepare import carry_out
from qatforge.qat.tasks import Batch
from qatforge.qat.tasks.heads import split
from qatforge.spec import JobSpec

NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
TOKENS, BATCH, VOCABULARY, GPU_BYTES = 512, 8, 128_256, 80 * 2**30
TRAINING = {"scales": (False, None), "LoRA, rank 16": (True, 16), "all weights": (True, None)}


def footprints(size):
    """Of a Llama 3 at w4a16, by whether its weights train."""
    shape = dict(zip(NAMES, SHAPES[size], strict=True))
    config = transformers.LlamaConfig(
        **shape | {"num_hidden_layers": 1},
        num_key_value_heads=8,
        vocab_size=VOCABULARY,
        tie_word_embeddings=size == "1B",
    )
    with FakeTensorMode():
        student = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
        settings = Config("w4a16", "compressed-tensors", calibrated=True, dtype=torch.bfloat16)
        carry_out(student, make_plan(student, settings), settings)

        def loss(batch):
            hidden, head, _ = split(student, batch.inputs["input_ids"], 1.0)
            return distillation_loss(hidden, head, hidden, student.lm_head.weight)

        found, example = {}, Batch({"input_ids": torch.zeros(1, TOKENS, dtype=torch.long)})
        for weights in (False, True):
            for name, parameter in student.named_parameters():
                is_free = weights or parameter.ndim == 1 or "quantizer" in name
                parameter.requires_grad_(is_free and "embed" not in name and "lm_head" not in name)
            footprint = measure(student, loss, example, torch.bfloat16)
            footprint = deepened(footprint, student.model.layers[0], shape["num_hidden_layers"])
            found[weights] = replace(footprint, tokens=TOKENS, vocabulary=VOCABULARY)
    return found


def deepened(footprint, block, depth):
    """From a model of one block to one of many, which would take a minute to trace."""
    more, plan = depth - 1, footprint.plan
    sites = [site for site in plan.sites if ".layers." in site.module]
    copies = [replace(site, module=f"{site.module} {n}") for n in range(more) for site in sites]
    trained = sum(parameter.numel() for parameter in block.parameters() if parameter.requires_grad)
    # The loss on hidden states keeps an error and its weights for each block.
    rest = footprint.rest.per_example + 2 * depth * footprint.blocks[0].input
    return replace(
        footprint,
        rest=footprint.rest._replace(per_example=rest),
        plan=replace(plan, sites=(*plan.sites, *copies)),
        parameters=footprint.parameters + more * footprint.blocks[0].parameters,
        trained=footprint.trained + more * trained,
        buffer_bytes=footprint.buffer_bytes + more * sum(b.nbytes for b in block.buffers()),
        blocks=footprint.blocks * depth,
    )


def gigabytes(count):
    return f"{count / 1e9:,.0f} GB"


def rows(size):
    room, found = USABLE * GPU_BYTES, footprints(size)
    for label, (weights, rank) in TRAINING.items():
        footprint = found[weights]
        start = peaks.start_peak(footprint, language_load(BATCH, True))
        part = peaks.streamed_peak(footprint, language_load(BATCH, True))
        streamed = f"{gigabytes(part)}, and {gigabytes(start)} on the host"
        for count in (2**power for power in range(MOST_DEVICES.bit_length())):
            load = language_load(max(BATCH, count), True)
            spec = JobSpec(lora_rank=rank, parallel="fsdp" if start > room else None)
            strategy = choose_strategy(spec, footprint, load, count, room)
            if strategy and (start <= room or count > 1):
                break
        choice = [strategy.parallel, f"micro-batch {strategy.rows(load.batch)}"]
        choice.append(strategy.recompute and "recomputed")
        yield (
            size,
            label,
            gigabytes(start) if start <= room else streamed,
            str(count),
            ", ".join(filter(None, choice)),
            gigabytes(peaks.training_peak(footprint, load, strategy)),
        )


def all_rows():
    yield (
        "model",
        "what trains",
        "PTQ, on one GPU",
        "80 GB GPUs",
        "the job picks",
        "on each GPU",
    )
    for size in SHAPES:
        yield from rows(size)
