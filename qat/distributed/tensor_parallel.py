"""Column- and row-parallel linear layers, as styles for `parallelize_module`.

torch's own styles take every tensor below a layer for its weight or its bias, and a quantizer's are
neither. Here a weight is a DTensor, its scales are split as its blocks are, and the layer computes
on the local parts, so the kernels see plain tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from qatforge.errors import InputError
from qatforge.qat.layers import QuantizedLinear
from qatforge.qat.quantizer import Quantizer

OUTPUTS, INPUTS = 0, 1  # the axes of a weight
Move = Callable[[Tensor, Any], Tensor]


class ColumnParallel(ParallelStyle):
    """Each rank takes the whole input and gives its share of the outputs, or with `gather` all."""

    def __init__(self, *, gather: bool = False) -> None:
        self.gather = gather

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return _split(module, device_mesh, OUTPUTS, self.gather)


class RowParallel(ParallelStyle):
    """Each rank takes its share of the inputs, or with `split` all, and gives the whole output."""

    def __init__(self, *, split: bool = False) -> None:
        self.split = split

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return _split(module, device_mesh, INPUTS, self.split)


def objection(layer: Any, axis: int, ranks: int) -> str | None:
    """Why this layer cannot be split along this axis of its weight."""
    if type(layer) not in (nn.Linear, QuantizedLinear):
        return "only a plain linear layer can be, with its weight read by nothing else"
    size = layer.weight.shape[axis]
    if size % ranks:
        return f"{ranks} does not divide its {size} {'inputs' if axis else 'outputs'}"
    if type(layer) is nn.Linear:
        return None
    if "weight_quantizer" not in layer._modules:
        return "its weight is tied to another layer's"
    for quantizer in filter(None, (layer.weight_quantizer, layer.input_quantizer)):
        if not isinstance(quantizer, Quantizer) or quantizer.preprocess is not None:
            return "a quantizer or preprocess of your own would see only a part of its tensor"
        group = quantizer.format.group_size or 1
        if quantizer.format.axis % 2 == axis and size // ranks % group:
            return f"groups of {group} do not divide a rank's {size // ranks} values"
    return None


def _split(layer: Any, mesh: DeviceMesh, axis: int, whole_ends: bool) -> nn.Module:
    if reason := objection(layer, axis, mesh.size()):
        raise InputError(f"A {type(layer).__name__} cannot be split, as {reason}. Leave it whole.")
    quantizer = getattr(layer, "weight_quantizer", None)
    adapter = quantizer and quantizer.adapter
    parts = [(layer, "weight", axis), (adapter, "down" if axis else "up", axis)]
    parts.append((getattr(layer, "equaliser", None), "gain", 0) if axis else (layer, "bias", 0))
    if quantizer and quantizer.learned and not quantizer.spans(axis):
        parts += [(quantizer, name, axis) for name in ("gain", "base", "learned_zero_point")]
    for owner, name, along in parts:
        if (tensor := getattr(owner, name, None)) is not None:
            setattr(owner, name, _sharded(tensor, mesh, along))
    layer.forward = _SplitForward(layer.to(mesh.device_type), mesh.get_group(), axis, whole_ends)
    result: nn.Module = layer
    return result


def _sharded(tensor: Tensor, mesh: DeviceMesh, axis: int) -> Tensor:
    """Each rank cuts its part from its own tensor, so all must hold the same model."""
    part = tensor.detach().chunk(mesh.size(), axis)[mesh.get_local_rank()]
    part = part.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    spread = DTensor.from_local(part, mesh, [Shard(axis)])
    return (
        nn.Parameter(spread, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else spread
    )


class _SplitForward:
    def __init__(self, layer: Any, group: Any, axis: int, whole_ends: bool) -> None:
        self.layer, self.group, self.axis, self.whole_ends = layer, group, axis, whole_ends

    def __call__(self, input: Tensor) -> Tensor:
        layer, group, quantized = self.layer, self.group, isinstance(self.layer, QuantizedLinear)
        if self.axis == OUTPUTS:
            input = with_summed_gradient(input, group)
        elif self.whole_ends:
            input = _Across.apply(input, group, _own_share, _joined)
        with self._on_local_parts():
            bias = layer.bias if self.axis == OUTPUTS else None
            y = layer.product(input, bias) if quantized else F.linear(input, layer.weight, bias)
        if self.axis == INPUTS:
            y = _Across.apply(y, group, _summed, _same)
            y = y if layer.bias is None else y + layer.bias.to(y.dtype)
        elif self.whole_ends:
            y = _Across.apply(y, group, _joined, _own_share)
        result: Tensor = layer.quantized_output(y) if quantized else y
        return result

    @contextmanager
    def _on_local_parts(self) -> Iterator[None]:
        """A parameter that all ranks hold meets only a part of the work here, on each of them."""
        with ExitStack() as scope:
            for module in self.layer.modules():
                for held in (module._parameters, module._buffers):
                    scope.callback(held.update, dict(held))
                    held.update({name: self._local(tensor) for name, tensor in held.items()})
                if isinstance(module, Quantizer) and (module.of_weight or self.axis == INPUTS):
                    scope.callback(setattr, module, "split", None)
                    module.split = self.group, self.axis
            yield

    def _local(self, tensor: Tensor | None) -> Tensor | None:
        if isinstance(tensor, DTensor):
            return tensor.to_local()
        trains = tensor is not None and tensor.requires_grad
        return with_summed_gradient(tensor, self.group) if trains else tensor  # type: ignore[arg-type]


def with_summed_gradient(x: Tensor, group: Any) -> Tensor:
    result: Tensor = _Across.apply(x, group, _same, _summed)
    return result


class _Across(torch.autograd.Function):
    """Moves a tensor between ranks one way, and its gradient another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forth: Move, back: Move) -> Tensor:
        ctx.back, ctx.group = back, group
        return forth(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.group), None, None, None


def _same(x: Tensor, group: Any) -> Tensor:
    return x.detach()  # not a view, as a first batch may yet write to a scale


def _summed(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _own_share(x: Tensor, group: Any) -> Tensor:
    return x.chunk(group.size(), -1)[dist.get_rank(group)].contiguous()


def _joined(x: Tensor, group: Any) -> Tensor:
    shares = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(shares, x.contiguous(), group)
    return torch.cat(shares, -1)
