"""Quantization-aware training as a service.

`Client` and `AsyncClient` talk to a service. `qatforge.qat` is the library for your own training
loop. Each is imported on first use, so that the command line starts at once.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from qatforge.errors import InputError, QatforgeError
from qatforge.extras import needs

if TYPE_CHECKING:
    from qatforge.client import AsyncClient, Client
    from qatforge.report import Report
    from qatforge.spec import JobSpec

__all__ = ["AsyncClient", "Client", "InputError", "JobSpec", "QatforgeError", "Report"]

# onnxruntime would report the models that it runs to Microsoft. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {"AsyncClient": "client", "Client": "client", "JobSpec": "spec", "Report": "report"}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name == "qat":
            with needs("train", "qatforge.qat"):
                return import_module("qatforge.qat")
        if name not in _HOMES:
            raise AttributeError(f"module 'qatforge' has no attribute {name!r}")
        return getattr(import_module(f"qatforge.{_HOMES[name]}"), name)
