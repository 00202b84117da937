import copy

import onnx
import pytest
import tiny
import torch
import transformers
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.kernels.codes import Quantized
from qatforge.qat.freeze import assemble
from qatforge.qat.planning import Config, make_plan
from qatforge.qat.targets import check_exportable
from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.onnx import files
from qatforge.qat.targets.onnx.runtime import Opened, open_session, run
from qatforge.qat.targets.verification import compare_tensors, paired_outputs


def assert_agrees(frozen, out, inputs):
    compare_tensors(out, Contents(frozen))
    runtime = Opened(out, Contents(frozen), out.parent, torch.device("cpu"))
    output, expected = paired_outputs(runtime, inputs)
    assert torch.dist(output, expected) < 1e-5 * expected.norm()
    return runtime


def kinds(out):
    nodes = onnx.load(out.parent / "optimized.onnx", load_external_data=False).graph.node
    return {node.op_type for node in nodes}


def trained(model, scheme, inputs, **options):
    model = qat.prepare(model, scheme, example_inputs=inputs, **options)
    model.train()(**inputs)
    return qat.freeze(model)


class Mixed(nn.Module):
    """An embedding, convolutions, and a linear layer for each way to round an input."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(20, 32), nn.Conv1d(32, 32, 3, groups=32)
        self.layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(7)), nn.Linear(32, 3, False))

    def forward(self, ids):
        return self.layers(self.conv(self.table(ids).mT).mT)


def test_each_way_to_round_is_exact_and_on_integers(tmp_path):
    narrow, method = qat.Format(8), qat.Method
    rules = [
        qat.Rule(
            name="table",
            weight=method(qat.Format(2, span="full", granularity="group", group_size=16)),
        ),
        qat.Rule(name="conv", scheme="w4a8"),
        qat.Rule(name="layers.0", activation_method="abs_max"),
        qat.Rule(name="layers.1", activation_method="lsq", weight_method="abs_max"),
        qat.Rule(name="layers.2", scheme="w4a8"),
        qat.Rule(name="layers.3", scheme="w8a8", group_size=16),
        qat.Rule(name="layers.4", activation=method(qat.Format(4, span="full"), "moving_average")),
        qat.Rule(name="layers.5", activation=method(narrow, "moving_average").as_paddle()),
        qat.Rule(name="layers.6", activation=method(narrow).as_paddle()),
    ]
    torch.manual_seed(0)
    inputs = {"ids": torch.randint(20, (4, 9))}
    frozen = trained(Mixed(), "w8a8", inputs, target="onnx", rules=rules, record_outputs=True)
    qat.export(frozen, tmp_path / "out")
    assert assert_agrees(frozen, tmp_path / "out", {"ids": torch.randint(20, (3, 5))}).notes == []
    assert kinds(tmp_path / "out") >= {"DynamicQuantizeMatMul", "MatMulNBits", "QLinearConv"}


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(2048, 8), nn.Linear(2048, 8)

    def forward(self, x):
        return self.query(x) * self.key(x)


def test_siblings_share_one_gain_and_one_rounding_of_their_input(tmp_path):
    x = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0))
    x[:, 0] *= 100
    frozen = qat.freeze(qat.prepare(Siblings(), "w8a8", target="onnx", calibration=[x]))
    assert frozen.query.equaliser.active
    qat.export(frozen, tmp_path / "out")
    assert_agrees(frozen, tmp_path / "out", {"x": x})
    nodes = [node.op_type for node in onnx.load(tmp_path / "out/model.onnx").graph.node]
    assert (nodes.count("QuantizeLinear"), nodes.count("Mul")) == (1, 2)
    assert torch.equal(qat.load(tmp_path / "out")(x), frozen(x))


def test_a_model_prepared_for_torch_keeps_its_per_token_scales(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    inputs = {"input_ids": torch.randint(50, (1, 8))}
    frozen = trained(transformers.GPT2LMHeadModel(config), "w8a8", inputs)
    qat.export(frozen, tmp_path / "out", target="onnx")
    other = {"input_ids": torch.randint(50, (3, 11))}
    assert assert_agrees(frozen, tmp_path / "out", other).notes == []


def test_an_encoder_keeps_its_names_and_free_axes_and_no_paths(ship):
    shipped = ship(tiny.classifier, "w8a8", "onnx", settings={"num_hidden_layers": 1})
    session = open_session(shipped.out / "model.onnx", shipped.out.parent / "optimized.onnx")
    assert {each.name for each in session.get_inputs()} == shipped.task.example_inputs.keys()
    assert all(each.shape == ["batch", "length"] for each in session.get_inputs())
    assert [(each.name, each.shape) for each in session.get_outputs()] == [("logits", ["batch", 2])]
    for texts in (["good"], ["a dull film", "the cast was quite very good", ""]):
        inputs = shipped.loaded.tokenizer(texts, padding=True, return_tensors="pt")
        assert torch.allclose(run(session, inputs)[0], shipped.frozen(**inputs).logits, atol=0.1)
    assert "Attention" in kinds(shipped.out) and "Transpose" not in kinds(shipped.out)
    assert b".py" not in (shipped.out / "model.onnx").read_bytes()
    assert (shipped.out / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("build", "scheme"),
    [
        pytest.param(tiny.timm_resnet, "w8a8", marks=pytest.mark.slow),
        (lambda path: tiny.program(path.with_suffix(".pt2")), "w4a8"),
    ],
    ids=["timm", "program"],
)
def test_a_convolutional_graph_verifies_on_integers(ship, build, scheme):
    shipped = ship(build, scheme, "onnx", graph=True)
    verification = shipped.verify().verification
    assert verification.passed and verification.notes == []
    open_session(shipped.out / "model.onnx", shipped.out.parent / "optimized.onnx")
    assert "QLinearConv" in kinds(shipped.out) and not kinds(shipped.out) & {"Conv", "Add"}


def test_past_the_limit_of_protobuf_the_tensors_go_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_INLINE", 1000)
    inputs = {"input": torch.randn(2, 256)}
    frozen = trained(nn.Sequential(nn.Linear(256, 256)), "w4a8", inputs, target="onnx")
    qat.export(frozen, tmp_path / "out")
    graph, data = (path.stat().st_size for path in files.paths(tmp_path / "out"))
    assert graph < 4000 < 256 * 128 < data
    assert_agrees(frozen, tmp_path / "out", inputs)


class Branching(nn.Linear):
    def forward(self, input):
        return input if input.sum() > 0 else -input


def test_what_cannot_be_traced_is_refused_before_training(ship):
    shipped = ship(tiny.classifier, "w8a16", "torch")
    model = copy.deepcopy(shipped.loaded.model)
    plan = qat.plan_of(qat.prepare(model, "w8a8", target="onnx"))
    model.classifier = Branching(64, 2)
    with pytest.raises(InputError, match="cannot export this model"):
        check_exportable(shipped.loaded, plan, shipped.task, model)


def test_onnx_asks_for_an_example(tmp_path):
    frozen = qat.freeze(qat.prepare(nn.Sequential(nn.Linear(32, 4)), "w4a16", target="onnx"))
    with pytest.raises(InputError, match="example_inputs="):
        qat.export(frozen, tmp_path)


@pytest.mark.slow
def test_a_model_of_over_2_gb(tmp_path):
    rows, width = 2**19 + 2**14, 2**12
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(rows, width))
    plan = make_plan(model, Config("w8a16", "onnx"))
    codes = (torch.arange(rows) % 101).to(torch.int8)[:, None].repeat(1, width)
    weight = Quantized(codes, torch.full((rows, 1), 0.5), None, None, plan.sites[0].weight.format)
    ids = torch.tensor([7, rows - 1])
    qat.export(assemble(model, plan, {"0.weight": weight}, {}), tmp_path, example_inputs=ids)
    assert (tmp_path / "model.onnx.data").stat().st_size > 2**31
    (values,) = run(open_session(tmp_path / "model.onnx"), {"input": ids})
    assert torch.equal(values, codes[ids] * 0.5)
    (tmp_path / "model.onnx.data").unlink()
