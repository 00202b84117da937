"""LoRA inside the quantizer: what is rounded is the weight plus its low-rank change.

An adapter beside a quantized weight would have to be rounded into it after training. This one is
rounded with it at each step, so the frozen codes are the trained ones.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.qat.apply import weight_parts
from qatforge.qat.exact import ExactModule
from qatforge.qat.modules import unwrapped
from qatforge.qat.planning import Site, plan_of
from qatforge.qat.quantizer import Quantizer


class Adapter(ExactModule):
    """Adds `up @ down` to a weight. The columns of `down` have unit length on average, so a step
    of `up` moves the weight about as far as the same step of the weight itself."""

    def __init__(self, shape: tuple[int, ...], rank: int, generator: torch.Generator) -> None:
        super().__init__()
        down = torch.randn(*shape[:-2], rank, shape[-1], generator=generator) / math.sqrt(rank)
        self.down, self.up = nn.Parameter(down), nn.Parameter(torch.zeros(*shape[:-1], rank))

    def forward(self, weight: Tensor) -> Tensor:
        # Under autocast, training would round another sum than freezing does.
        with torch.autocast(weight.device.type, enabled=False):
            return (self.up @ self.down).view(weight.shape).add_(weight).to(weight.dtype)


def adapter_shape(site: Site, rank: int) -> tuple[int, ...] | None:
    """The weight as a matrix, or a stack of them, if an adapter would be the smaller."""
    if site.weight is None or site.tied_to or site.kind == "embedding":
        return None
    shape = site.shape if site.kind == "experts" else (site.shape[0], math.prod(site.shape[1:]))
    return shape if rank * (shape[-2] + shape[-1]) < shape[-2] * shape[-1] else None


def add_lora(model: nn.Module, rank: int, *, seed: int = 0) -> None:
    """From now on train adapters, and not the weights, of a prepared model.

    Scales, biases and norms still train, as does a weight that is no larger than its adapter.
    """
    if rank < 1:
        raise InputError(f"An adapter cannot have rank {rank}. Try 16.")
    model, generator = unwrapped(model), torch.Generator().manual_seed(seed)
    if any(isinstance(module, Adapter) for module in model.modules()):
        raise InputError("This model has adapters already. Call qat.add_lora once.")
    for site in plan_of(model).sites:
        if site.weight is None:
            if site.parameters and not site.custom:
                model.get_parameter(site.name).requires_grad_(False)
            continue
        weight, quantizer = weight_parts(model, site)
        if (shape := adapter_shape(site, rank)) and isinstance(quantizer, Quantizer):
            quantizer.adapter = Adapter(shape, rank, generator).to(weight.device)
            weight.requires_grad_(False)
        elif site.kind == "embedding":
            weight.requires_grad_(False)


def adapted_weights(model: nn.Module) -> dict[str, str]:
    """By the path of each adapter, the name of the parameter that it changes."""
    names: dict[Any, str] = {p: name for name, p in model.named_parameters()}
    names |= {module: path for path, module in model.named_modules()}
    return {names[by.adapter]: names[weight] for weight, by in _adapted(model)}


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Write each sum into its weight, and drop the adapters. No code changes."""
    for weight, quantizer in _adapted(model):
        weight.copy_(quantizer.adapter(weight))
        quantizer.adapter = None


def _adapted(model: nn.Module) -> Iterator[tuple[nn.Parameter, Any]]:
    parts = (weight_parts(model, s) for s in plan_of(model).sites if s.weight and not s.tied_to)
    return (part for part in parts if getattr(part[1], "adapter", None) is not None)
