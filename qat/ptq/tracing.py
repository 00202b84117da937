"""Finds a model's structure by running it once on a short input."""

from collections import Counter, deque
from collections.abc import Collection
from contextlib import ExitStack
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatforge.qat.calls import Call
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.ptq.sequential import is_norm
from qatforge.qat.quantizer import Quantizer

GATED_MLP_MODULES = 3
"""That run in front of `down`: the gate, its activation and `up`."""


class ModuleCalls(NamedTuple):
    repeated: set[nn.Module]
    """The modules that run more than once in a forward pass."""
    attributes: list[tuple[nn.Module, str]]
    """The attributes that a forward pass assigns."""


class Connections(NamedTuple):
    residual: dict[nn.Module, int]
    """The layers whose output is added to the last norm's input (0) or output (1)."""
    shared_inputs: dict[nn.Module, list[nn.Module]]
    """For each layer, the consecutive layers that take the same tensor, itself among them."""


def trace_module_calls(model: nn.Module, call: Call) -> ModuleCalls:
    """Run `call` on `model`, and return what it does to the modules."""
    counts: Counter[nn.Module] = Counter()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: counts.update([m])))
        before = {module: dict(vars(module)) for module in model.modules()}
        call.shortened(model)(model)
    assigned = [
        (module, name)
        for module, attributes in before.items()
        for name, value in vars(module).items()
        if value is not attributes.get(name)
    ]
    return ModuleCalls({module for module, count in counts.items() if count > 1}, assigned)


def trace_connections(model: nn.Module, layers: Collection[nn.Module], call: Call) -> Connections:
    """Run `call` on `model`, and return how `layers` connect to the rest of it."""
    connections = Connections({}, {})
    norms: dict[torch.Size, tuple[Tensor, Tensor]] = {}
    outputs: dict[torch.Size, tuple[nn.Module, Tensor]] = {}
    last_input: Tensor | None = None
    siblings: list[nn.Module] = []

    def after_layer(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_input, siblings
        outputs[output.shape] = layer, output
        if not inputs or inputs[0] is not last_input:
            last_input, siblings = next(iter(inputs), None), []
        siblings.append(layer)
        connections.shared_inputs[layer] = siblings

    def after_norm(_norm: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if not inputs or not isinstance(output, Tensor):
            return
        layer, added = outputs.pop(output.shape, (None, None))
        for side, stream in enumerate(norms.get(output.shape, ())):
            if layer and added is not None and torch.equal(stream + added, inputs[0]):
                connections.residual[layer] = side
        norms[output.shape] = inputs[0], output

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(after_layer))
        for norm in filter(is_norm, model.modules()):
            hooks.enter_context(norm.register_forward_hook(after_norm))
        call.shortened(model)(model)
    return connections


def trace_gated_pairs(
    model: nn.Module, layers: Collection[nn.Module], call: Call
) -> dict[nn.Module, nn.Module]:
    """Map each of `layers` that computes down(gate * up(x)) to its `up`, also one of `layers`.

    The result is empty unless the model's output proves that nothing else reads those channels.
    """
    pairs: dict[nn.Module, nn.Module] = {}
    recent: deque[tuple[nn.Module, Tensor]] = deque(maxlen=GATED_MLP_MODULES)

    def after_module(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if module in layers and inputs:
            factors = [(source, x) for source, x in recent if x.shape == inputs[0].shape]
            for (up, value), (_, gate) in permutations(factors, 2):
                if up in layers and torch.equal(gate * value, inputs[0]):
                    pairs[module] = up
        if isinstance(output, Tensor):
            recent.append((module, output))

    def get_probe_scale(x: Tensor) -> Tensor:
        # A power of two is exact, and a large one reaches any clamp between the two layers.
        return (1 + 255 * (torch.arange(x.shape[-1], device=x.device) % 2)).to(x.dtype)

    short_call = call.shortened(model)
    with ExitStack() as hooks:
        for module in model.modules():
            if module in layers or not (isinstance(module, Quantizer) or module._modules):
                hooks.enter_context(module.register_forward_hook(after_module))
        expected = tensor_leaves(short_call(model))
    if not pairs:
        return pairs
    with ExitStack() as hooks:
        for down, up in pairs.items():
            hooks.enter_context(up.register_forward_hook(lambda _, __, y: y * get_probe_scale(y)))
            hooks.enter_context(
                down.register_forward_pre_hook(lambda _, xs: xs[0] / get_probe_scale(xs[0]))
            )
        actual = tensor_leaves(short_call(model))
    is_unchanged = all(map(torch.equal, actual, expected))
    return pairs if is_unchanged else {}
