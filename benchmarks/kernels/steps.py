"""Whole training steps, through `qat.prepare` and the training loop's own `Step`.

Every variant of a model has the same loss, optimizer, precision and graph setting. The weights
are random, which changes no timing.
"""

import copy
import gc
from dataclasses import dataclass, replace
from functools import partial

import timm
import torch
import torch.nn.functional as F
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.kernels.timing import host_seconds, interleaved
from qatforge import qat
from qatforge.kernels.distillation import distillation_loss
from qatforge.qat.tasks import Batch
from qatforge.qat.training.step import Step
from qatforge.schemes import resolve_scheme

SMOL_LM2 = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
    "use_cache": False,
}  # fmt: skip


@dataclass(frozen=True)
class Setting:
    model: str
    batch: int
    length: int
    """Tokens, or an image's side."""
    autocast: torch.dtype | None = torch.bfloat16


def float_model(name):
    if name == "ResNet-18":
        return timm.create_model("resnet18").to(memory_format=torch.channels_last)
    if name == "SmolLM2-135M":
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SMOL_LM2))
    config = AutoConfig.for_model({"DistilBERT": "distilbert", "BERT-base": "bert"}[name])
    return AutoModelForSequenceClassification.from_config(config)


def random_batch(setting, device):
    labels = torch.randint(2, (setting.batch,), device=device)
    if setting.model == "ResNet-18":
        images = torch.randn(setting.batch, 3, setting.length, setting.length, device=device)
        return Batch({"x": images.contiguous(memory_format=torch.channels_last)}, labels)
    ids = torch.randint(30_000, (setting.batch, setting.length), device=device)
    if setting.model == "SmolLM2-135M":
        return Batch({"input_ids": ids}, labels)
    lengths = torch.randint_like(labels, setting.length // 2, setting.length + 1)
    mask = (torch.arange(setting.length, device=device) < lengths[:, None]).long()
    return Batch({"input_ids": ids, "attention_mask": mask}, labels)


def logits(model, batch):
    output = model(**batch.inputs)
    return getattr(output, "logits", output)


def label_loss(model, batch):
    scores = logits(model, batch)
    if scores.ndim == 2:
        return F.cross_entropy(scores, batch.labels)
    return F.cross_entropy(scores.flatten(0, 1), batch.inputs["input_ids"].roll(-1, 1).flatten())


def teacher_loss(teacher, model, batch):
    if not hasattr(model, "lm_head"):
        with torch.no_grad():
            target = logits(teacher, batch).log_softmax(-1)
        ours = logits(model, batch).log_softmax(-1)
        return F.kl_div(ours, target, log_target=True, reduction="batchmean")
    with torch.no_grad():
        theirs = teacher.model(**batch.inputs)[0].flatten(0, 1)
    ours = model.model(**batch.inputs)[0].flatten(0, 1)
    return distillation_loss(ours, model.lm_head.weight, theirs, teacher.lm_head.weight)


def with_torchao(model, weight, activation=None):
    model = copy.deepcopy(model)
    config = QATConfig(weight_config=weight, activation_config=activation, step="prepare")
    quantize_(model, config, lambda m, name: type(m) is torch.nn.Linear and name != "lm_head")
    return model


def prepared(model, scheme, target, *, learned):
    """A job learns its weights' scales. Without calibration `prepare` takes their abs-max."""
    method = replace(resolve_scheme(scheme, target).weight, source="learned", anchored=True)
    rules = [qat.Rule(type=torch.nn.Linear, weight=method)] if learned else []
    return qat.prepare(model, scheme, target=target, rules=rules)


def variants(name, model):
    """How to make each model. The first is the float one, and the second a job's default."""
    if name == "SmolLM2-135M":
        ours = partial(prepared, model, "w4a16", "compressed-tensors")
        weight = IntxFakeQuantizeConfig(torch.int4, group_size=32)
        quantized = {
            "w4a16, learned scales": partial(ours, learned=True),
            "w4a16": partial(ours, learned=False),
            "torchao": partial(with_torchao, model, weight),
        }
    elif name == "ResNet-18":
        quantized = {"w8a8 static": partial(prepared, model, "w8a8", "onnx", learned=False)}
    else:
        ours = partial(prepared, model, "w8a8")
        weight = IntxFakeQuantizeConfig(torch.int8, "per_channel")
        activation = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
        quantized = {
            "w8a8 static, learned scales": partial(ours, "onnx", learned=True),
            "w8a8 static": partial(ours, "onnx", learned=False),
            "w8a8 per token": partial(ours, "torch", learned=False),
            "torchao": partial(with_torchao, model, weight, activation),
        }
    return {"float": partial(copy.deepcopy, model), **quantized}


def saved_bytes(model, batch, setting, device):
    """What autograd keeps for the backward, each storage once, parameters aside."""
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda _: None),
        torch.autocast(device, setting.autocast, enabled=setting.autocast is not None),
    ):
        label_loss(model, batch)
    total = sum(each.nbytes() for address, each in storages.items() if address not in parameters)
    storages.clear()
    return total


