"""Models and loops that are odd but ordinary, which must not give a wrong result in silence."""

import itertools

import pytest
import tiny
import torch
import transformers as hf
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.job import Inputs, inspect_model, ptq_stage, run_job
from qatforge.spec import JobSpec


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(model, reference, x):
    """Of the rows but the worst tenth, which a router may have sent another way."""
    with torch.no_grad():
        errors = (model.eval()(x) - reference(x)).norm(dim=1) / reference(x).norm(dim=1)
    return float(errors.quantile(0.9))


class Odd(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.first = run, nn.Linear(32, 32)
        self.parts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x, mask=None):
        assert mask is None
        return self.run(self, x)


def recurrent(model, x):
    state = torch.zeros_like(x)
    for _ in range(3):
        state = torch.tanh(model.first(x) + model.parts[0](state))
    return state


def routed(model, x):
    x = model.first(x)
    y, choice = torch.zeros_like(x), x[:, :2].argmax(1)  # the third part gets no token
    for index, part in enumerate(model.parts):
        y[choice == index] = part(x[choice == index])
    return y


def stateful(model, x):
    model.skip = x
    y = model.parts[0](model.first(x)) + model.skip
    model.auxiliary_loss = y.square().mean()
    return y


def by_keyword(model, x):
    return model.parts[0](input=model.first(input=x))


@pytest.mark.parametrize(("scheme", "target"), [("w8a8", "onnx"), ("w4a16", "torch")])
@pytest.mark.parametrize("run", [recurrent, routed, stateful, by_keyword])
def test_the_start_is_no_worse_than_rounding(run, scheme, target):
    original, x = Odd(run), torch.randn(256, 32)
    batches = [(torch.randn(size, 32), torch.ones(size)) for size in (200, 300, 250)]
    started = qat.prepare(original, scheme, target=target, calibration=batches)
    rounded = qat.prepare(original, scheme, target=target)
    rounded(batches[0][0])
    assert error(started, original, x) < 1.1 * error(rounded, original, x)
    started(x).sum().backward()
    assert error(qat.freeze(started), started, x) < 1e-5


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = nn.functional.linear(x, layer.weight)
        return x


class Router(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router(32, 32)

    def forward(self, x):
        return self.router(x)[0]


def hooked():
    return nn.Sequential(add_hook_to_module(nn.Linear(32, 32), ModelHook()))


@pytest.mark.parametrize("make", [Loop, Routed, hooked])
def test_a_layer_whose_forward_is_not_the_stock_one_trains_as_it_ships(make):
    original, x = make(), torch.randn(64, 32)
    model = qat.prepare(original, "w3a16", calibration=x)
    assert 0.05 < error(model, original, x) < 0.5
    assert error(qat.freeze(model), model, x) == 0


def test_attention_that_is_called_by_keyword_quantizes_its_inputs():
    attention, x = qat.prepare(nn.MultiheadAttention(32, 2), "w8a3"), torch.randn(5, 2, 32)
    assert torch.equal(attention(query=x, key=x, value=x)[0], attention(x, x, x)[0])


def test_a_sequential_leaf_quantizes_its_input_alone():
    original, x = nn.Sequential(nn.Sequential(nn.Linear(32, 32))), torch.randn(64, 32)
    original[0][0].weight.data *= 20
    model = qat.prepare(original, "w8a8", rules=[qat.Rule(name="0", leaf=True)], calibration=x)
    assert 0 < error(model, original, x) < 0.02


def test_a_later_rule_changes_only_what_it_says():
    rules = [
        qat.Rule(name="first", skip=True),
        qat.Rule(type=(nn.Linear, nn.Conv2d), weight=qat.Method(qat.Format(5))),
        qat.Rule(type=nn.Linear, weight_method="lsq", group_size=16),
    ]
    sites = qat.plan_of(qat.prepare(Odd(stateful), "w4a16", rules=rules)).sites
    assert [str(site.weight) for site in sites[:2]] == ["None", "int4 per group of 16, learned"]


def test_a_layer_that_does_not_train_keeps_its_scales():
    model = qat.prepare(nn.Linear(32, 8).requires_grad_(False), "w4a16", weight_method="lsq")
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_a_bad_batch_leaves_the_model_untouched_and_an_endless_loader_ends():
    model = nn.Linear(32, 8)
    with pytest.raises(InputError, match="first calibration batch"):
        qat.prepare(model, "w8a8", inplace=True, calibration=[torch.randn(4, 31)])
    qat.prepare(model, "w8a8", inplace=True, calibration=itertools.repeat(torch.randn(4, 32)))


def test_a_compiled_model_freezes_under_its_own_names():
    model = qat.prepare(nn.Sequential(nn.Linear(32, 8)), "w4a16")
    frozen = qat.freeze(torch.compile(model, backend="eager"))
    assert frozen.state_dict().keys() == qat.freeze(model).state_dict().keys()


def test_an_encoder_decoder_calibrates_on_its_labels_and_is_saved_by_export_alone(tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    batch = {name: torch.randint(32, (4, 8)) for name in ("input_ids", "labels")}
    model = qat.prepare(hf.T5ForConditionalGeneration(config), "w4a16", calibration=batch)
    with pytest.raises(InputError, match=r"qat\.export"):
        qat.freeze(model).save_pretrained(tmp_path)


def test_inspect_plans_a_cnn_as_its_job_does(tmp_path):
    layers = inspect_model(JobSpec(scheme="w4a4"), tiny.timm_resnet(tmp_path)).layers()
    widths = [layer.weight[:4] for layer in layers if layer.weight]
    assert widths[:2] == ["int8", "int4"]


def test_a_job_whose_start_is_worse_than_rounding_starts_from_rounding(tmp_path, monkeypatch):
    def ruin(model, *_):
        model.classifier.weight.data = -model.classifier.weight  # the teacher shares the old one

    monkeypatch.setattr(ptq_stage, "run_ptq", ruin)
    inputs = Inputs(tiny.classifier(tmp_path / "model"), tiny.reviews(tmp_path / "data.csv"))
    spec = JobSpec(scheme="w4a16", target="torch", steps=0, device="cpu")
    report = run_job(spec, inputs, tmp_path / "out", tmp_path / "work", lambda event: None)
    assert report.kl.exported == pytest.approx(report.kl.rounded, rel=1e-3)
