import json
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.graph import draw, load_graph, save_graph, to_graph

SVG = "{http://www.w3.org/2000/svg}"


class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, ids):
        x = self.table(ids) + self.shift + torch.ones(4, dtype=torch.int64)
        return self.head(x + x.tanh()).masked_fill(ids[..., None] == 0, -torch.inf)


@pytest.fixture(scope="module")
def graph():
    return to_graph(Masks(), torch.ones(2, 3, dtype=torch.int64), points="all")


def test_a_saved_graph_is_rebuilt_without_its_weights(graph, tmp_path, stubs):
    save_graph(graph, tmp_path / "graph.json")
    loaded = load_graph(tmp_path / "graph.json")
    assert loaded.head.weight is loaded.table.weight and not loaded.head.weight.any()
    assert stubs(loaded) == stubs(graph) != []
    loaded.load_state_dict(graph.state_dict())
    ids = torch.arange(7)[None]
    assert torch.equal(loaded(ids), graph(ids))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.ops.aten.tanh.default", "os.getcwd", "not among the operators"),
        ('"target":"shift"', '"target":"forward"', "which it does not hold"),
        ('"shift"', '"__class__"', "not a plain name"),
        ('"shift"', '"training"', "for itself"),
        ('"Linear"', '"DataParallel"', "layer of the type"),
        ('"torch":"int64"', '"torch":"load"', "no dtype"),
        ('"ref":"ids"', '"ref":"nothing"', "no earlier step"),
        ('"format_version":1', '"format_version":2', "format_version"),
        ("{", "[", "not a graph"),
    ],
)
def test_a_changed_file_is_refused(graph, tmp_path, old, new, message):
    save_graph(graph, path := tmp_path / "graph.json")
    assert old in path.read_text() and json.loads(path.read_text())
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_graph(path)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    class Rare(nn.Linear):
        def forward(self, x):
            return super().forward(x).digamma()

    with pytest.raises(InputError, match="digamma"):
        save_graph(to_graph(Rare(2, 2), torch.ones(2, 2)), tmp_path / "graph.json")


def boxes(column, look):
    return ["\n".join(box.itertext()) for box in column if box.get("class") == look]


def test_the_drawing_marks_quantizers_and_keeps_names_as_text(residual, images):
    name = "<script>&\x1b"
    model = nn.Sequential()
    model.add_module(name, residual())
    after = qat.prepare(model, "w8a8", target="onnx", graph=True, calibration=[images])
    svg = ElementTree.fromstring(draw(to_graph(model, images), after))

    left, right = svg.findall(f"{SVG}g")
    assert boxes(left, "quantized") == []
    assert "<script>&?.stem: Conv2d" in boxes(left, "plain")
    stem, stub, depthwise, *_ = boxes(right, "quantized")
    assert "weight: int8" in stem and "input: uint8" in stem and "input: uint8" in stub
    assert "weight: int8" in depthwise and "input" not in depthwise
    assert {node.tag.removeprefix(SVG) for node in svg.iter()} == {
        *("svg", "title", "rect", "g", "text", "path")
    }
    assert any("C" in path.get("d") for path in left.iter(f"{SVG}path")), "the shortcut's arc"
