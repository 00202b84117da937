"""Fits a scheme's methods to one layer's shape and to the target's arithmetic."""

from dataclasses import replace

import torch

from qatforge.errors import InputError
from qatforge.qat.planning.config import Config, Rule
from qatforge.qat.planning.plan import Site
from qatforge.qat.planning.survey import Weight
from qatforge.schemes import TARGETS, Format, Method, Scheme, named_method, resolve_scheme
from qatforge.schemes.formats import ScaleType

_SCALE_TYPES: dict[torch.dtype, ScaleType] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_SMALLEST_GROUP = 16


class StaysFloat(Exception):
    """The scheme cannot be fitted to this layer. The message is the plan's note."""


def scheme_for(rule: Rule, config: Config) -> Scheme:
    """The rule's scheme, with its named methods and the Paddle setting."""
    assert rule.scheme is not None
    scheme = resolve_scheme(rule.scheme, config.target, rule.group_size)

    def for_weight(method: Method | None) -> Method | None:
        if method is None:
            return None
        if rule.weight_method:
            named = named_method(rule.weight_method, method.format)
            method = replace(named, format=method.format) if rule.group_size else named
        elif config.calibrated and not config.paddle:
            method = replace(method, source="learned", anchored=True)
        method = rule.weight or method
        return method.as_paddle() if config.paddle else method

    activation = scheme.activation
    named = rule.activation_method or (config.paddle and activation and "moving_average_abs_max")
    if named:
        activation = named_method(named, activation.format if activation else Format(16))
    activation = rule.activation or activation
    if activation and config.paddle:
        activation = activation.as_paddle()
    return Scheme(scheme.name, for_weight(scheme.weight), activation, for_weight(scheme.embedding))


def fit_weight(method: Method, weight: Weight, config: Config) -> tuple[Method, str | None]:
    """The method along this weight's axes, and a note if it had to change."""
    if method.observe_only or method.learn_offset or method.source == "pact":
        raise InputError(f"{method} is a method for activations. Choose another for weights.")
    format, note = method.format, None
    if format.group_size is not None:
        size = _dividing_group(format, weight, TARGETS[config.target].group_sizes)
        if size != format.group_size:
            reason = "a convolution" if weight.input_axis is None else "the inputs"
            note = f"groups of {format.group_size} do not divide {reason}"
        if size is not None and weight.input_axis is not None:
            format = replace(format, group_size=size, axis=weight.input_axis)
            return replace(method, format=format), note
        if _has_fixed_blocks(format):
            raise StaysFloat(note)
        signed = format.signed_scale and config.target == "torch"
        format = replace(format, granularity="channel", group_size=None, signed_scale=signed)
    if format.granularity == "tensor":
        return method, note
    if weight.output_axis is not None:
        format = replace(format, granularity="channel", axis=weight.output_axis)
    elif weight.input_axis == -1:
        format = replace(format, granularity="token")
    else:
        format = replace(format, granularity="group", axis=1, group_size=weight.tensor.shape[1])
    return replace(method, format=format), note


def _has_fixed_blocks(format: Format) -> bool:
    return format.scale_type != "fp32"  # a named scheme's; that of wNaM is settled later


def _dividing_group(format: Format, weight: Weight, sizes: tuple[int, ...] | None) -> int | None:
    assert format.group_size is not None
    if weight.input_axis is None:
        return None
    if _has_fixed_blocks(format):
        sizes = (format.group_size,)
    sizes = sizes or (format.group_size, *(_SMALLEST_GROUP << shift for shift in range(12)))
    inputs = weight.tensor.shape[weight.input_axis]
    return max((s for s in sizes if s <= format.group_size and inputs % s == 0), default=None)


def fit_activation(method: Method, *, has_tokens: bool) -> Method | None:
    """The method for an input, which has rows of features only in front of a linear layer."""
    format = method.format
    if method.anchored:
        raise InputError("Only a weight's scale can be anchored. Leave that out for activations.")
    if format.granularity != "tensor" and method.source != "current":
        raise InputError(
            f"An activation cannot learn a scale for each {format.granularity}. Choose lsq."
        )
    if format.granularity == "channel":
        return replace(method, format=replace(format, axis=-1 if has_tokens else 1))
    if has_tokens or format.granularity == "tensor":
        return method
    if format.granularity == "group":
        return None
    format = replace(format, granularity="tensor")
    if format.grid == "int":
        format = replace(format, span="unsigned", zero_point=True)
    return replace(method, format=format, source="learned" if format.bits < 8 else "moving_average")


def fit_target(site: Site, config: Config) -> Site:
    """The site in the form that the target's runtime computes. Refuses what it cannot hold."""
    assert site.kind is not None
    target = TARGETS[config.target]
    weight, input = target.fit(site.kind, site.weight, site.input)
    if weight and target.scales_in_model_dtype and weight.format.scale_type == "fp32":
        scale_type = _SCALE_TYPES.get(config.dtype, "fp32")
        weight = replace(weight, format=replace(weight.format, scale_type=scale_type))
    if reason := target.objection(site.kind, weight, input):
        raise InputError(f"{site.name or 'The model'}: {reason} Choose the target torch.")
    return replace(site, weight=weight, input=input)
