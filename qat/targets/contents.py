"""What an export is made from: a frozen model's tensors under flat names, and its companions.

A weight `w` stands as `w.codes` and `w.scale`, and a quantizer's scales stand under its path.
Float tensors keep their own names. Every target writes and reads back these names.
"""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from qatforge.kernels.codes import Quantized
from qatforge.qat.calls import Call
from qatforge.qat.frozen import FrozenActivation, FrozenWeight, frozen_activations, frozen_weights
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.planning import Plan, Site, plan_of
from qatforge.schemes import Method

WEIGHT_PARTS = ("codes", "scale", "zero_point", "global_scale")
ACTIVATION_PARTS = ("scale", "zero_point", "global_scale", "offset")
SCALE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Contents:
    model: nn.Module
    dtype: torch.dtype = torch.float32
    """The float type that the model was stored in."""
    tokenizer: Any = None
    example: Call | None = None

    @property
    def plan(self) -> Plan:
        return plan_of(self.model)

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {site.name: site for site in self.plan.sites}

    @cached_property
    def weights(self) -> dict[str, Quantized]:
        return frozen_weights(self.model)

    @cached_property
    def activations(self) -> dict[str, FrozenActivation]:
        return frozen_activations(self.model)

    @cached_property
    def float_state(self) -> dict[str, Tensor]:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        return {
            name: tensor
            for name, tensor in self.model.state_dict().items()
            if not isinstance(modules.get(name.rpartition(".")[0]), FrozenWeight | FrozenActivation)
        }

    @cached_property
    def aliases(self) -> dict[str, str]:
        """For each float tensor that is tied to an earlier one, that one's name."""
        first: dict[object, str] = {}
        owners = {
            name: first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)
            for name, tensor in self.float_state.items()
            if tensor.numel()
        }
        return {name: owner for name, owner in owners.items() if name != owner}

    @cached_property
    def floats(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.float_state.items() if name not in self.aliases}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Everything, each tensor once."""
        owners = (self.weights, WEIGHT_PARTS), (self.activations, ACTIVATION_PARTS)
        return self.floats | {
            f"{name}.{part}": tensor
            for named, parts in owners
            for (name, owner), part in itertools.product(named.items(), parts)
            if (tensor := getattr(owner, part)) is not None
        }


def activation_methods(plan: Plan) -> dict[str, Method]:
    """By the path that each quantizer has in the model."""
    return {
        f"{site.module}.{role}_quantizer".lstrip("."): method
        for site in plan.sites
        for role, method in (("input", site.input), ("output", site.output))
        if method is not None
    }


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype` where that loses nothing: a trained norm keeps its precision."""
    if not tensor.is_floating_point() or tensor.dtype.itemsize <= dtype.itemsize:
        return tensor
    narrow = tensor.to(dtype)
    return narrow if torch.equal(narrow.to(tensor.dtype), tensor) else tensor


def stored_scale(weight: Quantized) -> Tensor:
    """The scales in the type that they were trained on, which holds them exactly."""
    match weight.format.scale_type:
        case "e4m3":
            assert weight.global_scale is not None
            return (weight.scale * weight.global_scale).to(torch.float8_e4m3fn)
        case "pow2":
            return (weight.scale.view(torch.int32) >> 23).to(torch.uint8)
        case other:
            return weight.scale.to(SCALE_DTYPES.get(other, torch.float32))


def shell(model: nn.Module) -> nn.Module:
    """A copy whose modules may be changed, and whose tensors share the original's memory."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    memo |= {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, memo)


@torch.no_grad()
def first_output(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    """What every runtime returns first, from a model on any device."""
    device = device_of(model)
    output = model(**{name: x.to(device) for name, x in inputs.items()})
    return tensor_leaves(output)[0]


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers())).device
