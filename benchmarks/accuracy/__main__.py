"""Quality against time, for default jobs and for the peers, on the same data.

    python -m benchmarks.accuracy DATA [PATTERN ...]

DATA holds wikitext2/{train,eval}.txt and sst2/{train,dev}.tsv. Patterns choose runs by name, such
as "*w4a16*". Each run is a process of its own, timed from its start to its end, and replaces its
earlier result on this kind of device. The tables and the plot of docs/accuracy.md follow.
"""

import argparse
import json
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks.accuracy import page, scores
from benchmarks.accuracy.runs import BERT, GPTQ, OURS, RUNS
from benchmarks.kernels import results
from benchmarks.kernels.timing import machine
from benchmarks.processes import measure_process

HERE, FILE = Path(__file__).parent, results.FOLDER / "accuracy.json"
IMPORT_SECONDS = 10
"""Seconds of imports, which come before a job's own clock starts."""


def read_runs():
    return results.read("accuracy")["runs"] if FILE.exists() else []


def build_command(run, model, output_directory, options):
    files = "sst2/{}.tsv" if run.model == BERT else "wikitext2/{}.txt"
    train, test = (options.data / files.format(part) for part in ("train", "eval"))
    device = ["--device", options.device]
    if run.who == "onnxruntime":
        return [sys.executable, HERE / "classifier_peer.py", model, output_directory]
    if not run.who.startswith(OURS):
        peer, bits = run.arguments
        script = HERE / "language_peers.py"
        return [options.peers, script, peer, model, train, bits, output_directory, *device]
    arguments = [*run.arguments, "--seed", run.seed, *device, "--out", output_directory]
    if run.who != OURS:
        key = run.model, run.work, GPTQ, options.device
        peer = next(r for r in read_runs() if (r["model"], r["work"], r["who"], r["on"]) == key)
        arguments += ["--time-budget", round(peer["cpu_seconds"] / 2 - IMPORT_SECONDS)]
    test = test.with_stem("dev") if run.model == BERT else test
    files = ["--data", train, "--eval", test]
    return [sys.executable, "-m", "qatforge", "run", model, *files, *arguments]


def measure_run(run, options):
    model = options.models / run.model.partition("/")[2] if options.models else run.model
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "out")
        figures = measure_process(build_command(run, model, output_directory, options))
        score = scores.classifier if run.model == BERT else scores.language_model
        figures |= score(model, output_directory, options.data, options.device)
        if (path := output_directory / "report.json").exists():
            report = json.loads(path.read_text())
            figures |= {"stages": report["kl"]}
            figures |= {key: report[key] for key in ("steps", "outcome", "scheme", "stage_seconds")}
    about = {"name": run.name, "model": run.model, "work": run.work, "who": run.who}
    where = {"on": options.device, "machine": machine(options.device)}
    return about | {"seed": run.seed} | where | figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--peers", default=sys.executable, help="A Python that has the peers.")
    parser.add_argument("--models", type=Path, help="The models' folders, where there is no hub.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    chosen = (run for pattern in options.patterns for run in RUNS if fnmatch(run.name, pattern))
    for run in dict.fromkeys(chosen):
        print(json.dumps(new := measure_run(run, options)), flush=True)
        with FileLock(Path(tempfile.gettempdir(), "qatforge-accuracy.lock")):
            kept = [r for r in read_runs() if (r["name"], r["on"]) != (run.name, new["on"])]
            results.write(FILE, {"runs": sorted([*kept, new], key=lambda r: r["name"])})
    page.rewrite()


if __name__ == "__main__":
    main()
