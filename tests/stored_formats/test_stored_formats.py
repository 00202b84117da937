"""Open, resume and re-export the files that earlier releases wrote. See README.md.

These tests use public interfaces only, so that they stay unchanged when internals change.
"""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from qatforge import Client, qat
from qatforge.cli import main

RELEASES = sorted(path.parents[1] for path in Path(__file__).parent.glob("*/expected/jobs.json"))
EXPORTS = ["torch", "onnx", "compressed-tensors", "gguf", "graph"]
TIMEOUT_SECONDS = 240

# Bounds on the relative L2 error of outputs. With quantized activations, another CPU may round
# a near-tie differently, which moves that activation by one quantization step.
WEIGHT_ONLY_TOLERANCE = 1e-4
QUANTIZED_ACTIVATION_TOLERANCE = 5e-3


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release_copy(request, tmp_path, monkeypatch):
    """Make a copy of one release's files the working directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


pytestmark = pytest.mark.usefixtures("release_copy")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_expected_job(name):
    return read_json("expected/jobs.json")[name]


def read_expected_tensors(name, prefix):
    tensors = load_file(f"expected/{name}.safetensors")
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 0, f"qatforge {' '.join(arguments)} failed."


def resume_job(name):
    """Repeat the interrupted command, and return the content of its report.json."""
    arguments = read_expected_job(name)["arguments"]
    run_cli("run", *arguments, "--device", "cpu", "--out", f"unfinished/{name}")
    return read_json(f"unfinished/{name}/report.json")


def run_torch_model(model, inputs):
    with torch.no_grad():
        output = model(**inputs)
    return getattr(output, "logits", output)


def run_qat_load(directory, inputs):
    return run_torch_model(qat.load(directory), inputs)


def run_transformers(directory, inputs):
    return run_torch_model(transformers.AutoModelForCausalLM.from_pretrained(directory), inputs)


def run_onnxruntime(directory, inputs):
    import onnxruntime  # After qatforge, which disables its telemetry.

    session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
    feed = {node.name: inputs[node.name].numpy() for node in session.get_inputs()}
    return torch.from_numpy(session.run(None, feed)[0])


def assert_outputs_match(directory, name, run_model=run_qat_load):
    """Compare the outputs of the export in `directory` with those recorded under `name`."""
    expected = load_file(f"expected/{name}.safetensors")["output"]
    actual = run_model(directory, read_expected_tensors(name, "inputs/"))
    is_weight_only = read_json(f"{directory}/report.json")["task"] == "causal-lm"
    tolerance = WEIGHT_ONLY_TOLERANCE if is_weight_only else QUANTIZED_ACTIVATION_TOLERANCE
    assert actual.shape == expected.shape
    assert torch.dist(actual, expected) / expected.norm() < tolerance


def assert_codes_match(directory, name):
    """Compare the integer tensors of the torch export in `directory` with those under `name`."""
    tensors = load_file(f"{directory}/model.safetensors")
    actual = {key: tensor for key, tensor in tensors.items() if not tensor.is_floating_point()}
    assert actual
    torch.testing.assert_close(actual, read_expected_tensors(name, "codes/"), rtol=0, atol=0)


def select_stored_fields(actual, stored):
    """Return the JSON value `actual` without the keys, at any depth, that `stored` lacks."""
    if isinstance(stored, dict):
        return {key: select_stored_fields(actual[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [select_stored_fields(*pair) for pair in zip(actual, stored, strict=True)]
    return actual


def assert_fields_match(actual, expected):
    assert select_stored_fields(actual, expected) == expected


def assert_stored_scores_match(report, name):
    expected = read_expected_job(name)
    for metric in ("scores", "kl"):
        assert_fields_match(report[metric], expected[metric])


def assert_verified(report):
    assert report["verification"]["passed"] is True
    assert report["verification"]["mismatched_codes"] == 0


@contextmanager
def start_service(worker_count):
    """Run `qatforge serve` on the stored home, and yield a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = f"-m qatforge serve --home service_home --port {port} --workers {worker_count}"
    with subprocess.Popen([sys.executable, *arguments.split()]) as process:
        try:
            wait_until_listening(process, port)
            with Client(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            process.terminate()


def wait_until_listening(process, port):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail(f"qatforge serve is not listening on port {port} (exit code {process.poll()}).")


@pytest.mark.parametrize("name", EXPORTS)
def test_load_reproduces_recorded_outputs(name):
    assert_outputs_match(f"exports/{name}", name)


@pytest.mark.parametrize("name", EXPORTS)
def test_export_command_preserves_codes_and_scores(name):
    run_cli("export", f"exports/{name}", "--target", "torch", "--out", "converted")

    assert_codes_match("converted", name)
    assert_outputs_match("converted", name)
    report, stored_report = map(read_json, ["converted/report.json", f"exports/{name}/report.json"])
    assert_verified(report)
    for metric in ("scores", "kl"):
        assert_fields_match(report[metric], stored_report[metric] | {"exported": None})


@pytest.mark.parametrize(
    ("name", "target", "run_model"),
    [
        ("onnx", "onnx", run_onnxruntime),
        ("graph", "onnx", run_onnxruntime),
        ("compressed-tensors", "compressed-tensors", run_transformers),
        ("gguf", "gguf", run_qat_load),
    ],
)
def test_export_command_reproduces_recorded_outputs_on_target(name, target, run_model):
    run_cli("export", f"exports/{name}", "--target", target, "--out", "converted")

    assert_outputs_match("converted", name, run_model)


def test_run_command_recognizes_finished_job(capfd):
    stored_report = read_json("exports/graph/report.json")
    options = "--scheme w8a8 --target torch --record-outputs --steps 0 --out exports/graph --json"

    run_cli("run", "inputs/cnn.pt2", "--data", "inputs/images.npz", *options.split())

    assert_fields_match(json.loads(capfd.readouterr().out), stored_report)


def test_resume_without_steps_exports_stored_model():
    report = resume_job("graph_after_ptq")

    assert_verified(report)
    assert_stored_scores_match(report, "graph_after_ptq")
    assert_codes_match("unfinished/graph_after_ptq", "graph_after_ptq")
    assert_outputs_match("unfinished/graph_after_ptq", "graph_after_ptq")


def test_resume_after_ptq_keeps_stored_result():
    report = resume_job("llama_after_ptq")

    assert_verified(report)
    assert_stored_scores_match(report, "llama_after_ptq")
    assert report["kl"]["exported"] < report["kl"]["rounded"] / 2
    # Recalibration is a later stage, and the only one that may replace the stored codes.
    if report["kl"]["refitted"] is None:
        assert_codes_match("unfinished/llama_after_ptq", "llama_after_ptq")


@pytest.mark.parametrize(
    "name", ["llama_after_recalibration", "llama_in_training", "bert_in_training"]
)
def test_resume_keeps_stored_codes_scores_and_curve(name):
    stored_curve = read_expected_job(name)["curve"]

    report = resume_job(name)

    assert_verified(report)
    assert_stored_scores_match(report, name)
    assert_codes_match(f"unfinished/{name}", name)
    assert report["kl"]["exported"] < report["kl"]["rounded"] / 2
    assert_fields_match(report["curve"][: len(stored_curve)], stored_curve)


@pytest.mark.parametrize(
    ("name", "stage"), [("graph_after_ptq", "initial"), ("llama_after_recalibration", "refitted")]
)
def test_resume_does_not_repeat_ptq(name, stage):
    """PTQ is deterministic, so only a sentinel in the stored score can reveal a repetition."""
    record_path, sentinel = f"unfinished/{name}/.qatforge/work/record.pt", 0.123456
    record = torch.load(record_path)
    record["done"][stage]["value"] = sentinel
    torch.save(record, record_path)

    assert resume_job(name)["scores"][stage] == sentinel


def test_resume_in_training_runs_only_remaining_steps():
    record_path, sentinel = "unfinished/bert_in_training/.qatforge/work/record.pt", 0.123456
    record = torch.load(record_path)
    record["done"]["training"]["history"]["curve"][1]["loss"] = sentinel
    torch.save(record, record_path)

    report = resume_job("bert_in_training")

    assert report["steps"] == 20
    assert [point["step"] for point in report["curve"]] == list(range(21))
    assert report["curve"][1]["loss"] == sentinel


def test_service_serves_finished_job():
    expected = read_expected_job("service")

    with start_service(worker_count=0) as client:
        statuses = {job.id: job.status for job in client.jobs()}
        job = client.job(expected["finished_job"])
        report = job.report.model_dump(mode="json")
        event_stages = [event.stage for event in job.events()]
        job.download("downloaded")

    assert statuses == {expected["finished_job"]: "succeeded", expected["queued_job"]: "queued"}
    assert event_stages == expected["event_stages"]
    checksums = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path("downloaded").iterdir()
    }
    assert checksums == expected["artifacts"]
    assert_fields_match(report, read_json("downloaded/report.json"))
    assert_outputs_match("downloaded", "finished_job")


def test_service_runs_queued_job():
    with start_service(worker_count=1) as client:
        job = client.job(read_expected_job("service")["queued_job"])
        job.wait(TIMEOUT_SECONDS).download("downloaded")

    report = read_json("downloaded/report.json")
    assert_verified(report)
    assert (report["scheme"], report["target"], report["steps"]) == ("w4a8", "torch", 3)
