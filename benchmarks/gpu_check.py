"""Whole jobs, then every GPU test and benchmark, offline, into one JSON file.

python -m benchmarks.gpu_check [--out benchmarks/results/gpu.json]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import solver, whole_jobs
from benchmarks.kernels import quantizers, results, steps
from benchmarks.kernels.timing import machine

ROOT = Path(__file__).parents[1]


def run_tests(workers):
    """Only files with a GPU test are imported, so the service's packages need not be there."""
    files = [
        path
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if path.parent.name == "kernels"
        or "mark.gpu" in (text := path.read_text())
        or ("import torch" in text and re.search(r"def test_\w+\([^)]*\bbackend\b", text))
    ]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-m", "gpu", "--tb=short", f"-n{workers}", "--dist=worksteal"]
        command = [sys.executable, "-m", "pytest", *options, f"--junitxml={report}", *files]
        status = subprocess.run(command, cwd=ROOT).returncode
        outcomes = {"passed": [], "failed": [], "skipped": []}
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            other = "skipped" if "skipped" in tags else "passed"
            name = f"{case.get('classname')}::{case.get('name')}"
            outcomes["failed" if tags & {"failure", "error"} else other].append(name)
    return outcomes | {"passed": len(outcomes["passed"]), "exit_status": status}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=results.FOLDER / "gpu.json")
    out, start = parser.parse_args().out, time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA device. `make bench` runs what this machine can.")
    os.environ.update(HF_HUB_OFFLINE="1")
    jobs = whole_jobs.measure_jobs(whole_jobs.DEFAULT_BLOCK_COUNT, whole_jobs.find_peers_python())
    found = {"machine": machine("cuda"), "jobs": jobs, "steps": []}
    results.write(out, found)
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    cores = min(os.cpu_count(), 16)
    # While the tests run, other processes fill the compilers' caches. Nothing is timed until then.
    helpers = max(cores // 4, 1)
    with ProcessPoolExecutor(helpers, get_context("spawn")) as pool:
        compiling = pool.map(quantizers.fill_caches, range(helpers), [helpers] * helpers)
        tests = run_tests(max(cores - helpers, 1))
        list(compiling)
    found["tests"] = tests
    try:
        found["solver"] = solver.count_solver_calls(4096, 4096, 128)
        found["quantizers"] = quantizers.run("cuda")
        for setting in steps.SETTINGS["cuda"]:
            found["steps"].append(steps.measure(setting, "cuda"))
    finally:
        results.write(out, found | {"seconds": time.monotonic() - start})
    sys.exit(tests["exit_status"] or int("error" in jobs[0]))


if __name__ == "__main__":
    main()
