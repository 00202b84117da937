"""The modules of a frozen model, which holds codes and fixed scales, and how to read them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatforge.kernels.codes import Quantized, dequantize
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.integer_linear import Operand, fits_int8, frozen_linear
from qatforge.qat.exact import ExactModule
from qatforge.qat.layers import QuantizedLayer
from qatforge.qat.planning import Site, plan_of
from qatforge.schemes import Format


class FrozenWeight(ExactModule):
    """A weight's codes and scales. Calling it gives their values."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None

    def __init__(self, weight: Quantized, dtype: torch.dtype) -> None:
        super().__init__()
        self.format, self.dtype = weight.format, dtype
        for name in ("codes", "scale", "zero_point", "global_scale"):
            self.register_buffer(name, getattr(weight, name))

    @property
    def quantized(self) -> Quantized:
        return Quantized(self.codes, self.scale, self.zero_point, self.global_scale, self.format)

    def forward(self, _placeholder: Tensor | None = None) -> Tensor:
        return dequantize(self.quantized, self.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        """The values of these rows alone."""
        scale, zero_point = (
            part if part is None or part.ndim == 0 else part[ids]
            for part in (self.scale, self.zero_point)
        )
        assert scale is not None
        rows = Quantized(self.codes[ids], scale, zero_point, self.global_scale, self.format)
        return dequantize(rows, self.dtype)

    def _follow(
        self, convert: Callable[[Tensor], Tensor], keeping_dtype: Callable[[Tensor], Tensor]
    ) -> None:
        self.dtype = convert(torch.empty(0, dtype=self.dtype)).dtype

    def extra_repr(self) -> str:
        return str(self.format)


class FrozenActivation(ExactModule):
    """Quantizes with a fixed scale or, given none, with each tensor's own."""

    scale: Tensor | None
    zero_point: Tensor | None
    global_scale: Tensor | None
    offset: Tensor | None

    def __init__(
        self,
        format: Format,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
        global_scale: Tensor | None = None,
        offset: Tensor | None = None,
        *,
        observe_only: bool = False,
        preprocess: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.format, self.observe_only, self.preprocess = format, observe_only, preprocess
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)
        self.register_buffer("global_scale", global_scale)
        self.register_buffer("offset", offset)

    @property
    def is_plain(self) -> bool:
        return not self.observe_only and self.preprocess is None and self.offset is None

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.preprocess is None else self.preprocess(x)
        if self.observe_only or not x.is_floating_point():
            return x
        scales = self.scale, self.zero_point
        return fake_quantize(
            x, self.format, *scales, global_scale=self.global_scale, offset=self.offset
        )

    def extra_repr(self) -> str:
        return "range recorded" if self.observe_only else str(self.format)


class FrozenLayer(QuantizedLayer):
    """A swapped layer whose `weight_quantizer` holds the weight itself."""

    weight_quantizer: FrozenWeight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.weight_quantizer.forward()

    def weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


class FrozenLinear(FrozenLayer, nn.Linear):  # type: ignore[misc, override]
    def forward(self, input: Tensor) -> Tensor:
        inputs, weight = self.input_quantizer, self.weight_quantizer
        if (
            isinstance(inputs, FrozenActivation)
            and inputs.is_plain
            and fits_int8(inputs.format, weight.format)
        ):
            operand = Operand(inputs.format, inputs.scale, inputs.zero_point)
            y = frozen_linear(self.equalised(input), operand, weight.quantized, self.bias)
            return self.quantized_output(y)
        return self.quantized_output(F.linear(self.quantized_input(input), self.weight, self.bias))


class FrozenConv(FrozenLayer):
    def forward(self, input: Tensor) -> Tensor:
        convolve: Any = self._conv_forward
        return self.quantized_output(convolve(self.quantized_input(input), self.weight, self.bias))


class FrozenConv1d(FrozenConv, nn.Conv1d):  # type: ignore[override]
    pass


class FrozenConv2d(FrozenConv, nn.Conv2d):  # type: ignore[override]
    pass


class FrozenConv3d(FrozenConv, nn.Conv3d):  # type: ignore[override]
    pass


class FrozenEmbedding(FrozenLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        rows = self.weight_quantizer.rows(input.reshape(-1))
        return self.quantized_output(rows.reshape(*input.shape, self.embedding_dim))


FROZEN: dict[type[nn.Module], type[FrozenLayer]] = {
    nn.Linear: FrozenLinear,
    nn.Conv1d: FrozenConv1d,
    nn.Conv2d: FrozenConv2d,
    nn.Conv3d: FrozenConv3d,
    nn.Embedding: FrozenEmbedding,
}


@contextmanager
def cache_dequantized_weights(model: nn.Module) -> Iterator[None]:
    """Inside, each weight is dequantized on its first use only, as generation needs.

    The cache takes as much memory as the float weights. The model must not be moved or cast.
    """
    weights = [module for module in model.modules() if isinstance(module, FrozenWeight)]
    for weight in weights:
        vars(weight)["forward"] = cache(weight.forward)
    try:
        yield
    finally:
        for weight in weights:
            del vars(weight)["forward"]


def frozen_weight(model: nn.Module, site: Site) -> FrozenWeight | None:
    """None where the site is float, or was quantized by a user's own module."""
    module: Any = model.get_submodule(site.module)
    if isinstance(module, FrozenLayer):
        return module.weight_quantizer
    steps = getattr(module, "parametrizations", {})
    step = steps[site.parameter][-1] if site.parameter in steps else None
    step = getattr(step, "quantizer", step)
    return step if isinstance(step, FrozenWeight) else None


def frozen_weights(model: nn.Module) -> dict[str, Quantized]:
    """By the float model's parameter names. A tied weight stands once, under its first name."""
    found = {s.name: frozen_weight(model, s) for s in plan_of(model).sites if not s.tied_to}
    return {name: weight.quantized for name, weight in found.items() if weight is not None}


def frozen_activations(model: nn.Module) -> dict[str, FrozenActivation]:
    """By module path, such as `fc1.input_quantizer`. Recorded ranges are among them."""
    return {n: m for n, m in model.named_modules() if isinstance(m, FrozenActivation)}
