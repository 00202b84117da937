"""Run the kernels' benchmarks, keep their raw results, and rewrite the figures in the docs.

python -m benchmarks.kernels [PART ...]
"""

import argparse
import subprocess
import sys
from functools import partial

import torch

from benchmarks.kernels import compiled, page, quantizers, results, steps
from benchmarks.kernels.timing import machine


def cpu_steps(*models):
    settings = [setting for setting in steps.SETTINGS["cpu"] if setting.model in models]
    return {"machine": machine("cpu"), "steps": [steps.measure(s, "cpu", 3) for s in settings]}


PARTS = {
    "cpu_quantizers": lambda: {"machine": machine("cpu"), "quantizers": quantizers.run("cpu")},
    "cpu_encoder": partial(cpu_steps, "DistilBERT"),
    "cpu_decoder_and_cnn": partial(cpu_steps, "SmolLM2-135M", "ResNet-18"),
    "compiled": compiled.run,
}


def main():
    everything = [*PARTS, *(["gpu"] if torch.cuda.is_available() else []), "docs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(everything))
    parts = parser.parse_args().parts or everything
    if unknown := set(parts) - set(everything):
        parser.error(f"There is no part {', '.join(unknown)}. Choose from {', '.join(everything)}.")
    torch.set_num_threads(1)  # so that process time is the time that a call takes
    for part in parts:
        if part == "gpu":
            subprocess.run([sys.executable, "-m", "benchmarks.gpu_check"], check=True)
        elif part == "docs":
            page.rewrite()
        else:
            results.write(results.FOLDER / f"{part}.json", PARTS[part]())


main()
