"""A whole job, from local files to a verified checkpoint. It knows nothing of the service."""

from importlib import import_module
from typing import TYPE_CHECKING

from qatforge.qat.job.inspection import inspect_model

if TYPE_CHECKING:
    from qatforge.qat.job.run import Inputs, run_job
else:

    def __getattr__(name: str) -> object:
        """Import the stages on first use, since `inspect_model` needs none of them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.run"), name)


__all__ = ["Inputs", "inspect_model", "run_job"]
