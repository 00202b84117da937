"""A batch as users have it, read as the arguments of one call of their model."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qatforge.errors import InputError
from qatforge.qat.modules import tensor_leaves

_FEW_TOKENS = 16


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, model: nn.Module) -> Any:
        return model(*self.args, **without_cache(model) | self.kwargs)

    @property
    def device(self) -> torch.device:
        tensors = tensor_leaves((self.args, self.kwargs))
        return tensors[0].device if tensors else torch.device("cpu")

    @property
    def mask(self) -> Tensor | None:
        """Which tokens are real and not padding, where the inputs say."""
        mask = self.kwargs.get("attention_mask")
        return mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def shortened(self, model: nn.Module) -> "Call":
        """For a language model a few tokens, which show what a call does as well as all."""
        writes = hasattr(type(model), "generate") and not self.args
        if not writes or not self.kwargs.keys() <= {"input_ids", "attention_mask"}:
            return self
        short = Call((), {name: ids[:2, :_FEW_TOKENS] for name, ids in self.kwargs.items()})
        is_padded = len(self.kwargs) > 1 and (short.mask is None or not short.mask.all())
        return self if is_padded else short

    def as_example(self) -> tuple[Any, ...] | dict[str, Any]:
        return self.args or self.kwargs


def without_cache(model: nn.Module) -> dict[str, Any]:
    """The keyword that turns transformers' cache off. It costs memory, and cannot be exported."""
    model_class: type = type(model)
    return {"use_cache": False} if _keeps_cache(model_class) else {}


@cache
def _keeps_cache(model_class: type[nn.Module]) -> bool:
    return "use_cache" in inspect.signature(model_class.forward).parameters


def as_call(batch: Any, model: nn.Module) -> Call:
    """A tensor, a tuple of arguments or a mapping of keywords, less its labels.

    A data loader gives (inputs, labels), so of a tuple only what `forward` requires is passed.
    """
    if isinstance(batch, Call):
        return batch
    device = next((parameter.device for parameter in model.parameters()), None)
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = tree_map_only(Tensor, lambda tensor: tensor.detach().to(device), batch)
    if isinstance(batch, dict):
        # An encoder-decoder makes its decoder's input from the labels.
        decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        unwanted = () if decodes and "decoder_input_ids" not in batch else ("label", "labels")
        return Call((), {key: value for key, value in batch.items() if key not in unwanted})
    if isinstance(batch, Tensor):
        return Call((batch,))
    if not isinstance(batch, tuple | list):
        raise InputError(
            f"A batch cannot be a {type(batch).__name__}. "
            "Give a tensor, a tuple of arguments or a dict of keyword arguments."
        )
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return Call(tuple(batch))
    required = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    return Call(tuple(batch[: max(required, 1)]))
