"""The real engine behind the real service."""

import io
import pickle
import time
import zipfile

import pytest
import serving
import tiny
from serving import ok, until

from qatforge.service.storage.ledger import files_of


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in files.items():
            writer.writestr(name, content)
    return {"model.zip": archive.getvalue()}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with serving.serve(folder, real=True) as server:
        model = tiny.classifier(folder / "model")
        server.files = {path.name: path.read_bytes() for path in model.iterdir()}
        server.reviews = tiny.reviews(folder / "train.csv").read_bytes()
        yield server


def submit(server, model=None, data=None, **request):
    return server.submit(
        model=ok(server.upload("model", zipped(model or server.files)))["id"],
        data=ok(server.upload("dataset", {"train.csv": data or server.reviews}))["id"],
        **request,
    )


def test_bad_input_fails_its_job_once_and_says_why(real):
    truncated = real.files | {"model.safetensors": real.files["model.safetensors"][:-9]}
    pickled = {"config.json": real.files["config.json"], "pytorch_model.bin": pickle.dumps({})}
    jobs = {
        "model.safetensors is truncated": submit(real, truncated),
        "pytorch_model.bin is a pickle": submit(real, pickled),
        "../outside": submit(real, real.files | {"../outside": b"x"}),
        'no column "review"': submit(real, text_column="review"),
        "train.csv": submit(real, data=b"text,label\n"),
    }
    for message, job_id in jobs.items():
        job = real.wait(job_id)
        assert (job["status"], job["fault"], job["attempts"]) == ("failed", "input", 1)
        assert message in job["error"] and str(real.folder) not in job["error"]
    assert not list(real.folder.rglob("outside"))


def test_a_killed_job_resumes_to_the_same_verified_file(real):
    request = {"scheme": "w8a8", "target": "torch", "steps": 40, "name": "tiny"}
    unbroken, broken = submit(real, **request), submit(real, **request)

    def has_checkpoint():
        with real.backend.database.read() as connection:
            return files_of(connection, broken, "checkpoint")

    real.wait(broken, lambda job: job["started"])
    process = until(lambda: real.api.running("warm")[1:])[0]
    # Held still between looks, so that it cannot finish unseen.
    while True:
        process.suspend()
        if has_checkpoint():
            break
        process.resume()
        time.sleep(0.02)
    process.kill()

    first, second = real.wait(unbroken), real.wait(broken)
    assert (first["error"], second["error"], second["attempts"]) == (None, None, 2)
    assert second["report"]["verification"]["passed"] and second["report"]["name"] == "tiny"
    weights = [
        next(
            file for file in real.get(f"/v1/jobs/{job}/artifacts") if "safetensors" in file["name"]
        )
        for job in (unbroken, broken)
    ]
    assert weights[0] == weights[1]
    # The start was found once, and the second attempt took it from the checkpoint.
    events = list(real.events(broken).values())
    again = max(index for index, event in enumerate(events) if event["stage"] == "prepare")
    assert "initialise" not in {event["stage"] for event in events[again:]}


@pytest.mark.slow
def test_a_job_on_two_devices_stores_checkpoints_and_verifies(real):
    request = {"devices": 2, "parallel": "fsdp", "device": "cpu", "target": "torch", "steps": 3}
    job = real.wait(submit(real, **request))
    assert job["error"] is None and job["report"]["verification"]["passed"]
    events = real.events(job["id"]).values()
    assert any("2 devices with fsdp" in (event.get("message") or "") for event in events)
    assert any(event.get("saved") for event in events)
