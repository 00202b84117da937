"""The project as users install it. Dependencies are borrowed from this environment by a .pth."""

import json
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import cheap_job
import pytest
import serving
import tiny
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FOLDERS = ("qatforge", "service", "kernels", "qat")
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, requirement):
        venv.create(folder, symlinks=True)
        self.python, self.qatforge = folder / "bin/python", folder / "bin/qatforge"
        (self.packages,) = folder.glob("lib/*/site-packages")
        self.borrow(*site.getsitepackages())
        install = ["install", "--ignore-installed", *OFFLINE, requirement]
        call(self.python, *PIP, *install, cwd=folder)

    def borrow(self, *folders):
        (self.packages / "borrowed.pth").write_text("\n".join(map(str, folders)))

    def files(self):
        package = self.packages / "qatforge"
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in FOLDERS:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    call(sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=repository)
    (built,) = repository.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("git"), f"git+{repository.as_uri()}")


def test_the_wheel_holds_every_source_file_under_one_name(wheel, repository):
    tracked = call("git", "ls-files", *FOLDERS, cwd=repository).split()
    files = [name for name in tracked if not (repository / name).is_symlink()]
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {"qatforge/" + name.removeprefix("qatforge/") for name in files}


def test_git_installs_the_same_files(from_git, from_wheel):
    assert from_git.files() == from_wheel.files()


@pytest.mark.parametrize("source", ["from_wheel", pytest.param("from_git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_main_job(source, request, tmp_path):
    installed = request.getfixturevalue(source)
    where = call(installed.python, "-c", "import qatforge; print(qatforge.__file__)", cwd=tmp_path)
    assert where.startswith(str(installed.packages))
    model = tiny.classifier(tmp_path / "bert", num_hidden_layers=1)
    data = tiny.reviews(tmp_path / "train.csv")
    options = ["--data", data, "--scheme", "w8a8", "--target", "onnx", "--steps", "2", "--json"]
    report = json.loads(call(installed.qatforge, "run", model, *options, cwd=tmp_path))
    assert report["verification"]["passed"]
    assert {"model.onnx", "report.html"} <= {path.name for path in tmp_path.glob("out/*/*")}


def link_distributions(requirements, folder):
    """Make `folder` a site-packages of these distributions and what they require, and no more."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(distribution.locate_file(top))
            link_distributions(distribution.requires or (), folder)


@pytest.fixture
def without_extras(from_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    link_distributions(project["dependencies"], folder)
    from_wheel.borrow(folder)
    yield from_wheel
    from_wheel.borrow(*site.getsitepackages())


def test_with_no_extra_the_sdk_and_the_cli_work_and_torch_is_absent(without_extras, tmp_path):
    serving.model_folder(tmp_path / "model")
    with serving.serve(tmp_path / "service") as server:
        code = f"""
from importlib.util import find_spec
from qatforge import Client
assert not find_spec("torch") and not find_spec("numpy")
Client({server.url!r}).submit(model="model").wait().download("sdk")
"""
        call(without_extras.python, "-c", code, cwd=tmp_path)
        options = ["--url", server.url, "--out", "cli"]
        call(without_extras.qatforge, "run", "model", *options, cwd=tmp_path)
    for out in ("sdk", "cli"):
        assert (tmp_path / out / "model.bin").read_bytes() == cheap_job.expected(0, 3)


def test_a_missing_extra_gets_one_clear_message(without_extras, tmp_path):
    serving.model_folder(tmp_path / "model")
    needs = {
        "run model": "train",
        "inspect model": "train",
        "serve": "server",
        "keys list": "server",
    }
    for line, extra in needs.items():
        command = [without_extras.qatforge, *line.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stderr
        assert f'pip install ".[{extra}]"' in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

    command = [without_extras.python, "-c", "from qatforge import qat"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert 'pip install ".[train]"' in done.stderr.splitlines()[-1]