def make_step(model, loss, batch, setting, *, graphs=True):
    """A call that runs one step, already warmed up."""
    groups = [{"params": [p for p in model.parameters() if p.requires_grad], "lr": 1e-6}]
    step = Step(model, loss, groups, setting.autocast, graphs=graphs)
    for _ in range(3 if step.device.type == "cuda" else 1):
        step(batch, 1.0)
    return partial(step, batch, 1.0)


def measure(setting, device, rounds=5):
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.device(device):
        teacher = float_model(setting.model).eval()
    batch, calls, row = random_batch(setting, device), {}, {"saved_bytes": {}}
    for index, (name, make) in enumerate(variants(setting.model, teacher).items()):
        model = make().train()
        for module in model.modules():  # as in a job, which distils with no dropout
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        row["saved_bytes"][name] = saved_bytes(model, batch, setting, device)
        calls[name] = make_step(model, partial(label_loss, model), batch, setting)
        if index == 1:
            loss = partial(teacher_loss, teacher, model)
            calls[f"{name}, with teacher"] = make_step(model, loss, batch, setting)
        if index == 1 and device == "cuda":
            row["launching"] = launching(model, batch, setting)
    row["seconds"] = interleaved(calls, device, rounds, 3 if device == "cuda" else 1)
    row["graphs"] = all(call.func.graphs for call in calls.values())
    precision = "bf16" if setting.autocast else "fp32"
    return vars(setting) | {"autocast": precision} | row


def launching(model, batch, setting):
    """The same step launched eagerly, as a CUDA graph and compiled, with what each costs first."""
    ways = {"eager": (model, False), "CUDA graph": (model, True)}
    if setting.model == "DistilBERT":  # the deeper models take minutes to compile
        ways["torch.compile"] = (torch.compile(model, fullgraph=True), False)
    calls, first = {}, {}
    for name, (runner, graphs) in ways.items():

        def start(name=name, runner=runner, graphs=graphs):
            loss = partial(label_loss, runner)
            calls[name] = make_step(model, loss, batch, setting, graphs=graphs)

        first[name] = host_seconds(start, "cuda")
    return {"seconds": interleaved(calls, "cuda", 5, 3), "first_three_steps_seconds": first}


SETTINGS = {
    "cpu": [
        Setting("DistilBERT", 16, 64, None),
        Setting("DistilBERT", 16, 64),
        Setting("SmolLM2-135M", 2, 512),
        Setting("ResNet-18", 8, 224),
    ],
    "cuda": [
        Setting("DistilBERT", 32, 64),
        Setting("BERT-base", 128, 128),
        Setting("SmolLM2-135M", 8, 512),
        Setting("ResNet-18", 128, 224),
    ],
}
