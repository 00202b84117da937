"""Sample many passages from a language model at once, at little cost."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qatforge.qat.precision import fast_dtype

CACHE_BYTES = 2**31
LARGEST_BATCH = 512
_ATTENTION = "qatforge_decoding"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **more: Any
) -> Any:
    """For one new token on a CPU, two plain products are several times faster than SDPA."""
    is_plain = all(more.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
    if query.shape[2] > 1 or mask is not None or not is_plain:
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **more)
    batch, heads, _, width = query.shape
    # The heads that share a key become its rows, so the cache is not repeated for them.
    scores = query.reshape(batch, key.shape[1], -1, width) @ key.mT
    weights = (scores.float() * (more.get("scaling") or width**-0.5)).softmax(-1)
    return (weights.to(value.dtype) @ value).view(batch, 1, heads, -1), None


def _writer(model: nn.Module, device: torch.device) -> Any:
    """A copy, in bf16 where that is fast. Buffers such as rotary tables stay in fp32."""
    dtype = fast_dtype(device) or torch.float32
    weights: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach().to(device, dtype), requires_grad=False)
        for weight in model.parameters()
    }
    writer: Any = copy.deepcopy(model, weights).to(device).eval()
    # The model's own settings would stop at an end token, or reshape the distribution.
    writer.generation_config = transformers.GenerationConfig()
    can_swap = writer.config._attn_implementation == "sdpa" and writer.is_backend_compatible()
    if device.type == "cpu" and can_swap:
        masks = transformers.AttentionMaskInterface
        masks.register(_ATTENTION, masks()["sdpa"])
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        writer.set_attn_implementation(_ATTENTION)
    return writer


def _batch_size(writer: Any, length: int) -> int:
    config = writer.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = (
        getattr(config, "hidden_size", 4096)
        // heads
        * (getattr(config, "num_key_value_heads", None) or heads)
    )
    row_bytes = (
        2 * getattr(config, "num_hidden_layers", 32) * length * width * writer.dtype.itemsize
    )
    return int(min(LARGEST_BATCH, max(1, CACHE_BYTES // row_bytes)))


def sample(
    model: nn.Module, prompts: Tensor, chances: Tensor, vocabulary: int, device: torch.device
) -> Tensor:
    """Each prompt with one new token for each of its `chances`, which are uniform in [0, 1)."""
    writer = _writer(model, device)
    size = _batch_size(writer, prompts.shape[1] + chances.shape[1])
    batches = zip(prompts.to(device).split(size), chances.to(device).split(size), strict=True)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return torch.cat([_sample_batch(writer, *batch, vocabulary).cpu() for batch in batches])


def _sample_batch(writer: Any, prompts: Tensor, chances: Tensor, vocabulary: int) -> Tensor:
    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        """By inverting the distribution: one random number a row, not one for each token."""
        totals = scores[:, :vocabulary].softmax(-1).cumsum_(-1)
        chance = chances[:, ids.shape[1] - prompts.shape[1], None] * totals[:, -1:]
        chosen = torch.searchsorted(totals, chance).clamp_(max=vocabulary - 1)
        return scores.scatter_(1, chosen, torch.inf)

    written: Tensor = writer.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=transformers.LogitsProcessorList([choose]),
        max_new_tokens=chances.shape[1],
        do_sample=False,
        use_cache=True,
    )
    return written
