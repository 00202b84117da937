"""Measures how errors in each layer's output move the model's output, by backward passes."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from qatforge.qat.calls import Call
from qatforge.qat.heap import trim_heap
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.ptq.hessian import EPSILON, HessianAccumulator, count_hessian_bytes

MAX_OUTPUT_HESSIAN_BYTES = 2**32
"""Past this total, the widest layers get no output Hessian."""
MIN_SAMPLED_CLASSES = 100


@dataclass
class Sensitivity:
    """Of one layer."""

    token_weights: dict[int, Tensor] = field(default_factory=dict)
    """By the call's index, the norm of each token's gradient."""
    output_hessian: HessianAccumulator | None = None
    """The gradients' second moment (the Fisher information of the layer's output)."""


def measure_sensitivities(
    model: nn.Module,
    layers: Collection[nn.Module],
    output_sizes: Mapping[nn.Module, int],
    calls: Sequence[Call],
) -> dict[nn.Module, Sensitivity]:
    """Backpropagate a random output error through the float `model`, once for each call.

    Args:
        model: With its quantizers disabled.
        layers: Those that get token weights.
        output_sizes: The layers that get an output Hessian too, with their output features.
        calls: The calibration batches.
    """
    sensitivities = {layer: Sensitivity() for layer in layers}
    ungrouped = {m: size for m, size in output_sizes.items() if getattr(m, "groups", 1) == 1}
    with_hessian = _select_within_memory(ungrouped)
    layers = [layer for layer in layers if layer in with_hessian or not isinstance(layer, _ConvNd)]
    generator = torch.Generator().manual_seed(0)

    def record(layer: nn.Module, index: int, gradient: Tensor) -> None:
        sensitivity, is_conv = sensitivities[layer], isinstance(layer, _ConvNd)
        gradient = gradient.movedim(1, -1) if is_conv else gradient
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        norms = torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32)
        if not is_conv:
            sensitivity.token_weights[index] = norms
        if layer not in with_hessian:
            return
        size = gradient.shape[-1]
        if sensitivity.output_hessian is None:
            sensitivity.output_hessian = HessianAccumulator(1, size, gradient.device)
        # Halfway to unit length, or a few tokens would decide everything.
        rows = gradient / norms.sqrt().clamp(min=EPSILON)[..., None]
        dtype = torch.bfloat16 if gradient.dtype == torch.bfloat16 else torch.float32
        rows, mask = rows.to(dtype), calls[index].mask  # fp16's sums would overflow
        rows = rows[mask] if mask is not None and mask.shape == norms.shape else rows
        sensitivity.output_hessian.add(rows.reshape(1, -1, size))

    def watch(index: int, layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:
            output = output.detach().requires_grad_().clone()  # a leaf may not be changed in place
        output.register_hook(partial(record, layer, index))
        return output

    with ExitStack() as scope:
        scope.enter_context(torch.enable_grad())
        if any(parameter.device != calls[0].device for parameter in model.parameters()):
            scope.enter_context(torch.autograd.graph.save_on_cpu())  # the model is offloaded
        for parameter in model.parameters():
            scope.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for index, call in enumerate(calls):
            with ExitStack() as hooks:
                for layer in layers:
                    hooks.enter_context(layer.register_forward_hook(partial(watch, index)))
                backpropagate_random_error(model, call, generator)
            trim_heap()
    return sensitivities


def _select_within_memory(output_sizes: Mapping[nn.Module, int]) -> set[nn.Module]:
    layers = sorted(output_sizes, key=output_sizes.__getitem__)
    totals = accumulate(count_hessian_bytes(output_sizes[layer]) for layer in layers)
    pairs = zip(layers, totals, strict=True)
    return {layer for layer, total in pairs if total <= MAX_OUTPUT_HESSIAN_BYTES}


def backpropagate_random_error(model: nn.Module, call: Call, generator: torch.Generator) -> None:
    """Run `call`, and backpropagate an error whose second moment is the loss's Hessian.

    The loss is the KL divergence for logits over many classes, and else the squared error.
    """
    result = call(model)
    has_logits = hasattr(result, "logits")
    outputs = [x for x in tensor_leaves(getattr(result, "logits", result)) if x.requires_grad]
    errors = [_sample_error(x.detach(), has_logits, call.mask, generator) for x in outputs]
    if outputs:
        torch.autograd.backward(outputs, errors)


def _sample_error(
    output: Tensor, is_logits: bool, mask: Tensor | None, generator: torch.Generator
) -> Tensor:
    if is_logits and output.shape[-1] >= MIN_SAMPLED_CLASSES:
        error = output.softmax(-1, dtype=torch.float32)  # less a one-hot sample of itself
        draws = torch.rand(*output.shape[:-1], 1, generator=generator).to(output.device)
        labels = torch.searchsorted(error.cumsum(-1), draws).clamp(max=output.shape[-1] - 1)
        error.scatter_add_(-1, labels, -torch.ones_like(draws))
    else:
        error = torch.randn(output.shape, generator=generator).to(output.device)
    if mask is not None and mask.shape == output.shape[:-1]:
        error *= mask[..., None]
    return error.to(output.dtype)
