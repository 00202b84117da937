"""How far a model's outputs are from the float model's: as a loss, and as a score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qatforge.qat.tasks.batches import Batch

TINY = 1e-30
IGNORE_INDEX = -100
MIN_LOG = torch.finfo(torch.float32).min
CPU_CHUNK_ELEMENTS = 2**18
"""Logits that are scored at once: few enough that their temporaries stay in a CPU's cache."""
GPU_CHUNK_ELEMENTS = 2**25


@dataclass(frozen=True)
class Score:
    value: float
    """In the task's metric. Accuracy and agreement are shares, from 0 to 1."""
    kl: float
    """Mean KL(float || this) in nats; where outputs are no distribution, relative squared error."""
    changed: float | None
    """The share of answers that are not the float model's."""
    worst: float | None
    """The `kl` of a language model's worst window."""
    examples: int
    tokens: int | None = None
    """Those that a language model's perplexity is over."""


class Tally(NamedTuple):
    """Sums over one batch. `value` is divided by `scored` in the end, and `kl` by `weight`."""

    value: float
    scored: float
    kl: float
    weight: float
    changed: float = 0.0
    examples: int = 0
    worst: float = 0.0


def _ratio(error: float, weight: float) -> float:
    """A model that gives NaN must lose every comparison."""
    return math.inf if math.isnan(error) else max(error, 0.0) / max(weight, TINY)


def total(tallies: Sequence[Tally]) -> Tally:
    *sums, examples, worsts = zip(*tallies, strict=True)
    value, scored, kl, weight, changed = map(sum, sums)
    return Tally(value, scored, kl, weight, changed, sum(examples), max(worsts))


def divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(reference || logits) over the last axis."""
    log_q, log_p = logits.float().log_softmax(-1), reference.float().log_softmax(-1)
    p = log_p.exp()
    # A class that both rule out would give inf - inf.
    kl: Tensor = torch.linalg.vecdot(p, (log_p - log_q).masked_fill(p == 0, 0.0))
    return kl


def _find_argmax(logits: Tensor) -> Tensor:
    """Over the last axis. On a CPU numpy's argmax is vectorized, and torch's is not."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


class Measure(ABC):
    metric: str

    @abstractmethod
    def loss(self, outputs: Sequence[Tensor], references: Sequence[Tensor], batch: Batch) -> Tensor:
        """Over all of the model's float outputs."""

    @abstractmethod
    def tally(self, output: Tensor, reference: Tensor, batch: Batch) -> Tally:
        """Over its first output."""

    def score(self, sums: Tally) -> Score:
        kl = _ratio(sums.kl, sums.weight)
        return Score(sums.value / sums.scored, kl, sums.changed / sums.weight, None, sums.examples)


class ClassMeasure(Measure):
    """One distribution over classes for each example."""

    def __init__(self, labelled: bool, *, probabilities: bool = False) -> None:
        self.metric = "accuracy" if labelled else "agreement"
        self._probabilities = probabilities

    @classmethod
    def for_output(cls, output: Tensor, labelled: bool) -> Self:
        """For a model that may end in a softmax of its own, as an output of it shows."""
        sums_to_one = bool(((output.sum(-1) - 1).abs() < 1e-3).all())
        return cls(labelled, probabilities=sums_to_one and bool((output >= 0).all()))

    def _divergence(self, output: Tensor, reference: Tensor) -> Tensor:
        if self._probabilities:
            output, reference = (it.float().clamp(min=1e-9).log() for it in (output, reference))
        return divergence(output, reference)

    def loss(self, outputs: Sequence[Tensor], references: Sequence[Tensor], batch: Batch) -> Tensor:
        return self._divergence(outputs[0], references[0]).mean()

    def tally(self, output: Tensor, reference: Tensor, batch: Batch) -> Tally:
        answers, expected, count = output.argmax(-1), reference.argmax(-1), len(output)
        truth = expected if batch.labels is None else batch.labels
        kl = float(self._divergence(output, reference).sum())
        right, changed = int((answers == truth).sum()), int((answers != expected).sum())
        return Tally(right, count, kl, count, changed, count)


