"""Times whole W4A16 jobs, ours and the peers', on random weights of Llama-3-8B's widths.

    python -m benchmarks.whole_jobs [--blocks 4] [--peers PYTHON]

Each job is a process of its own, in groups of 128, on 128 windows of 512 tokens. Random weights
show time and memory, and say nothing of accuracy. Llama-3-8B has 32 blocks.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.processes import measure_process

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import tiny  # noqa: E402

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
}
GROUP_SIZE = 128
DEFAULT_BLOCK_COUNT = 4
PEERS = {"AutoRound": "autoround", "llm-compressor GPTQ": "gptq"}


def find_peers_python():
    """Return the Python of `make build/peers`, or this one if that has not been built."""
    python = ROOT / "build/peers/bin/python"
    return python if python.exists() else sys.executable


def measure_jobs(block_count, peers_python, device="cuda", widths=LLAMA_3_8B):
    """Return a record for each tool. That of a tool that fails holds its error."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with torch.device(device):
            settings = widths | {"num_hidden_layers": block_count}
            model = tiny.llama(directory / "model", dtype=torch.bfloat16, **settings)
        torch.cuda.empty_cache()
        text = tiny.text(directory / "text.txt", 5000)
        options = ["--device", device, "--group-size", GROUP_SIZE]
        ours = [sys.executable, "-m", "qatforge", "run", model, "--data", text, *options]
        commands = {"qatforge": [*ours, "--max-length", 512, "--out"]}
        script = ROOT / "benchmarks/accuracy/language_peers.py"
        for tool, peer in PEERS.items():
            commands[tool] = [peers_python, script, *options, peer, model, text, 4]
        return [
            {"tool": tool, "blocks": block_count} | _measure_job(command)
            for tool, command in commands.items()
        ]


def _measure_job(command):
    """`command` takes its output directory as the last argument."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        output_directory = Path(name, "out")
        try:
            figures = measure_process([*command, output_directory], stdout=log, stderr=log)
        except subprocess.CalledProcessError:
            log.seek(0)
            lines = log.read().splitlines()
            print(*lines[-30:], sep="\n", file=sys.stderr)
            return {"error": lines[-1] if lines else "The process was killed."}
        paths = (output_directory / name for name in ("report.json", "peer.json"))
        report = json.loads(next(filter(Path.exists, paths)).read_text())
    keys = "stage_seconds", "peak_memory_bytes", "backend", "verification"
    return figures | {key: report[key] for key in keys if key in report}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=DEFAULT_BLOCK_COUNT)
    parser.add_argument("--peers", default=find_peers_python(), help="A Python that has the peers.")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(json.dumps(measure_jobs(arguments.blocks, arguments.peers), indent=1))
