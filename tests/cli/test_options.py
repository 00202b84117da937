import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import click
import pytest
import serving

from qatforge.cli import command, jobs, models
from qatforge.cli.order import read_order
from qatforge.resources import Status
from qatforge.schemes import Rule
from qatforge.spec import JobSpec

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()


def order(*arguments):
    given = models.run.make_context("run", [str(argument) for argument in arguments]).params
    names = ["model", "data", "eval", "out", *JobSpec.model_fields]
    return read_order(given["recipe"], {name: given[name] for name in names})


def commands(group, path=()):
    for name, found in group.commands.items():
        if hasattr(found, "commands"):
            yield from commands(found, (*path, name))
        else:
            yield " ".join((*path, name)), found


def test_every_field_of_the_spec_is_an_option_with_help():
    options = {option.name: option for option in models.run.get_params(click.Context(models.run))}
    for name, field in JobSpec.model_fields.items():
        assert "--" + name.replace("_", "-") in options[name].opts
        assert field.description and field.description in options[name].help
    assert set(models.PLAN_FIELDS) < set(JobSpec.model_fields)
    assert get_args(Status) == jobs.STATUSES


def test_the_manual_has_every_command_and_option():
    for name, found in commands(command):
        assert f"qatforge {name}" in MANUAL
        for option in found.get_params(click.Context(found)):
            if option.param_type_name == "option" and "--help" not in option.opts:
                assert re.search(rf"{option.opts[0]}\b", MANUAL), f"add {option.opts[0]} to cli.md"


def test_options_left_out_leave_the_specs_defaults(model):
    found = order(model)
    assert found.spec == JobSpec(name="model")
    assert (found.data, found.eval, found.out) == (None, None, Path("out/model-qat"))


EXPECTED = JobSpec(
    name="model",
    scheme="w4a16",
    group_size=64,
    lr=1e-4,
    graph=False,
    paddle=True,
    text_column="no",
    skip=["*.head"],
    rules=[Rule(name="*.fc", scheme="w8a16"), Rule(type="Conv2d", skip=True)],
)
RECIPES = {
    "job.yaml": """\ufeff
model: ../model
scheme: w4a16
group-size: 64
lr: 1e-4
graph: false
paddle: yes
steps:
text_column: no
skip: "*.head"
rules:
  - {name: "*.fc", scheme: w8a16}
  - {type: Conv2d, skip: true}
""",
    "JOB.TOML": """
model = "../model"
scheme = "w4a16"
group_size = 64
lr = 1e-4
graph = false
paddle = true
text-column = "no"
skip = ["*.head"]
rules = [{name = "*.fc", scheme = "w8a16"}, {type = "Conv2d", skip = true}]
""",
}


def test_options_of_every_kind(model):
    line = (
        "--scheme w4a16 --group-size 64 --lr 1e-4 --no-graph --paddle --text-column no "
        "--skip *.head --rule name=*.fc,scheme=w8a16 --rule type=Conv2d,skip=true"
    )
    assert order(model, *line.split()).spec == EXPECTED


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_says_the_same_and_the_command_line_wins(name, model, tmp_path):
    recipe = tmp_path / "recipes" / name
    recipe.parent.mkdir()
    recipe.write_text(RECIPES[name], encoding="utf-8")
    assert order(recipe).spec == EXPECTED
    assert order(recipe).model.samefile(model)
    changed = order("--recipe", recipe, "--no-paddle", "--lr", "1").spec
    assert changed == EXPECTED.model_copy(update={"paddle": False, "lr": 1})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("stpes: 3", ['no option "stpes"', 'mean "steps"']),
        ("steps: many", ["In job.yaml, steps cannot be 'many'"]),
        ("skip: [a", ["job.yaml cannot be read", "line 1"]),
        ("- steps", ["not a recipe"]),
        ("data: [a, b]", ["data must be one path"]),
        ("skip: " + "[" * 5000, ["cannot be read"]),
        ("#" * 1_000_001, ["over 1 MB"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_recipe(text, words, cli, model):
    Path("job.yaml").write_text(text)
    cli("run", model, "--recipe", "job.yaml").refused(*words)


BAD_INPUT = {
    "model --scheme w8": 'no scheme "w8"',
    "model --scheme nvfp4 --target gguf": "gguf cannot run nvfp4",
    "model --steps x --lr 0": "--steps cannot be 'x'",
    "model --task chat": "causal-lm",
    "model --data absent.csv": 'no file "absent.csv"',
    "model --data empty.csv": "empty.csv is empty",
    "model --eval sheet.xlsx": "sheet.xlsx is not a kind of file",
    "model --out taken": "holds other files (notes.txt)",
    "model --out empty.csv": "is a file",
    "model --out empty.csv/inner": "Cannot write to",
    "model --url 127.0.0.1": "not a URL",
    "./absent": "no model at",
    "weights.pt": "pickle",
    "truncated": "model.safetensors",
    "--steps 1": "Name a model",
}


@pytest.fixture
def bad_files(model, tmp_path):
    (tmp_path / "taken").mkdir()
    for name, content in {"taken/notes.txt": b"x", "empty.csv": b"", "sheet.xlsx": b"x"}.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "weights.pt").write_bytes(b"\x80\x04N.")
    weights = serving.model_folder(tmp_path / "truncated") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])


@pytest.mark.parametrize("line", BAD_INPUT)
def test_bad_input_gets_one_message_and_changes_nothing(line, cli, bad_files, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    cli("run", *line.split()).refused(BAD_INPUT[line])
    assert sorted(tmp_path.rglob("*")) == before


def test_help_and_refusals_import_nothing_that_they_do_not_need(bad_files, tmp_path):
    code = f"""
import contextlib, sys
from qatforge.cli import main

def check(lines, unwanted):
    for line in lines:
        with contextlib.suppress(SystemExit):
            main(line.split())
    assert not unwanted & set(sys.modules), unwanted & set(sys.modules)

check(["--help", "jobs list -h"], {{"pydantic"}})
check(["run --help"], {{"httpx", "jinja2", "rich", "yaml", "fastapi"}})
check(["run " + line for line in {list(BAD_INPUT)}], {{"torch", "numpy", "transformers"}})
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
