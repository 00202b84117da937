"""Layers that train on quantized values. Each keeps its float class's parameters and names."""

import inspect
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatforge.kernels.integer_linear import fits_int8, integer_linear, pays
from qatforge.kernels.scales import times_base
from qatforge.qat.distributed.shards import local
from qatforge.qat.quantizer import Quantizer

# Far inside int32, and small enough that fp32 holds a bias's code exactly.
LARGEST_BIAS_CODE = 2**21


class Stub(nn.Module):
    """Marks a point in `forward` whose value is quantized, or whose range is recorded."""

    def __init__(self, *, observe_only: bool = False) -> None:
        super().__init__()
        self.observe_only = observe_only

    def forward(self, x: Tensor) -> Tensor:
        return x


class Equaliser(nn.Module):
    """Scales each channel of a layer's input. The weight's columns hold the inverse."""

    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(channels))
        self.frozen, self.active = False, True

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain.to(x.dtype) if self.active else x

    def freeze(self) -> None:
        """From now on a gain of ones costs nothing. In training, DDP may still replace it."""
        gain = local(self.gain)
        self.frozen, self.active = True, gain.is_meta or bool((gain != 1).any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.frozen:
            self.freeze()


class QuantizedLayer(nn.Module):
    """What the swapped layers share. A quantizer is ours, a user's own module, or None."""

    weight: Tensor
    bias: Tensor | None
    weight_quantizer: nn.Module
    input_quantizer: nn.Module | None
    output_quantizer: nn.Module | None
    equaliser: Equaliser | None
    integer_bias: bool
    upstream: nn.Module | None = None
    """The stub's quantizer that has quantized the input already, if one has."""

    def equalised(self, x: Tensor) -> Tensor:
        return x if self.equaliser is None else self.equaliser(x)

    def quantized_input(self, x: Tensor) -> Tensor:
        x = self.equalised(x)
        return x if self.input_quantizer is None else self.input_quantizer(x)

    def quantized_output(self, y: Tensor) -> Tensor:
        return y if self.output_quantizer is None else self.output_quantizer(y)

    def scale_floor(self) -> Tensor | None:
        """The least weight scales at which the bias still fits its integer."""
        if not self.integer_bias or self.bias is None or (scale := self.input_scale()) is None:
            return None
        return self.bias.detach().float().abs() / (scale.detach() * LARGEST_BIAS_CODE)

    def input_scale(self) -> Tensor | None:
        inputs = self.input_quantizer or self.upstream
        return inputs.scale if isinstance(inputs, Quantizer) and inputs.enabled else None

    def rounded_bias(self, weight_scale: Tensor | None) -> Tensor | None:
        """The bias on the grid of the runtime's int32 accumulator."""
        input_scale = self.input_scale()
        assert self.bias is not None and weight_scale is not None and input_scale is not None
        step = (input_scale * weight_scale.flatten()).detach()
        bias = self.bias.detach()
        rounded = (torch.round(bias.float() / step) * step).to(bias.dtype)
        return rounded + (self.bias - bias)

    def weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        """The values that the layer computes with."""
        quantizer = self.weight_quantizer
        if not isinstance(quantizer, Quantizer):
            return quantizer(self.weight), self.bias
        # Under autocast the kernel writes the low precision itself, which saves a pass.
        device = self.weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        floor = self.scale_floor() if quantizer.enabled else None
        if floor is None:
            return quantizer(self.weight, out_dtype=dtype), self.bias
        weight, operand = quantizer.operand(self.weight, floor)
        weight = quantizer.apply_operand(weight, operand, out_dtype=dtype)
        assert operand.scale is not None
        return weight, self.rounded_bias(times_base(operand.scale, operand.base))


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return self.quantized_output(self.product(input, self.bias))

    def product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        inputs, weights = self.input_quantizer, self.weight_quantizer
        if not (
            isinstance(inputs, Quantizer)
            and isinstance(weights, Quantizer)
            and inputs.is_plain
            and weights.is_plain
            and fits_int8(inputs.format, weights.format)
            and pays(input, self.weight)
        ):
            return F.linear(self.quantized_input(input), self.weight_and_bias()[0], bias)
        x, x_operand = inputs.operand(self.equalised(input))
        weight, weight_operand = weights.operand(self.weight)
        return integer_linear(x, weight, bias, x_operand, weight_operand)


class _QuantizedConv(QuantizedLayer):
    def forward(self, input: Tensor) -> Tensor:
        x = self.quantized_input(input)
        convolve: Any = self._conv_forward
        return self.quantized_output(convolve(x, *self.weight_and_bias()))


class QuantizedConv1d(_QuantizedConv, nn.Conv1d):
    pass


class QuantizedConv2d(_QuantizedConv, nn.Conv2d):
    pass


class QuantizedConv3d(_QuantizedConv, nn.Conv3d):
    pass


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        quantizer = self.weight_quantizer
        if not (
            isinstance(quantizer, Quantizer)
            and quantizer.is_plain
            and quantizer.preprocess is None
            and quantizer.adapter is None
            and quantizer.format.granularity != "tensor"
        ):
            return self.quantized_output(self._look_up(input, quantizer(self.weight)))
        # Each row has its own scales, so only the rows that are looked up are quantized.
        ids = input.reshape(-1)
        rows, operand = quantizer.operand(self._look_up(ids, self.weight))
        if operand.scale is not None:
            zero_point = None if operand.zero_point is None else operand.zero_point[ids]
            operand = replace(operand, scale=F.embedding(ids, operand.scale), zero_point=zero_point)
        if operand.base is not None:
            operand = replace(operand, base=operand.base[ids])
        rows = quantizer.apply_operand(rows, operand)
        return self.quantized_output(rows.reshape(*input.shape, self.embedding_dim))

    def _look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        sparse = self.sparse and table is self.weight
        return F.embedding(ids, table, self.padding_idx, None, 2.0, self.scale_grad_by_freq, sparse)


SWAPS: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Linear: QuantizedLinear,
    nn.Conv1d: QuantizedConv1d,
    nn.Conv2d: QuantizedConv2d,
    nn.Conv3d: QuantizedConv3d,
    nn.Embedding: QuantizedEmbedding,
}


def input_arguments(module: nn.Module) -> tuple[str, ...]:
    """The arguments that a module's input quantizer takes. What follows them may be masks."""
    count = 3 if isinstance(module, nn.MultiheadAttention) else 1
    return tuple(inspect.signature(module.forward).parameters)[:count]


def quantize_inputs(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook for a layer that keeps its own class."""
    positional, named = list(args), dict(kwargs)
    last = quantized = None
    for index, name in enumerate(module.quantized_arguments):
        x = positional[index] if index < len(args) else named.get(name)
        if isinstance(x, Tensor):
            # Self-attention passes one tensor three times, and knows itself by that.
            last, quantized = x, quantized if x is last else module.input_quantizer(x)
            if index < len(args):
                positional[index] = quantized
            else:
                named[name] = quantized
    return tuple(positional), named


def quantize_output(module: Any, _inputs: Any, output: Any) -> Any:
    """A forward hook for a layer that keeps its own class."""
    if isinstance(output, tuple):
        return (module.output_quantizer(output[0]), *output[1:])
    return module.output_quantizer(output)
