import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from qatforge.errors import InputError
from qatforge.intake.hub import is_hub_name
from qatforge.intake.models import admit_model


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"weight": np.ones(1000, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    return folder


def refusal(path):
    with pytest.raises(InputError) as caught:
        admit_model(path, path.parent / "scratch")
    return str(caught.value)


@pytest.mark.parametrize("as_archive", [False, True])
def test_only_known_files_are_admitted(folder, tmp_path, as_archive):
    for name in ("modeling.py", "pytorch_model.bin", "other.safetensors", "vocab.txt"):
        (folder / name).write_text("x")
    if as_archive:
        shutil.make_archive(str(folder), "zip", tmp_path, "model")
    for _ in range(2):  # a resumed job finds its scratch folder used
        path = folder.with_suffix(".zip") if as_archive else folder
        admitted = admit_model(path, tmp_path / "scratch")
        names = {path.name for path in admitted.iterdir() if path.is_file()}
        assert names == {"config.json", "model.safetensors", "vocab.txt"}


@pytest.mark.parametrize("size", [0, 5, 20, 2000])
def test_truncated_weights(folder, size):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:size])
    assert refusal(folder).startswith(f"model.safetensors is truncated: it has {size:,} bytes")


def test_pickles_under_any_name(folder):
    (folder / "model.safetensors").write_bytes(pickle.dumps(list(range(100))))
    assert "model.safetensors is a pickle" in refusal(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin is a pickle" in refusal(folder)
    assert "pytorch_model.bin is a pickle" in refusal(folder / "pytorch_model.bin")


def test_a_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "auto_map", {"AutoModel": "modeling.Model"}),
        ("config.json", "attn_implementation", "owner/kernel"),
        ("config.json", "_attn_implementation", {"": "flash_attention_2"}),
        ("config.json", "experts_implementation", "owner/kernel"),
        ("config.json", "transformers_weights", "adapter_model.bin"),
        ("config.json", "configuration_files", ["config.4.0.0.json"]),
        ("config.json", "checkpoint_path", "other.pt"),
        ("config.json", "architecture", "hf-hub:owner/model"),
        ("tokenizer_config.json", "vocab", "../words.txt"),
        ("tokenizer_config.json", "fast_tokenizer_files", ["tokenizer.4.0.0.json"]),
        ("special_tokens_map.json", "merges", "../merges.txt"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_settings_that_load_other_things(folder, file, key, value, nested):
    settings = {"inner": [{key: value}]} if nested else {key: value}
    (folder / file).write_text(json.dumps(settings))
    assert f"{file} sets {key!r}" in refusal(folder)


def test_stale_paths_are_dropped_and_labels_are_not_settings(folder, tmp_path):
    kept = {"attn_implementation": "sdpa", "label2id": {"auto_map": 1}, "vocab_file": None}
    (folder / "config.json").write_text(json.dumps(kept | {"tokenizer_file": "../other.json"}))
    admitted = admit_model(folder, tmp_path / "scratch")
    assert json.loads((admitted / "config.json").read_text()) == kept


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"quantization_config": {"bits": 4}}', "already quantized"),
        ("config.json", '{"model_type": ', "not valid JSON"),
        ("config.json", '{"a":' * 50 + "1" + "}" * 50, "nested more than"),
        ("adapter_config.json", "{}", "merge_and_unload"),
    ],
)
def test_other_folders_that_make_no_model(folder, file, content, message):
    (folder / file).write_text(content)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("part.bin", "not a safetensors file"),
        ("../part.safetensors", "not a safetensors file"),
        ("absent.safetensors", "absent.safetensors is missing"),
    ],
)
def test_shards(folder, tmp_path, shard, message):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "first.safetensors"}}))
    assert (admit_model(folder, tmp_path / "scratch") / "first.safetensors").is_file()
    index.write_text(json.dumps({"weight_map": {"a": "first.safetensors", "b": shard}}))
    assert message in refusal(folder)


def test_hub_names():
    assert all(map(is_hub_name, ["gpt2", "timm/resnet18.a1_in1k", "a/b@v1.0"]))
    paths = ["/a/b", "./a", "../a", "a/b/c", "a/..", "~/a", "model.pt2", "a/b.zip", "a\n", ""]
    assert not any(map(is_hub_name, paths))


def test_intake_needs_no_heavy_library():
    code = (
        "import sys, qatforge.intake.hub, qatforge.intake.datasets;"
        "assert not {'torch', 'numpy', 'pyarrow', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
