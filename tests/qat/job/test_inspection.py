"""`inspect_model` gives a job's plan and errors, by whichever route it loads the model."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
import transformers

from qatforge.errors import InputError
from qatforge.qat.job import inspect_model
from qatforge.qat.job.choices import plan_job
from qatforge.qat.models import load_model
from qatforge.qat.models.skeleton import ARCHITECTURES, load_skeleton
from qatforge.spec import JobSpec

SPECS = [
    JobSpec(),
    JobSpec(scheme="w4a4", record_outputs=True),
    JobSpec(scheme="nvfp4", skip=["*.1.*"]),
    JobSpec(scheme="q4_0"),
    JobSpec(scheme="w8a8", target="onnx", rules=[{"name": "*.0", "scheme": "w4a16"}]),
]


def save_model(directory, model_type, **config):
    if model_type == "bert":
        return tiny.classifier(directory, **config)
    if model_type != "distilbert":
        return tiny.llama(directory, model_type, torch.bfloat16, **{"head_dim": 16} | config)
    sizes = {"vocab_size": 32, "dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2}
    model_config = transformers.DistilBertConfig(**sizes, **config)
    transformers.DistilBertForSequenceClassification(model_config).save_pretrained(directory)
    tiny.word_tokenizer().save_pretrained(directory)
    return directory


def get_result_or_error(function, *arguments):
    try:
        return function(*arguments)
    except InputError as error:
        return str(error)


def create_plan(loaded, spec):
    return plan_job(loaded, spec, None, [])[1]


@pytest.mark.parametrize("model_type", [model_type for model_type, _ in ARCHITECTURES])
@pytest.mark.parametrize(
    "config",
    [{}, {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "num_labels": 3}],
    ids=["default", "variant"],
)
def test_skeleton_gives_the_plans_of_the_real_model(tmp_path, model_type, config):
    directory = save_model(tmp_path, model_type, **config)
    skeleton, loaded = load_skeleton(directory, None), load_model(directory)
    assert create_plan(skeleton, SPECS[0]) == create_plan(loaded, SPECS[0])
    for spec in SPECS[1:]:
        expected = get_result_or_error(create_plan, loaded, spec)
        assert get_result_or_error(create_plan, skeleton, spec) == expected


@pytest.mark.parametrize(
    ("model_type", "spec"),
    [
        ("gpt2", JobSpec()),
        ("llama", JobSpec(rules=[{"type": "LlamaMLP", "skip": True}])),
        ("llama", JobSpec(skip=["rotary_emb"])),
        ("bert", JobSpec(task="text-embedding")),
    ],
)
def test_inspect_model_gives_the_jobs_plan_where_no_skeleton_does(tmp_path, model_type, spec):
    directory = save_model(tmp_path, model_type)
    assert inspect_model(spec, directory) == create_plan(load_model(directory, spec.task), spec)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 96}, "do not have the shape"),
        ({"num_hidden_layers": 3}, "lacks 9 weights"),
        ({"tie_word_embeddings": False}, "lacks 1 weights"),
        ({"hidden_size": "wide"}, "cannot load config.json"),
    ],
)
def test_inspect_model_raises_the_jobs_error_for_a_wrong_config(tmp_path, changes, message):
    config_path = save_model(tmp_path, "llama") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    error_message = get_result_or_error(inspect_model, JobSpec(), tmp_path)
    assert message in error_message
    assert error_message == get_result_or_error(load_model, tmp_path)


def test_load_model_without_weights_gives_meta_parameters(tmp_path):
    model = load_model(tiny.llama(tmp_path), read_weights=False).model
    assert all(parameter.is_meta for parameter in model.parameters())


def test_inspect_command_exits_with_status_2_on_bad_input(tmp_path):
    command = [sys.executable, "-m", "qatforge", "inspect", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and "has no model.safetensors" in process.stderr


@pytest.mark.parametrize(
    ("model_type", "unused_packages"),
    [
        ("llama", {"transformers", "torch._dynamo", "pyarrow"}),
        ("gpt2", {"torchao", "torchvision", "scipy", "pyarrow"}),
    ],
)
def test_inspect_command_skips_unused_imports(tmp_path, model_type, unused_packages):
    directory = save_model(tmp_path, model_type)
    command = [sys.executable, "-X", "importtime", "-m", "qatforge", "inspect", "--verbose"]
    process = subprocess.run([*command, directory], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "torch" in imported and "Expected size" in process.stdout
    assert not imported & unused_packages
