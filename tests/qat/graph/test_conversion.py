import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.graph import from_program, to_graph

FREE_BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight
        self.twice = nn.Linear(8, 8)
        self.mix, self.shift = nn.Parameter(torch.randn(8, 8)), torch.randn(8)

    def forward(self, ids, scale=1.0):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            positions = torch.arange(ids.shape[1], device=ids.device)[:, None].float()
        x = self.twice(self.twice(self.table(ids) + positions + self.shift)) @ self.mix
        return {"logits": self.head(x) * scale, "more": (x, None)}


def test_layers_keep_their_names_and_ties_at_any_batch_and_length():
    model = Tied()
    graph = to_graph(model, torch.randint(11, (1, 5)))
    assert graph.layer_order() == ["table", "twice", "mix_layer", "head"]
    assert type(graph.head) is nn.Linear and graph.table.padding_idx == 0
    assert graph.head.weight is graph.table.weight is model.table.weight
    for shape in ((1, 1), (3, 9)):
        ids = torch.randint(11, shape)
        assert_close(graph(ids=ids), model(ids))

    for twin in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert twin.head.weight is twin.table.weight is not model.table.weight
        assert_close(twin(ids), model(ids))
    assert copy.deepcopy(graph).bfloat16()(ids)["logits"].dtype == torch.bfloat16
    assert copy.deepcopy(graph).to("meta")(ids.to("meta"))["logits"].is_meta


def test_a_graph_exports_again_and_loads_with_its_ties(tmp_path):
    model, ids = Tied(), torch.randint(11, (3, 9))
    graph = to_graph(model, torch.randint(11, (2, 5)))
    shapes = {"ids": dict.fromkeys((0, 1), torch.export.Dim.AUTO)}
    program = torch.export.export(graph, (), graph.blank_inputs(), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "tied.pt2")
    loaded, example = from_program(tmp_path / "tied.pt2")
    assert list(example) == ["ids"] and loaded.inputs_spec == {"ids": (torch.int64, (None, None))}
    assert loaded.head.weight is loaded.table.weight
    assert isinstance(loaded.table, nn.Embedding)
    assert_close(loaded(ids), model(ids))


@pytest.mark.parametrize("form", ["as exported", "decomposed", "half"])
def test_a_program_trains_in_eval_mode_with_batch_norm_folded(residual, images, tmp_path, form):
    model = nn.Sequential(residual(), nn.Dropout(0.5)).eval()
    expected = model(images)
    dtype = torch.float16 if form == "half" else torch.float32
    program = torch.export.export(model.to(dtype), (images.to(dtype),), dynamic_shapes=FREE_BATCH)
    torch.export.save(
        program.run_decompositions() if form == "decomposed" else program, tmp_path / "m.pt2"
    )

    graph, _ = from_program(tmp_path / "m.pt2")
    assert graph.layer_order() == ["0.stem", "0.depthwise", "0.head"]
    assert graph.get_submodule("0.head").weight.dtype == dtype
    output = graph.float().train()(images[:1])
    assert_close(output, expected[:1], atol=0.02 if form == "half" else 1e-5, rtol=0)
    output.sum().backward()
    assert not any("norm" in name for name in graph.state_dict())
    assert [bool(parameter.grad.any()) for parameter in graph.parameters()] == [True] * 6


def test_every_kind_of_convolution_is_lifted():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 4, 3, padding="same", dilation=2)),
        nn.Unflatten(2, (2, 4)),
        nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2),
        nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"),
        nn.Unflatten(3, (2, 5)),
        nn.Conv3d(6, 2, 1, bias=False),
    )
    x = torch.randn(2, 2, 8)
    graph = to_graph(model, x)
    types = [type(graph.get_submodule(path)) for path in graph.layer_order()]
    assert types == [nn.Conv1d, nn.ConvTranspose2d, nn.Conv2d, nn.Conv3d]
    assert_close(graph(x), model(x))


def test_a_weight_that_is_also_read_directly_stays_tied_and_the_plan_says_so():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.encode = nn.Linear(8, 64), nn.Linear(64, 2)

        def forward(self, x):
            return self.encode(self.wide(x)) @ self.encode.weight

    x = torch.randn(3, 8)
    model = qat.prepare(Autoencoder(), "w4a16", graph=True, example_inputs=x)
    assert model.weight_of_encode is model.encode.weight
    assert [site.module for site in qat.plan_of(model).sites if site.weight] == ["wide"]
    assert_close(qat.freeze(model)(x), model.eval()(x))


def test_a_layer_holds_only_what_it_applies():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.gain = nn.Parameter(torch.rand(4, 1))

        def forward(self, x):
            return x @ (self.weight * self.gain).T + self.bias

    model, x = nn.Sequential(Scaled()), torch.randn(3, 4)
    graph = to_graph(model, x)
    assert set(graph.state_dict()) == {"0.weight", "bias_of_0"}
    assert_close(graph(x), model(x))


def test_writes_through_a_view_are_kept_and_get_no_stub(stubs):
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.two = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            y, z = self.one(x), self.two(x)
            before = y[:, :2]
            y += z
            y[:, 0] = 5
            return before + z[:, :2]

    model, x = Writes(), torch.randn(3, 4)
    graph = to_graph(model, x, points="all")
    assert_close(graph(x), model(x))
    assert stubs(graph) == []


def test_capture_leaves_the_model_as_it_was(residual, images):
    model = residual().train()
    model.norm1.eval()
    before = copy.deepcopy(model.state_dict())
    graph = to_graph(model, images, fold=False)
    assert_close(model.state_dict(), before)
    assert (model.training, model.norm1.training, model.norm2.training) == (True, False, True)
    assert (graph.training, graph.norm1.training, graph.norm2.training) == (True, False, True)


def test_a_call_unlike_the_example_is_refused(residual, images):
    with pytest.raises(InputError, match=r"shape \[any, 3, 12, 12\], not \[6, 3, 8, 12\]"):
        to_graph(residual(), images)(images[:, :, :8])
    ids = torch.randint(11, (2, 5))
    graph = to_graph(Tied(), {"ids": ids, "scale": 2.0})
    assert_close(graph(ids), graph(ids, scale=2.0))
    with pytest.raises(InputError, match=r"scale=2\.0, which is fixed"):
        graph(ids, 3.0)
    with pytest.raises(InputError, match="captured with ids, scale, and is called with ids, mask"):
        graph(ids, mask=ids)


def test_a_model_that_branches_on_values_is_refused():
    class Branches(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight) if x.sum() > 0 else x

    with pytest.raises(InputError, match=r"cannot capture this model.*turn graph mode off"):
        to_graph(Branches(4, 4), torch.ones(2, 4))
