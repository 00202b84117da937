"""One optimizer step: forward, backward, update. On one GPU it replays a CUDA graph.

A step is thousands of small launches, and the host cannot issue them as fast as a GPU runs them.
A graph removes that cost for the price of one step, where torch.compile needs minutes.
Several ranks, fp16 and optimizers other than AdamW need the host in each step, and run eagerly.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatforge.qat.layers import Equaliser
from qatforge.qat.ranges import update_ranges
from qatforge.qat.tasks import Batch
from qatforge.qat.training.gradients import Backward, clip
from qatforge.qat.training.optimizers import make_optimizer
from qatforge.qat.training.strategy import PLAIN, Strategy

FIRST_LOSS_SCALE, STEADY_STEPS = 2.0**16, 200
"""Under fp16 the loss scale halves at each overflow, and doubles after so many steps with none."""
MOST_GRAPHS = 32
"""Batch shapes that get a graph. Any further shape runs eagerly."""

_log = logging.getLogger(__name__)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor


class Step:
    """`groups` are the optimizer's parameter groups, each with its peak `lr`.

    A graph repeats what Python did when it was captured. So between calls change tensors in place
    only, and no setting of the model; or else make a new `Step`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Batch], Tensor],
        groups: list[dict[str, Any]],
        autocast: torch.dtype | None,
        *,
        strategy: Strategy = PLAIN,
        graphs: bool = True,
    ) -> None:
        self.model, self.backward = model, Backward(model, loss, autocast, strategy)
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.device = self.parameters[0].device
        self.optimizer = make_optimizer(strategy.optimizer, groups)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scales_loss = autocast == torch.float16
        self.loss_scale, self._steady_steps = FIRST_LOSS_SCALE if self.scales_loss else 1.0, 0
        self._rates: tuple[Tensor, Tensor] | None = None
        if strategy.optimizer == "adamw" and not (strategy.parallel or self.scales_loss):
            peaks = torch.tensor(self.peak_rates, device=self.device)
            self._rates = peaks, peaks.clone()  # a graph reads its rates from tensors
            self._set("lr", self._rates[1])
        on_gpu = self.device.type == "cuda" and self._rates is not None
        # Models choose other kernels while captured, so a resumed job could differ in its bits.
        self.captures = graphs and on_gpu and not torch.are_deterministic_algorithms_enabled()
        self.graphs: dict[Hashable, _Graph] = {}
        self._warmed: set[Hashable] = set()
        update_ranges(model, skipped=True)  # from now on, ranges move only after a step
        for module in model.modules():
            if isinstance(module, Equaliser):
                module.freeze()  # most gains are ones, and would cost two passes each

    def __call__(self, batch: Batch, rate: float) -> Tensor:
        """Train on one batch at this share of the peak rates. Returns the loss, on the device."""
        if self._rates is None:
            self._set("lr", (peak * rate for peak in self.peak_rates))
        else:
            torch.mul(self._rates[0], rate, out=self._rates[1])
        tensors = _tensors(batch)
        shape = (*batch.inputs, *((tensor.shape, tensor.dtype) for tensor in tensors))
        # A shape's first step runs eagerly: it compiles kernels, and may start ranges and state.
        if shape in self._warmed and shape not in self.graphs and self.captures:
            self._capture(shape, batch)
        if shape not in self.graphs:
            if self.captures and len(self._warmed) < MOST_GRAPHS:
                self._warmed.add(shape)
            return self._run(batch)
        graph, inputs, loss = self.graphs[shape]
        torch._foreach_copy_(inputs, tensors)
        graph.replay()
        return loss.clone()

    def _run(self, batch: Batch) -> Tensor:
        while True:
            loss = self.backward(batch, self.loss_scale)
            norm = clip(self.parameters, self.loss_scale)
            overflows = self.scales_loss and not norm.isfinite()
            if not overflows:
                self.optimizer.step()
            self.optimizer.zero_grad()
            update_ranges(self.model, skipped=overflows)
            if not overflows:
                self._steady_steps += self.scales_loss
                if self._steady_steps == STEADY_STEPS:
                    self.loss_scale, self._steady_steps = 2 * self.loss_scale, 0
                return loss
            if not loss.isfinite() or self.loss_scale <= 1:  # no smaller scale would help
                return loss * torch.nan
            # The batch is tried again, not skipped, so that a short job loses none of its steps.
            self.loss_scale, self._steady_steps = self.loss_scale / 2, 0

    def _capture(self, shape: Hashable, batch: Batch) -> None:
        inputs = {name: tensor.clone() for name, tensor in batch.inputs.items()}
        fixed = Batch(inputs, None if batch.labels is None else batch.labels.clone())
        # Nothing but the loss outlives a replay, so all graphs can share their memory.
        pool = next((each.graph.pool() for each in self.graphs.values()), None)
        graph, strictness = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        # The fused optimizer runs the same kernel either way, and checks only this flag.
        self._set("capturable", repeat(True))
        try:
            with torch.cuda.device(self.device), torch.cuda.graph(graph, pool=pool):
                # Raising before a wait reaches CUDA leaves the stream fit to go on without graphs.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self.graphs[shape] = _Graph(graph, _tensors(fixed), self._run(fixed))
                finally:
                    torch.cuda.set_sync_debug_mode(strictness)
        except RuntimeError as error:
            _log.warning("This model's step cannot be captured, so it runs eagerly: %s", error)
            self.captures = False
            self.graphs.clear()
            self.optimizer.zero_grad()
        finally:
            self._set("capturable", repeat(False))

    def _set(self, key: str, values: Iterable[Any]) -> None:
        for group, value in zip(self.optimizer.param_groups, values, strict=False):
            group[key] = value

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
        """The optimizer's tensors by their parameters' names, which suit any number of ranks."""
        states = self.optimizer.state.items()
        state = {f"{names[p]}.{key}": value for p, held in states for key, value in held.items()}
        counts = self.optimizer.param_groups[0].get("step", 0)  # LAMB keeps it with the group
        scaling = torch.tensor([self.loss_scale, self._steady_steps], dtype=torch.float64)
        return state | {"steps": torch.as_tensor(counts), "loss_scale": scaling}

    def load_state_dict(self, state: Mapping[str, Tensor], names: Mapping[Tensor, str]) -> None:
        parameters = {name: parameter for parameter, name in names.items()}
        for path, value in state.items():
            name, _, key = path.rpartition(".")
            if name:
                self.optimizer.state[parameters[name]][key] = value.to(self.device)
        for group in self.optimizer.param_groups if state["steps"] else ():
            group["step"] = state["steps"].clone()
        self.loss_scale, self._steady_steps = state["loss_scale"].tolist()
        self.graphs.clear()


def _tensors(batch: Batch) -> list[Tensor]:
    return [*batch.inputs.values(), *([] if batch.labels is None else [batch.labels])]