class TokenMeasure(Measure):
    """One distribution over the next token at each place of a window."""

    metric = "perplexity"

    def loss(self, outputs: Sequence[Tensor], references: Sequence[Tensor], batch: Batch) -> Tensor:
        return divergence(outputs[0], references[0]).mean()

    def tally(self, output: Tensor, reference: Tensor, batch: Batch) -> Tally:
        windows = zip(output, reference, batch.inputs["input_ids"], strict=True)
        return total([self._tally_window(*window) for window in windows])

    def _tally_window(self, logits: Tensor, reference: Tensor, ids: Tensor) -> Tally:
        is_reference = logits.data_ptr() == reference.data_ptr()
        targets = F.pad(ids[1:], (0, 1), value=IGNORE_INDEX).to(logits.device)
        chunk_elements = CPU_CHUNK_ELEMENTS if logits.is_cpu else GPU_CHUNK_ELEMENTS
        row_count = max(1, chunk_elements // logits.shape[-1])
        sums = logits.new_zeros(3, dtype=torch.float64)  # read once, as each read waits for a GPU
        chunks = (tensor.split(row_count) for tensor in (logits, reference, targets))
        for chunk, reference_chunk, target_chunk in zip(*chunks, strict=True):
            log_q = chunk.float().log_softmax(-1)
            sums[0] += F.nll_loss(log_q, target_chunk, ignore_index=IGNORE_INDEX, reduction="sum")
            if not is_reference:
                log_p = reference_chunk.float().log_softmax(-1)
                # Clamping avoids inf - inf where both models rule a token out, and keeps NaN.
                log_ratio = log_p.clamp_(min=MIN_LOG).sub(log_q.clamp_(min=MIN_LOG))
                sums[1] += torch.linalg.vecdot(log_p.exp_(), log_ratio).sum()
                sums[2] += (_find_argmax(chunk) != _find_argmax(reference_chunk)).sum()
        nll, kl, changed = sums.tolist()
        return Tally(nll, len(ids) - 1, kl, len(ids), changed, 1, _ratio(kl, len(ids)))

    def score(self, sums: Tally) -> Score:
        plain = super().score(sums)
        perplexity = math.exp(plain.value) if plain.value < 700 else math.inf
        return replace(plain, value=perplexity, worst=sums.worst, tokens=int(sums.scored))


class ValueMeasure(Measure):
    """Any numbers. Fidelity is 1 less the squared error over the float output's squared norm."""

    metric = "fidelity"

    def values(self, output: Tensor, batch: Batch) -> Tensor:
        """What counts of an output: not what stands at padded places."""
        mask, output = batch.mask, output.float()
        if mask is None or output.ndim != 3 or output.shape[:2] != mask.shape:
            return output
        return output if "decoder_input_ids" in batch.inputs else output * mask[..., None]

    def _errors(self, output: Tensor, reference: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        values, expected = self.values(output, batch), self.values(reference, batch)
        return (values - expected).square().sum(), expected.square().sum()

    def loss(self, outputs: Sequence[Tensor], references: Sequence[Tensor], batch: Batch) -> Tensor:
        pairs = [self._errors(*pair, batch) for pair in zip(outputs, references, strict=True)]
        return torch.stack([error / norm.clamp(min=1e-12) for error, norm in pairs]).mean()

    def tally(self, output: Tensor, reference: Tensor, batch: Batch) -> Tally:
        error, norm = map(float, self._errors(output, reference, batch))
        return Tally(norm - error, norm + TINY, error, norm, examples=batch.size)

    def score(self, sums: Tally) -> Score:
        return Score(
            sums.value / sums.scored, _ratio(sums.kl, sums.weight), None, None, sums.examples
        )
