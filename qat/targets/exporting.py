"""Writes a frozen model for a target, or says why that target cannot hold it."""

import filecmp
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qatforge.errors import InputError
from qatforge.qat.calls import Call, as_call
from qatforge.qat.frozen import FrozenWeight
from qatforge.qat.planning import Plan, plan_of
from qatforge.qat.quantizer import Quantizer
from qatforge.qat.targets.architecture import save_architecture
from qatforge.qat.targets.contents import Contents, narrowed
from qatforge.qat.targets.manifest import (
    MANIFEST,
    REMAINDER,
    Manifest,
    describe_inputs,
    read_manifest,
    type_name,
)
from qatforge.qat.targets.registry import files_of
from qatforge.qat.targets.shards import save_tensors
from qatforge.schemes import TARGETS

if TYPE_CHECKING:
    from qatforge.qat.models import Loaded
    from qatforge.qat.tasks import Task

_STAGE = "export.tmp"
_COMPANIONS = (
    "config.json",
    "modules.json",
    "*sentence*.json",
    "*_Pooling/*",
    "*_Dense/*",
    "LICENSE*",
    "NOTICE*",
)


def export(
    frozen: nn.Module,
    out: str | Path,
    *,
    target: str | None = None,
    tokenizer: Any = None,
    processor: Any = None,
    example_inputs: Any = None,
    dtype: torch.dtype | None = None,
    source: Path | None = None,
) -> None:
    """Write the codes and scales of `frozen` into the folder `out`, without rounding again.

    `target` defaults to the one that the model was prepared for. `dtype` is the float type to
    store where that is exact, and `source` the float model's folder, for its licence and settings.
    """
    plan, out = plan_of(frozen), Path(out)
    if any(isinstance(module, Quantizer) for module in frozen.modules()):
        raise InputError("This model is still in training. Export qat.freeze(model) instead.")
    target = target or plan.target
    if example_inputs is None:
        example_inputs = vars(frozen).get("example_inputs")
    example = None if example_inputs is None else as_call(example_inputs, frozen)
    contents = Contents(frozen, dtype or _float_type(frozen), tokenizer, example)
    _check(target, frozen, plan, contents)
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder to export into.")

    stage = out / _STAGE
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        _write(contents, target, stage, processor, source)
        _move_into_place(stage, out, files_of(target).paths(stage))
    finally:
        shutil.rmtree(stage)


def check_exportable(
    loaded: "Loaded", plan: Plan, task: "Task", base: nn.Module | None = None
) -> None:
    """Refuse before training what the writer would refuse after it.

    `base` is the float model that the plan was made for, where that is not `loaded.model`.
    """
    example = Call((), task.example_inputs)
    contents = Contents(loaded.model, loaded.stored_dtype, loaded.tokenizer, example)
    _check(plan.target, loaded.model if base is None else base, plan, contents)


def _check(target: str, model: nn.Module, plan: Plan, contents: Contents) -> None:
    if target not in TARGETS:
        raise InputError(f'There is no target "{target}". Choose from {", ".join(TARGETS)}.')
    objection = TARGETS[target].objection
    for site in (site for site in plan.sites if site.kind):
        assert site.kind is not None
        reason = objection(site.kind, site.weight, site.input)
        if site.equalised and not TARGETS[target].scales_inputs:
            reason = reason or f"{target} has no place for a gain on a layer's input."
        if reason := reason or objection("activation", None, site.output):
            raise InputError(
                f"{site.name}: {reason} An export never rounds again: choose the target torch, "
                f"or prepare the model for {target}."
            )
    files_of(target).check(model, plan, contents)


def _float_type(model: nn.Module) -> torch.dtype:
    kept = (p.dtype for p in model.parameters() if p.is_floating_point())
    quantized = (m.dtype for m in model.modules() if isinstance(m, FrozenWeight))
    return next(quantized, next(kept, torch.float32))


def _write(contents: Contents, target: str, out: Path, processor: Any, source: Path | None) -> None:
    held = files_of(target).write(contents, out)
    remainder = {
        name: narrowed(tensor, contents.dtype) if name in contents.floats else tensor
        for name, tensor in contents.tensors.items()
        if name not in held
    }
    if remainder:
        save_tensors(remainder, out / REMAINDER)
    architecture = save_architecture(contents, out)
    for companion in (contents.tokenizer, processor):
        # A timm processor has no file of its own: config.json describes it.
        if companion is not None and not hasattr(companion, "data_config"):
            companion.save_pretrained(out)
    for pattern in _COMPANIONS if source and source.is_dir() else ():
        assert source is not None
        for path in filter(Path.is_file, source.glob(pattern)):
            if not (copy := out / path.relative_to(source)).exists():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    manifest = Manifest(
        target=target,
        files=sorted(path.relative_to(out).as_posix() for path in _files_in(out)),
        architecture=architecture,
        dtype=type_name(_float_type(contents.model)),
        stored_dtype=type_name(contents.dtype),
        inputs=describe_inputs(contents.example),
        aliases=contents.aliases,
        plan=contents.plan,
    )
    (out / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _move_into_place(stage: Path, out: Path, weights: list[Path]) -> None:
    """An earlier export is replaced. Anyone else's file is not."""
    earlier = set(read_manifest(out).files) if (out / MANIFEST).exists() else set()
    in_the_way = [path for each in weights for path in out.glob(f"model*{each.suffix}")]
    for path in _files_in(stage):
        there = out / path.relative_to(stage)
        if path.name != MANIFEST and there.exists() and not filecmp.cmp(path, there, shallow=False):
            in_the_way.append(there)
    for path in in_the_way:
        if path.relative_to(out).as_posix() not in earlier:
            raise InputError(f"{path} is not an earlier export. Choose another folder.")
    for path in _files_in(out) if earlier else ():
        if path.relative_to(out).as_posix() in earlier:
            path.unlink()
    # The manifest goes first, so that it claims whatever a crash leaves.
    for path in sorted(_files_in(stage), key=lambda path: path.name != MANIFEST):
        destination = out / path.relative_to(stage)
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
