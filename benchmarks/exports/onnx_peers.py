"""A W8A8 job's ONNX file beside onnxruntime's own quantizer, on one thread.

    python benchmarks/exports/onnx_peers.py distilbert WORK --data train.tsv --eval dev.tsv
    python benchmarks/exports/onnx_peers.py resnet18 WORK

WORK keeps the job and the peers' files, so a second run only measures. ResNet-18 is fed crops of
scikit-image's sample photographs: it is calibrated on one set of photographs and scored on another.
"""

import argparse
import collections
import logging
import statistics
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from PIL import Image

from qatforge.intake.hub import fetch_model
from qatforge.intake.models import admit_model
from qatforge.qat.job import Inputs, run_job
from qatforge.qat.models import load_model
from qatforge.qat.tasks import make_task
from qatforge.spec import JobSpec

MODELS = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "resnet18": "timm/resnet18.a1_in1k",
}
PHOTOGRAPHS = {
    "train": ("astronaut.png", "coffee.png", "motorcycle_left.png", "ihc.png", "grass.png"),
    "eval": ("chelsea.png", "rocket.jpg", "camera.png", "coins.png", "brick.png"),
}
UINT8, INT8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
MATMULS = {
    "op_types_to_quantize": ["MatMul", "Gather"],
    "extra_options": {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
}


def crops(folder, names, count=128):
    if not folder.exists():
        draw = np.random.default_rng(0)
        folder.mkdir(parents=True)
        for index in range(count):
            photo = Image.open(files("skimage") / "data" / names[index % len(names)]).convert("RGB")
            side = int(min(photo.size) * draw.uniform(0.4, 1))
            left, top = (int(draw.integers(size - side + 1)) for size in photo.size)
            photo.crop((left, top, left + side, top + side)).save(
                folder / f"{index}.jpg", quality=95
            )
    return folder


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.feeds = (feed(batch.inputs) for batch in batches)

    def get_next(self):
        return next(self.feeds, None)


def feed(inputs):
    return {name: value.numpy() for name, value in inputs.items()}


def make_peers(loaded, task, folder):
    folder.mkdir()
    example = task.example_inputs
    free = {
        n: dict.fromkeys(range(2 if x.ndim == 2 else 1), torch.export.Dim.AUTO)
        for n, x in example.items()
    }
    program = torch.onnx.export(loaded.model, kwargs=example, dynamic_shapes=free, verbose=False)
    model = program.model_proto
    del model.graph.value_info[:]  # the quantizer transposes Gemm's weights, and trips over these
    onnx.save(model, plain := folder / "float.onnx")

    def static(name, **options):
        reader = Calibration(task.calibration()[:8])
        settings = {"per_channel": True, "activation_type": UINT8, "weight_type": INT8}
        quantization.quantize_static(plain, folder / f"{name}.onnx", reader, **settings, **options)

    if "input_ids" in example:
        quantization.quantize_dynamic(plain, folder / "dynamic.onnx", per_channel=True)
        static("static, matmuls only", **MATMULS)
    else:
        static("static, min-max")
        static("static, percentile", calibrate_method=quantization.CalibrationMethod.Percentile)


def open_session(path, optimized):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(optimized)
    session = onnxruntime.InferenceSession(path, options)
    return session, collections.Counter(node.op_type for node in onnx.load(optimized).graph.node)


def latencies(sessions, inputs, rounds):
    times = collections.defaultdict(list)
    for _ in range(rounds):
        for name, session in sessions.items():
            session.run(None, inputs)
            start = time.perf_counter()
            session.run(None, inputs)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def timing_inputs(example, batch):
    if "input_ids" not in example:
        return {name: np.repeat(x[:1].numpy(), batch, 0) for name, x in example.items()}
    ids = np.random.default_rng(0).integers(1000, 20_000, (batch, 64))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def one_at_a_time(session):
    """Unpadded, so that a dynamic range sees no batch mate."""

    def predict(batch):
        rows = [{n: x[i : i + 1] for n, x in batch.inputs.items()} for i in range(batch.size)]
        if batch.mask is not None:
            rows = [
                {n: x[:, row["attention_mask"][0] == 1] for n, x in row.items()} for row in rows
            ]
        return torch.cat([torch.from_numpy(session.run(None, feed(row))[0]) for row in rows])

    return predict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--eval", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--only", choices=["scores", "times"])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    work = options.work
    data = options.data or crops(work / "train", PHOTOGRAPHS["train"])
    scored = options.eval or crops(work / "eval", PHOTOGRAPHS["eval"])
    source = fetch_model(MODELS[options.model])
    spec = JobSpec(scheme="w8a8", target="onnx", steps=options.steps, device="cpu")
    if not (work / "job/report.json").exists():
        run_job(spec, Inputs(source, data, scored), work / "job", work / "work", lambda event: None)

    loaded = load_model(admit_model(source, work / "scratch"))
    task = make_task(loaded, spec, data, scored, "cpu", work / "scratch")
    if not (work / "peers").exists():
        make_peers(loaded, task, work / "peers")
    paths = {path.stem: path for path in sorted((work / "peers").glob("*.onnx"))}
    paths["qatforge"] = work / "job/model.onnx"
    sessions = {}
    for name, path in paths.items():
        sessions[name], nodes = open_session(path, work / "optimized.onnx")
        products = {
            kind: n
            for kind, n in nodes.items()
            if any(w in kind for w in ("Conv", "Gemm", "MatMul"))
        }
        print(f"{name}: {path.stat().st_size / 1e6:.1f} MB, {products}")

    if options.only != "times":
        candidates = {name: one_at_a_time(each) for name, each in sessions.items()}
        for name, score in task.compare(
            candidates.pop("float"), candidates, task.evaluation
        ).items():
            flips = round(score.changed * score.examples)
            print(f"{name}: {task.metric} {score.value:.4f}, KL {score.kl:.5f}", end=", ")
            print(f"{flips} of {score.examples} answers unlike float's")
    if options.only != "scores":
        for batch, rounds in ((1, 40), (16, 5)):
            times = latencies(sessions, timing_inputs(task.example_inputs, batch), rounds)
            print(
                f"batch {batch}, ms:", ", ".join(f"{name} {ms:.1f}" for name, ms in times.items())
            )


if __name__ == "__main__":
    main()
