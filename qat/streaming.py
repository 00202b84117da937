"""Runs a model that lives on the host on a GPU, which holds only the blocks that are in use."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qatforge.qat.distributed.blocks import find_blocks


@contextmanager
def streamed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, calls of the model compute on `device`. What lies outside its blocks stays there."""
    home = next(model.parameters()).device
    if home.type == device.type:
        yield
        return
    blocks = find_blocks(model)
    inside = {module for block in blocks for module in block.modules()}
    # Of each block on the device. A suspended pass counts, and a cancelled one never leaves.
    callers: dict[nn.Module, list[greenlet]] = {}

    def enter(block: nn.Module, _inputs: Any) -> None:
        if block not in callers:
            for other in list(callers):
                if all(caller.dead for caller in callers[other]):
                    del callers[other.to(home)]
            callers[block.to(device)] = []
        callers[block].append(getcurrent())

    def leave(block: nn.Module, *_: Any) -> None:
        callers[block].remove(getcurrent())

    def moved(_model: nn.Module, *arguments: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments)

    with ExitStack() as scope:
        scope.callback(model.to, home)
        for module in model.modules():
            if module not in inside:
                module._apply(lambda x: x.to(device), recurse=False)
        scope.enter_context(model.register_forward_pre_hook(moved, with_kwargs=True))
        for block in blocks:
            scope.enter_context(block.register_forward_pre_hook(enter))
            scope.enter_context(block.register_forward_hook(leave))
        yield
