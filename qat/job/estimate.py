"""Rough times for the parts of a job, from one timed pass of the float model."""

import time
from dataclasses import dataclass

import torch
from torch import nn

from qatforge.qat.planning import Plan
from qatforge.qat.streaming import streamed
from qatforge.qat.tasks import Batch, Task
from qatforge.qat.training.loop import steps_between_judgements
from qatforge.qat.training.recipe import Recipe

# What each kind of work costs, in float forward passes over the same examples.
FIT, PROBE, WRITE, SCORE, STEP, BLOCK_STEP = 2.6, 2.9, 1.1, 1.2, 3.0, 2.0
TRIAL_SHARE = 4
"""A trial of widths sees one calibration batch in this many, so the job's own start is better."""
COMPARISON_STRIDE = 8
"""Without training, one validation batch in this many tells PTQ from round-to-nearest."""
# The GPU values of the next two are estimates: the GPTQ kernel has not been timed on one.
ROUNDING = {"cpu": 2.2e-7, "cuda": 3e-9}
"""Seconds for each weight, on one core or one GPU, whatever the number of examples."""
ROUNDING_A_LAYER = {"cpu": 0.02, "cuda": 0.03}
SHIPPING = 1e-7
"""Seconds for each parameter to freeze, write, read back and time."""
OPENING = {"onnx": 15.0}
"""Seconds that a target needs however small the model is."""


@torch.no_grad()
def time_an_example(teacher: nn.Module, task: Task, device: torch.device) -> float:
    predict, batch = task.predictor(teacher), task.workload().typical
    with streamed(teacher, device):
        predict(Batch(task.example_inputs)).sum().item()  # the first pass pays for lazy loading
        began = time.perf_counter()
        predict(batch).sum().item()
        return (time.perf_counter() - began) / batch.size


@dataclass(frozen=True)
class Times:
    """All in seconds."""

    example: float
    task: Task
    plan: Plan
    device: torch.device

    @property
    def rounding(self) -> float:
        kind = self.device.type
        sites = [site for site in self.plan.sites if site.weight and site.kind != "embedding"]
        cores = torch.get_num_threads() ** 0.5 if kind == "cpu" else 1
        weights = sum(site.parameters for site in sites)
        return float(ROUNDING[kind] * weights / cores + ROUNDING_A_LAYER[kind] * len(sites))

    @property
    def scoring(self) -> float:
        """One model, on the evaluation split."""
        return self.example * SCORE * self.task.workload().evaluation

    @property
    def judgement(self) -> float:
        return self.example * SCORE * self.task.workload().selection

    @property
    def step(self) -> float:
        writes = bool(self.task.workload().written)  # half of its examples, as a rule
        return self.example * (STEP + writes * WRITE / 2) * self.task.batch_size

    def ptq(self, count: int) -> float:
        """On `count` examples, with the scores of the float model, round-to-nearest and PTQ."""
        load = self.task.workload()
        from_user = self.task.train_size - self.task.generated_count
        written = max(load.written, count - from_user) if load.written else 0
        passes = FIT * count + PROBE * self.task.count_probed_examples(count) + WRITE * written
        comparison = self.judgement / COMPARISON_STRIDE
        return self.rounding + self.example * passes + 3 * (self.scoring + comparison)

    @property
    def trial(self) -> float:
        """Of one set of widths."""
        fitting = self.example * (FIT + PROBE) * self.task.workload().calibration / TRIAL_SHARE
        return self.rounding + fitting + self.judgement

    @property
    def shipping(self) -> float:
        parameters = sum(site.parameters for site in self.plan.sites)
        return OPENING.get(self.plan.target, 1.0) + SHIPPING * parameters + self.scoring

    def training(self, steps: int) -> float:
        judgements = -(-steps // steps_between_judgements(steps, self.task))
        return steps * self.step + judgements * self.judgement + bool(steps) * self.scoring

    def job(self, recipe: Recipe) -> float:
        blocks = recipe.blocks.steps * self.step * BLOCK_STEP / STEP if recipe.blocks else 0
        training = blocks + self.training(recipe.steps)
        return self.ptq(recipe.calibration_count) + training + self.shipping
