"""Sets weight scales without data."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from qatforge.kernels.search import search_scale
from qatforge.qat.apply import weight_parts
from qatforge.qat.planning import Site, plan_of
from qatforge.qat.ptq.gptq import get_clip_ratio_range
from qatforge.qat.quantizer import Quantizer


@torch.no_grad()
def search_weight_scales(model: nn.Module, sites: Collection[Site] | None = None) -> None:
    """Set each learned weight scale to the clipping with the least squared error.

    Args:
        model: A prepared model.
        sites: The weights to search, or None for all.
    """
    for site, weight, quantizer in find_searchable_weights(model):
        if sites is None or site in sites:
            lowest, highest = get_clip_ratio_range(quantizer.format)
            is_narrow = quantizer.format.bits < 8
            scales = search_scale(
                quantizer.preprocessed(weight),
                quantizer.format,
                lowest=lowest if is_narrow else (1 + lowest) / 2,
                highest=highest,
                candidates=16 if is_narrow else 4,
                global_scale=quantizer.global_scale,
            )
            quantizer.set_scale(*scales)


def find_searchable_weights(model: nn.Module) -> list[tuple[Site, Tensor, Quantizer]]:
    """Return the weights of the prepared `model` whose scales are stored and free to choose."""
    sites = (site for site in plan_of(model).sites if site.weight and not site.tied_to)
    parts = ((site, *weight_parts(model, site)) for site in sites)
    return [
        (site, weight, quantizer)
        for site, weight, quantizer in parts
        if isinstance(quantizer, Quantizer) and quantizer.learned and not quantizer.method.paddle
    ]
