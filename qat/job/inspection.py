"""The plan that a job would make, without its data, its training or, mostly, its weights."""

import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from qatforge.errors import InputError
from qatforge.intake.models import admit_model
from qatforge.qat.job.choices import plan_job, uses_graph_mode
from qatforge.qat.models import Loaded, load_model
from qatforge.qat.models.skeleton import load_skeleton
from qatforge.qat.models.weight_headers import has_tokenizer_files
from qatforge.qat.planning import Plan
from qatforge.spec import JobSpec


def inspect_model(spec: JobSpec, model: Path) -> Plan:
    """Return the plan of the job that `spec` describes for the model at the path `model`.

    A text model's weights are read only in graph mode, which has to run the model.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = admit_model(model, Path(temporary_directory))
        # A skeleton has neither the model's classes nor its modules without parameters.
        needs_classes = spec.graph or any(rule.type or rule.leaf for rule in spec.rules)
        if not needs_classes and (skeleton := load_skeleton(path, spec.task)):
            with suppress(InputError):  # A pattern may match one of those modules alone.
                return plan_job(skeleton, spec, None, [])[1]
        if not spec.graph and path.is_dir() and has_tokenizer_files(path):
            loaded = load_model(path, spec.task, read_weights=False)
            if not uses_graph_mode(loaded, spec):
                return plan_job(loaded, spec, None, [])[1]
        loaded = load_model(path, spec.task)
        return plan_job(loaded, spec, _create_example_inputs(loaded), [])[1]


def _create_example_inputs(loaded: Loaded) -> object:
    """Inputs that graph mode can follow, so that the plan is the one that a job would make."""
    if loaded.task == "image-classification" and loaded.processor is not None:
        # The tasks import transformers and pyarrow, which a skeleton's plan does without.
        from PIL import Image

        from qatforge.qat.tasks.image_classification import by_processor

        pixels = by_processor(loaded)(Image.new("RGB", (224, 224)), "")
        return {"pixel_values": torch.stack([pixels, pixels])}
    if loaded.tokenizer is not None:
        return dict(loaded.tokenizer(["An example."] * 2, return_tensors="pt"))
    return loaded.example_inputs
