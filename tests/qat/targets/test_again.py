import json

import pytest
import tiny

from qatforge.errors import InputError
from qatforge.qat.job import Inputs, run_job
from qatforge.qat.targets.again import export_again
from qatforge.spec import JobSpec


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    inputs = Inputs(
        tiny.llama(root / "model", num_hidden_layers=1), tiny.text(root / "a.txt"), None
    )
    spec = JobSpec(scheme="q4_0", target="torch", steps=0, device="cpu")
    run_job(spec, inputs, root / "out", root / "work", lambda event: None)
    return root / "out"


def test_a_job_goes_through_other_targets_and_comes_back_the_same(finished, tmp_path, llama_cpp):
    folder = finished
    for target in ("gguf", "onnx", "torch"):
        report, folder = export_again(folder, tmp_path / target, target), tmp_path / target
        assert report.target == target and report.verification.passed
        assert report.scores.exported is None and "not scored" in report.verification.notes[0]
        assert json.loads((folder / "report.json").read_text())["target"] == target
        assert (folder / "tokenizer.json").exists()
    for name in ("model.safetensors", "config.json"):
        assert (folder / name).read_bytes() == (finished / name).read_bytes()


def test_a_target_that_cannot_hold_the_codes_is_refused_and_nothing_is_left(finished, tmp_path):
    with pytest.raises(InputError, match="never rounds again"):
        export_again(finished, tmp_path / "out", "compressed-tensors")
    assert not any(tmp_path.iterdir())


def test_the_folders_are_checked_first(finished, tmp_path):
    with pytest.raises(InputError, match="is not empty"):
        export_again(finished, finished, "gguf")
    with pytest.raises(InputError, match=r"has no qatforge\.json"):
        export_again(tmp_path, tmp_path / "out", "gguf")
