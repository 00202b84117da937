"""How long and how hard to train, by task and width, and which parameters take part."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qatforge.kernels.scales import find_range, scale_from_range
from qatforge.qat.apply import weight_parts
from qatforge.qat.planning import Plan, plan_of
from qatforge.qat.precision import low_precision
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.tasks import Task
from qatforge.schemes import Rule
from qatforge.spec import JobSpec

WARM_UP = 0.05
CODE_RATE = 0.003
MOST_BLOCK_STEPS = 128
MAX_TRAINED_BITS = 3.5
"""Above this typical bit width, gradient steps take nothing off the KL that PTQ leaves."""
CALIBRATION_MULTIPLE, CPU_CALIBRATION_MULTIPLE = 4, 1.5
"""Times the task's default examples, below 8 bits. Each doubling takes a tenth off the KL.

A CPU takes the smaller multiple where no steps follow, since PTQ is then the whole job.
"""


@dataclass(frozen=True)
class Recipe:
    steps: int
    stops_early: bool
    code_rate: float
    """The weights' learning rate, in steps of their own grid."""
    scale_rate: float
    """The scales' learning rate, as a share of each scale."""
    float_rate: float
    """The rate of biases and norms, as a share of their size."""
    lr: float | None
    """The user's own rate for weights, biases and norms, in place of those above."""
    tracks_ranges: bool
    autocast: torch.dtype | None
    hidden_weight: float = 5.0
    """Of the hidden states' error, beside the answers'."""
    calibration_count: int = 0
    """The examples that PTQ sees."""
    blocks: "Recipe | None" = None
    """How to train each block first, if at all."""
    batches: int = 0
    """Those that a block trains on, by turns."""
    deadline: float = math.inf
    """On the monotonic clock."""

    @property
    def trains(self) -> bool:
        return bool(self.steps or self.blocks)

    def rate_at(self, step: int) -> float:
        """The share of the peak rates at this step, counted from 0."""
        warm = min(1.0, (step + 1) / max(1.0, WARM_UP * self.steps))
        return warm * (1 - step / self.steps)


def choose_recipe(spec: JobSpec, plan: Plan, task: Task, device: torch.device) -> Recipe:
    bits = plan.least_bits
    choices: tuple[JobSpec | Rule, ...] = (spec, *spec.rules)
    named = any(choice.activation_method or choice.weight_method for choice in choices)
    named = named or spec.paddle or any(rule.activation or rule.weight for rule in spec.rules)
    # The start chose each code to cancel the others' errors. A short run that moves 1% of them
    # doubles the divergence, so they stay unless the user asks, or the start did not choose them.
    code_rate = CODE_RATE if named or spec.lora_rank else 0.0
    # With each bit the error halves, and so less of it can be trained away.
    typical = min(_typical_bits(plan), 8)
    steps, rate = 100 if typical < 2.5 else 60, 6e-3 / 2.5 ** (typical - 2)
    if plan.is_convolutional and bits < 8:
        # With BatchNorm folded, scales and biases must make up for what rounding shifts.
        steps, code_rate, rate = (600, 0.005, 3e-3) if bits >= 4 else (600, 0.01, 5e-3)
    elif typical > MAX_TRAINED_BITS and not (code_rate or spec.lr or spec.optimizer != "adamw"):
        steps = 0
    if task.on_gpu or device != task.device:
        steps *= 4
    return Recipe(
        calibration_count=choose_calibration_count(plan, task),
        steps=steps if spec.steps is None else spec.steps,
        stops_early=spec.steps is None,
        code_rate=code_rate,
        scale_rate=rate,
        float_rate=rate,
        lr=spec.lr,
        tracks_ranges=named,
        autocast=low_precision(plan, device),
    )


def choose_calibration_count(plan: Plan, task: Task) -> int:
    """Return the examples that PTQ takes if time and memory allow."""
    # At 8 bits the error is not from too few examples, and a CNN's images have many positions.
    multiple: float = 1
    if plan.least_bits < 8 and not plan.is_convolutional:
        is_quick = not task.on_gpu and _typical_bits(plan) > MAX_TRAINED_BITS
        multiple = CPU_CALIBRATION_MULTIPLE if is_quick else CALIBRATION_MULTIPLE
    return min(int(multiple * task.default_calibration_count), task.train_size)


def _typical_bits(plan: Plan) -> float:
    """The one width at which all layers would have the mean squared error that they have."""
    layers = [site for site in plan.sites if site.weight and site.kind != "embedding"]
    errors = [
        4.0 ** -min(method.format.bits for method in (site.weight, site.input) if method)
        for site in layers
    ]
    return -math.log(statistics.fmean(errors), 4) if errors else plan.least_bits


def by_blocks_alone(recipe: Recipe, task: Task) -> Recipe:
    """For a model that its one device can hold only a block of."""
    blocks = replace(
        recipe,
        steps=min(recipe.steps, MOST_BLOCK_STEPS),
        # Twice the start's examples, whose widest activations took about as much room.
        batches=max(2, 2 * task.workload().calibration // task.batch_size),
        autocast=None if recipe.autocast == torch.float16 else recipe.autocast,  # no loss scale
    )
    return replace(recipe, steps=0, blocks=blocks if recipe.steps else None)


@torch.no_grad()
def peak_rates(model: nn.Module, recipe: Recipe) -> dict[str, float]:
    """The rate of each parameter that trains. Tables and float layers' weights do not."""
    rates: dict[nn.Parameter, float] = {}
    fixed: set[nn.Parameter] = set()
    for site in plan_of(model).sites:
        if site.weight is None or site.tied_to:
            continue
        weight, quantizer = weight_parts(model, site)
        if site.kind == "embedding":
            fixed.update(quantizer.parameters())
            continue
        if not (recipe.lr or recipe.code_rate):
            continue
        format = site.weight.format
        steps = scale_from_range(*find_range(weight, format), format)[0].abs()
        # Folded BatchNorm can make one channel's step a thousand times another's.
        step = steps.median() if "conv" in (site.kind or "") else steps.mean()
        if format.grid == "e4m3":
            step *= 8  # this grid's spacing at a typical weight
        rates[weight] = recipe.lr or recipe.code_rate * float(step)
    for quantizer in model.modules():
        if isinstance(quantizer, Quantizer) and quantizer.learned and quantizer.gain not in fixed:
            size = float(quantizer.gain.abs().mean()) if quantizer.method.paddle else 1.0
            rates[quantizer.gain] = recipe.scale_rate * size
    for parameter in model.parameters():
        if parameter.ndim < 2 and parameter not in rates and parameter not in fixed:
            size = max(float(parameter.abs().mean()), 0.01)
            rates[parameter] = recipe.lr or recipe.float_rate * size
    return {name: rates[p] for name, p in model.named_parameters() if rates.get(p, 0) > 0}


def parameter_groups(model: nn.Module, rates: dict[str, float]) -> list[dict[str, Any]]:
    """Lets only these parameters train. Near rates share a group, as each group costs a launch."""
    groups: dict[int, list[tuple[nn.Parameter, float]]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in rates)
        if name in rates:
            groups[round(2 * math.log2(rates[name]))].append((parameter, rates[name]))
    return [
        {"params": [p for p, _ in members], "lr": sum(rate for _, rate in members) / len(members)}
        for members in groups.values()
    ]
