"""How much the model's answer moves when one weight is rounded to one format."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.search import search_scale
from qatforge.qat.calls import Call
from qatforge.qat.planning import Site
from qatforge.qat.ptq.gptq import get_clip_ratio_range
from qatforge.qat.ptq.sensitivity import backpropagate_random_error

CANDIDATES = 4
LEFT_BY_FITTING = 0.4
"""The start removes the rest of a rounding error, except from a table, which it cannot fit."""


@dataclass
class Curvature:
    """The diagonal of a weight's Fisher information, kept as its sums over rows and columns."""

    rows: Tensor
    columns: Tensor

    def cost(self, site: Site, weight: Tensor) -> float:
        """The expected divergence from float with this weight alone rounded, up to a factor."""
        assert site.weight is not None
        format = site.weight.format
        lowest, highest = get_clip_ratio_range(format)
        scales = search_scale(weight, format, lowest=lowest, highest=highest, candidates=CANDIDATES)
        squares = (fake_quantize(weight, format, *scales) - weight).square_().flatten(1)
        rows, columns = self.rows.to(weight.device), self.columns.to(weight.device)
        cost = float(rows @ squares @ (columns / columns.sum().clamp(min=1e-30)))
        return cost if site.kind == "embedding" else LEFT_BY_FITTING * cost


def curvatures(
    model: nn.Module, weights: Collection[nn.Parameter], calls: Sequence[Call]
) -> dict[nn.Parameter, Curvature]:
    """One backward pass of the float model for each call. No gradient outlives its layer."""
    found = {w: Curvature(w.new_zeros(len(w)), w.new_zeros(w[0].numel())) for w in weights}

    def keep(curvature: Curvature, weight: Tensor) -> None:
        assert weight.grad is not None
        squares = weight.grad.to_dense().nan_to_num_(0.0, 0.0, 0.0).square_().flatten(1)
        curvature.rows += squares.sum(1)
        curvature.columns += squares.sum(0)
        weight.grad = None

    generator = torch.Generator().manual_seed(0)
    with ExitStack() as scope, torch.enable_grad():
        for weight, curvature in found.items():
            scope.callback(weight.requires_grad_, weight.requires_grad)
            hook = partial(keep, curvature)
            scope.enter_context(weight.requires_grad_().register_post_accumulate_grad_hook(hook))
        for call in calls:
            backpropagate_random_error(model, call, generator)
    return found
