"""The layers of the commonest architectures, built from config.json without transformers.

Importing a transformers model class takes longer than all the rest of `qatforge inspect`. A
skeleton has that class's parameter names, order, shapes and ties, which is all that a plan needs.
It cannot be called. Tests compare its plans with those of the real classes.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qatforge.intake.configs import read_json
from qatforge.qat.models.loaded import Loaded
from qatforge.qat.models.weight_headers import (
    find_stored_dtype,
    has_tokenizer_files,
    read_weight_headers,
)
from qatforge.spec import TaskName

type Settings = dict[str, Any]
type NamedLayers = Iterator[tuple[str, nn.Module]]


class Skeleton(nn.Module):
    def get_output_embeddings(self) -> nn.Module | None:
        return self._modules.get("lm_head")


class _ParametrizedEmbedding(nn.Embedding):
    """One whose weight the real model reads from outside, so that a plan cannot swap its class."""


class _SkipInitialization(TorchFunctionMode):
    """Skips `nn.init`, whose random functions import sympy on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return None
        return func(*args, **(kwargs or {}))


def _list_llama_layers(config: Settings) -> NamedLayers:
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    model_type = config["model_type"]
    if model_type == "qwen3":
        head_width = config["head_dim"]
    else:
        head_width = config.get("head_dim") or width // config["num_attention_heads"]
    query_width = head_width * config["num_attention_heads"]
    key_width = head_width * config["num_key_value_heads"]
    has_output_bias = model_type in ("llama", "qwen3") and config.get("attention_bias", False)
    has_input_bias = has_output_bias or model_type == "qwen2"
    has_mlp_bias = model_type == "llama" and config.get("mlp_bias", False)

    embedding = nn.Embedding(config["vocab_size"], width)
    yield "model.embed_tokens", embedding
    for index in range(config["num_hidden_layers"]):
        block = f"model.layers.{index}"
        yield f"{block}.self_attn.q_proj", nn.Linear(width, query_width, has_input_bias)
        yield f"{block}.self_attn.k_proj", nn.Linear(width, key_width, has_input_bias)
        yield f"{block}.self_attn.v_proj", nn.Linear(width, key_width, has_input_bias)
        yield f"{block}.self_attn.o_proj", nn.Linear(query_width, width, has_output_bias)
        if model_type == "qwen3":
            yield f"{block}.self_attn.q_norm", nn.RMSNorm(head_width)
            yield f"{block}.self_attn.k_norm", nn.RMSNorm(head_width)
        yield f"{block}.mlp.gate_proj", nn.Linear(width, mlp_width, has_mlp_bias)
        yield f"{block}.mlp.up_proj", nn.Linear(width, mlp_width, has_mlp_bias)
        yield f"{block}.mlp.down_proj", nn.Linear(mlp_width, width, has_mlp_bias)
        yield f"{block}.input_layernorm", nn.RMSNorm(width)
        yield f"{block}.post_attention_layernorm", nn.RMSNorm(width)
    yield "model.norm", nn.RMSNorm(width)
    head = nn.Linear(width, config["vocab_size"], bias=False)
    if config.get("tie_word_embeddings"):
        head.weight = embedding.get_parameter("weight")
    yield "lm_head", head


def _list_bert_layers(config: Settings) -> NamedLayers:
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    for name, size_key in (
        ("word", "vocab_size"),
        ("position", "max_position_embeddings"),
        ("token_type", "type_vocab_size"),
    ):
        yield f"bert.embeddings.{name}_embeddings", nn.Embedding(config[size_key], width)
    yield "bert.embeddings.LayerNorm", nn.LayerNorm(width)
    for index in range(config["num_hidden_layers"]):
        block = f"bert.encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            yield f"{block}.attention.{name}", nn.Linear(width, width)
        yield f"{block}.attention.output.LayerNorm", nn.LayerNorm(width)
        yield f"{block}.intermediate.dense", nn.Linear(width, mlp_width)
        yield f"{block}.output.dense", nn.Linear(mlp_width, width)
        yield f"{block}.output.LayerNorm", nn.LayerNorm(width)
    yield "bert.pooler.dense", nn.Linear(width, width)
    yield "classifier", nn.Linear(width, _count_labels(config))


