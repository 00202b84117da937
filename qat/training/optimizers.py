"""The optimizers of a job, and the rates at which each moves a parameter as far as Adam would."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qatforge.qat.distributed.shards import whole
from qatforge.spec import OptimizerName

Groups = list[dict[str, Any]]

MOMENTUM = 0.9
ADAM = {"betas": (0.9, 0.99), "eps": 1e-12, "weight_decay": 0.0}
STATES = {"adamw": 2, "sgd": 1, "lars": 1, "lamb": 2}
"""Tensors that each keeps for a parameter."""
LARGEST_SHARE = 0.02
"""Of its own norm, the furthest that LARS or LAMB moves a weight in a step by default."""
DOWN_RATE = 0.003
"""The rate of an adapter's `down`, as a share of its size."""


def make_optimizer(name: OptimizerName, groups: Groups) -> torch.optim.Optimizer:
    groups = list(_by_placement(groups))
    if name == "adamw":
        return torch.optim.AdamW(groups, fused=True, **ADAM)  # type: ignore[arg-type]
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM)
    from timm.optim import Lamb, Lars

    optimizer: torch.optim.Optimizer = (
        Lars(groups, momentum=MOMENTUM, trust_coeff=1.0, eps=1e-20)
        if name == "lars"
        else Lamb(groups, max_grad_norm=None, **ADAM)
    )
    return optimizer


def _by_placement(groups: Groups) -> Iterator[dict[str, Any]]:
    """One launch cannot take sharded tensors and whole ones."""
    for group in groups:
        kinds = defaultdict(list)
        for parameter in group["params"]:
            kinds[isinstance(parameter, DTensor) and parameter.placements].append(parameter)
        yield from (group | {"params": members} for members in kinds.values())


def with_trust(groups: Groups, model: nn.Module, trusted: list[str]) -> Groups:
    """Marks the parameters whose steps LARS and LAMB make a share of their norm."""
    chosen = {model.get_parameter(name) for name in trusted}
    return [
        group | {"params": members} | ({"always_adapt": True} if adapts else {})
        for group in groups
        for adapts in (False, True)
        if (members := [p for p in group["params"] if (p in chosen) == adapts])
    ]


@torch.no_grad()
def converted_rates(
    name: OptimizerName, model: nn.Module, rates: dict[str, float], given: float | None
) -> tuple[dict[str, float], list[str]]:
    """From Adam's rates to this optimizer's, and the parameters that it adapts to their norm.

    SGD and LARS need a batch's gradients in place. A rate that the user has `given` stays.
    """
    parameters = {key: model.get_parameter(key) for key in rates}
    trusted = {}
    if name in ("lars", "lamb"):
        # As is usual, not biases and norms. A matrix of zeros could never grow.
        sizes = {key: _typical(p) for key, p in parameters.items() if p.ndim > 1}
        trusted = {
            key: min(rates[key] / size, LARGEST_SHARE) for key, size in sizes.items() if size
        }
    converted = rates | trusted
    if name in ("sgd", "lars"):
        slopes = {key: _typical(p.grad) for key, p in parameters.items() if key not in trusted}
        converted |= {key: rates[key] / slope for key, slope in slopes.items() if slope}
        least = min((converted[key] for key, slope in slopes.items() if slope), default=0.0)
        converted |= {key: least or rates[key] for key, slope in slopes.items() if not slope}
        # Momentum adds up this many steps of noise, and more of a gradient that keeps its sign.
        converted = {key: rate * math.sqrt(1 - MOMENTUM**2) for key, rate in converted.items()}
    # On a coarse grid, so that the order in which ranks add up does not reach the rates.
    converted = {key: 2 ** (round(2 * math.log2(rate)) / 2) for key, rate in converted.items()}
    return converted | {key: rate for key, rate in rates.items() if rate == given}, list(trusted)


def _typical(tensor: Tensor | None) -> float:
    """The root of the mean square, or 0 if that is not finite."""
    size = 0.0 if tensor is None else float(whole(tensor.square().sum()) / tensor.numel()) ** 0.5
    return size if math.isfinite(size) else 0.0
