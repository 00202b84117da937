"""Exports a finished job for another target, with no training, data or float model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import ValidationError

from qatforge.errors import InputError
from qatforge.intake.configs import read_json
from qatforge.qat.calls import as_call
from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.exporting import export
from qatforge.qat.targets.loading import load
from qatforge.qat.targets.manifest import read_manifest
from qatforge.qat.targets.registry import open_runtime
from qatforge.qat.targets.verification import (
    compare_tensors,
    exported_bytes,
    paired_outputs,
    require_agreement,
)
from qatforge.rendering import write_pages
from qatforge.report import Latencies, Report, Sizes, Verification

AGREEMENT = 1e-4
"""The most squared error between the file's outputs and the trained model's, over their norm."""
_SENTENCE = "The 3 ferries of Zürich left at dawn, and nobody on the quay said why.\n"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def export_again(folder: Path, out: Path, target: str) -> Report:
    """Write and verify the job in `folder` for `target`, which must hold its codes exactly."""
    manifest, report = read_manifest(folder), _read_report(folder)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder with --out.")
    frozen, tokenizer = load(folder), _tokenizer(folder)
    dtype = getattr(torch, manifest.stored_dtype)
    contents = Contents(frozen, dtype, tokenizer, as_call(manifest.example(), frozen))
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        stage = Path(scratch, "out")
        export(frozen, stage, target=target, tokenizer=tokenizer, dtype=dtype, source=folder)
        for name in (name for name in _PROCESSORS if (folder / name).exists()):
            shutil.copyfile(folder / name, stage / name)
        report = report.model_copy(
            update={
                "target": target,
                "outcome": None,  # it spoke of the other file
                "verification": _verify(stage, target, contents, Path(scratch)),
                "scores": report.scores.model_copy(update={"exported": None}),
                "kl": report.kl.model_copy(update={"exported": None}),
                "size_bytes": Sizes(
                    float=report.size_bytes.float, exported=exported_bytes(stage, target)
                ),
                "latency_ms": Latencies(),
            }
        )
        (stage / "report.json").write_text(report.model_dump_json(indent=1), encoding="utf-8")
        write_pages(report, stage)
        out.mkdir(exist_ok=True)
        for path in stage.iterdir():
            shutil.move(path, out)
    return report


def _read_report(folder: Path) -> Report:
    try:
        return Report.model_validate(read_json(folder / "report.json"))
    except (OSError, ValidationError) as error:
        raise InputError(
            f"{folder} has no readable report.json. Give the folder of a finished job, or call "
            "qat.export(qat.load(folder), out, target=...)."
        ) from error


def _tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer_config.json").exists():
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _verify(out: Path, target: str, contents: Contents, scratch: Path) -> Verification:
    compare_tensors(out, contents)
    runtime = open_runtime(target, out, contents, scratch, torch.device("cpu"))
    if runtime.installed:
        assert contents.example is not None
        inputs = contents.example.kwargs
        if runtime.takes_text:
            text = {"input_ids": torch.tensor([contents.tokenizer.encode(_SENTENCE)])}
            inputs = dict(runtime.refed(text)[0])
        output, expected = paired_outputs(runtime, inputs)
        error = float(torch.dist(output, expected) ** 2 / expected.square().sum().clamp(min=1e-30))
        require_agreement(runtime, error, AGREEMENT)
        runtime.notes = [
            f"Exported again, with no data: outputs agree on made-up inputs (relative squared "
            f"error {error:.1e}, bound {AGREEMENT:.0e}), and the file was not scored or timed."
        ]
    passed = True if runtime.installed else None
    return Verification(
        runtime=runtime.name, passed=passed, mismatched_codes=0, notes=runtime.notes
    )
