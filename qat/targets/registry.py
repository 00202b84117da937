"""What each target provides. Its libraries are imported only when it is used."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from qatforge.qat.planning import Plan
from qatforge.qat.targets.contents import Contents

Inputs = Mapping[str, Tensor]
Seen = Mapping[str, Sequence[Tensor]]
"""By a quantizer's path, the tensors that it was given in the runtime."""

_FOLDERS = {
    "gguf": "gguf",
    "compressed-tensors": "compressed_tensors",
    "onnx": "onnx",
    "torch": "native",
}
TIMING_SECONDS = 1.0
MAX_WARM_UP_SECONDS = 0.2
"""On a CPU, a longer call gains nothing from warm caches, so it is not repeated."""


class Files(Protocol):
    """A target's `files` module."""

    def check(self, model: nn.Module, plan: Plan, contents: Contents) -> None:
        """Raise InputError if the model, float or frozen, cannot be written under this plan."""

    def write(self, contents: Contents, out: Path) -> set[str]:
        """Write the runtime's files. Returns the names in `contents.tensors` that they hold."""

    def read(self, folder: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
        """Those tensors, decoded by the format's own library. A scale may be flattened."""

    def paths(self, folder: Path) -> list[Path]:
        """The files that hold the weights."""


class Runtime:
    """An exported model, opened where it will be served. Each `runtime` module has an `Opened`."""

    name: str
    installed = True
    takes_text = False
    """Whether token ids must go through `refed` first."""
    is_observation_passive = False
    """Whether `observe` runs the same computation as `predict`, and so returns its output."""

    def __init__(
        self, folder: Path, contents: Contents, scratch: Path, device: torch.device
    ) -> None:
        self.folder, self.contents, self.scratch, self.device = folder, contents, scratch, device
        self.notes: list[str] = []
        self.open()

    def open(self) -> None:
        raise NotImplementedError

    def refed(self, inputs: Inputs) -> list[Inputs]:
        """Each row as it reaches the model when the runtime is given its text."""
        raise NotImplementedError

    def predict(self, inputs: Inputs) -> Tensor:
        """The model's first output, with the runtime's default options."""
        raise NotImplementedError

    def observe(self, inputs: Inputs) -> tuple[Tensor, Seen]:
        """The first output, and the activations that were rounded on the way to it."""
        return self.predict(inputs), {}

    def latencies(self, inputs: Inputs, float_model: nn.Module) -> tuple[float, float]:
        """Milliseconds for one call of the float model in this runtime, and of the file."""
        raise NotImplementedError


def files_of(target: str) -> Files:
    return cast(Files, importlib.import_module(f"{__package__}.{_FOLDERS[target]}.files"))


def open_runtime(
    target: str, folder: Path, contents: Contents, scratch: Path, device: torch.device
) -> Runtime:
    module = importlib.import_module(f"{__package__}.{_FOLDERS[target]}.runtime")
    return cast(Runtime, module.Opened(folder, contents, scratch, device))


def race(first: Callable[[], object], second: Callable[[], object]) -> tuple[float, float]:
    """Median milliseconds of each, timed in turns so that both meet the same load."""
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + TIMING_SECONDS
    while not times[0] or (len(times[0]) < 30 and time.perf_counter() < deadline):
        for call, record in zip((first, second), times, strict=True):
            seconds = _time_call(call)
            # That call refilled the caches. On a GPU it may also have compiled kernels.
            if seconds < MAX_WARM_UP_SECONDS or torch.cuda.is_initialized():
                seconds = _time_call(call)
            record.append(1000 * seconds)
    return statistics.median(times[0]), statistics.median(times[1])


def _time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
