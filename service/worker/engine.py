"""The engine, with all that a job would otherwise import as it goes: seconds, for each job."""

from importlib import import_module

from qatforge.qat.job import Inputs, run_job

__all__ = ["Inputs", "run_job"]

for name in (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.image_processing_auto",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "qatforge.qat.targets.onnx.files",
):
    import_module(name)
