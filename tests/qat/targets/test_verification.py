"""Verification must fail when the file is not the model that was trained."""

import dataclasses
import json
import shutil
from copy import deepcopy
from unittest.mock import Mock, create_autospec

import gguf
import numpy as np
import onnx
import pytest
import tiny
import torch
from onnx import numpy_helper
from safetensors.torch import load_file, save_file

from qatforge.errors import VerificationError
from qatforge.qat import targets
from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.native.runtime import InTorch
from qatforge.qat.targets.verification import compare_tensors

LAYER = "model.layers.0.mlp.down_proj"
BERT_LAYER = "bert.encoder.layer.0.output.dense"


@pytest.fixture(scope="module")
def originals(ship):
    return {
        "onnx": ship(tiny.classifier, "w8a8", "onnx", settings={"num_hidden_layers": 1}),
        "gguf": ship(tiny.llama, "q4_0", "gguf"),
        "compressed-tensors": ship(tiny.llama, "w4a8", "compressed-tensors"),
        "torch": ship(tiny.llama, "w3a16", "torch"),
    }


@pytest.fixture
def copy_of(originals, tmp_path):
    def copy_of(target):
        out = shutil.copytree(originals[target].out, tmp_path / "out")
        return dataclasses.replace(originals[target], out=out)

    return copy_of


def flip_safetensors(out, name):
    tensors = {key: value.clone() for key, value in load_file(out / "model.safetensors").items()}
    tensors[name].view(torch.uint8).view(-1)[0] ^= 1
    save_file(tensors, out / "model.safetensors")


def change_onnx(out, name, change):
    model = onnx.load(out / "model.onnx")
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    values = numpy_helper.to_array(tensor).copy()
    change(values.reshape(-1))
    tensor.CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, out / "model.onnx")


def flip_onnx(out, name):
    change_onnx(out, name, lambda values: np.bitwise_xor.at(values.view(np.uint8), 0, 1))


def flip_gguf(out, byte):
    tensor = gguf.GGUFReader(out / "model.gguf", "r+").tensors[3]
    tensor.data[0, byte] ^= 1


@pytest.mark.parametrize(
    ("target", "flip", "where"),
    [
        ("onnx", flip_onnx, f"{BERT_LAYER}.weight.codes"),
        ("onnx", flip_onnx, f"{BERT_LAYER}.weight.scale"),
        ("onnx", flip_onnx, f"{BERT_LAYER}.input_quantizer.scale"),
        ("gguf", flip_gguf, 2),
        ("gguf", flip_gguf, 0),
        ("compressed-tensors", flip_safetensors, f"{LAYER}.weight_packed"),
        ("compressed-tensors", flip_safetensors, f"{LAYER}.weight_scale"),
        ("torch", flip_safetensors, f"{LAYER}.weight.codes"),
        ("torch", flip_safetensors, f"{LAYER}.weight.scale"),
    ],
)
def test_one_wrong_bit_in_a_code_or_a_scale_is_caught(copy_of, target, flip, where):
    shipped = copy_of(target)
    flip(shipped.out, where)
    with pytest.raises(VerificationError, match="in 1 of its codes and scales"):
        shipped.verify()


def test_a_fault_between_two_quantizers_is_not_hidden_by_following_their_ties(copy_of):
    shipped = copy_of("onnx")
    bias = "bert.encoder.layer.0.intermediate.dense.bias"
    change_onnx(shipped.out, bias, lambda values: np.add(values, 0.02, out=values))
    with pytest.raises(VerificationError, match="outputs diverge"):
        shipped.verify()


@pytest.mark.parametrize("target", ["compressed-tensors", "torch"])
def test_right_codes_under_a_wrong_config_are_caught(copy_of, target):
    shipped = copy_of(target)
    config = json.loads((shipped.out / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 500.0
    (shipped.out / "config.json").write_text(json.dumps(config))
    with pytest.raises(VerificationError, match="outputs diverge"):
        shipped.verify()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.rope.freq_base", 500.0, "outputs diverge"),
        ("tokenizer.ggml.add_bos_token", True, "tokenizes held-out text unlike"),
    ],
)
def test_right_codes_under_wrong_gguf_metadata_are_caught(copy_of, llama_cpp, key, value, message):
    shipped = copy_of("gguf")
    field = gguf.GGUFReader(shipped.out / "model.gguf", "r+").fields[key]
    field.parts[field.data[0]][0] = value
    with pytest.raises(VerificationError, match=message):
        shipped.verify()


def test_without_llama_cpp_the_report_says_what_was_not_checked(originals, monkeypatch):
    monkeypatch.setenv("PATH", "")
    verified = originals["gguf"].verify()
    assert verified.verification.passed is None and verified.score is None
    assert verified.verification.mismatched_codes == 0
    assert "were not checked" in verified.verification.notes[0]


def test_verify_runs_each_model_once_per_batch(originals, monkeypatch):
    shipped = originals["compressed-tensors"]
    task, predict = shipped.task, InTorch.predict
    (batch,) = task.evaluation
    flipped = type(batch)({name: ids.flip(1) for name, ids in batch.inputs.items()})
    monkeypatch.setattr(task, "evaluation", [batch, flipped])
    float_predictor = Mock(wraps=task.predictor(shipped.loaded.model))
    candidates = {"frozen": task.predictor(shipped.frozen)}
    expected = task.compare(task.predictor(shipped.loaded.model), candidates, task.evaluation)
    file_predictor = create_autospec(predict, side_effect=predict)
    monkeypatch.setattr(InTorch, "predict", file_predictor)

    arguments = shipped.out, shipped.frozen, shipped.loaded, task, shipped.out.parent
    verified = targets.verify(*arguments, float_predictor)
    assert float_predictor.call_count == file_predictor.call_count == 2
    assert verified.float_score == expected["float"]
    assert verified.score.kl == pytest.approx(expected["frozen"].kl, rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["onnx", "gguf", "compressed-tensors", "torch"])
def test_export_from_a_gpu_writes_the_same_weights(originals, target, tmp_path):
    shipped = originals[target]
    frozen, loaded = deepcopy(shipped.frozen).cuda(), shipped.loaded
    targets.export(frozen, tmp_path, tokenizer=loaded.tokenizer, dtype=loaded.stored_dtype)
    compare_tensors(tmp_path, Contents(frozen))
    compare_tensors(tmp_path, Contents(shipped.frozen))
