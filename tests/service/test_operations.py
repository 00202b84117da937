import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families
from serving import problem

from qatforge.errors import InputError
from qatforge.service import main
from qatforge.service.backend import Backend
from qatforge.service.settings import Settings, read_settings
from qatforge.service.tables import metadata
from qatforge.service.worker.supervisor import runner_environments

DOCS = Path(__file__).parents[2] / "docs"


def test_migrations_make_the_tables_even_when_started_at_once(tmp_path, state):
    backends = [Backend(Settings(home=tmp_path, **state)) for _ in range(3)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(Backend.prepare, backends))
    ours = {"include_name": lambda name, kind, _: kind != "table" or name in metadata.tables}
    with backends[0].database.write() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=ours), metadata) == []
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="A newer qatforge"):
        backends[0].prepare()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("MAX_UPLOAD_BYTES", "lots", "QATFORGE_MAX_UPLOAD_BYTES"),
        ("DATABASE_URL", "mysql://a:hush@127.0.0.1/b", "must be postgresql://"),
        ("DATABASE_URL", "postgresql://a:hush@127.0.0.1:{port}/b", "Cannot open the database"),
        ("STORAGE_URL", "ftp://a:hush@127.0.0.1", "must be file:///PATH or s3://"),
        ("STORAGE_URL", "s3://a:hush@b?endpont=x", "must be file:///PATH or s3://"),
        ("HOME", "/dev/null/home", "Choose another --home"),
    ],
)
def test_a_wrong_setting_is_named_and_no_password_is_shown(
    monkeypatch, tmp_path, name, value, message
):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("QATFORGE_HOME", str(tmp_path))
        monkeypatch.setenv(f"QATFORGE_{name}", value.format(port=closed.getsockname()[1]))
        with pytest.raises(InputError, match=message) as refusal:
            Backend(read_settings()).prepare()
    assert "hush" not in str(refusal.value)


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="--port"):
        main.serve(port=busy.getsockname()[1], home=tmp_path)


def test_each_gpu_gets_a_runner():
    def gpus(count, found):
        return [each.get("CUDA_VISIBLE_DEVICES") for each in runner_environments(count, found)]

    assert gpus(None, ["a", "b"]) == ["a", "b"]
    assert gpus(3, ["a", "b"]) == ["a", "b", "a"]
    assert (gpus(None, []), gpus(0, ["a"])) == ([None], [])


def test_metrics_and_logs_tell_of_a_job(server, alice):
    job_id = alice.wait(alice.submit())["id"]
    problem(alice.http.request("BREW", "/v1/made-up"), 404)
    text = alice.http.get("/metrics").text
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["qatforge_jobs", "succeeded"] >= 1
    assert samples["qatforge_workers",] == 1
    assert samples["qatforge_request_seconds_count", "GET /v1/jobs/{id}", "200"] >= 1
    assert not re.search("BREW|made-up|job_|tenant-", text)

    output = server.api.output.read_text()
    lines = [json.loads(line) for line in output.splitlines()[1:]]
    told = {line["message"] for line in lines if line.get("job") == job_id}
    assert told >= {"Job queued", "Attempt started", "Job succeeded"}
    assert "qf_" not in output


def test_the_manual_has_every_setting_and_route(alice):
    deployment, rest = (DOCS.joinpath(f"{page}.md").read_text() for page in ("deployment", "rest"))
    assert [name for name in Settings.model_fields if f"_{name.upper()}`" not in deployment] == []
    paths = {path.replace("/datasets", "/models") for path in alice.get("/openapi.json")["paths"]}
    assert [path for path in paths if f" {path}`" not in rest] == []
