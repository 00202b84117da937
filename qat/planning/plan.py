"""The plan: which tensor gets which quantizer, and why a layer stays float."""

import math
from dataclasses import dataclass

from torch import nn

from qatforge.errors import InputError
from qatforge.qat.modules import unwrapped
from qatforge.report import Layer
from qatforge.schemes import Method
from qatforge.schemes.targets import LayerKind


@dataclass(frozen=True)
class Site:
    """One weight of a module, or a module with no weight whose input is quantized."""

    module: str
    kind: LayerKind | None
    """None for a parameter that no known layer owns."""
    parameter: str | None = None
    shape: tuple[int, ...] = ()
    weight: Method | None = None
    input: Method | None = None
    output: Method | None = None
    input_from: str | None = None
    """The stub that has quantized this layer's input already."""
    swapped: bool = False
    """The module takes a quantized class. Otherwise its weight is parametrized."""
    integer_bias: bool = False
    equalised: bool = False
    """The start may scale the input's channels, and the weight's columns by the inverse."""
    tied_to: str | None = None
    """The earlier site that holds this same weight, and its quantizer."""
    custom: bool = False
    """A user's own module takes part, so the plan alone cannot rebuild this site."""
    note: str | None = None

    @property
    def name(self) -> str:
        """The parameter's name in the float model, or the module's where there is none."""
        return ".".join(filter(None, (self.module, self.parameter)))

    @property
    def parameters(self) -> int:
        return math.prod(self.shape) if self.parameter and not self.tied_to else 0

    def stored_bytes(self, float_size: int) -> int:
        if self.weight is None or not self.parameters:
            return self.parameters * float_size
        format = self.weight.format
        scales = {
            "tensor": 1,
            "channel": self.shape[format.axis],
            "token": self.parameters // self.shape[-1],
            "group": self.parameters // (format.group_size or 1),
        }[format.granularity]
        codes = self.parameters + (scales if format.zero_point else 0)
        return math.ceil(codes * format.bits / 8) + scales * format.scale_bytes


@dataclass(frozen=True)
class Plan:
    scheme: str
    target: str
    sites: tuple[Site, ...]
    small_parameters: int
    """Biases, norms and other parameters of one dimension, which stay float."""
    float_size: int
    """Bytes for each float in the model as it was stored."""
    shared_global_scales: tuple[tuple[str, ...], ...] = ()

    def layers(self) -> list[Layer]:
        """The plan as a table that accounts for every parameter."""
        rest = Site("", None, "biases and norms", (self.small_parameters,), note="small")
        return [
            Layer(
                name=site.name.removesuffix(".weight"),
                kind=site.kind or "other",
                parameters=site.parameters,
                float_bytes=site.parameters * self.float_size,
                bytes=site.stored_bytes(self.float_size),
                weight=site.weight and str(site.weight),
                activation=str(site.input) if site.input else site.input_from,
                note=f"tied to {site.tied_to}" if site.tied_to and not site.note else site.note,
            )
            for site in (*self.sites, rest)
        ]

    @property
    def quantized_share(self) -> float:
        """The share of all parameters that is quantized."""
        total = sum(site.parameters for site in self.sites) + self.small_parameters
        return sum(site.parameters for site in self.sites if site.weight) / max(total, 1)

    @property
    def least_bits(self) -> int:
        methods = (method for site in self.sites for method in (site.weight, site.input))
        return min((m.format.bits for m in methods if m and not m.observe_only), default=16)

    @property
    def is_convolutional(self) -> bool:
        kinds = [site.kind for site in self.sites if site.weight and site.kind]
        return 2 * sum("conv" in kind for kind in kinds) > len(kinds)

    def __str__(self) -> str:
        rows = [
            (row.name, row.weight or "float", row.activation or "float", row.note or "")
            for row in self.layers()
        ]
        rows.insert(0, ("layer", "weight", "input", "note"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plan_of(model: nn.Module) -> Plan:
    """The plan that a prepared or frozen model carries."""
    plan = vars(unwrapped(model)).get("quantization_plan")
    if not isinstance(plan, Plan):
        raise InputError("This model has no quantizers. Use the one that qat.prepare returns.")
    return plan
