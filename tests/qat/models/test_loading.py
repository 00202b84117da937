import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

from qatforge.errors import InputError
from qatforge.intake.models import admit_model
from qatforge.qat.models import load_model


def load(path, task=None):
    return load_model(admit_model(path, path.parent / "scratch"), task)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("build", "task"),
    [
        (tiny.classifier, "text-classification"),
        (tiny.llama, "causal-lm"),
        (tiny.embedder, "text-embedding"),
        (tiny.vit, "image-classification"),
        (tiny.timm_resnet, "image-classification"),
    ],
)
def test_the_task_is_inferred(tmp_path, build, task):
    loaded = load(build(tmp_path / "model"))
    assert loaded.task == task
    assert not loaded.model.training
    assert (loaded.processor is None) == (loaded.tokenizer is not None) == ("image" not in task)


def test_timm_weights_are_the_files(tmp_path):
    folder = tiny.timm_resnet(tmp_path / "model")
    state = load(folder).model.timm_model.state_dict()
    torch.testing.assert_close(state, load_file(folder / "model.safetensors"))


def test_the_stored_type_comes_from_the_weights(tmp_path):
    folder = change_config(tiny.llama(tmp_path / "model", dtype=torch.bfloat16), dtype="float16")
    loaded = load(folder)
    assert (loaded.stored_dtype, loaded.model.dtype) == (torch.bfloat16, torch.float32)


def test_the_task_can_be_overridden_but_no_head_is_made_up(tmp_path):
    assert load(tiny.classifier(tmp_path / "a"), "text-embedding").task == "text-embedding"
    with pytest.raises(InputError, match=r"lacks 2 weights .* such as classifier"):
        load(tiny.embedder(tmp_path / "b"), "text-classification")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "homemade"}, "model_type 'homemade'"),
        ({"intermediate_size": 96}, "do not have the shape"),
        ({"num_hidden_layers": 3}, "lacks 16 weights"),
        ({"hidden_size": "wide"}, "cannot load config.json"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load(change_config(tiny.classifier(tmp_path / "model"), **changes))


def test_a_missing_tokenizer(tmp_path):
    folder = tiny.classifier(tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="no tokenizer"):
        load(folder)
    assert load(folder, "tensors").tokenizer is None
