"""The examples of users' own training loops, on tiny models."""

import runpy
from pathlib import Path

import onnxruntime
import pytest
import tiny
import torch
import transformers

from qatforge import qat

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    """Runs an example, checks that its loop trained the prepared model, and gives that model."""
    prepare, seen = qat.prepare, {}

    def watched(*arguments, **options):
        model = seen["model"] = prepare(*arguments, **options)
        seen["start"] = {name: value.detach().clone() for name, value in model.named_parameters()}
        return model

    def run(name, *arguments):
        monkeypatch.setattr(qat, "prepare", watched)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        model = seen["model"].cpu().eval()
        moved = [n for n, p in model.named_parameters() if not p.equal(seen["start"][n].cpu())]
        assert any("quantizer" in name for name in moved)
        assert any(name.endswith(".weight") and "quantizer" not in name for name in moved)
        return model

    return run


def test_the_plain_loop_ships_what_it_trained(run_example, tmp_path):
    model, text = tiny.llama(tmp_path / "llama"), tiny.text(tmp_path / "train.txt", 20)
    out = tmp_path / "out"
    trained = run_example("plain_loop.py", model, text, out, "--steps", 3, "--length", 32)

    shipped = transformers.AutoModelForCausalLM.from_pretrained(out)
    inputs = transformers.AutoTokenizer.from_pretrained(out)("a fine film", return_tensors="pt")
    assert (out / "model.safetensors").stat().st_size < (model / "model.safetensors").stat().st_size
    torch.testing.assert_close(shipped(**inputs).logits, trained(**inputs).logits)


def test_the_trainer_ships_what_it_trained(run_example, tmp_path):
    model = tiny.classifier(tmp_path / "bert", num_hidden_layers=1)
    out = tmp_path / "out"
    trained = run_example("trainer.py", model, tiny.reviews(tmp_path / "a.csv"), out, "--steps", 3)

    texts = [text for text, _ in tiny.sentences(8, seed=1)]
    inputs = tiny.word_tokenizer()(texts, padding=True, return_tensors="pt")
    session = onnxruntime.InferenceSession(out / "model.onnx")
    (shipped,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    wanted = trained(**inputs).logits.detach()
    assert torch.dist(torch.from_numpy(shipped), wanted) < 0.02 * wanted.norm()
