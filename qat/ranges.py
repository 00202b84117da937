"""Delayed ranges: a step quantizes with the scales it began with, and all are updated after it."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from qatforge.kernels import ranges as kernels
from qatforge.qat.distributed import ranks
from qatforge.qat.quantizer import Quantizer, recomputing
from qatforge.schemes import Method


class RangeUpdate:
    """Folds what a model's quantizers recorded into their ranges. Also a forward pre-hook."""

    def __init__(self, model: nn.Module) -> None:
        self.automatic = True
        self.groups: dict[Method, list[Quantizer]] = defaultdict(list)
        for module in model.modules():
            if isinstance(module, Quantizer) and module.tracking and not module.method.paddle:
                self.groups[module.method].append(module)

    def __call__(self, model: nn.Module, _inputs: Any) -> None:
        if self.automatic and model.training and not recomputing():
            self.run()

    @torch.no_grad()
    def run(self, *, discard: bool = False) -> None:
        """One collective for all ranges, and one update for each method."""
        if not self.groups:
            return
        quantizers = [quantizer for group in self.groups.values() for quantizer in group]
        if quantizers[0].seen.device != quantizers[0].state.device:
            for quantizer in quantizers:  # FSDP moves only parameters and buffers
                quantizer.seen = quantizer.seen.to(quantizer.state.device)
        records = [quantizer.seen for quantizer in quantizers]
        seen = torch.stack(records)
        if discard:
            seen.fill_(-torch.inf)
        else:
            ranks.keep_greatest(seen)
        parts = seen.split([len(group) for group in self.groups.values()])
        for (method, group), part in zip(self.groups.items(), parts, strict=True):
            states = [quantizer.state for quantizer in group]
            histories = [q.history for q in group if q.history is not None]
            state, history = torch.stack(states), torch.stack(histories) if histories else None
            kernels.update_ranges(state, part, method.format, method.source, method.rate, history)
            torch._foreach_copy_(states, state.unbind())
            if history is not None:
                torch._foreach_copy_(histories, history.unbind())
        torch._foreach_copy_(records, seen.unbind())


def range_updates(model: nn.Module) -> list[RangeUpdate]:
    """Those of every prepared model inside `model`, which may be a wrapper such as DDP."""
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return [hook for hook in hooks if isinstance(hook, RangeUpdate)]


def update_ranges(model: nn.Module, *, skipped: bool = False) -> None:
    """Update all ranges now, after an optimizer step, or drop the record of a skipped step.

    Without this call they update at each training forward. After it, they update only here.
    """
    for update in range_updates(model):
        update.automatic = False
        update.run(discard=skipped)


def freeze_ranges(model: nn.Module) -> None:
    """Keep every tracked range as it is for the rest of training."""
    for module in model.modules():
        if isinstance(module, Quantizer) and module.started and not module.method.observe_only:
            module.tracking = False
    for update in range_updates(model):
        update.run(discard=True)
        update.groups = {
            method: tracking
            for method, group in update.groups.items()
            if (tracking := [quantizer for quantizer in group if quantizer.tracking])
        }
