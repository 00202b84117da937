"""Applies FSDP2 or tensor parallelism to any model, block by block."""

from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.distributed.tensor_parallel import (
    INPUTS,
    OUTPUTS,
    ColumnParallel,
    RowParallel,
    objection,
)
from qatforge.qat.planning.survey import read_by_ancestors

_AXES = {"colwise": OUTPUTS, "rowwise": INPUTS}
_ON_A_SHARE = "replicated_with_grad_allreduce"


def shard_fully(root: nn.Module, mesh: DeviceMesh) -> None:
    """FSDP2 on each block, then on what is left. It takes no scalars, so all ranks keep those."""
    scalars = {parameter for parameter in root.parameters() if parameter.ndim == 0}
    for module in (*find_blocks(root), root):
        fully_shard(module, mesh=mesh, ignored_params=scalars)
    for scalar in scalars:
        scalar.data = scalar.data.to(mesh.device_type)
        _add_up_gradient(scalar, 1 / mesh.size())


def split_linears(model: nn.Module, mesh: DeviceMesh) -> None:
    """Tensor parallelism, for the linear layers that `tensor_plan` finds."""
    for path, style in tensor_plan(model, mesh.size()).items():
        module = model.get_submodule(path)
        if style is None:
            for parameter in module.parameters():
                _add_up_gradient(parameter, 1.0)
        else:
            parallelize_module(module, mesh, style)


def tensor_plan(model: Any, ranks: int) -> dict[str, ParallelStyle | None]:
    """The style of each layer. None is for a whole module that meets only a rank's own heads.

    A transformers config names the layers that pair up, with one collective for the pair. Any
    other linear layer of a block gathers its output, which is right in any model.
    """
    named = getattr(getattr(model, "config", None), "base_model_tp_plan", None) or {}
    inside = {module for block in find_blocks(model) for module in block.modules()}
    read = read_by_ancestors(model)
    plan: dict[str, ParallelStyle | None] = {}
    for path, parent in model.named_modules():
        if parent not in inside:
            continue
        styles = {
            name: style
            for name in parent._modules
            for pattern, style in named.items()
            if fnmatchcase(f"{path}.{name}", f"*{pattern}")
        }
        paired = _pair_up(parent, styles, ranks)
        for name, child in parent.named_children():
            if paired and name in styles:
                pair = {"colwise": ColumnParallel(), "rowwise": RowParallel()}
                plan[f"{path}.{name}"] = pair.get(styles[name])
            elif not objection(child, OUTPUTS, ranks) and child not in read:
                plan[f"{path}.{name}"] = ColumnParallel(gather=True)
    return plan


def _pair_up(parent: Any, styles: dict[str, str], ranks: int) -> bool:
    if not set(_AXES) <= set(styles.values()) <= {*_AXES, _ON_A_SHARE}:
        return False
    # Anything else with weights, such as a norm for each head, would meet only a rank's share.
    others = (child for name, child in parent.named_children() if name not in styles)
    if parent._parameters or any(next(child.parameters(), None) is not None for child in others):
        return False
    splits = [(getattr(parent, name), _AXES[s]) for name, s in styles.items() if s in _AXES]
    if any(objection(layer, axis, ranks) for layer, axis in splits):
        return False
    head = getattr(parent, "head_dim", 1)
    return not any(layer.weight.shape[axis] % (head * ranks) for layer, axis in splits)


def _add_up_gradient(parameter: nn.Parameter, factor: float) -> None:
    def added_up(gradient: Tensor) -> Tensor:
        total = gradient * factor
        dist.all_reduce(total)
        return total

    if parameter.requires_grad:
        parameter.register_hook(added_up)
