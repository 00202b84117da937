"""Runs the examples in docs/ that need no server, and each row of the tables in docs/porting.md."""

import copy
import re
from pathlib import Path

import pytest
import torch

from qatforge import qat

DOCS = Path(__file__).parents[1] / "docs"
PORTING = (DOCS / "porting.md").read_text()
ROWS = re.findall(r"^\| ([^|]+) \| `([^|]+)` \|$", PORTING, re.MULTILINE)
PLAIN = 'prepare(net, "w8a8")'


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def set_up():
    torch.manual_seed(0)
    exec(blocks(PORTING)[0], names := {})
    return names


@pytest.fixture
def names(set_up, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return set_up | {name: copy.deepcopy(set_up[name]) for name in ("net", "trained")}


def outputs_after_a_step(model, x):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)
    model(x).square().mean().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    optimizer.step()
    model(x)
    return model.eval()(x)


@pytest.mark.parametrize("code", [code for _, code in ROWS], ids=[name for name, _ in ROWS])
def test_each_row_runs(names, code):
    torch.manual_seed(0)
    plain, x = eval(PLAIN, names), names["x"]
    result = eval(code, names)
    if code.startswith("export"):
        loaded = qat.load(next(Path().iterdir()))
        torch.testing.assert_close(loaded(x), qat.freeze(names["trained"])(x))
    elif code.startswith("prepare(net"):
        outputs = outputs_after_a_step(result, x)
        torch.testing.assert_close(qat.freeze(result)(x), outputs)
        is_plain = qat.plan_of(result) == qat.plan_of(plain)
        assert (is_plain and torch.equal(outputs, outputs_after_a_step(plain, x))) == (
            code == PLAIN
        )
    else:
        assert result is not None


def test_the_training_example_moves_the_weights(names):
    before = names["trained"].get_submodule("0").weight.clone()
    exec(blocks(PORTING)[1], names)
    after = names["trained"].get_submodule("0").weight
    assert after.isfinite().all() and not torch.equal(after, before)


def test_every_public_name_of_torchaos_qat_has_a_row():
    theirs = pytest.importorskip("torchao.quantization.qat").__all__
    mapped = set(re.findall(r"\w+", " ".join(name for name, _ in ROWS)))
    assert set(theirs) - mapped == set()


@pytest.mark.parametrize(
    ("page", "written"),
    [("library", "out/model.onnx"), ("graph", "graph.svg"), ("data", "data.npz")],
)
def test_the_examples_of_a_page_run(page, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks((DOCS / f"{page}.md").read_text())), {})
    assert Path(written).stat().st_size > 0
    for program in Path().glob("*.pt2"):
        assert qat.graph.from_program(program)[0].layer_order()
