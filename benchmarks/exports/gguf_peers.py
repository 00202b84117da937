"""A `q4_0` job's GGUF file beside llama-quantize's, as llama-perplexity measures them.

    python benchmarks/exports/gguf_peers.py WORK --data train.txt --eval eval.txt

Needs llama.cpp on the PATH. WORK keeps each step's result, so a second run goes on from there.
"""

import argparse
import re
from pathlib import Path

import torch

from qatforge.intake.hub import fetch_model
from qatforge.intake.models import admit_model
from qatforge.qat.job import Inputs, run_job
from qatforge.qat.models import load_model
from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.gguf.files import write_file
from qatforge.qat.targets.gguf.runtime import run
from qatforge.spec import JobSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION_CHUNKS = 32  # as many windows as the job calibrates on
THREADS = ("-t", torch.get_num_threads())


def make_peers(source, options):
    """Returns the float model's logits, and the peers' files."""
    work = options.work
    plain, logits, matrix = work / "f32.gguf", work / "float.logits", work / "imatrix.gguf"
    if not plain.exists():
        loaded = load_model(admit_model(source, work / "scratch"))
        write_file(Contents(loaded.model, tokenizer=loaded.tokenizer), {}, plain)
    if not logits.exists():
        perplexity(
            plain, "-f", options.eval, "--chunks", options.chunks, "--save-all-logits", logits
        )
    if not matrix.exists():
        chunks = "--chunks", CALIBRATION_CHUNKS
        run("llama-imatrix", "-m", plain, "-f", options.data, "-o", matrix, *chunks, *THREADS)
    peers = {
        "llama-quantize": (),
        "llama-quantize with an importance matrix": ("--imatrix", matrix),
    }
    for name, arguments in peers.items():
        if not (work / f"{name}.gguf").exists():
            run("llama-quantize", *arguments, plain, work / f"{name}.gguf", "Q4_0", THREADS[1])
    return logits, {name: work / f"{name}.gguf" for name in peers}


def perplexity(model, *arguments):
    return run("llama-perplexity", "-m", model, "-c", 512, "-b", 512, *THREADS, *arguments).stdout


def measure(path, logits):
    record = logits.with_name(f"{path.parent.name} {path.stem}.txt")
    if not record.exists():
        record.write_text(perplexity(path, "--kl-divergence", "--kl-divergence-base", logits))
    kl, plain = (
        re.search(rf"Mean +{key} *: +(\S+)", record.read_text())[1] for key in ("KLD", r"PPL\(Q\)")
    )
    return f"KL {kl}, perplexity {plain}, {path.stat().st_size:,} bytes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--eval", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--steps", type=int, help="of training; by default the job's own number")
    parser.add_argument("--peers-only", action="store_true")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    source = fetch_model(MODEL)
    logits, peers = make_peers(source, options)
    for name, path in peers.items():
        print(f"{name}: {measure(path, logits)}", flush=True)
    if options.peers_only:
        return

    job = options.work / "job"
    if not (job / "report.json").exists():
        spec = JobSpec(scheme="q4_0", target="gguf", steps=options.steps, device="cpu")
        inputs = Inputs(source, options.data, options.eval)
        run_job(spec, inputs, job, options.work / "work", lambda event: None)
    print(f"qatforge: {measure(job / 'model.gguf', logits)}")
    question = "-cnv", "-st", "-p", "What is the capital of France?", "-n", 32, "--temp", 0
    print(run("llama-completion", "-m", job / "model.gguf", *question, *THREADS).stdout)


if __name__ == "__main__":
    main()
