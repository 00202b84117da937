"""What each interface costs: the same work through the library, the CLI, REST and the SDK.

    python benchmarks/interfaces/run.py [--model MODEL --data FILE [--eval FILE] [--steps N]]

It times each feature on a small input and on one ten times as large. Given a model, it also times
one real job through a service and in this process, which gives the service's share.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import serving
import tiny

from qatforge import Client, JobSpec
from qatforge.intake.hub import fetch_model
from qatforge.qat.job import Inputs, inspect_model, run_job
from qatforge.qat.targets.again import export_again

INTERFACES = ("library", "CLI", "CLI --url", "REST", "SDK")
JOB = {"scheme": "w8a8", "target": "torch", "steps": 5}
SIZES = {1: (128, 1), 10: (288, 2)}
"""BERT's width and depth, for 0.2 and 2 million parameters."""


class Bench:
    def __init__(self, folder, server):
        self.folder, self.server, self.client = folder, server, Client(server.url)
        self._names = count()

    def fresh(self):
        return self.folder / f"scratch-{next(self._names)}"

    def cli(self, *arguments, remote=False):
        url = ["--url", self.server.url] if remote else []
        command = [sys.executable, "-m", "qatforge", *map(str, arguments), *url]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def cli_job(self, model, data, remote):
        options = [f"--{name}={value}" for name, value in JOB.items()]
        self.cli("run", model, "--data", data, "--out", self.fresh(), *options, remote=remote)

    def library_job(self, *paths, **options):
        out = self.fresh()
        out.mkdir()
        run_job(JobSpec(**options), Inputs(*paths), out, self.fresh(), lambda event: None)
        return out

    def sdk_job(self, *paths, **options):
        return self.client.submit(*paths, **options).wait().download(self.fresh())

    def rest_upload(self, kind, paths):
        with ExitStack() as stack:
            files = {path.name: stack.enter_context(path.open("rb")) for path in paths}
            return serving.ok(self.server.upload(kind, files))["id"]

    def rest_download(self, job):
        out, route = self.fresh(), f"/v1/jobs/{job}/artifacts"
        out.mkdir()
        for file in self.server.get(route):
            (out / file["name"]).write_bytes(
                self.server.http.get(f"{route}/{file['name']}").content
            )

    def rest_job(self, model, data):
        ids = self.rest_upload("model", model.iterdir()), self.rest_upload("dataset", [data])
        job = self.server.submit(model=ids[0], data=ids[1], **JOB)
        self.server.http.get(f"/v1/jobs/{job}/events")  # it ends with the job
        self.rest_download(job)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def features(bench, scale):
    """Each feature's name, interface and work. Every upload is of bytes that are new."""
    width, depth = SIZES[scale]
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}

    def inputs(seed):
        model = tiny.classifier(bench.fresh(), initializer_range=0.02 + seed / 1000, **shape)
        return model, tiny.reviews(bench.fresh().with_suffix(".csv"), 100 * scale, seed)

    def large_file():
        path = bench.fresh().with_suffix(".txt")
        path.write_bytes(os.urandom(1_000_000) * 30 * scale)
        return path

    (model, data), made = inputs(0), []
    yield "job", "library", lambda: made.append(bench.library_job(model, data, **JOB))
    yield "job", "CLI", partial(bench.cli_job, model, data, remote=False)
    yield "job", "CLI --url", partial(bench.cli_job, *inputs(1), remote=True)
    yield "job", "REST", partial(bench.rest_job, *inputs(2))
    yield "job", "SDK", partial(bench.sdk_job, *inputs(3), **JOB)

    yield "inspect", "library", partial(inspect_model, JobSpec(), model)
    yield "inspect", "CLI", partial(bench.cli, "inspect", model)
    yield "export", "library", partial(export_again, made[0], bench.fresh(), "torch")
    again = ("export", made[0], "--target", "torch", "--out", bench.fresh())
    yield "export", "CLI", partial(bench.cli, *again)

    yield "upload", "REST", partial(bench.rest_upload, "dataset", [large_file()])
    yield "upload", "SDK", partial(bench.client.upload_dataset, large_file())
    (job,) = bench.client.jobs(limit=1)
    download = ("jobs", "download", job.id, "--out", bench.fresh())
    yield "download", "CLI --url", partial(bench.cli, *download, remote=True)
    yield "download", "REST", partial(bench.rest_download, job.id)
    yield "download", "SDK", partial(job.download, bench.fresh())


def table(bench):
    cells = defaultdict(lambda: defaultdict(list))
    for scale in SIZES:
        for feature, interface, work in features(bench, scale):
            cells[feature][interface].append(f"{seconds(work):.2f}")
            print(f"{feature}, {interface}, size {scale}: {cells[feature][interface][-1]} s")
    print("| seconds, small / large |", " | ".join(INTERFACES), "|")
    print("| --- " * (1 + len(INTERFACES)) + "|")
    for feature, row in cells.items():
        print(f"| {feature} |", " | ".join(" / ".join(row[name]) for name in INTERFACES), "|")
    for line in ("--help", "run --help"):
        runs = sorted(seconds(partial(bench.cli, *line.split())) for _ in range(5))
        print(f"qatforge {line}: {runs[2]:.2f} s, the median of 5")


def overhead(bench, options):
    model = Path(options.model) if Path(options.model).exists() else fetch_model(options.model)
    paths, job = (
        (model, options.data, options.eval),
        JOB | {"target": "onnx", "steps": options.steps},
    )
    served = seconds(partial(bench.sdk_job, *paths, name=options.model, **job))
    engine = bench.client.jobs(limit=1)[0].report.seconds
    print(f"through the service: {served:.1f} s, of which the engine {engine:.1f} s", flush=True)
    direct = seconds(partial(bench.library_job, *paths, **job))
    print(f"in this process: {direct:.1f} s. The service adds {served / direct - 1:.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--eval", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with serving.serve(folder / "service", real=True) as server:
            bench = Bench(folder, server)
            # The worker and this process have both done their imports before the clock starts.
            warm = tiny.classifier(bench.fresh()), tiny.reviews(folder / "warm.csv")
            job = bench.client.submit(*warm, **JOB)
            bench.library_job(*warm, **JOB)
            job.wait()
            table(bench)
            if options.model:
                overhead(bench, options)


if __name__ == "__main__":
    main()
