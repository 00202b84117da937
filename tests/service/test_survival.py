import re
import sqlite3
from contextlib import closing, nullcontext
from pathlib import Path

import cheap_job
import psutil
import pytest
import serving
from serving import until

from qatforge.service.storage.ledger import files_of

SLOW = {"steps": 40, "lr": 0.05}


def wait_for_checkpoint(server, job_id):
    def stored():
        with server.backend.database.read() as connection:
            return files_of(connection, job_id, "checkpoint")

    until(stored, "a checkpoint")


def assert_resumed(caller, job_id, steps=SLOW["steps"]):
    job = caller.wait(job_id)
    assert job["status"] == "succeeded", job["error"]
    result = caller.http.get(f"/v1/jobs/{job_id}/artifacts/model.bin").content
    assert result == cheap_job.expected(seed=0, steps=steps)
    starts = re.findall(r"from step (\d+)", caller.log(job_id))
    assert job["attempts"] > 1 and int(starts[-1]) > 0
    numbers = list(caller.events(job_id))
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.parametrize("victim", ["job", "warm", "runner"])
def test_a_killed_process_costs_one_attempt_and_leaves_nothing(server, alice, victim):
    job_id = alice.submit(**SLOW)
    process = alice.job_process(job_id)
    wait_for_checkpoint(server, job_id)
    process.suspend()
    (process if victim == "job" else server.api.running(victim)[0]).kill()

    assert_resumed(alice, job_id)
    until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    work = server.settings["home"] / "work"
    until(lambda: [path.name for path in work.glob("*/*")] == ["lock"], "folders to be cleared")


def outside_any_transaction(server):
    """A process that is paused while it writes to SQLite stops every other writer."""
    database = server.backend.database
    return database.write() if database.is_sqlite else nullcontext()


def test_a_paused_worker_loses_its_job_and_cannot_overwrite_the_result(tmp_path, state):
    with serving.serve(tmp_path, workers=0, worker_timeout_seconds=3, **state) as server:
        sleeper = server.add_worker()
        job_id = server.submit(**SLOW)
        process = server.job_process(job_id)
        wait_for_checkpoint(server, job_id)
        (runner,) = sleeper.running("runner")
        with outside_any_transaction(server):
            runner.suspend()
            until(lambda: runner.status() == psutil.STATUS_STOPPED)
        stand_in = server.add_worker()
        assert_resumed(server, job_id)
        stand_in.kill()

        # The first attempt has finished too, and its runner wakes with a different file to publish.
        until(lambda: not process.is_running())
        (stale,) = (tmp_path / "home" / "work").glob("*/*-1/out/model.bin")
        stale.write_bytes(b"stale")
        before = server.job(job_id), server.events(job_id), server.log(job_id)
        runner.resume()
        sleeper.expect("no longer this worker's")
        assert (server.job(job_id), server.events(job_id), server.log(job_id)) == before
        assert_resumed(server, job_id)
        assert server.wait(server.submit())["status"] == "succeeded"


def test_sigterm_saves_a_checkpoint_and_hands_the_job_back_at_no_cost(tmp_path, state):
    with serving.serve(tmp_path, max_attempts=1, **state) as server:
        # Too short to reach a periodic checkpoint.
        running, queued = server.submit(steps=4, lr=0.7), server.submit()
        process = server.job_process(running)
        process.suspend()
        server.api.popen.terminate()
        status = Path(f"/proc/{process.pid}/status")
        until(lambda: re.search(r"ShdPnd:\s+0*4000\n", status.read_text()), "SIGTERM to arrive")
        process.resume()
        assert server.api.terminate() == 0
        assert not list((tmp_path / "home" / "work").iterdir())

        server.start()
        assert_resumed(server, running, steps=4)
        assert server.wait(queued)["started"] > server.job(running)["finished"]


def test_jobs_of_the_first_version_survive_an_upgrade(tmp_path):
    """The dump is a killed server's: one job queued, one running with a checkpoint at step 5."""
    home = tmp_path / "home"
    home.mkdir()
    with closing(sqlite3.connect(home / "qatforge.sqlite")) as database:
        database.executescript((Path(__file__).parent / "first_version.sql").read_text())
        for key, content in database.execute("SELECT key, content FROM dumped_objects"):
            (home / "blobs" / key).parent.mkdir(parents=True, exist_ok=True)
            (home / "blobs" / key).write_bytes(content)
    with serving.serve(tmp_path, worker_timeout_seconds=3) as server:
        queued, running = (job["id"] for job in server.get("/v1/jobs")["items"])
        assert_resumed(server, running, steps=7)
        assert server.wait(queued)["status"] == "succeeded"
