"""Finds a model's weights, what kind of layer each belongs to, and how each is laid out."""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType

from torch import nn
from torch.nn.modules.conv import _ConvNd

from qatforge.schemes.targets import LayerKind

_METADATA = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "data"}


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: nn.Parameter
    kind: LayerKind | None
    output_axis: int | None = 0
    """None where there is no single one, as in a stack of experts."""
    input_axis: int | None = -1
    """The axis that groups run along. None for a convolution."""


def weights_of(module: nn.Module) -> list[Weight]:
    """The module's own parameters of two dimensions or more."""
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return [_describe(module, name, tensor) for name, tensor in own if tensor.ndim > 1]


def _describe(module: nn.Module, name: str, tensor: nn.Parameter) -> Weight:
    class_name = type(module).__name__
    if isinstance(module, nn.MultiheadAttention) and name.endswith("proj_weight"):
        return Weight(name, tensor, "attention")
    if tensor.ndim == 3 and "expert" in class_name.lower():
        return Weight(name, tensor, "experts", None, _expert_input_axis(module))
    if name != "weight":
        return Weight(name, tensor, None)
    if isinstance(module, nn.Linear):
        return Weight(name, tensor, "linear")
    if isinstance(module, nn.Embedding) and module.max_norm is None:
        return Weight(name, tensor, "embedding")
    if isinstance(module, _ConvNd):
        if module.transposed:
            return Weight(name, tensor, "transposed_conv", 1, None)
        depthwise = module.groups > 1 and module.groups == module.in_channels
        return Weight(name, tensor, "depthwise_conv" if depthwise else "conv", 0, None)
    if class_name == "Conv1D" and tensor.ndim == 2:
        return Weight(name, tensor, "transposed_linear", 1, 0)
    return Weight(name, tensor, None)


def _expert_input_axis(experts: nn.Module) -> int:
    """Experts are [experts, outputs, inputs], unless they say or show otherwise."""
    transposed = getattr(experts, "is_transposed", None)
    up, down = getattr(experts, "gate_up_proj", None), getattr(experts, "down_proj", None)
    if transposed is None and up is not None and down is not None:
        transposed = up.shape[2] == 2 * down.shape[1] and up.shape[1] != 2 * down.shape[2]
    return 1 if transposed else -1


def read_by_ancestors(model: nn.Module) -> set[nn.Module]:
    """Layers whose weight is read from outside, as in `F.linear(x, self.qkv.weight)`.

    Such a read goes around the layer's `forward`, so a swapped class would train in float.
    """
    found: set[nn.Module] = set()
    for module in model.modules():
        module_class: type = type(module)
        for path in _weight_reads(module_class):
            if not path:  # any layer below it may be the one
                found.update(layer for layer in module.modules() if layer is not module)
            layer: object = module
            for name in path:
                layer = getattr(layer, "_modules", {}).get(name)
            if path and isinstance(layer, nn.Module):
                found.add(layer)
    return found


@functools.lru_cache(maxsize=1024)
def _weight_reads(module_class: type) -> set[tuple[str, ...]]:
    """Each `a.b` of a `self.a.b.weight` in the class's methods, set-up code aside.

    An empty path stands for a read in `forward` whose owner is not named so, as in a loop.
    """
    paths: set[tuple[str, ...]] = set()
    for base in takewhile(lambda base: base is not nn.Module, module_class.__mro__):
        for name, member in vars(base).items():
            if not inspect.isfunction(member) or any(w in name for w in ("init", "reset", "tie")):
                continue
            for on_self, chain in _attribute_chains(inspect.unwrap(member).__code__):
                end = chain.index("weight") if "weight" in chain else None
                if end is None or _METADATA.intersection(chain[end + 1 : end + 2]):
                    continue
                if on_self and end:
                    paths.add(tuple(chain[:end]))
                elif not on_self and name == "forward":
                    paths.add(())
    return paths


def _attribute_chains(code: CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each run of attribute reads, and whether it starts from `self`."""
    on_self, chain = False, []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(value)
        elif instruction.opname != "EXTENDED_ARG":
            yield on_self, chain
            # From Python 3.13 on, one instruction may load two names.
            on_self, chain = "self" in (value[-1:] if isinstance(value, tuple) else [value]), []
        if isinstance(value, CodeType):
            yield from _attribute_chains(value)
