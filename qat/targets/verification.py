"""Proves that an exported folder is the model that was trained, in the runtime that serves it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qatforge.errors import VerificationError
from qatforge.qat.calls import Call
from qatforge.qat.heap import trim_heap
from qatforge.qat.targets.contents import Contents, device_of, first_output
from qatforge.qat.targets.loading import stored_tensors
from qatforge.qat.targets.manifest import read_manifest
from qatforge.qat.targets.registry import Inputs, Runtime, files_of, open_runtime
from qatforge.qat.targets.replay import replay
from qatforge.report import Latencies, Sizes, Verification
from qatforge.schemes import TARGETS

if TYPE_CHECKING:
    from qatforge.qat.models import Loaded
    from qatforge.qat.tasks import Batch, Predict, Score, Task

SHARE_OF_ERROR = 0.05
"""How far the file's outputs may be from the trained model's, over those from the float model's."""
LEAST_BOUND = 1e-6
"""A divergence that fp32 cannot tell from zero."""
_REPLAYED_ROWS, _REPLAYED_TOKENS = 16, 512
_TIMED_TOKENS = 128


@dataclass(frozen=True)
class Verified:
    verification: Verification
    score: "Score | None"
    """Of the file in its runtime, where that is installed."""
    float_score: "Score | None"
    """On the same tokens, which a runtime that takes text may have split anew."""
    size_bytes: Sizes
    latency_ms: Latencies


@dataclass
class _PrefetchingPredictor:
    """A predictor whose next output can be supplied, so that no batch is computed twice."""

    predict: "Predict"
    next_output: Tensor | None = None

    def __call__(self, batch: "Batch") -> Tensor:
        output, self.next_output = self.next_output, None
        return self.predict(batch) if output is None else output


def verify(
    out: Path,
    frozen: nn.Module,
    loaded: "Loaded",
    task: "Task",
    scratch: Path,
    reference: "Predict | None" = None,
) -> Verified:
    """Compare the codes, compare the outputs, then score and time the file.

    Raises VerificationError on the first difference. `reference` gives the float model's outputs
    for the evaluation batches, in order, where the caller remembers them.
    """
    example = Call((), task.example_inputs)
    contents = Contents(frozen, loaded.stored_dtype, loaded.tokenizer, example)
    target = read_manifest(out).target
    compare_tensors(out, contents)
    sizes = Sizes(float=_float_bytes(loaded), exported=exported_bytes(out, target))
    scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=scratch) as folder:
        runtime = open_runtime(target, out, contents, Path(folder), device_of(loaded.model))
        trim_heap()
        verification = Verification(runtime=runtime.name, passed=None, mismatched_codes=0)
        scores: dict[str, Score] = {}
        latencies = Latencies()
        if runtime.installed:
            if reference is None or runtime.takes_text:
                reference = task.predictor(loaded.model)
            float_predictor = _PrefetchingPredictor(reference)
            file_predictor = _PrefetchingPredictor(lambda batch: runtime.predict(batch.inputs))
            batches = _as_fed(runtime, task.evaluation)
            first = next(batches)
            divergence, bound = _compare_outputs(
                runtime, loaded.model, task, first, float_predictor, file_predictor
            )
            verification.divergence, verification.divergence_bound = divergence, bound
            verification.passed = True
            candidates = {"file": file_predictor}
            scores = task.compare(float_predictor, candidates, chain([first], batches))
            before, after = runtime.latencies(_one_short_row(first), loaded.model)
            latencies = Latencies(float=before, exported=after)
        verification.notes = runtime.notes
    for scheme in set(contents.plan.scheme.split("+")) & set(TARGETS[target].only_smaller):
        verification.notes.append(f"The runtime computes {scheme} in float: smaller, not faster.")
    return Verified(verification, scores.get("file"), scores.get("float"), sizes, latencies)


def compare_tensors(folder: Path, contents: Contents) -> None:
    """Every code, scale and float in the folder must be the frozen model's, and none be missing."""
    unread = dict(contents.tensors)
    differing: dict[str, int] = {}
    for name, stored in stored_tensors(folder, read_manifest(folder)):
        differing[name] = _count_differences(stored, unread.pop(name, None))
    differing |= {name: tensor.numel() for name, tensor in unread.items()}
    if count := sum(differing.values()):
        names = [name for name, differences in differing.items() if differences]
        raise VerificationError(
            f"The exported file differs from the trained model in {count:,} of its codes and "
            f"scales, in {', '.join(names[:3])}{' and others' if len(names) > 3 else ''}."
        )


