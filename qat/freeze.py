"""Turns a trained model into codes and fixed scales, and puts such a model together again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qatforge.errors import InputError
from qatforge.kernels.codes import Quantized
from qatforge.kernels.scales import round_scale
from qatforge.qat.apply import apply_plan, attach_weight, share, weight_parts
from qatforge.qat.distributed.shards import gathered, is_spread, reshard, whole
from qatforge.qat.frozen import FROZEN, FrozenActivation, FrozenWeight
from qatforge.qat.layers import SWAPS, Equaliser, QuantizedLayer
from qatforge.qat.modules import copied, unwrapped
from qatforge.qat.planning import Plan, Site, plan_of
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.ranges import RangeUpdate

_FLOAT_CLASSES: dict[type, type[nn.Module]] = {new: old for old, new in SWAPS.items()}


@torch.no_grad()
def freeze(model: nn.Module) -> nn.Module:
    """A copy in eval mode that holds the very codes and scales that `model` computes with.

    All ranks of a sharded model call it together, and each gets the whole.
    """
    model = unwrapped(model)
    plan = plan_of(model)
    if any(isinstance(module, FrozenWeight | FrozenActivation) for module in model.modules()):
        return model
    _require_ranges(model)
    if is_spread(model):
        # The float weights are gathered one at a time, as all at once may not fit.
        reshard(model)
        parts = (weight_parts(model, site) for site in plan.sites if site.weight)
        model = gathered(model, [weight for weight, by in parts if isinstance(by, Quantizer)])
    weights: dict[str, Quantized] = {}
    biases: dict[str, Tensor | None] = {}
    shared: dict[int, Any] = {}  # float weights that are about to be dropped are not copied
    for site in plan.sites:
        if site.weight is None or site.tied_to:
            continue
        weight, quantizer = weight_parts(model, site)
        if isinstance(quantizer, Quantizer):
            layer: Any = model.get_submodule(site.module)
            floor = layer.scale_floor() if site.swapped else None
            weights[site.name] = quantizer.quantize(whole(weight), floor)
            shared[id(weight)] = weight
            if floor is not None:
                biases[site.module] = layer.rounded_bias(weights[site.name].scale)

    frozen = copied(model, shared).eval()
    for path, bias in biases.items():
        frozen.get_submodule(path).get_parameter("bias").copy_(bias)  # type: ignore[arg-type]
    _install(frozen, plan, weights, None)
    return frozen.requires_grad_(False)


def assemble(
    model: nn.Module,
    plan: Plan,
    weights: Mapping[str, Quantized],
    activations: Mapping[str, FrozenActivation],
) -> nn.Module:
    """Make a float model frozen, in place, from `frozen_weights` and `frozen_activations`.

    The values of the weights that `weights` replaces are never used.
    """
    apply_plan(model, replace(plan, sites=tuple(map(_without_scales, plan.sites))))
    _install(model, plan, weights, activations)
    vars(model)["quantization_plan"] = plan
    return model.eval().requires_grad_(False)


def _without_scales(site: Site) -> Site:
    """The site with a weight quantizer that has no scale to work out."""
    return replace(
        site, weight=site.weight and replace(site.weight, source="current", anchored=False)
    )


def _require_ranges(model: nn.Module) -> None:
    static = [
        module
        for module in model.modules()
        if isinstance(module, Quantizer) and not module.of_weight and module.needs_data
    ]
    if static and not any(quantizer.started for quantizer in static):
        raise InputError(
            "The activation ranges have seen no data. Train for a step in train mode first, "
            "or give qat.prepare some batches as calibration=."
        )


def _install(
    model: nn.Module,
    plan: Plan,
    weights: Mapping[str, Quantized],
    activations: Mapping[str, FrozenActivation] | None,
) -> None:
    made: dict[str, FrozenWeight] = {}
    for site in plan.sites:
        owner = site.tied_to or site.name
        if site.weight is None or owner not in weights:
            continue
        module: Any = model.get_submodule(site.module)
        weight, _ = weight_parts(model, site)
        frozen = made.setdefault(owner, FrozenWeight(weights[owner], weight.dtype))
        if site.swapped:
            del module.weight
            module.__class__ = FROZEN[_FLOAT_CLASSES[type(module)]]
            attach_weight(module, site, frozen)
            continue
        # The class that parametrize made is shared with the original model, so it stays.
        steps: parametrize.ParametrizationList = module.parametrizations[site.parameter]
        del steps.original
        steps.register_buffer("original", frozen.scale.new_empty(0), persistent=False)
        if site.tied_to:
            share(steps[-1], "quantizer", frozen)
        else:
            steps[-1] = frozen

    for path, module in list(model.named_modules()):
        if isinstance(module, Quantizer):
            fixed = _fixed(module) if activations is None else activations[path]
            model.set_submodule(path, fixed)
        if isinstance(module, Equaliser):
            module.freeze()
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, RangeUpdate):
                del module._forward_pre_hooks[key]
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_to_save
    for site in plan.sites:
        layer = model.get_submodule(site.module)
        if site.input_from and isinstance(layer, QuantizedLayer):
            share(layer, "upstream", model.get_submodule(site.input_from).input_quantizer)


def _refuse_to_save(*_args: Any, **_kwargs: Any) -> None:
    raise InputError(
        "from_pretrained would not find a frozen model's weights in what save_pretrained writes. "
        "Use qat.export(model, folder)."
    )


def _fixed(quantizer: Quantizer) -> FrozenActivation:
    """One that never ran has no range, and stays dynamic as it was in eval mode."""
    format, scale = quantizer.format, quantizer.scale
    global_scale = quantizer.global_scale if quantizer.started else None
    scale = None if scale is None else round_scale(scale, format, global_scale)
    offset = None if quantizer.offset is None else quantizer.offset.reshape(())
    parts = (scale, quantizer.zero_point, global_scale, offset)
    return FrozenActivation(
        format,
        *(None if part is None else part.detach().clone() for part in parts),
        observe_only=quantizer.method.observe_only,
        preprocess=quantizer.preprocess,
    )
