"""Carries out a plan on a float model, in place."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qatforge.qat.layers import (
    SWAPS,
    Equaliser,
    input_arguments,
    quantize_inputs,
    quantize_output,
)
from qatforge.qat.planning import Plan, Rule, Site
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.ranges import RangeUpdate


def apply_plan(model: nn.Module, plan: Plan, rules: Mapping[str, Rule] | None = None) -> None:
    """Insert the plan's quantizers. `rules`, by module, hold any modules of the user's own."""
    device = next((parameter.device for parameter in model.parameters()), None)
    made: dict[str, nn.Module] = {}
    for site in plan.sites:
        module: Any = model.get_submodule(site.module)
        rule = (rules or {}).get(site.module) or Rule()
        if site.weight and site.swapped:
            module.__class__ = SWAPS[type(module)]
            module.input_quantizer = module.output_quantizer = None
            module.equaliser = Equaliser(site.shape[1]).to(device) if site.equalised else None
            module.integer_bias = site.integer_bias
        if site.weight:
            weight = getattr(module, site.parameter or "")
            quantizer = made[site.tied_to] if site.tied_to else _for_weight(site, rule, weight)
            made[site.name] = quantizer.train(module.training)
            attach_weight(module, site, quantizer)
        if site.input and getattr(module, "input_quantizer", None) is None:
            module.input_quantizer = _for_input(site, rule).to(device).train(module.training)
            if not site.swapped:
                module.quantized_arguments = input_arguments(module)
                module.register_forward_pre_hook(quantize_inputs, with_kwargs=True)
        if site.output and getattr(module, "output_quantizer", None) is None:
            module.output_quantizer = Quantizer(site.output).to(device).train(module.training)
            if not site.swapped:
                module.register_forward_hook(quantize_output)
        if site.weight and site.kind == "experts" and not hasattr(module, "weight_cache"):
            module.weight_cache = cache = _WeightCache()
            module.register_forward_pre_hook(cache.open)
            module.register_forward_hook(cache.close, always_call=True)

    for site in plan.sites:
        if site.input_from and site.swapped:
            stub = model.get_submodule(site.input_from)
            share(model.get_submodule(site.module), "upstream", stub.input_quantizer)
    for names in plan.shared_global_scales:
        scales = [made[name].get_buffer("global_scale") for name in names]
        least = torch.stack(scales).amin()
        for scale in scales:
            scale.copy_(least)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # a quantizer cannot read a nested tensor
    if (update := RangeUpdate(model)).groups:
        model.register_forward_pre_hook(update)
    vars(model)["quantization_plan"] = plan


def _for_weight(site: Site, rule: Rule, weight: Tensor) -> nn.Module:
    assert site.weight is not None
    preprocess = rule.weight_preprocess and rule.weight_preprocess().to(weight.device)
    if rule.weight_quantizer is None:
        return Quantizer(site.weight, weight, preprocess)
    return nn.Sequential(preprocess or nn.Identity(), rule.weight_quantizer()).to(weight.device)


def _for_input(site: Site, rule: Rule) -> nn.Module:
    assert site.input is not None
    preprocess = rule.activation_preprocess and rule.activation_preprocess()
    if rule.activation_quantizer is None:
        return Quantizer(site.input, preprocess=preprocess)
    return nn.Sequential(preprocess or nn.Identity(), rule.activation_quantizer())


def share(module: nn.Module, name: str, other: object) -> None:
    """Refer to a module that is registered elsewhere, so that a state dict holds it once."""
    vars(module)[name] = other


def attach_weight(module: nn.Module, site: Site, quantizer: nn.Module) -> None:
    if not site.swapped:
        step = _Shared(quantizer) if site.tied_to else quantizer
        parametrize.register_parametrization(module, site.parameter or "", step, unsafe=True)
    elif site.tied_to:
        share(module, "weight_quantizer", quantizer)
    else:
        module.weight_quantizer = quantizer


def weight_parts(model: nn.Module, site: Site) -> tuple[nn.Parameter, nn.Module]:
    """A quantized site's trainable float weight, and its quantizer."""
    module: Any = model.get_submodule(site.module)
    if site.swapped:
        return module.get_parameter("weight"), module.weight_quantizer
    steps = module.parametrizations[site.parameter]
    return steps.original, steps[-1].quantizer if site.tied_to else steps[-1]


class _Shared(nn.Module):
    """A parametrization by the quantizer of the site that this weight is tied to."""

    quantizer: nn.Module

    def __init__(self, quantizer: nn.Module) -> None:
        super().__init__()
        share(self, "quantizer", quantizer)

    def forward(self, weight: Tensor) -> Any:
        return self.quantizer(weight)


class _WeightCache:
    """Quantizes a stack of experts once a call, and not once for each expert that is indexed."""

    def __init__(self) -> None:
        self.scopes: list[ExitStack] = []

    def open(self, *_: Any) -> None:
        self.scopes.append(ExitStack())
        self.scopes[-1].enter_context(parametrize.cached())

    def close(self, *_: Any) -> None:
        self.scopes.pop().close()
