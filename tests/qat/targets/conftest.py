import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch

from qatforge import qat
from qatforge.qat import targets
from qatforge.qat.models import load_model
from qatforge.qat.targets import registry
from qatforge.qat.tasks import make_task
from qatforge.spec import JobSpec


@dataclass
class Shipped:
    out: Path
    frozen: torch.nn.Module
    loaded: object
    task: object

    def verify(self):
        return targets.verify(self.out, self.frozen, self.loaded, self.task, self.out.parent)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(registry, "TIMING_SECONDS", 0)


@pytest.fixture
def llama_cpp(need):
    need(shutil.which("llama-results"), "llama-results is not on the PATH")


@pytest.fixture
def valgrind(need):
    need(shutil.which("valgrind"), "valgrind is not on the PATH")


@pytest.fixture(scope="session")
def ship(tmp_path_factory):
    """Takes a tiny model through one training step, freezing and export, as a job does."""

    made = {}

    def load(build, settings):
        root = tmp_path_factory.mktemp("float")
        loaded = load_model(build(root / "model", **settings))
        data = {
            "causal-lm": lambda: tiny.text(root / "data.txt", 8),
            "text-classification": lambda: tiny.reviews(root / "data.csv", 48),
            "image-classification": lambda: tiny.images(root / "data"),
            "tensors": lambda: tiny.arrays(root / "data.npz"),
        }[loaded.task]()
        return loaded, make_task(loaded, JobSpec(), data, None, "cpu", root)

    def ship(build, scheme, target, *, settings=None, **options):
        root, key = tmp_path_factory.mktemp("shipped"), (build, str(settings))
        if key not in made:
            made[key] = load(build, settings or {})
        loaded, task = made[key]
        inputs = task.evaluation[0].inputs
        model = qat.prepare(loaded.model, scheme, target=target, example_inputs=inputs, **options)
        optimizer = torch.optim.SGD(model.train().parameters(), 1e-3)
        task.loss(model, loaded.model, task.evaluation[0]).backward()
        optimizer.step()
        frozen = qat.freeze(model)
        targets.export(
            frozen,
            root / "out",
            tokenizer=loaded.tokenizer,
            processor=loaded.processor,
            dtype=loaded.stored_dtype,
            source=loaded.path,
        )
        return Shipped(root / "out", frozen, loaded, task)

    return ship
