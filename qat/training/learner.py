"""The student as it trains: with its adapters, spread over the ranks, and with its optimizer.

Before and after training a job holds one whole, plain model, and knows nothing of all this.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qatforge.qat.distributed import ranks
from qatforge.qat.distributed.blocks import recomputed
from qatforge.qat.distributed.shards import reshard
from qatforge.qat.lora import adapted_weights, add_lora, merge_lora
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.ranges import freeze_ranges, update_ranges
from qatforge.qat.tasks import Batch
from qatforge.qat.training.gradients import Backward, clip
from qatforge.qat.training.hidden import HiddenStates
from qatforge.qat.training.judge import Judge
from qatforge.qat.training.optimizers import DOWN_RATE, converted_rates, with_trust
from qatforge.qat.training.recipe import Recipe, parameter_groups
from qatforge.qat.training.spreading import Spread, spread
from qatforge.qat.training.step import Step
from qatforge.qat.training.strategy import Strategy

if TYPE_CHECKING:
    from qatforge.qat.job.work import Work


@contextmanager
def learning(
    student: nn.Module,
    judge: Judge,
    rates: dict[str, float],
    recipe: Recipe,
    strategy: Strategy,
    work: "Work",
) -> Iterator["Learner"]:
    """Goes on from the checkpoint. Afterwards the first rank's `student` is the one kept."""
    if strategy.lora_rank:
        rates = _with_adapters(student, rates, strategy.lora_rank, work.seed)
    rates = (work.done.get("training") or {}).get("rates", rates)
    parameter_groups(student, rates)  # the engines ask which parameters train
    with spread(student, judge, strategy) as models, ExitStack() as scope:
        if strategy.recompute:
            scope.enter_context(recomputed(models.student))
        learner = Learner(models, rates, recipe, strategy, work)
        yield learner
        models.student.load_state_dict(learner.best, strict=False)
        del learner.step, learner.best  # room for the whole model
    if ranks.index() == 0:
        merge_lora(student)
    student.eval()


class Learner:
    def __init__(
        self,
        models: Spread,
        rates: dict[str, float],
        recipe: Recipe,
        strategy: Strategy,
        work: "Work",
    ) -> None:
        self.models, self.student, self.task = models, models.student, models.judge.task
        self.work, self.device = work, strategy.device or self.task.device
        self.hidden = HiddenStates(self.student, models.judge.teacher, recipe.hidden_weight)
        saved = work.done.get("training") or {}
        if saved or ranks.together():
            work.restore(self.student)
        _settle(self.student, recipe)
        self.rates, self.trusted = rates, saved.get("trusted", [])
        if not saved and strategy.optimizer != "adamw":
            self._convert_rates(recipe, strategy)
        groups = with_trust(parameter_groups(self.student, self.rates), self.student, self.trusted)
        self.step = Step(models.root, self._loss, groups, recipe.autocast, strategy=strategy)
        self.best: dict[str, Tensor] = {}
        self.keep()
        if saved:
            self._resume()

    def __call__(self, index: int, rate: float) -> float:
        """Train on the batch of this index. Every rank gets the same loss."""
        return ranks.agreed(float(self.step(self.task.train_batch(index).to(self.device), rate)))

    def selection(self) -> list[float]:
        """What `Judge.selection` says of the student now, the same on every rank."""
        with torch.no_grad():
            judged = partial(self.models.judge.selection, self.student)
            parts: list[float] = self.models.objective(judged)
        reshard(self.models.objective)
        return ranks.agreed(parts)

    @torch.no_grad()
    def keep(self) -> None:
        """Remember, on the CPU, all that training can change. The last one kept is the result."""
        for name, tensor in self.student.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                self.best[name] = tensor.detach().to("cpu", copy=True)

    def save(self, **progress: Any) -> None:
        """A checkpoint. A job that resumes finds `progress` in `work.done["training"]`."""
        names: dict[Tensor, str] = {p: name for name, p in self.student.named_parameters()}
        tensors = {"best": self.best, "optimizer": self.step.state_dict(names)}
        training = progress | {"rates": self.rates, "trusted": self.trusted}
        self.work.save("train", self.student, tensors, training=training)

    def _resume(self) -> None:
        parameters, checkpoint = dict(self.student.named_parameters()), self.work.checkpoint
        assert checkpoint is not None
        checkpoint.fill("best", self.best)
        state = {}
        for key, (shape, dtype) in checkpoint.contents("optimizer").items():
            parameter = parameters.get(key.rpartition(".")[0])
            if parameter is not None and parameter.shape == shape:
                state[key] = torch.empty_like(parameter)  # sharded as it is now
            else:
                state[key] = torch.empty(shape, dtype=dtype)
        checkpoint.fill("optimizer", state)
        self.step.load_state_dict(state, {p: name for name, p in parameters.items()})

    def _loss(self, batch: Batch) -> Tensor:
        teacher = self.models.judge.teacher
        answers: Callable[[], Tensor] = partial(self.task.loss, self.student, teacher, batch)
        loss: Tensor = self.models.root(partial(self.hidden.added_to, answers, batch.mask))
        return loss

    def _convert_rates(self, recipe: Recipe, strategy: Strategy) -> None:
        name = strategy.optimizer
        if name in ("sgd", "lars"):
            update_ranges(self.student, skipped=True)
            dtype = None if recipe.autocast == torch.float16 else recipe.autocast  # no loss scale
            backward = Backward(self.models.root, self._loss, dtype, strategy)
            backward(self.task.train_batch(0).to(self.device))
            clip(list(self.student.parameters()))
        found = converted_rates(name, self.student, self.rates, recipe.lr)
        self.rates, self.trusted = ranks.agreed(found)
        self.student.zero_grad()


def _with_adapters(
    student: nn.Module, rates: dict[str, float], rank: int, seed: int
) -> dict[str, float]:
    """Each adapter takes over the rate of its weight."""
    add_lora(student.requires_grad_(), rank, seed=seed)
    left = {name: rate for name, rate in rates.items() if student.get_parameter(name).requires_grad}
    for adapter, weight in adapted_weights(student).items():
        if weight in rates:
            left |= {f"{adapter}.up": rates[weight], f"{adapter}.down": DOWN_RATE / rank**0.5}
    return left


def _settle(student: nn.Module, recipe: Recipe) -> None:
    """Quantizers train; the rest stays in eval mode, as the teacher is, with no dropout."""
    if not recipe.tracks_ranges:
        freeze_ranges(student)  # an average of extremes would undo the start's search
    for module in student.modules():
        # A range that no calibration call reached would start on some ranks only, which then hang.
        module.training = isinstance(module, Quantizer) and (module.started or ranks.count() == 1)
