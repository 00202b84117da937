"""Copying a user's model, running it without leaving a trace, and reading what it returns."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def copied(model: nn.Module, shared: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy. `shared` maps the ids of objects that are not copied to what stands for them."""
    # deepcopy refuses a result that a module has kept, such as an auxiliary loss.
    kept = (value for module in model.modules() for value in vars(module).values())
    results = {id(x): x.detach() for x in kept if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(model, results | (shared or {}))


def aliased(model: nn.Module) -> nn.Module:
    """A copy whose matrices are new parameters on the same memory, so it costs next to none."""
    matrices = (parameter for parameter in model.parameters() if parameter.ndim > 1)
    return copied(model, {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in matrices})


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and DDP's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def tensor_leaves(structure: Any) -> list[Tensor]:
    """The tensors in a call's arguments or results, in order."""
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor)]
