"""Many small jobs on three workers, while everything that can be killed is killed."""

import hashlib
import os
import random
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import cheap_job
import httpx
import psutil
import pytest
import serving
from serving import ok, until

SERVICES = Path(__file__).parents[2] / ".ci" / "services"
STEPS = 12
SETTINGS = {
    "worker_timeout_seconds": 4,
    "abandoned_seconds": 8,
    "max_attempts": 20,
    "min_free_bytes": "1MB",
}


@contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder])
    try:
        yield mount.returncode == 0
    finally:
        subprocess.run(["umount", "--lazy", "--quiet", folder])


@contextmanager
def own_postgres():
    """It will be crashed, so no other test may share it."""
    with tempfile.TemporaryDirectory() as folder:

        def control(command):
            environment = {**os.environ, "QATFORGE_SERVICES": folder}
            return subprocess.check_output([SERVICES, command], env=environment, text=True)

        try:
            yield control("start-database").strip().partition("=")[2], control
        finally:
            control("stop")


class Faults:
    def __init__(self, server, postgres):
        self.server, self.postgres = server, postgres
        self.workers = [server.add_worker() for _ in range(3)]
        self.random = random.Random(0)

    def busy_worker(self):
        """A worker, and the process of the job that it runs."""

        def find():
            for worker in self.random.sample(self.workers, 3):
                if job := worker.running("warm")[1:]:
                    return worker, job[0]

        return until(find, "a running job")

    def kill_job(self):
        with suppress(psutil.NoSuchProcess):
            self.busy_worker()[1].kill()

    def kill_worker(self):
        worker = self.busy_worker()[0]
        worker.kill()
        self.workers[self.workers.index(worker)] = self.server.add_worker()

    def kill_api(self):
        self.server.api.kill()
        self.server.start()

    def crash_database(self):
        if self.postgres:
            self.busy_worker()
            self.postgres("crash-database")
            until(lambda: self.server.http.get("/readyz").status_code == 503)
            self.await_complaint("database")
            self.postgres("resume-database")

    def fill_disk(self):
        self.busy_worker()
        filler = self.server.settings["home"] / "filler"

        def fill():
            with suppress(OSError), filler.open("ab", buffering=0) as file:
                while file.write(bytes(2**20)):
                    pass

        self.await_complaint("No space left|disk is full", meanwhile=fill)
        filler.unlink()

    def await_complaint(self, pattern, meanwhile=lambda: None):
        """The fault counts only once workers have met it."""

        def complaints():
            meanwhile()
            return sum(len(re.findall(pattern, each.output.read_text())) for each in self.workers)

        before = complaints()
        until(lambda: complaints() >= before + 2, pattern)


def submit(caller, model, seed):
    """As a client would: again with the same key, until the service has answered."""
    request = {"model": model, "seed": seed, "steps": STEPS, "lr": 0.03}

    def accepted():
        with suppress(httpx.TransportError):
            headers = {"Idempotency-Key": f"seed {seed}"}
            response = caller.http.post("/v1/jobs", json=request, headers=headers)
            return response.status_code not in (503, 507) and ok(response)["id"]

    return until(accepted, f"job {seed} to be accepted")


@pytest.mark.parametrize(
    ("count", "rounds"),
    [(20, 1), pytest.param(200, 4, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])],
)
def test_no_job_is_lost_stuck_or_done_twice(tmp_path, new_state, need, count, rounds):
    with ExitStack() as stack:
        need(stack.enter_context(small_disk(tmp_path / "home")), "needs root, to mount a tmpfs")
        state, postgres = {}, None
        if new_state is serving.cluster:
            url, postgres = stack.enter_context(own_postgres())
            state = stack.enter_context(serving.cluster(url))
        server = stack.enter_context(serving.serve(tmp_path, workers=0, **SETTINGS, **state))
        faults, client = Faults(server, postgres), serving.Caller(server.url)
        model = ok(client.upload("model", serving.model_files()))["id"]

        plan = rounds * [
            faults.kill_job,
            faults.kill_worker,
            faults.crash_database,
            faults.kill_api,
            faults.fill_disk,
        ]
        # Each fault has jobs to strike: half of a wave comes before it, and half during it.
        ids, half = [], count // len(plan) // 2
        with ThreadPoolExecutor(half) as threads:
            for fault in plan:
                until(lambda: idle(client, workers=3), "the last wave to end")
                ids += [submit(client, model, len(ids) + index) for index in range(half)]
                seeds = range(len(ids), len(ids) + half)
                during = [threads.submit(submit, client, model, seed) for seed in seeds]
                fault()
                ids += [future.result() for future in during]

        until(lambda: idle(client, workers=3), "the last wave to end")
        listed = client.get("/v1/jobs", limit=1000)["items"]
        assert sorted(job["id"] for job in listed) == sorted(ids) and len(ids) == count
        assert {(job["status"], job["error"]) for job in listed} == {("succeeded", None)}
        for seed, job_id in enumerate(ids):
            assert_one_right_result(client, job_id, seed)
            client.http.delete(f"/v1/jobs/{job_id}")
        retried = sum(job["attempts"] > 1 for job in listed)
        print(f"{count} jobs, {len(plan)} faults, {retried} jobs needed more than one attempt")
        assert retried

        client.http.delete(f"/v1/models/{model}")
        until(lambda: not serving.objects(server.backend.store), "the store to be empty")
        until(lambda: client.stored() == 0, "the ledger to be empty")


def idle(client, workers):
    response = client.http.get("/v1/usage")
    usage = response.json()
    return response.is_success and (usage["unfinished_jobs"], usage["workers"]) == (0, workers)


def assert_one_right_result(client, job_id, seed):
    url, right = f"/v1/jobs/{job_id}/artifacts", cheap_job.expected(seed, STEPS)
    (result,) = (file for file in client.get(url) if file["name"] == "model.bin")
    assert result["sha256"] == hashlib.sha256(right).hexdigest()
    assert client.http.get(f"{url}/model.bin").content == right
