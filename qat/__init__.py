"""Quantization-aware training in your own process: `prepare`, train, `freeze`, `export`."""

from importlib import import_module
from typing import TYPE_CHECKING

from qatforge.qat.freeze import freeze
from qatforge.qat.layers import Stub
from qatforge.qat.lora import add_lora
from qatforge.qat.planning import Plan, Rule, plan_of
from qatforge.qat.prepare import prepare
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.ranges import freeze_ranges, update_ranges
from qatforge.schemes import Format, Method

_LAZY_MODULES = {
    "ColumnParallel": "distributed.tensor_parallel",
    "RowParallel": "distributed.tensor_parallel",
    "export": "targets",
    "load": "targets",
}

if TYPE_CHECKING:
    from qatforge.qat.distributed.tensor_parallel import ColumnParallel, RowParallel
    from qatforge.qat.targets import export, load
else:

    def __getattr__(name: str) -> object:
        """Import what planning does not need on first use. DTensor alone takes a second."""
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


__all__ = [
    "ColumnParallel",
    "Format",
    "Method",
    "Plan",
    "Quantizer",
    "RowParallel",
    "Rule",
    "Stub",
    "add_lora",
    "export",
    "freeze",
    "freeze_ranges",
    "load",
    "plan_of",
    "prepare",
    "update_ranges",
]
