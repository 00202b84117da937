"""Real jobs' peak resident memory beside their estimate. Linux.

python -m benchmarks.scale.memory [--only TEXT]
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import data_reading
from benchmarks.kernels import results
from benchmarks.kernels.timing import machine
from qatforge.intake.hub import fetch_model
from qatforge.qat.job import Inputs, run_job
from qatforge.spec import JobSpec

BERT, SMOL = data_reading.CLASSIFIER, data_reading.LANGUAGE_MODEL
GPT2, RESNET = "distilbert/distilgpt2", "timm/resnet18.a1_in1k"
JOBS = {
    "DistilBERT, w8a8": (BERT, "csv", {"max_length": 32}),
    "ResNet-18, w8a8": (RESNET, "images", {}),
    "DistilGPT2, w4a16": (GPT2, "txt", {"max_length": 64}),
    "SmolLM2-135M, w4a16, all weights": (SMOL, "txt", {"max_length": 64, "lr": 1e-5}),
}
MEGABYTES, IMAGES, SCORED, STEPS = 20, 200, 32, 3


def write_data(path, images=IMAGES):
    if path.suffix != ".images":
        data_reading.write(path, MEGABYTES)
        return path
    path.mkdir()
    draw = np.random.default_rng(0)
    for index in range(images):
        patches = Image.fromarray(draw.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        patches.resize((256, 256)).save(path / f"{index}.jpg")
    return path


def scored_part(data):
    """Few examples, as scoring is slow and holds one batch at a time."""
    path = data.with_stem("eval")
    if data.is_dir():
        return write_data(path, SCORED)
    with data.open() as lines:
        path.write_text("".join(islice(lines, SCORED + 1)))
    return path


def take_peak():
    """The most that this process has held since the last call."""
    kilobytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * kilobytes


def measure(name):
    """In a process of its own."""
    model, kind, settings = JOBS[name]
    found, stages = {"peaks": {}}, ["load"]

    def emit(event):
        found["peaks"][stages[-1]] = max(take_peak(), found["peaks"].get(stages[-1], 0))
        stages.append(event.stage)
        if event.estimate_bytes:
            found["estimate"] = event.estimate_bytes

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = write_data(folder / f"data.{kind}")
        inputs = Inputs(fetch_model(model), data, scored_part(data))
        spec = JobSpec(device="cpu", steps=STEPS, **settings)
        run_job(spec, inputs, folder / "out", folder / "work", emit)
    found["peaks"]["report"] = take_peak()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure only the jobs with this in their name")
    only, path = parser.parse_args().only, results.FOLDER / "memory.json"
    jobs = results.read("memory")["jobs"] if path.exists() else {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in (name for name in JOBS if only in name):
            jobs[name] = pool.submit(measure, name).result()
            print(name, jobs[name], flush=True)
            results.write(path, {"machine": machine("cpu"), "jobs": jobs})


if __name__ == "__main__":
    main()
