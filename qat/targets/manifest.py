"""`qatforge.json`: what turns any target's files back into the frozen model."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from qatforge.errors import InputError
from qatforge.intake.configs import read_json
from qatforge.qat.calls import Call
from qatforge.qat.planning import Plan
from qatforge.qat.targets.architecture import Architecture

MANIFEST = "qatforge.json"
REMAINDER = "qatforge.tensors"
"""Safetensors: what the target's files do not give back. vLLM would read it by its usual suffix."""
FloatType = Literal["float32", "bfloat16", "float16", "float64"]


def type_name(dtype: torch.dtype) -> Any:
    return str(dtype).removeprefix("torch.")


class Input(BaseModel):
    """The form of an example input. Its values are the user's data, and are not kept."""

    name: str | None
    dtype: Literal[FloatType, "int64", "int32", "int16", "int8", "uint8", "bool"]
    shape: tuple[int, ...]
    highest: int = 1

    def made_up(self, generator: torch.Generator) -> Tensor:
        dtype = getattr(torch, self.dtype)
        if dtype == torch.bool or "mask" in (self.name or ""):
            return torch.ones(self.shape, dtype=dtype)
        if dtype.is_floating_point:
            return torch.randn(self.shape, generator=generator).to(dtype)
        return torch.randint(self.highest + 1, self.shape, generator=generator).to(dtype)


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    target: Literal["torch", "onnx", "compressed-tensors", "gguf"]
    files: list[str]
    architecture: Architecture
    dtype: FloatType
    """What the frozen model computes in."""
    stored_dtype: FloatType
    inputs: list[Input]
    aliases: dict[str, str]
    plan: Plan

    def example(self) -> tuple[Tensor, ...] | dict[str, Tensor] | None:
        generator = torch.Generator().manual_seed(0)
        values = [each.made_up(generator) for each in self.inputs]
        names = [each.name for each in self.inputs if each.name]
        return dict(zip(names, values, strict=True)) if names else tuple(values) or None


def describe_inputs(example: Call | None) -> list[Input]:
    if example is None:
        return []
    named: list[tuple[str | None, Any]] = [(None, x) for x in example.args]
    named += example.kwargs.items()
    if not all(isinstance(x, Tensor) for _, x in named):
        return []
    return [
        Input(
            name=name,
            dtype=type_name(x.dtype),
            shape=(min(len(x), 2), *x.shape[1:]) if x.ndim else (),
            highest=1 if x.is_floating_point() or not x.numel() else max(int(x.max()), 0),
        )
        for name, x in named
    ]


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Give a folder that qatforge has written.")
    try:
        return Manifest.model_validate(read_json(folder / MANIFEST))
    except ValidationError as error:
        if any(problem["loc"] == ("format_version",) for problem in error.errors()):
            raise InputError(f"A newer qatforge wrote {folder}. Upgrade this one.") from error
        raise InputError(f"{folder / MANIFEST} is damaged. Export the model again.") from error
