import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.graph import to_graph


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.last = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), nn.Conv2d(8, 4, 1)
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        a, b = F.relu6(self.a(x)), F.silu(self.b(x))
        y = self.last(F.max_pool2d(torch.cat([a, a * b], 1), 2)).flatten(2).transpose(1, 2)
        query, key = self.query(y), self.key(y)
        return (query + key).tanh() @ key.transpose(1, 2)


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ((), ""),
        ("conv", "a b last"),
        (("add",), "query key add"),
        (("multiply",), "a silu mul"),
        (("concat", "pool"), "a mul cat"),
        (("matmul",), "key tanh"),
        ("onnx", "a b last"),
        ("all", "a b silu mul cat last query key add tanh"),
    ],
)
def test_each_op_set_marks_its_tensors_once(images, stubs, points, expected):
    model = Mixed()
    graph = to_graph(model, images, points=points)
    assert [name.removeprefix("after_") for name in stubs(graph)] == expected.split()
    assert stubs(to_graph(graph, points=points)) == stubs(graph)
    torch.testing.assert_close(graph(images), model(images))


def test_for_onnx_each_tensor_has_one_quantizer_behind_its_relu(residual, images):
    model = qat.prepare(residual(), "w8a8", target="onnx", graph=True, calibration=[images])
    sites = {site.module: site for site in qat.plan_of(model).sites}
    assert [name for name, site in sites.items() if site.input and site.kind != "linear"] == [
        *("stem", "after_stem", "after_depthwise", "after_add", "after_adaptive_avg_pool2d")
    ]
    assert sites["depthwise"].input_from == "after_stem"
    assert not any(site.output for site in sites.values())
    assert model.after_stem.input_quantizer.zero_point == 0
    assert model.after_add.input_quantizer.zero_point == 0


def test_a_users_own_stub_stays_and_gets_no_twin(residual, images, stubs):
    graph = to_graph(residual(marked=True), images, points="onnx")
    assert stubs(graph) == [f"points.{index}" for index in range(4)]
    assert graph.depthwise.fed_by == "points.0"


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.bias, self.out = nn.Linear(4, 4), nn.Linear(4, 5), nn.Linear(4, 4)

    def forward(self, x, additive, keep):
        query = self.query(x)
        scores = query @ query.transpose(1, 2) + (self.bias(x) + additive)
        mixed = self.out((scores * 0.5).softmax(-1) @ query * keep)
        hidden = mixed.masked_fill(keep == 0, torch.finfo(x.dtype).min)
        return F.max_pool1d(hidden.transpose(1, 2), 5) + F.relu(hidden).sum(1)[..., None]


def test_no_mask_is_observed_even_if_the_example_hides_nothing(stubs):
    x, keep = torch.randn(2, 5, 4), torch.ones(2, 5, 1)
    example = (x, torch.zeros(2, 1, 5), keep)
    graph = to_graph(Masked(), example, points="all", record_outputs=True)
    seen = []
    for name in stubs(graph):
        graph.get_submodule(name).register_forward_hook(lambda _, __, y: seen.append(y))
    keep[:, 3:] = 0
    graph(x, keep.log().transpose(1, 2), keep)
    assert len(seen) >= 2
    assert all(y.abs().max() < 100 and y is not keep for y in seen)


def test_an_unknown_kind_is_refused(residual, images):
    with pytest.raises(InputError, match=r'"adds".*any of conv, add'):
        to_graph(residual(), images, points=["adds"])
