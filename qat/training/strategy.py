"""How a step is carried out: on which devices, in what pieces, and by which optimizer."""

import math
from dataclasses import dataclass

import torch

from qatforge.spec import OptimizerName, Parallel


@dataclass(frozen=True)
class Strategy:
    optimizer: OptimizerName = "adamw"
    lora_rank: int | None = None
    ranks: int = 1
    parallel: Parallel | None = None
    micro_batch: int | None = None
    """The most examples in one pass on one rank. None takes a rank's share at once."""
    recompute: bool = False
    device: torch.device | None = None
    """Where the shards train, if the whole models are elsewhere."""

    @property
    def is_sharded(self) -> bool:
        return self.parallel in ("fsdp", "tensor")

    @property
    def data_ranks(self) -> int:
        """How many ranks a batch is dealt out to."""
        return 1 if self.parallel == "tensor" else self.ranks

    def share(self, batch_size: int) -> int:
        return math.ceil(batch_size / self.data_ranks)

    def passes(self, batch_size: int) -> int:
        return math.ceil(self.share(batch_size) / (self.micro_batch or batch_size))

    def rows(self, batch_size: int) -> int:
        """The examples in the largest pass."""
        return math.ceil(self.share(batch_size) / self.passes(batch_size))

    def describe(self, batch_size: int) -> str:
        parts = [f"{self.ranks} devices with {self.parallel}"] if self.ranks > 1 else []
        if (passes := self.passes(batch_size)) > 1:
            parts.append(f"{passes} passes a step with a micro-batch of {self.rows(batch_size)}")
        return ", ".join([*parts, *(["recomputed activations"] if self.recompute else [])])


PLAIN = Strategy()
