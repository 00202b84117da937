"""Tasks: how a kind of model is fed, trained and scored. Each is one file and one row here."""

import filecmp
from collections.abc import Callable
from pathlib import Path

import torch

from qatforge.events import Emit
from qatforge.qat.data.sources import Source
from qatforge.qat.models import Loaded
from qatforge.qat.tasks.base import Predict, Setup, Task
from qatforge.qat.tasks.batches import Batch
from qatforge.qat.tasks.causal_lm import CausalLM
from qatforge.qat.tasks.image_classification import ImageClassification
from qatforge.qat.tasks.measures import Score
from qatforge.qat.tasks.tensors import Tensors
from qatforge.qat.tasks.text_classification import TextClassification
from qatforge.qat.tasks.text_embedding import TextEmbedding
from qatforge.spec import JobSpec, TaskName

__all__ = ["Batch", "Predict", "Score", "Task", "make_task"]

TASKS: dict[TaskName, Callable[[Setup], Task]] = {
    "text-classification": TextClassification,
    "causal-lm": CausalLM,
    "image-classification": ImageClassification,
    "text-embedding": TextEmbedding,
    "tensors": Tensors,
}


def make_task(
    loaded: Loaded,
    spec: JobSpec,
    data: Path | None,
    eval: Path | None,
    device: torch.device | str,
    scratch: Path,
    *,
    keep: Path | None = None,
    emit: Emit | None = None,
    accelerator: torch.device | None = None,
    on_gpu: bool | None = None,
) -> Task:
    """Read and check the data. `keep`, by default `scratch`, gets the text that a model writes."""
    notes: list[str] = []
    if data and eval and _are_same(data, eval):
        notes.append("--eval is the same as --data, so part of it is held out for scoring.")
        eval = None
    training = scoring = None
    if data:
        training = Source.open(data, scratch / "data", notes, scored=eval is None, whole=False)
    if eval:
        scoring = Source.open(eval, scratch / "eval", notes, scored=True, whole=True)
    device, keep = torch.device(device), keep or scratch
    where = accelerator or device, device.type == "cuda" if on_gpu is None else on_gpu
    setup = Setup(loaded, spec, training, scoring, device, keep, notes, emit, *where)
    # A model that says nothing of its task leaves it to the data.
    gets_images = (
        training
        and not training.holds("arrays")
        and (training.holds("image") or training.holds("parquet"))
    )
    is_open = loaded.task == "tensors" and spec.task is None
    return TASKS["image-classification" if is_open and gets_images else loaded.task](setup)


def _are_same(first: Path, second: Path) -> bool:
    if not (first.exists() and second.exists()):
        return False
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
