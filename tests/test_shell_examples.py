"""Runs the `sh` blocks of the README and of docs/ in one shell, as a reader would type them.

Hub names resolve offline to tiny stand-ins, and servers get a free port.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import serving
import tiny

ROOT = Path(__file__).parents[1]
FIRST = [ROOT / name for name in ("README.md", "docs/rest.md", "docs/cli.md")]
PAGES = [*FIRST, *sorted(set(ROOT.glob("docs/*.md")) - {*FIRST})]
NOT_RUN = {
    r"make |pip install |\.ci/services|pytest ": "CI itself, and test_packaging.py",
    r"docker |deploy/\.env": "there is no Docker engine",
    r"python (-m )?benchmarks": "they take real models, and minutes",
    r"torchrun |--devices |--device cuda": "tests/qat/job/test_devices.py, on CPU processes",
}
PRELUDE = r"""
set -eEuo pipefail
trap 'echo "FAILED: $BASH_COMMAND"; tail -n 20 ./*.log' ERR
server=
await() { until grep -qs "$1" "$2"; do kill -0 $!; sleep 0.1; done; }
qatforge() {
    case $1 in
        serve)
            [[ -z $server ]] || { kill "$server"; wait "$server"; rm serve.log; }
            command qatforge "$@" --port "$PORT" >serve.log 2>&1 &
            server=$!
            await 'serves at' serve.log ;;
        worker)
            command qatforge "$@" >worker.log 2>&1 &
            await 'Worker ready' worker.log ;;
        *) command qatforge "$@" ;;
    esac
}
curl() { command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }
"""


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]


def commands():
    lines = "".join(blocks("sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if not any(re.search(each, line) for each in NOT_RUN)]


def lay_out_inputs(folder, script):
    tiny.text(folder / "train.txt")
    tiny.reviews(folder / "train.tsv")
    tiny.reviews(folder / "train.csv")
    (folder / "job.yaml").write_text(recipe := blocks("yaml")[0])
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        for path in tiny.classifier(folder / "zipped", num_hidden_layers=1).iterdir():
            archive.write(path, path.name)
    for name in set(re.findall(r"(?:run|inspect|model:) ([\w-]+/[\w.-]+)", script + recipe)):
        if name.startswith("timm/"):
            model = tiny.timm_resnet(folder / "model")
        else:
            build = tiny.classifier if "bert" in name else tiny.llama
            model = build(folder / "model", num_hidden_layers=1)
        serving.cache_model(model, name, folder / "hub")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_manuals_commands_run(tmp_path, need):
    need("QATFORGE_TEST_DATABASE_URL" in os.environ, "needs `.ci/services start`")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script = "\n".join(commands()).replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    lay_out_inputs(tmp_path, script)
    environment = {name: value for name, value in os.environ.items() if "QATFORGE" not in name}
    environment |= {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PORT": port,
        "QATFORGE_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    with serving.cluster() as urls:
        script = re.sub(r"postgresql://\S+", f"'{urls['database_url']}'", script)
        script = re.sub(r"s3://\S+", f"'{urls['storage_url']}'", script)
        command = ["bash", "-c", PRELUDE + script]
        shell = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
        try:
            assert shell.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    outs = re.findall(r"--out (\S+)", script)
    assert outs and all((tmp_path / out / "report.html").exists() for out in outs)
    assert (tmp_path / "model.onnx").stat().st_size > 10_000
