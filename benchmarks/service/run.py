"""The service's own costs: big transfers, a large catalogue, open streams, and a job's start.

    python benchmarks/service/run.py [transfer] [store] [calls] [start] [--gigabytes 5] [--cluster]

It uses SQLite and a folder, or with --cluster the servers of `.ci/services start`.
"""

import argparse
import json
import multiprocessing
import os
import re
import selectors
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import obstore
import psutil
import serving

from qatforge.client.sources import sha256_of
from qatforge.service import tables
from qatforge.service.storage.ledger import files_of


@contextmanager
def serve(folder, cluster, **options):
    with (
        serving.cluster() if cluster else nullcontext({}) as state,
        serving.serve(Path(tempfile.mkdtemp(dir=folder)), **state, **options) as server,
    ):
        yield server


def timed(*command):
    """Seconds until the command's bytes are on the disk, and its output."""
    os.sync()
    began = time.perf_counter()
    output = subprocess.check_output(list(map(str, command)))
    os.sync()
    return time.perf_counter() - began, output


def peak_memory(server):
    status = Path(f"/proc/{server.api.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024


class Transfers:
    """Each starts on a machine at rest.

    A virtual machine hands freed memory back to its host within seconds. Until then, whatever
    fills the page cache runs up to four times as fast, so a transfer that follows a deletion
    cannot be compared with one that does not.
    """

    def __init__(self, server, source):
        self.api = psutil.Process(server.api.popen.pid)
        self.source, self.copy = source, source.with_name("copy")
        self.gigabytes = source.stat().st_size / 1e9
        self.results = []

    def run(self, name, *command, rest=True):
        os.sync()
        time.sleep(rest * (2 + 2 * self.gigabytes))
        used = sum(self.api.cpu_times()[:2])
        seconds, output = timed(*command)
        self.results.append((name, seconds, sum(self.api.cpu_times()[:2]) - used))
        return output

    def cp(self, name="cp", rest=True):
        self.run(name, "cp", "--reflink=never", "--sparse=never", self.source, self.copy, rest=rest)
        self.copy.unlink()

    def curl(self, name, *arguments, rest=True):
        return self.run(name, "curl", "-sS", "--fail", "--noproxy", "*", *arguments, rest=rest)

    def download(self, name, url):
        self.curl(name, "-o", self.copy, url)
        subprocess.check_call(["cmp", self.source, self.copy])
        self.copy.unlink()

    def show(self):
        cp = min(seconds for name, seconds, _ in self.results if name == "cp")
        for name, seconds, used in self.results:
            print(
                f"{name}: {1000 * self.gigabytes / seconds:.0f} MB/s, {cp / seconds:.2f} of the "
                f"best cp at rest; the API used {used / self.gigabytes:.1f} CPU seconds a GB"
            )


def big_file(folder, gigabytes):
    with (path := folder / "big.csv").open("wb") as file:
        file.writelines([os.urandom(10**7)] * int(gigabytes * 100))
    return path


def transfer(folder, arguments):
    source = big_file(folder, arguments.gigabytes)
    size, sha256 = source.stat().st_size, sha256_of(source)
    with serve(folder, arguments.cluster, workers=0) as server:
        job, url, transfers = server.submit(), server.url, Transfers(server, source)
        before = peak_memory(server)
        transfers.cp()
        transfers.cp("cp, straight after a deletion", rest=False)

        answer = transfers.curl("upload, form", "-F", f"file=@{source}", f"{url}/v1/datasets")
        dataset = json.loads(answer)
        assert dataset["files"][0]["sha256"] == sha256
        with server.backend.ledger.change("default") as change:
            change.attach(job, "artifact", files_of(change.connection, dataset["id"], "content"))
        artifact = f"{url}/v1/jobs/{job}/artifacts/big.csv"
        transfers.download("download", artifact)
        transfers.curl("download, not saved", "-o", os.devnull, artifact, rest=False)
        server.http.post(f"/v1/jobs/{job}/cancel")
        for path in (f"datasets/{dataset['id']}", f"jobs/{job}"):
            server.http.delete(f"/v1/{path}").raise_for_status()

        begun = server.http.post("/v1/uploads", json={"sha256": sha256, "size": size})
        assert begun.json()["offset"] == 0
        patch = ("-X", "PATCH", "-H", "Upload-Offset: 0", "-T", source)
        answer = transfers.curl("upload, resumable", *patch, f"{url}/v1/uploads/{sha256}")
        assert json.loads(answer)["offset"] == size
        transfers.cp()
        transfers.show()
        print(f"the API's peak memory grew by {(peak_memory(server) - before) / 1e6:.0f} MB")


def store(folder, arguments):
    """The S3 server alone, by curl on signed URLs: what no service in front of it can beat."""
    source = big_file(folder, arguments.gigabytes)
    with serve(folder, cluster=True, workers=0) as server:
        transfers, bucket = Transfers(server, source), server.backend.store.store
        put, get = (
            obstore.sign(bucket, verb, "big", timedelta(hours=1)) for verb in ("PUT", "GET")
        )
        transfers.cp()
        transfers.curl("upload, straight to S3", "-T", source, put)
        transfers.download("download, straight from S3", get)
        transfers.download("curl alone, from a file", source.as_uri())
        transfers.show()


def store_jobs(server, count):
    """Copies of a finished job, each with its events and artifacts. Returns one in the middle."""
    first = server.wait(server.submit())["id"]
    ids = [tables.new_id("job") for _ in range(count - 1)]
    owners = {tables.jobs: "id", tables.events: "job", tables.files: "owner"}
    with server.backend.database.write() as connection:
        for table, owner in owners.items():
            rows = connection.execute(table.select().where(table.c[owner] == first).limit(3)).all()
            for start in range(0, len(ids), 5000):
                copies = [
                    row._asdict() | {owner: each} for each in ids[start:][:5000] for row in rows
                ]
                connection.execute(table.insert(), copies)
    return ids[len(ids) // 2]


def latencies(servers, rounds):
    """Median milliseconds of each call on each server, taken in turn."""
    paths = {
        "status": "/v1/jobs/{}",
        "list": "/v1/jobs",
        "list, deep": "/v1/jobs?limit=40&after={}",
        "list, by status": "/v1/jobs?status=failed",
    }
    samples = {name: [[] for _ in servers] for name in paths}
    for _ in range(rounds):
        for name, path in paths.items():
            for series, (server, job) in zip(samples[name], servers, strict=True):
                began = time.perf_counter()
                server.http.get(path.format(job)).raise_for_status()
                series.append(1000 * (time.perf_counter() - began))
    return samples


def compare(what, samples):
    for name, series in samples.items():
        without, with_ = map(statistics.median, series)
        slow = [statistics.quantiles(each, n=20)[-1] for each in series]
        print(
            f"{name}, {what}: {without:.2f} -> {with_:.2f} ms, ratio {with_ / without:.2f} "
            f"(95th percentile {slow[0]:.2f} -> {slow[1]:.2f})"
        )


def drain(connections):
    selector = selectors.DefaultSelector()
    for connection in connections:
        selector.register(connection, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            assert key.fileobj.recv(2**16), "A stream has ended."


@contextmanager
def open_streams(server, job):
    connections = [server.connect("GET", f"/v1/jobs/{job}/events", {}) for _ in range(200)]
    assert all(connection.recv(12).endswith(b"200") for connection in connections)
    reader = multiprocessing.get_context("fork").Process(target=drain, args=(connections,))
    reader.start()
    yield
    assert reader.is_alive()
    reader.kill()
    for connection in connections:
        connection.close()


def calls(folder, arguments):
    with ExitStack() as stack:
        servers = []
        for count in (100, 100_000):
            server = stack.enter_context(serve(folder, arguments.cluster))
            servers.append((server, store_jobs(server, count)))
        compare("100 -> 100,000 jobs", latencies(servers, 100))

        # All streams follow one job that makes ten events a second.
        server = servers[1][0]
        busy = server.submit(steps=1000, lr=0.1)
        server.wait(busy, lambda job: job["step"])
        samples = {}
        for index in (0, 1, 0, 1):
            with open_streams(server, busy) if index else nullcontext():
                for name, (series,) in latencies(servers[1:], 100).items():
                    samples.setdefault(name, [[], []])[index] += series
        compare("0 -> 200 streams", samples)


def start(folder, arguments):
    with serve(folder, arguments.cluster, real=True) as server:
        serving.until(lambda: server.get("/v1/usage")["workers"])
        model, seconds = serving.ok(server.upload("model", serving.model_files()))["id"], []
        for index in range(10):
            time.sleep(0.3 + 0.025 * index)  # idle, and at each phase of the queue's polling
            began = time.perf_counter()
            job = server.submit(model=model)
            with server.http.stream("GET", f"/v1/jobs/{job}/events") as response:
                next(line for line in response.iter_lines() if '"stage":"load"' in line)
            seconds.append(time.perf_counter() - began)
            server.http.post(f"/v1/jobs/{job}/cancel")
    median, worst = statistics.median(seconds), max(seconds)
    print(f"submit to the load event, real engine: median {median:.2f} s, worst {worst:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (transfer, store, calls, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["transfer", "calls", "start"])
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--cluster", action="store_true")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch), arguments)
