"""The commands on the real engine, with a tiny model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import serving
import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = tiny.classifier(folder / "bert", num_hidden_layers=1)
    (model / "LICENSE").write_text("Keep me.")
    data = tiny.reviews(folder / "train.csv")
    return [
        str(model),
        "--data",
        str(data),
        "--scheme",
        "w4a8",
        "--target",
        "torch",
        "--steps",
        "12",
    ]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    """`python -m qatforge run`, from the repository's root."""
    out = tmp_path_factory.mktemp("unbroken")
    command = [sys.executable, "-m", "qatforge", "run", *job, "--out", out]
    return out, subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def result(out):
    """Every file, and the report without its timings."""
    report = json.loads(Path(out, "report.json").read_text())
    assert len(report["curve"]) == 13
    files = {path.name: path for path in Path(out).iterdir() if path.is_file()}
    timed = ("report.json", "report.html", "README.md")
    contents = {name: None if name in timed else path.read_bytes() for name, path in files.items()}
    measured_keys = ("seconds", "stage_seconds", "peak_memory_bytes", "latency_ms")
    return contents, report | dict.fromkeys(measured_keys)


def test_a_local_run_says_its_own_lines_and_no_others(unbroken):
    out, done = unbroken
    assert (done.returncode, done.stderr) == (0, "")
    order = "classifier .*Expected size.*Estimated time.*Training: 12/12.*exported .*Verified"
    assert re.search(order, done.stdout, re.DOTALL)
    assert not re.search(r"(?i)warning|it/s|\x1b|\r", done.stdout)
    assert {"model.safetensors", "report.html", "README.md", "LICENSE"} <= result(out)[0].keys()
    assert not (out / ".qatforge" / "work").exists()


def test_a_service_gives_the_same_result(cli, job, unbroken, tmp_path):
    with serving.serve(tmp_path / "service", real=True) as server:
        assert cli("run", *job, "--url", server.url, "--out", "out").code == 0
    assert result("out") == result(unbroken[0])


def test_after_a_failed_start_and_ctrl_c_the_result_is_the_same(cli, job, unbroken, ctrl_c_at):
    cli("run", *job, "--out", "out", "--text-column", "review").refused('"review"', "text, label")
    assert not Path("out").exists()

    ctrl_c_at(5)
    stopped = cli("run", *job, "--out", "out")
    assert stopped.code == 1 and "again to go on from the checkpoint" in stopped.err
    assert [path.name for path in Path("out").iterdir()] == [".qatforge"]
    cli("run", *job, "--out", "out", "--seed", 1).refused("another job", "--seed")

    done = cli("run", *job, "--out", "out")
    assert done.code == 0 and "Going on from the checkpoint" in done.out
    assert result("out") == result(unbroken[0])


def test_inspect_gives_the_plan(cli, job):
    options = [job[0], "--scheme", "w4a16", "--skip", "classifier"]
    plan = json.loads(cli("inspect", *options, "--json").out)
    layers = {layer["name"]: layer for layer in plan["layers"]}
    assert (plan["scheme"], plan["target"]) == ("w4a16", "onnx")
    assert layers["classifier"]["weight"] is None
    shown = cli("inspect", *options, "--all").out
    assert re.search(rf"classifier .*{re.escape(layers['classifier']['note'])}", shown)
    assert "bert: w4a16 for onnx" in shown
    assert "int4 per group of 32" in shown and "Expected size" in shown
    cli("inspect", job[0], "--skip", "absent").refused("absent")


def test_export_writes_a_finished_job_again_or_says_why_not(cli, unbroken):
    cli("export", unbroken[0], "--target", "gguf", "--out", "refused").refused("gguf")
    done = cli("export", unbroken[0], "--target", "torch", "--out", "again")
    assert done.code == 0 and "w4a8 for torch" in done.out
    assert result("again")[0]["model.safetensors"] == result(unbroken[0])[0]["model.safetensors"]
