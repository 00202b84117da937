"""Puts the student and its teacher on the ranks, by DDP, FSDP2 or tensor parallelism."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from qatforge.qat.distributed import ranks
from qatforge.qat.distributed.engines import shard_fully, split_linears
from qatforge.qat.distributed.shards import local, whole
from qatforge.qat.modules import aliased
from qatforge.qat.training.judge import Judge
from qatforge.qat.training.strategy import Strategy


class Objective(nn.Module):
    """What an engine wraps. It sees only calls of `forward`, and a loss may take a model apart."""

    def __init__(self, **models: nn.Module) -> None:
        super().__init__()
        for name, model in models.items():
            self.add_module(name, model)

    def forward[Result](self, work: Callable[[], Result]) -> Result:
        return work()


class Spread(NamedTuple):
    student: nn.Module
    judge: Judge
    objective: Objective
    root: nn.Module
    """The objective, or DDP around it."""


@contextmanager
def spread(student: nn.Module, judge: Judge, strategy: Strategy) -> Iterator[Spread]:
    """The models that train. Afterwards the first rank's `student` has their values."""
    if not strategy.is_sharded:
        root = objective = Objective(student=student)
        if strategy.parallel == "ddp":
            root = _replicated(objective)
        yield Spread(student, judge, objective, root)
        return
    home, device = judge.task.device, strategy.device or judge.task.device
    wholes, is_first = Objective(student=student, teacher=judge.teacher), ranks.index() == 0
    if is_first:
        wholes.cpu()  # there they wait for the export
    models = {name: aliased(model) for name, model in wholes.named_children()}
    objective, mesh = Objective(**models), init_device_mesh(device.type, (strategy.ranks,))
    if strategy.parallel == "fsdp":
        shard_fully(objective, mesh)
    else:
        _split(models["student"], mesh)
        _split(models["teacher"], mesh)
    objective.to(device)
    if not is_first:
        wholes.to("meta")
    for model in models.values() if home != device else ():
        model.register_forward_pre_hook(
            lambda _, *given: tree_map_only(Tensor, lambda x: x.to(device), given), with_kwargs=True
        )
    # A new judge, since the ranks must all remember the same of the teacher's outputs.
    yield Spread(models["student"], Judge(judge.task, models["teacher"]), objective, objective)
    _bring_back(models["student"], student)
    for parameter in objective.parameters():
        local(parameter.detach()).untyped_storage().resize_(0)  # the engines' hooks hold on to it
    if is_first:
        wholes.to(home)


def _replicated(objective: Objective) -> Any:
    takes = inspect.signature(DistributedDataParallel).parameters
    syncs = "forward_sync_buffers" if "forward_sync_buffers" in takes else "broadcast_buffers"
    options: dict[str, Any] = {syncs: False}
    return DistributedDataParallel(
        objective,
        init_sync=False,  # every rank reads the one checkpoint
        find_unused_parameters=True,  # such as an expert that got no token
        gradient_as_bucket_view=True,
        **options,
    )


def _split(model: nn.Module, mesh: DeviceMesh) -> None:
    split_linears(model, mesh)
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(mesh.device_type, copy=True)


@torch.no_grad()
def _bring_back(sharded: nn.Module, student: nn.Module) -> None:
    """One tensor at a time, as no device may have room for all."""
    state = student.state_dict()
    for name, tensor in sharded.state_dict().items():
        values = whole(tensor)
        if ranks.index() == 0:
            state[name].copy_(values)
    if ranks.index() == 0:
        student.load_state_dict(state)  # what is not a parameter or a buffer