def _list_distilbert_layers(config: Settings) -> NamedLayers:
    width, mlp_width = config["dim"], config["hidden_dim"]
    positions = _ParametrizedEmbedding(config["max_position_embeddings"], width)
    yield "distilbert.embeddings.word_embeddings", nn.Embedding(config["vocab_size"], width)
    yield "distilbert.embeddings.position_embeddings", positions
    yield "distilbert.embeddings.LayerNorm", nn.LayerNorm(width)
    for index in range(config["n_layers"]):
        block = f"distilbert.transformer.layer.{index}"
        for name in ("q_lin", "k_lin", "v_lin", "out_lin"):
            yield f"{block}.attention.{name}", nn.Linear(width, width)
        yield f"{block}.sa_layer_norm", nn.LayerNorm(width)
        yield f"{block}.ffn.lin1", nn.Linear(width, mlp_width)
        yield f"{block}.ffn.lin2", nn.Linear(mlp_width, width)
        yield f"{block}.output_layer_norm", nn.LayerNorm(width)
    yield "pre_classifier", nn.Linear(width, width)
    yield "classifier", nn.Linear(width, _count_labels(config))


def _count_labels(config: Settings) -> int:
    return int(config.get("num_labels") or len(config.get("id2label") or range(2)))


ARCHITECTURES: dict[tuple[str, str], tuple[TaskName, Callable[[Settings], NamedLayers]]] = {
    ("llama", "LlamaForCausalLM"): ("causal-lm", _list_llama_layers),
    ("mistral", "MistralForCausalLM"): ("causal-lm", _list_llama_layers),
    ("qwen2", "Qwen2ForCausalLM"): ("causal-lm", _list_llama_layers),
    ("qwen3", "Qwen3ForCausalLM"): ("causal-lm", _list_llama_layers),
    ("bert", "BertForSequenceClassification"): ("text-classification", _list_bert_layers),
    ("distilbert", "DistilBertForSequenceClassification"): (
        "text-classification",
        _list_distilbert_layers,
    ),
}
"""By the `model_type` and the class that config.json names."""


def load_skeleton(directory: Path, task: TaskName | None) -> Loaded | None:
    """Return the model's skeleton on the meta device, if the files hold exactly its parameters.

    For any other model the result is None, and `load_model` must load it or explain its fault.

    Args:
        directory: What `admit_model` returned.
        task: The task that the user chose, if any.
    """
    if not (directory.is_dir() and has_tokenizer_files(directory)):
        return None
    if (directory / "modules.json").exists():  # sentence-transformers: another task
        return None
    config, headers = read_json(directory / "config.json"), read_weight_headers(directory)
    try:
        own_task, list_layers = ARCHITECTURES[config["model_type"], config["architectures"][0]]
        with torch.device("meta"), _SkipInitialization():
            # Each layer has a tensor, so a corrupt layer count cannot make this run for long.
            model = _assemble_layers(islice(list_layers(config), len(headers) + 2))
    except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError):
        return None
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    stored_shapes = {name: header.shape for name, header in headers.items()}
    if task not in (None, own_task) or stored_shapes != expected_shapes:
        return None
    return Loaded(model, own_task, None, None, find_stored_dtype(headers), directory)


def _assemble_layers(layers: NamedLayers) -> Skeleton:
    model = Skeleton()
    for path, layer in layers:
        *parent_names, name = path.split(".")
        parent: nn.Module = model
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, nn.Module())
            parent = parent.get_submodule(parent_name)
        parent.add_module(name, layer)
    return model
