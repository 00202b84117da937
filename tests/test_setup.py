"""The Makefile's choice of interpreter, with mock programs on a PATH of their own."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from qatforge.extras import MAX_TRAIN_PYTHON, MissingExtra, needs

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
SYSTEM_PROGRAMS = ("cat", "cp", "dirname", "grep", "ls", "make", "mkdir", "mktemp", "rm", "touch")
# Answers the version query, creates an environment with a copy of itself, and logs other calls.
MOCK_PYTHON = """case "$*" in
    -c*) echo {version} ;;
    "-m venv --clear"*) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"
        touch "$4/bin/pip"; echo "$0" >"$4/pyvenv.cfg" ;;
    "-m venv"*) exit 1 ;;
    "-m pip config list") echo "${{PIP_CONFIG:-}}" ;;
    *) echo "$*" >>calls.log; [ "$2" != "${{FAILING_MODULE:-}}" ] ;;
esac"""


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def write_python(path, version=VERSION):
    return write_program(path, MOCK_PYTHON.format(version=version))


@pytest.fixture
def checkout(tmp_path):
    """A checkout on a machine whose python3 is 3.15, with a pyenv shim that fails."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    write_program(tmp_path / f"shims/python{VERSION}", "echo 'command not found' >&2; exit 127")
    write_python(tmp_path / "bin/python3", "3.15")
    for name in SYSTEM_PROGRAMS:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def run_make(checkout, **environment):
    environment |= {"PATH": f"{checkout}/shims:{checkout}/bin", "HOME": str(checkout)}
    command = ["make", "--silent", "install"]
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def get_base_python(checkout):
    return Path((checkout / ".venv/pyvenv.cfg").read_text().strip())


def get_installers(checkout):
    calls = (checkout / "calls.log").read_text().splitlines()
    return [call.split()[1] for call in calls if call.endswith("--editable .[dev]")]


@pytest.mark.parametrize(
    "path", [f"bin/python{VERSION}", "bin/python3", f".pyenv/versions/{VERSION}.2/bin/python3"]
)
def test_make_finds_the_required_python(checkout, path):
    python = write_python(checkout / path)
    result = run_make(checkout)
    assert (result.returncode, result.stderr) == (0, "")
    assert get_base_python(checkout) == python


def test_make_gets_a_missing_python_from_uv(checkout):
    python = write_python(checkout / "managed/python")
    write_program(checkout / "bin/uv", f'case "$*" in *"--python {VERSION} "*) echo {python}; esac')
    assert run_make(checkout).returncode == 0
    assert get_base_python(checkout) == python


@pytest.mark.parametrize("has_uv", [False, True])
def test_make_stops_with_one_line_without_the_required_python(checkout, has_uv):
    write_python(checkout / f"bin/python{VERSION}", f"{VERSION}t")  # a free-threaded build
    if has_uv:
        write_program(checkout / "bin/uv", "echo 'download failed' >&2; exit 2")
    result = run_make(checkout)
    message, make_error = result.stderr.splitlines()
    assert f"Install Python {VERSION}" in message and make_error.startswith("make: ***")
    assert not (checkout / ".venv").exists()


def test_make_installs_once(checkout):
    write_python(checkout / "bin/python3")
    assert [run_make(checkout).returncode for _ in range(2)] == [0, 0]
    assert get_installers(checkout) == ["uv"]


def test_make_replaces_an_environment_of_another_python(checkout):
    write_python(checkout / "bin/python3")
    run_make(checkout)
    write_python(checkout / ".venv/bin/python", "3.12")
    assert "Replacing .venv" in run_make(checkout).stdout
    assert get_installers(checkout) == ["uv", "uv"]


def test_make_keeps_a_directory_that_is_not_an_environment(checkout):
    write_python(checkout / "bin/python3")
    user_file = write_program(checkout / ".venv/notes", "")
    assert "is not a virtual environment" in run_make(checkout).stderr
    assert user_file.exists()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"PIP_CONFIG": "global.index-url='file:///index'"}, ["pip"]),
        ({"FAILING_MODULE": "uv"}, ["uv", "pip"]),
    ],
)
def test_make_installs_with_pip_where_uv_cannot(checkout, environment, expected):
    write_python(checkout / "bin/python3")
    assert run_make(checkout, **environment).returncode == 0
    assert get_installers(checkout) == expected


def test_create_venv_recognizes_a_real_interpreter(checkout):
    (checkout / ".python-version").write_text("{}.{}\n".format(*sys.version_info))
    write_program(checkout / ".venv/bin/pip", "")
    (checkout / ".venv/bin/python").symlink_to(os.path.realpath(sys.executable))
    subprocess.run([checkout / "scripts/create-venv", checkout / ".venv"], check=True)


def test_python_version_agrees_across_files():
    assert ".".join(map(str, MAX_TRAIN_PYTHON)) == VERSION
    assert f"ARG BASE=python:{VERSION}-" in (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    (guard,) = {Requirement(requirements[0]) for requirements in extras.values()}
    major, minor = MAX_TRAIN_PYTHON
    assert str(guard.specifier).endswith(f"use.python.{VERSION}")
    assert not guard.marker.evaluate({"python_version": VERSION})
    assert guard.marker.evaluate({"python_version": f"{major}.{minor + 1}"})


@pytest.mark.parametrize(("max_version", "has_hint"), [((3, 11), True), ((3, 99), False)])
def test_missing_extra_names_the_required_python(monkeypatch, max_version, has_hint):
    monkeypatch.setattr("qatforge.extras.MAX_TRAIN_PYTHON", max_version)
    with pytest.raises(MissingExtra) as error, needs("train", "A job"):
        raise ModuleNotFoundError(name="torch")
    assert ("so use Python 3.11" in str(error.value)) == has_hint
