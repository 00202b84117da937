"""The gradient of one batch, added up over its micro-batches and over the ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from qatforge.qat.distributed import ranks
from qatforge.qat.distributed.shards import local
from qatforge.qat.precision import autocast
from qatforge.qat.tasks import Batch
from qatforge.qat.training.strategy import Strategy

LARGEST_NORM = 1.0


@dataclass(frozen=True)
class Backward:
    """`model` is the outermost module that `loss` runs: DDP's wrapper, if there is one."""

    model: nn.Module
    loss: Callable[[Batch], Tensor]
    autocast: torch.dtype | None
    strategy: Strategy

    def __call__(self, batch: Batch, loss_scale: float = 1.0) -> Tensor:
        """Leaves the gradients of the batch's mean loss, times the scale. Returns that loss."""
        device = next(iter(batch.inputs.values())).device
        dtype, dealt = self.autocast, self.strategy.data_ranks
        parts, losses = list(self._parts(batch)), []
        for number, (part, weight) in enumerate(parts, 1):
            ddp = self.model if isinstance(self.model, DistributedDataParallel) else None
            with ddp.no_sync() if ddp and number < len(parts) else nullcontext():
                with autocast(device, dtype):
                    loss = _times(self.loss(part), weight)
                _times(loss, loss_scale * dealt).backward()  # the engines average over ranks
            losses.append(loss.detach())
        total = sum(losses[1:], losses[0])
        if dealt > 1:
            dist.all_reduce(total)
        return total

    def _parts(self, batch: Batch) -> Iterator[tuple[Batch, float]]:
        """This rank's micro-batches, each with its share of the whole batch."""
        size, passes, dealt = batch.size, self.strategy.passes(batch.size), self.strategy.data_ranks
        if passes * dealt == 1:
            yield batch, 1.0
            return
        first = passes * (ranks.index() % dealt)
        for number in range(first, first + passes):
            start, end = (size * edge // (passes * dealt) for edge in (number, number + 1))
            # Ranks move in step, so one with no example left repeats another's, for nothing.
            rows = slice(start, max(end, start + 1))
            inputs = {name: tensor[rows] for name, tensor in batch.inputs.items()}
            labels = None if batch.labels is None else batch.labels[rows]
            yield Batch(inputs, labels), (end - start) / size


def _times(loss: Tensor, factor: float) -> Tensor:
    return loss if factor == 1 else loss * factor


@torch.no_grad()
def clip(parameters: Sequence[Tensor], loss_scale: float = 1.0) -> Tensor:
    """Undo the loss scale and limit the norm of all gradients together. Returns that norm."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = nn.utils.get_total_norm([g for g in gradients if not isinstance(g, DTensor)])
    if shards := [local(g) for g in gradients if isinstance(g, DTensor)]:
        squared = nn.utils.get_total_norm(shards).square()
        dist.all_reduce(squared)
        norm = (squared + norm.square()).sqrt()
    if gradients:
        factor = (LARGEST_NORM / (norm + 1e-6 * loss_scale)).clamp(max=1 / loss_scale)
        torch._foreach_mul_([local(gradient) for gradient in gradients], factor)
    return norm