def _count_differences(stored: Tensor, trained: Tensor | None) -> int:
    if trained is None or stored.numel() != trained.numel():
        return stored.numel()
    stored = stored.to(trained.device).reshape(trained.shape)
    if stored.dtype != trained.dtype or stored.dtype == torch.float8_e4m3fn:
        stored, trained = stored.float(), trained.float()
    return int((stored != trained).count_nonzero())


def exported_bytes(folder: Path, target: str) -> int:
    return sum(path.stat().st_size for path in files_of(target).paths(folder))


def _float_bytes(loaded: "Loaded") -> int:
    if loaded.path.is_dir():
        return sum(path.stat().st_size for path in loaded.path.glob("*.safetensors"))
    # A small program's file is mostly its graph, which would flatter the ratio.
    count = sum(tensor.numel() for tensor in Contents(loaded.model).floats.values())
    return count * loaded.stored_dtype.itemsize


def _as_fed(runtime: Runtime, batches: Iterable["Batch"]) -> Iterator["Batch"]:
    for batch in batches:
        if runtime.takes_text:
            yield from (type(batch)(dict(row)) for row in runtime.refed(batch.inputs))
        else:
            yield batch


def _rows(batch: "Batch", count: int) -> "Batch":
    inputs = {name: value[:count] for name, value in batch.inputs.items()}
    return type(batch)(inputs, None if batch.labels is None else batch.labels[:count])


def _few_rows(batch: "Batch") -> "Batch":
    """Few enough that every layer's input fits in memory at once."""
    ids = batch.inputs.get("input_ids")
    fitting = _REPLAYED_ROWS if ids is None else math.ceil(_REPLAYED_TOKENS / ids.shape[-1])
    return _rows(batch, min(fitting, _REPLAYED_ROWS))


def _one_short_row(batch: "Batch") -> Inputs:
    inputs = _rows(batch, 1).inputs
    if not inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}:
        return inputs
    return {name: ids[:, :_TIMED_TOKENS].contiguous() for name, ids in inputs.items()}


def paired_outputs(runtime: Runtime, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The file's output and the trained model's, with near-ties broken alike."""
    output, seen = runtime.observe(inputs)
    expected = replay(runtime.contents.model, inputs, seen)
    if output.shape != expected.shape:
        raise VerificationError(
            f"{runtime.name} gives an output of shape {tuple(output.shape)}, and the trained "
            f"model one of {tuple(expected.shape)}."
        )
    return output, expected


def _compare_outputs(
    runtime: Runtime,
    float_model: nn.Module,
    task: "Task",
    first_batch: "Batch",
    float_predictor: _PrefetchingPredictor,
    file_predictor: _PrefetchingPredictor,
) -> tuple[float, float]:
    """Return the file's divergence from the trained model on a few rows, and its bound.

    Where those rows are all of `first_batch`, the predictors keep the outputs for scoring.
    """
    batch = _few_rows(first_batch)
    output, expected = paired_outputs(runtime, batch.inputs)
    if batch.size == first_batch.size:
        float_output = float_predictor.next_output = float_predictor(first_batch)
        if runtime.is_observation_passive:
            file_predictor.next_output = output
    else:
        float_output = first_output(float_model, batch.inputs)

    def distance(reference: Tensor, other: Tensor) -> float:
        return task.compare(lambda _: reference, {"it": lambda _: other}, [batch])["it"].kl

    error = distance(float_output, expected)
    divergence, bound = distance(expected, output), max(SHARE_OF_ERROR * error, LEAST_BOUND)
    require_agreement(runtime, divergence, bound)
    return divergence, bound


def require_agreement(runtime: Runtime, divergence: float, bound: float) -> None:
    if not (math.isfinite(divergence) and divergence <= bound):
        raise VerificationError(
            f"In {runtime.name}, the exported file's outputs diverge from the trained model's by "
            f"{divergence:.3g}, past the bound of {bound:.3g}."
        )
