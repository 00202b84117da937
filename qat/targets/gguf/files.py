"""`model.gguf`, whose blocks hold the trained codes and scales as they are."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.kernels.codes import Quantized
from qatforge.kernels.pack import pack
from qatforge.qat.planning import Plan
from qatforge.qat.targets.architecture import is_stock_transformer
from qatforge.qat.targets.contents import Contents, narrowed
from qatforge.qat.targets.gguf.vocabulary import add_vocabulary, describe

FILE = "model.gguf"
BLOCK = 32
_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
_TYPES = gguf.GGMLQuantizationType
_BLOCK_TYPES = {4: _TYPES.Q4_0, 8: _TYPES.Q8_0}
_FLOAT_TYPES = {torch.float32: _TYPES.F32, torch.float16: _TYPES.F16, torch.bfloat16: _TYPES.BF16}
_ROTATED = re.compile(r"\.self_attn\.[qk]_proj\.")


def check(model: nn.Module, plan: Plan, contents: Contents) -> None:
    name = type(model).__name__
    if name not in _ARCHITECTURES or not is_stock_transformer(model, plan):
        raise InputError(
            f"The GGUF writer takes an unchanged {', '.join(_ARCHITECTURES)}, not this {name}. "
            "Choose another scheme and target, such as w4a16 on compressed-tensors."
        )
    config: Any = model.config
    architecture, rope = _ARCHITECTURES[name], config.rope_parameters
    ropes = ("default", "linear", "yarn", *(["llama3"] if architecture == "llama" else []))
    window = getattr(config, "sliding_window", None)
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"rope scaling by {rope['rope_type']}": rope["rope_type"] not in ropes,
        "a sliding window": window and window < config.max_position_embeddings,
        "attention biases": architecture == "qwen3" and config.attention_bias,
    }
    for feature in (feature for feature, present in unsupported.items() if present):
        raise InputError(
            f"llama.cpp's {architecture} cannot run {feature}. Choose compressed-tensors."
        )
    describe(contents.tokenizer)


def paths(folder: Path) -> list[Path]:
    return [folder / FILE]


@dataclass(frozen=True)
class _Entry:
    """A tensor of the file. The header lists them all before the first one's bytes are made."""

    name: str
    shape: tuple[int, ...]
    type: Any
    rows: Callable[[], Tensor]


def write(contents: Contents, out: Path) -> set[str]:
    write_file(contents, contents.weights, out / FILE)
    parts = {f"{name}.{part}" for name in contents.weights for part in ("codes", "scale")}
    return parts | (contents.floats.keys() & contents.sites.keys())


def write_file(contents: Contents, weights: dict[str, Quantized], path: Path) -> None:
    """With no `weights`, a float model's file."""
    model: Any = contents.model
    architecture = _ARCHITECTURES[type(model).__name__]
    writer = gguf.GGUFWriter(path, architecture)
    _add_settings(writer, model.config)
    widths = {weight.format.bits for weight in weights.values()}
    file_type = {4: "MOSTLY_Q4_0", 8: "MOSTLY_Q8_0", 32: "ALL_F32"}[min(widths, default=32)]
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, contents.tokenizer, model.config.vocab_size, model.generation_config)

    names = _tensor_names(architecture, model.config.num_hidden_layers)
    entries = [
        _Entry(name, tuple(w.codes.shape), _BLOCK_TYPES[w.format.bits], partial(_blocks, w))
        for name, w in weights.items()
    ]
    for name, tensor in contents.floats.items():
        # llama.cpp adds and multiplies by vectors in fp32 only.
        dtype = narrowed(tensor, contents.dtype).dtype if tensor.ndim > 1 else torch.float32
        entries.append(
            _Entry(name, tuple(tensor.shape), _FLOAT_TYPES[dtype], partial(tensor.to, dtype))
        )
    if model.config.rope_parameters["rope_type"] == "llama3":
        factors = _rope_factors(model)
        entries.append(
            _Entry("rope_freqs.weight", tuple(factors.shape), _TYPES.F32, lambda: factors)
        )

    for entry in entries:
        shape = gguf.quant_shape_to_byte_shape(entry.shape, entry.type)
        name = names(entry.name) or entry.name
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), entry.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for entry in entries:
        rows = entry.rows().cpu()
        if architecture == "llama" and _ROTATED.search(entry.name):
            # transformers rotates a head's two halves together; llama.cpp, neighbouring pairs.
            rows = rows.unflatten(0, (-1, 2, _head_size(model.config) // 2)).transpose(1, 2)
        writer.write_tensor_data(rows.contiguous().view(-1).view(torch.uint8).numpy())
    writer.close()


def _tensor_names(architecture: str, layers: int) -> Callable[[str], str | None]:
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    return partial(table.get_name, try_suffixes=(".weight", ".bias"))


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _add_settings(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _rope_factors(model: Any) -> Tensor:
    """What llama.cpp divides each plain frequency by, to reach Llama 3's."""
    rotary = type(model.model.rotary_emb)(model.config)  # the model's own may be in half precision
    plain, _ = rotary.compute_default_rope_parameters(model.config)
    return torch.as_tensor(plain / rotary.inv_freq)


def _blocks(weight: Quantized) -> Tensor:
    """A row of bytes for each row: an fp16 scale, then 32 codes, and so on."""
    codes = weight.codes.reshape(-1, BLOCK)
    if weight.format.bits == 4:  # byte j holds the codes j and j + 16
        codes = pack(codes.view(-1, 2, BLOCK // 2).transpose(1, 2), weight.format)
    scale = weight.scale.half().reshape(-1, 1)
    parts = scale.view(torch.uint8), codes.view(torch.uint8).view(len(scale), -1)
    return torch.cat(parts, 1).view(len(weight.codes), -1)


def read(folder: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    reader = gguf.GGUFReader(folder / FILE)
    architecture = reader.fields["general.architecture"].contents()
    head_size = reader.fields[f"{architecture}.attention.key_length"].contents()
    names = _tensor_names(architecture, reader.fields[f"{architecture}.block_count"].contents())
    stored = {tensor.name: tensor for tensor in reader.tensors}
    for name in (site.name for site in plan.sites if site.parameter and not site.tied_to):
        tensor = stored[names(name)]
        data = np.array(tensor.data)
        if architecture == "llama" and _ROTATED.search(name):
            pairs = data.reshape(-1, head_size // 2, 2, *data.shape[1:])
            data = pairs.swapaxes(1, 2).reshape(data.shape)
        if tensor.tensor_type in _BLOCK_TYPES.values():
            # The library decodes values. With each scale set to 1, those are the codes.
            scales = data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])[:, :2]
            yield f"{name}.scale", torch.tensor(scales.copy().view(np.float16))
            scales[:] = np.ones(1, np.float16).view(np.uint8)
            codes = gguf.dequantize(data, tensor.tensor_type)
            yield f"{name}.codes", torch.from_numpy(codes.astype(np.int8))
        else:
            yield name, torch.from_numpy(gguf.dequantize(data, tensor.tensor_type))
