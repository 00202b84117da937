"""Picks the fastest strategy that fits a device's memory, or says what would make one fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from qatforge.errors import InputError
from qatforge.events import Event
from qatforge.qat.distributed import ranks
from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.distributed.engines import tensor_plan
from qatforge.qat.job import memory, peaks
from qatforge.qat.job.ceiling import lowered
from qatforge.qat.job.footprint import Footprint, measure
from qatforge.qat.job.peaks import Load
from qatforge.qat.job.state import Job
from qatforge.qat.models import Loaded
from qatforge.qat.modules import aliased
from qatforge.qat.tasks import Batch, Task
from qatforge.qat.tasks.causal_lm import CALIBRATION_WINDOWS, count_calibration_windows
from qatforge.qat.training.hidden import HiddenStates
from qatforge.qat.training.recipe import Recipe, parameter_groups, peak_rates
from qatforge.qat.training.strategy import PLAIN, Strategy
from qatforge.rendering.units import size
from qatforge.spec import JobSpec, Parallel

USUAL_RANK = 16
MOST_DEVICES = 1024


class NotWhole(InputError):
    """The start does not fit this GPU. It may, a block at a time, with the models on the host."""


def fit_job(job: Job, recipe: Recipe) -> tuple[Recipe, Strategy, Event]:
    """The recipe as far as it fits, its strategy, and what to tell the user of them."""
    task, device, count = job.task, job.judge.device, ranks.count()
    job = replace(job, spec=lowered(job.spec, job.work.folder, device))
    fit = partial(_fit, job, recipe, count, memory.room(device))
    calibration_count, strategy, peak = ranks.on_first(fit)
    told = f"Estimated memory: {size(peak)}{' on each device' if count > 1 else ''}."
    if how := strategy.describe(task.batch_size):
        told += f" Training uses {how}."
    if calibration_count < recipe.calibration_count:
        told += f" More memory would let PTQ calibrate on {recipe.calibration_count:,} examples."
    if count > 1 and not recipe.steps:
        told += " With no gradient steps only one device works: give --steps to train."
    if task.batch_size < strategy.data_ranks:
        told += f" A batch of {task.batch_size} leaves some devices idle: raise --batch-size."
    strategy = strategy if device == task.device else replace(strategy, device=device)
    event = Event(stage="plan", message=told, estimate_bytes=round(peak))
    return replace(recipe, calibration_count=calibration_count), strategy, event


def _fit(job: Job, recipe: Recipe, count: int, room: float) -> tuple[int, Strategy, float]:
    spec, task, device, sketch = job.spec, job.task, job.judge.device, job.prepared(aliased)
    if spec.parallel == "tensor" and not tensor_plan(sketch, count):
        raise InputError(
            f"This model has no blocks with linear layers that {count} devices can split. "
            "Choose --parallel ddp or fsdp."
        )
    if spec.recompute and not find_blocks(sketch):
        raise InputError(
            "This model has no repeated blocks to recompute, and in graph mode none has. "
            "Leave out --recompute and lower --micro-batch-size."
        )
    footprint, load = size_up(sketch, job.loaded, task, recipe)
    start_peak = peaks.start_peak
    peak = max(start_peak(footprint, load), peaks.shipping_peak(footprint, load))
    _require_room(peak, memory.room(task.device), task.device, footprint)
    if device != task.device:
        load, start_peak = load._replace(on_gpu=True), peaks.streamed_peak
        _require_room(peak := start_peak(footprint, load), room, device, footprint)
        sharded = "tensor" if spec.parallel == "tensor" else "fsdp"
        spec = spec.model_copy(update={"parallel": sharded})

    def estimate_ptq_peak(examples: int) -> float:
        times = examples / task.workload().calibration
        return start_peak(footprint, load._replace(calibration=times * load.calibration))

    # Other programs may share a host, so further examples claim half of it at most. Neither
    # the ranks nor the strategy count here, or they would change the codes.
    spare = room if load.on_gpu else max(peak, room * ranks.on_this_machine() / 2)
    examples, least = recipe.calibration_count, task.workload().calibration
    while examples > least and estimate_ptq_peak(examples) > spare:
        examples = max(least, examples - math.ceil(least / 4))
    peak = max(peak, estimate_ptq_peak(examples))
    if not recipe.steps:
        return examples, PLAIN, peak
    strategy = choose_strategy(spec, footprint, load, count, room)
    if strategy is None:
        raise InputError(refusal(spec, footprint, load, count, room))
    return examples, strategy, max(peak, peaks.training_peak(footprint, load, strategy))


def _require_room(need: float, room: float, device: torch.device, footprint: Footprint) -> None:
    if need > room:
        shorter = "a lower --max-length or " if footprint.tokens else ""
        error = NotWhole if device.type == "cuda" and footprint.blocks else InputError
        raise error(
            f"PTQ and the export need about {size(need)} on one {device.type} "
            f"device, which has room for {size(room)}. Run the job with {shorter}more memory."
        )


def size_up(
    sketch: nn.Module, loaded: Loaded, task: Task, recipe: Recipe
) -> tuple[Footprint, Load]:
    def loss(batch: Batch) -> torch.Tensor:
        hidden = HiddenStates(sketch, loaded.model, recipe.hidden_weight)
        return hidden.added_to(partial(task.loss, sketch, loaded.model, batch), batch.mask)

    on_gpu = task.device.type == "cuda"
    parameter_groups(sketch, peak_rates(sketch, recipe))
    if task.name == "causal-lm":  # its batches would have the model write text first
        example, workload = Batch(task.example_inputs), task.workload()
        tokens = _values_of_each(workload.typical)
        stretch = tokens / example.inputs["input_ids"].shape[1]
        footprint = replace(
            measure(sketch, loss, example, recipe.autocast, stretch),
            tokens=tokens,
            vocabulary=loaded.config.get_text_config().vocab_size,
        )
        return footprint, language_load(task.batch_size, on_gpu, workload.calibration, tokens)
    batches = task.calibration()
    example = max(batches, key=_values_of_each)
    values = sum(_values_of_each(batch) * batch.size for batch in batches)
    most = max(batch.size for batch in batches)
    load = Load(task.batch_size, values / _values_of_each(example), most, most, on_gpu)
    return measure(sketch, loss, example, recipe.autocast), load


def language_load(
    batch_size: int, on_gpu: bool, calibration: int = CALIBRATION_WINDOWS, length: int = 512
) -> Load:
    calibration_batch = count_calibration_windows(length, on_gpu)
    return Load(batch_size, calibration, calibration_batch, 4 if on_gpu else 1, on_gpu)


def _values_of_each(batch: Batch) -> int:
    return max(tensor[0].numel() for tensor in batch.inputs.values())


def choose_strategy(
    spec: JobSpec, footprint: Footprint, load: Load, count: int, room: float
) -> Strategy | None:
    candidates = strategies(spec, load.batch, count)
    return next((s for s in candidates if peaks.training_peak(footprint, load, s) <= room), None)


def strategies(spec: JobSpec, batch_size: int, count: int) -> Iterator[Strategy]:
    """All that the spec allows, the fastest first. Recomputation costs a third more arithmetic."""
    engines: list[Parallel | None] = ["ddp", "fsdp"] if count > 1 else [None]
    recomputes = [False, True] if spec.recompute is None else [spec.recompute]
    for recompute, parallel in product(recomputes, [spec.parallel] if spec.parallel else engines):
        strategy = Strategy(spec.optimizer, spec.lora_rank, count, parallel, None, recompute)
        rows = spec.micro_batch_size or strategy.share(batch_size)
        yield replace(strategy, micro_batch=rows)
        while rows > 1 and not spec.micro_batch_size:
            rows = -(-rows // 2)
            yield replace(strategy, micro_batch=rows)


def refusal(spec: JobSpec, footprint: Footprint, load: Load, count: int, room: float) -> str:
    def fits(count: int = count, **changes: object) -> bool:
        changed = spec.model_copy(update=changes)
        return choose_strategy(changed, footprint, load, count, room) is not None

    free: dict[str, Any] = {"micro_batch_size": None, "recompute": None, "parallel": None}
    pinned = [f"--{name.replace('_', '-')}" for name in free if getattr(spec, name) is not None]
    cures = []
    if pinned and fits(**free):
        cures.append(f"the job's own choice of {' and '.join(pinned)}")
    if (spec.lora_rank or USUAL_RANK + 1) > USUAL_RANK and fits(lora_rank=USUAL_RANK):
        cures.append(f"--lora-rank {USUAL_RANK}")
    if spec.optimizer in ("adamw", "lamb") and fits(optimizer="sgd"):
        cures.append("--optimizer sgd")
    more = range(count + 1, MOST_DEVICES + 1) if load.on_gpu else ()  # CPU ranks share their memory
    if enough := next((n for n in more if fits(n, **free)), None):
        cures.append(f"--devices {enough}")
    least = min(
        peaks.training_peak(footprint, load, s) for s in strategies(spec, load.batch, count)
    )
    return (
        f"Training needs about {size(least)} on each device, which has room for {size(room)}. "
        f"It would fit with {', or with '.join([*cures, '--steps 0, for PTQ alone'])}."
    )
