"""An engine with no tensors, for testing the service with real worker processes.

Its one artifact is a chain of hashes, one link a step, so a wrong resume changes the result.
`lr` is the seconds that a step takes. `text_column` names a misbehaviour from QUIRKS, or
"ruined" for figures that are not finite.
"""

import hashlib
import json
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

from qatforge.errors import InputError, Interrupted, VerificationError
from qatforge.events import Event
from qatforge.report import Layer, Point, Report

CHECKPOINT_STEPS = 5
LAYERS = [
    Layer(name="fc", kind="linear", parameters=16, float_bytes=64, bytes=20, weight="int8 channel")
]


class Inputs(NamedTuple):
    model: Path
    data: Path | None
    eval: Path | None


def fail(error):
    raise error


QUIRKS = {
    "bad-input": lambda inputs: fail(InputError(f"{inputs.model} has no such column.")),
    "bad-export": lambda inputs: fail(VerificationError("3 codes differ.")),
    "bug": lambda inputs: fail(RuntimeError("a bug")),
    "crash": lambda inputs: os.kill(os.getpid(), signal.SIGKILL),
    "greedy": lambda inputs: (b"x" * 400_000_000, time.sleep(60)),
    "noisy": lambda inputs: print("\0noise\n" * 1_000_000 + "the last word"),
    "environment": lambda inputs: print(json.dumps(dict(os.environ))),
}


def link(digest, step):
    return hashlib.sha256(f"{digest} {step}".encode()).hexdigest()


def expected(seed, steps):
    """The content of model.bin."""
    digest = str(seed)
    for step in range(1, steps + 1):
        digest = link(digest, step)
    return digest.encode() * 64


def run_job(spec, inputs, out, work, emit):
    stopped = []
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    emit(Event(stage="load"))
    print(f"pid {os.getpid()}", file=sys.stderr)
    for path in filter(None, inputs):
        inside = (
            sorted(file.name for file in path.iterdir()) if path.is_dir() else path.stat().st_size
        )
        print("input", path.name, inside)
    QUIRKS.get(spec.text_column, id)(inputs)
    emit(Event(stage="plan", plan=LAYERS, estimate_seconds=1))
    if is_ruined := spec.text_column == "ruined":
        emit(Event(stage="plan", loss=math.nan))
    emit(Event(stage="prepare"))
    emit(Event(stage="initialise"))

    steps = 3 if spec.steps is None else spec.steps
    state = work / "state" / "chain.json"
    state.parent.mkdir(exist_ok=True)
    done, digest = json.loads(state.read_text()) if state.exists() else (0, str(spec.seed))
    print(f"from step {done}")
    for step in range(done + 1, steps + 1):
        time.sleep(spec.lr or 0)
        digest, stop = link(digest, step), bool(stopped)
        saved = stop or step % CHECKPOINT_STEPS == 0
        if saved:
            state.with_suffix(".tmp").write_text(json.dumps([step, digest]))
            state.with_suffix(".tmp").replace(state)
        emit(Event(stage="train", step=step, total=steps, loss=1 / step, saved=saved))
        if stop:
            raise Interrupted("Stopped.")

    for stage in ("freeze", "export", "verify", "report"):
        emit(Event(stage=stage))
    report = make_report(spec.scheme or "w8a8", spec.target or "torch", steps)
    if is_ruined:
        report.scores.rounded = report.kl.rounded = report.curve[0].loss = math.nan
        report.worst_kl = report.layers[0].error = math.inf
    (out / "model.bin").write_bytes(digest.encode() * 64)
    (out / "report.json").write_text(report.model_dump_json())
    (out / "report.html").write_text("<!doctype html><title>Report</title><h1>Report</h1>")
    return report


def make_report(scheme, target, steps):
    return Report(
        task="text-classification",
        scheme=scheme,
        target=target,
        metric="accuracy",
        examples=10,
        scores={"float": 0.9, "rounded": 0.6, "initial": 0.7, "trained": 0.8, "exported": 0.8},
        kl={"rounded": 0.3, "initial": 0.2, "trained": 0.1, "exported": 0.1},
        size_bytes={"float": 16384, "exported": 4096},
        latency_ms={"float": 2.0, "exported": 1.0},
        verification={"runtime": "cheap 1.0", "passed": True, "mismatched_codes": 0},
        backend="torch",
        steps=steps,
        best_step=steps,
        seconds=0.1,
        layers=LAYERS,
        curve=[Point(step=step, loss=1 / step) for step in range(1, min(steps, 50) + 1)],
    )
