"""The estimator: the most bytes that one device holds in each part of a job.

Weights are fp32. The factors count temporaries. docs/scale.md compares the sums with real peaks.
"""

from typing import NamedTuple

from qatforge.kernels.distillation import CHUNK_LOGITS
from qatforge.qat.job.footprint import Footprint
from qatforge.qat.ptq.hessian import count_hessian_bytes
from qatforge.qat.ptq.sensitivity import MAX_OUTPUT_HESSIAN_BYTES
from qatforge.qat.training.optimizers import STATES
from qatforge.qat.training.strategy import Strategy

FLOAT = 4
LIBRARIES, HEAP = 1.0e9, 1.2
"""On a CPU: what Python, torch and the runtimes hold, and what malloc keeps for a byte in use."""


class Load(NamedTuple):
    """How many examples a job handles at once, and where."""

    batch: int
    calibration: float
    """All that the start sees, in examples of the largest size."""
    calibration_batch: int
    scored_batch: int
    on_gpu: bool

    def resident(self, tensors: float) -> float:
        return tensors if self.on_gpu else LIBRARIES + HEAP * tensors


def whole_models(footprint: Footprint) -> float:
    """The teacher and the student."""
    return FLOAT * (footprint.float_parameters + footprint.parameters) + footprint.buffer_bytes


def start_peak(footprint: Footprint, load: Load) -> float:
    """The post-training start, which one device runs alone."""
    activations = sum(block.kept.per_example for block in footprint.blocks)
    return load.resident(whole_models(footprint) + _fitting(footprint, load, activations))


def streamed_peak(footprint: Footprint, load: Load) -> float:
    """The same on a GPU that holds two blocks of each model, while the host holds the rest."""
    largest = max((block.parameters for block in footprint.blocks), default=0)
    held = whole_models(footprint) * (1 - footprint.inside_blocks) + 4 * FLOAT * largest
    return held + _fitting(footprint, load, 0)


def _fitting(footprint: Footprint, load: Load, activations: float) -> float:
    plan = footprint.plan
    layers = (site for site in plan.sites if site.parameters and site.kind != "embedding")
    fitted = [site for site in layers if site.weight and site.weight.source == "learned"]
    if not fitted and all(not site.input or site.input.source == "current" for site in plan.sites):
        return _scoring(footprint, load)  # there is no scale to find
    steered = [site for site in fitted if site.weight and site.weight.format.bits < 8]
    moments = min(
        sum(count_hessian_bytes(site.shape[0]) for site in steered), MAX_OUTPUT_HESSIAN_BYTES
    )
    squares = (5 * (s.parameters // s.shape[0]) ** 2 + 8 * s.parameters for s in fitted)
    layer = FLOAT * max(squares, default=0)
    paused = 2 * load.calibration * footprint.widest  # each call, of each model
    # A CNN's largest activations and its largest weights lie at opposite ends.
    walk = max(1.3 * paused, layer) if plan.is_convolutional else 2.5 * paused + layer
    each = activations + footprint.rest.per_example + 2.5 * _logits(footprint)
    return max(moments + max(load.calibration_batch * each, walk), _scoring(footprint, load))


def training_peak(footprint: Footprint, load: Load, strategy: Strategy) -> float:
    if strategy.lora_rank:
        footprint = footprint.with_adapters(strategy.lora_rank)
    rows, blocks = strategy.rows(load.batch), footprint.blocks
    split = strategy.ranks if strategy.parallel == "tensor" else 1
    gradients = FLOAT * footprint.trained / (strategy.ranks if strategy.is_sharded else 1)
    copies = STATES[strategy.optimizer] + (not load.on_gpu)  # the host keeps the best so far
    held = _weights(footprint, strategy) + footprint.buffer_bytes / split + copies * gradients

    kept = [block.kept.fixed / split + rows * block.kept.per_example for block in blocks]
    if strategy.recompute and blocks:
        kept = [max(kept), *(rows * block.input for block in blocks)]
    matrices = (site.parameters for site in footprint.plan.sites if site.kind != "embedding")
    passing = 3 * rows * footprint.widest + 2 * FLOAT * max(matrices, default=0) / split
    turning = sum(kept) + footprint.rest.of(rows) + max(passing, _loss(footprint, load, rows))
    if strategy.passes(load.batch) > 1 or strategy.parallel == "ddp":
        step = gradients + turning
    else:  # gradients appear as activations go
        step = max(turning, gradients + max(kept, default=0) + passing)
    return load.resident(held + max(step, _scoring(footprint, load)))


def _weights(footprint: Footprint, strategy: Strategy) -> float:
    weights = FLOAT * (footprint.float_parameters + footprint.parameters)
    outside = weights * (1 - footprint.inside_blocks)
    if strategy.parallel == "tensor":
        return outside + (weights - outside) / strategy.ranks
    if strategy.parallel != "fsdp":
        return weights
    # Gathered: a block in use, its buffer and the next one's; and a gradient with its buffer.
    largest = max((block.parameters for block in footprint.blocks), default=0)
    in_flight = FLOAT * largest * (3 + 2 * footprint.trained / footprint.parameters)
    return weights / strategy.ranks + outside + in_flight


def shipping_peak(footprint: Footprint, load: Load) -> float:
    """Freezing, export and verification."""
    peak = whole_models(footprint) + footprint.parameters + _scoring(footprint, load)
    if footprint.plan.target == "onnx" and not load.on_gpu:  # the float model is exported too
        sessions = (
            6 * FLOAT * footprint.float_parameters + 14 * load.scored_batch * footprint.widest
        )
        return LIBRARIES + max(sessions, HEAP * peak)
    return load.resident(peak)


def _loss(footprint: Footprint, load: Load, rows: int) -> float:
    """A chunk of each model's logits, and both heads in the pass's precision."""
    chunk = CHUNK_LOGITS["cuda" if load.on_gpu else "cpu"]
    return 3 * 2 * min(rows * footprint.tokens * footprint.vocabulary, chunk) + _head(footprint)


def _scoring(footprint: Footprint, load: Load) -> float:
    logits = _logits(footprint)
    return load.scored_batch * (2 * logits + 4 * footprint.widest) + logits + _head(footprint)


def _logits(footprint: Footprint) -> int:
    return FLOAT * footprint.tokens * footprint.vocabulary


def _head(footprint: Footprint) -> int:
    tables = (site.parameters for site in footprint.plan.sites)
    return FLOAT * max(tables) if footprint.vocabulary else 0
