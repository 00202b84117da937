"""Runs a pretrained model's job on the Triton path and on the torch path, and compares the files.

    TRITON_INTERPRET=1 python -m benchmarks.pretrained_on_triton TEXT [--blocks 2]

The interpreter takes minutes for each block. With a GPU, leave out the variable and give more.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.accuracy.runs import SMOL
from qatforge import qat
from qatforge.kernels.backend import launches, use_backend
from qatforge.qat.frozen import frozen_weights
from qatforge.qat.job import Inputs, run_job
from qatforge.spec import JobSpec


def compare_backends(model_name, text_path, block_count, directory):
    source = directory / "model"
    model = AutoModelForCausalLM.from_pretrained(model_name, num_hidden_layers=block_count)
    model.save_pretrained(source)
    AutoTokenizer.from_pretrained(model_name).save_pretrained(source)
    figures, codes = {}, {}
    for backend in ("torch", "triton"):
        output_directory, launch_count = directory / backend, launches["gptq_kernel"]
        paths = Inputs(source, text_path), output_directory, directory / f"{backend}-work"
        with use_backend(backend):
            report = run_job(JobSpec(max_length=128), *paths, lambda event: None)
        weights = frozen_weights(qat.load(output_directory)).values()
        codes[backend] = torch.cat([weight.codes.flatten().cpu() for weight in weights])
        figures[backend] = {
            "kl": report.kl.model_dump(include={"rounded", "exported"}),
            "verified": report.verification.passed,
            "mismatched_codes": report.verification.mismatched_codes,
            "gptq_launches": launches["gptq_kernel"] - launch_count,
        }
    return figures | {"equal_codes": float((codes["torch"] == codes["triton"]).float().mean())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--blocks", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        figures = compare_backends(options.model, options.text, options.blocks, Path(name))
    print(json.dumps(figures, indent=1))
