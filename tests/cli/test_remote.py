import json
import re
from pathlib import Path

import cheap_job
import pytest
import reports

from qatforge import Client


@pytest.fixture
def run(cli, service, model):
    return lambda *options: cli("run", model, "--url", service.url, "--out", "out", *options)


def job_id(outcome):
    return re.search(r"job_\w+", outcome.out)[0]


def test_run_uploads_follows_downloads_and_sums_up(run):
    done = run("--steps", 12)
    assert (done.code, done.err) == (0, "")
    order = "Uploading model.*fc .*Estimated time.*Training: 12/12.*Downloading.*90.00% .*Verified"
    assert re.search(order, done.out, re.DOTALL)
    assert not re.search("[\x1b\r]", done.out) and done.out.count("Training") <= 3
    assert Path("out/model.bin").read_bytes() == cheap_job.expected(0, 12)

    again = run("--steps", 12, "--json")
    assert "already holds" in again.err and "Submitted" not in again.err
    assert json.loads(again.out) == json.loads(Path("out/report.json").read_text())
    run("--steps", 13).refused("another job", "--steps")


def test_ctrl_c_leaves_the_job_and_the_same_command_picks_it_up(run, ctrl_c_at, service):
    ctrl_c_at(2)
    stopped = run("--steps", 20, "--lr", 0.05)
    assert stopped.code == 1 and "Run the same command again" in stopped.err
    assert f"qatforge jobs cancel {job_id(stopped)} --url {service.url}" in stopped.err
    run("--steps", 3).refused("another job")

    done = run("--steps", 20, "--lr", 0.05)
    assert done.code == 0 and f"Picking up job {job_id(stopped)}" in done.out
    assert Path("out/model.bin").read_bytes() == cheap_job.expected(0, 20)


def test_a_cancelled_or_failed_job_frees_the_folder(run, cli, ctrl_c_at, service):
    ctrl_c_at(1)
    id = job_id(run("--steps", 5000, "--lr", 0.05))
    assert cli("jobs", "cancel", id, "--url", service.url).out == f"Job {id}: cancelled.\n"
    run("--text-column", "bad-input").refused("no such column")
    failed = run("--text-column", "bug")
    assert failed.code == 1 and "Traceback" not in failed.err
    assert run().code == 0


def test_the_jobs_commands(cli, service, model, monkeypatch):
    monkeypatch.setenv("QATFORGE_URL", service.url)
    name = f"{reports.SCRIPT} [red]x[/]"
    id = Client().submit(model, name=name, scheme="w4a8").id

    assert "Verified" in cli("jobs", "follow", id).out
    row = cli("jobs", "list", "--status", "succeeded", "--limit", 1).out.splitlines()[2:]
    assert re.split(r"\s\s+", *row)[:6] == [id, name, "succeeded", "w4a8", "torch", "80.00%"]
    assert json.loads(cli("jobs", "list", "--json").out)[0]["id"] == id
    assert name in cli("jobs", "show", id).out
    assert json.loads(cli("jobs", "show", id, "--json").out)["report"]["steps"] == 3
    assert "from step 0" in cli("jobs", "logs", id).out
    assert cli("jobs", "download", id).code == 0
    assert Path("out", id, "model.bin").read_bytes() == cheap_job.expected(0, 3)
    assert cli("jobs", "delete", id).code == 0
    cli("jobs", "show", id).refused(id)


def test_keys(cli, monkeypatch):
    monkeypatch.setenv("QATFORGE_HOME", "home")
    monkeypatch.delenv("QATFORGE_DATABASE_URL", raising=False)
    monkeypatch.setattr("qatforge.service.main.start_logging", lambda level: None)
    (secret,) = cli("keys", "create", "--tenant", "team").out.split()
    (key,) = json.loads(cli("keys", "list", "--json").out)
    assert cli("keys", "revoke", key["id"]).code == 0
    listed = cli("keys", "list").out
    assert re.search(rf"{key['id']} +team +just now +just now", listed) and secret not in listed
    cli("keys", "revoke", "absent").refused("No key")


def test_serve_refuses_a_port_that_is_taken(cli, service):
    cli("serve", "--port", service.port, "--home", "home").refused(str(service.port))
