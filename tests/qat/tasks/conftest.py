import copy

import pytest
import torch

from qatforge.intake.models import admit_model
from qatforge.qat.models import load_model
from qatforge.qat.tasks import make_task
from qatforge.spec import JobSpec


@pytest.fixture
def task_for(tmp_path):
    """The task and the float model of a model's path, as a job makes them."""

    def make(model, data=None, eval=None, device="cpu", **options):
        spec = JobSpec(**options)
        loaded = load_model(admit_model(model, tmp_path / "scratch"), spec.task)
        loaded.model.to(device)
        return make_task(loaded, spec, data, eval, device, tmp_path / "scratch"), loaded.model

    return make


@pytest.fixture
def disturbed():
    """A copy of a model with noise on its weights."""

    def disturb(model, size=0.03):
        student, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
        for weight in student.parameters():
            weight.data += size * torch.randn(weight.shape, generator=generator).to(weight.device)
        return student

    return disturb


@pytest.fixture
def scores():
    """Of the float model and of another."""

    def score(task, model, student, batches=None):
        candidates = {"student": task.predictor(student)}
        found = task.compare(task.predictor(model), candidates, batches or task.evaluation)
        return found["float"], found["student"]

    return score
