"""What the stages of one job share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from qatforge.qat import targets
from qatforge.qat.job.estimate import Times
from qatforge.qat.job.work import Work
from qatforge.qat.models import Loaded
from qatforge.qat.modules import aliased, copied
from qatforge.qat.planning import Config, Plan
from qatforge.qat.prepare import carry_out
from qatforge.qat.tasks import Task
from qatforge.qat.training.judge import Judge
from qatforge.spec import JobSpec


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    work: Work
    loaded: Loaded
    judge: Judge
    base: nn.Module
    """The float model in the form that trains: the loaded one, or its graph."""
    plan: Plan
    config: Config
    example_seconds: float
    """How long the float model takes over one example."""

    @property
    def task(self) -> Task:
        return self.judge.task

    @property
    def times(self) -> Times:
        return Times(self.example_seconds, self.task, self.plan, self.judge.device)

    def prepared(self, copy: Callable[[nn.Module], nn.Module] = copied) -> nn.Module:
        student = copy(self.base).requires_grad_()
        carry_out(student, self.plan, self.config)
        return student

    def reset(self, student: nn.Module) -> None:
        """Give it back the float weights, and forget its ranges."""
        student.load_state_dict(self.prepared(aliased).state_dict())

    def export(self, frozen: nn.Module, out: Path) -> None:
        targets.export(
            frozen,
            out,
            tokenizer=self.loaded.tokenizer,
            processor=self.loaded.processor,
            example_inputs=self.task.example_inputs,
            dtype=self.loaded.stored_dtype,
            source=self.loaded.path,
        )
