"""Runs the frozen model so that it breaks near-ties as a runtime did.

Two correct implementations differ in the last bit of a sum, so now and then one rounds an
activation up where the other rounds it down. Each such step moves more values across their
boundaries in the next layer, and a few layers on, the two outputs differ by as much as rounding
itself costs. No tight bound holds between them. So the frozen model takes over the runtime's
rounding wherever that is as good as its own. Where it is not, the model keeps its own, and the
fault shows in the output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qatforge.qat.targets.contents import first_output, shell
from qatforge.qat.targets.registry import Inputs, Seen

AS_GOOD = 1.1
"""The most squared error that the runtime's rounding may have, over that of the model's own."""


class _Follower(nn.Module):
    def __init__(self, quantizer: nn.Module, seen: Sequence[Tensor]) -> None:
        super().__init__()
        self.quantizer, self.seen = quantizer, seen

    def forward(self, x: Tensor) -> Tensor:
        own: Tensor = self.quantizer(x)
        allowed = AS_GOOD * torch.dist(own, x) ** 2
        for theirs in (self.quantizer(t.to(x)) for t in self.seen if t.shape == x.shape):
            if torch.dist(theirs, x) ** 2 <= allowed:
                return torch.as_tensor(theirs)
        return own


def replay(frozen: nn.Module, inputs: Inputs, seen: Seen) -> Tensor:
    model = shell(frozen)
    for path, tensors in seen.items():
        model.set_submodule(path, _Follower(model.get_submodule(path), tensors))
    return first_output(model, inputs)
