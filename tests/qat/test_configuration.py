import pickle
from collections import OrderedDict

import pytest
import torch
from pydantic import TypeAdapter
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.frozen import frozen_activations, frozen_weights
from qatforge.spec import JobSpec


def network():
    torch.manual_seed(0)
    body = OrderedDict(conv=nn.Conv2d(3, 8, 3), relu=nn.ReLU(), depth=nn.Conv2d(8, 8, 3, groups=8))
    head = OrderedDict(flat=nn.Flatten(), fc1=nn.Linear(128, 64), fc2=nn.Linear(64, 4))
    return nn.Sequential(OrderedDict(body=nn.Sequential(body), head=nn.Sequential(head)))


def images():
    return torch.randn(16, 3, 8, 8)


def widths(model):
    sites = qat.plan_of(model).sites
    return {site.module: site.weight and site.weight.format.bits for site in sites}


def test_prepare_copies_unless_asked_not_to():
    model = network()
    assert qat.prepare(model, "w8a8") is not model
    assert type(model.head.fc1) is nn.Linear
    weight = model.head.fc1.weight
    assert qat.prepare(model, "w8a8", inplace=True) is model
    assert model.head.fc1.weight is weight and hasattr(model.head.fc1, "weight_quantizer")
    with pytest.raises(InputError, match="prepared already"):
        qat.prepare(model, "w8a8")


def test_rules_by_type_name_and_instance_with_the_last_one_winning():
    model = network()
    rules = [
        qat.Rule(name="head", scheme="w4a8"),
        qat.Rule(type=nn.Conv2d, scheme="w6a8"),
        qat.Rule(type="depthwise_conv", skip=True),
        qat.Rule(module=model.head.fc2, scheme="w3a8"),
    ]
    expected = {"body.conv": 6, "body.depth": None, "head.fc1": 4, "head.fc2": 3}
    assert widths(qat.prepare(model, "w8a8", rules=rules)) == expected


def test_a_job_specs_rules_work_as_they_are():
    spec = JobSpec(rules=[{"type": "linear", "scheme": "w4a16", "group_size": 64}], skip=["fc2"])
    model = qat.prepare(network(), "w8a8", rules=spec.rules, skip=spec.skip)
    assert model.head.fc1.weight_quantizer.format.group_size == 64
    assert type(model.head.fc2) is nn.Linear


def test_a_flagged_module_and_its_children_stay_float():
    model = network()
    model.body.skip_quant = True
    assert list(widths(qat.prepare(model, "w8a8")).values()) == [None, None, 8, 8]


@pytest.mark.parametrize(
    "options",
    [
        {"skip": ["fc3"]},
        {"rules": [qat.Rule(type=nn.LSTM, skip=True)]},
        {"rules": [qat.Rule(module=nn.Linear(1, 1), skip=True)]},
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(options):
    with pytest.raises(InputError, match=r"No layer matches .*body\.conv"):
        qat.prepare(network(), "w8a8", **options)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("w1a8", {}, "Choose 2 to 16"),
        ("int8", {}, "no scheme"),
        ("w8a8", {"activation_method": "best"}, "no method"),
        ("w8a8", {"weight_method": "pact"}, "for activations"),
        ("w8a8", {"calibration": []}, "no batch"),
        ("w8a8", {"calibration": ["a sentence"]}, "cannot be a str"),
        ("w8a8", {"skip": ["*"]}, "Nothing in this model"),
        ("w8a8", {"calibration": [images() * torch.nan]}, "not finite"),
    ],
)
def test_bad_input_is_named(scheme, options, message):
    with pytest.raises(InputError, match=message):
        qat.prepare(network(), scheme, **options)


@pytest.mark.parametrize(("weight_bits", "input_bits"), [(2, 16), (16, 2), (5, 11)])
def test_widths_are_separate(weight_bits, input_bits):
    scheme = f"w{weight_bits}a{input_bits}"
    layer = qat.prepare(nn.Linear(512, 512), scheme, activation_method="abs_max")
    codes = layer.weight_quantizer.quantize(layer.weight).codes
    inputs = layer.input_quantizer.quantize(torch.randn(512, 512)).codes
    for found, bits in ((codes, weight_bits), (inputs, input_bits)):
        assert 2 ** (bits - 1) < int(found.max()) - int(found.min()) + 1 <= 2**bits


def test_a_model_that_would_stay_mostly_float_is_refused_unless_asked():
    model = nn.ModuleDict({"rnn": nn.LSTM(64, 64), "out": nn.Linear(64, 8)})
    with pytest.raises(InputError, match=r"Over half .* rnn\.weight_ih_l0"):
        qat.prepare(model, "w8a8")
    assert widths(qat.prepare(model, "w8a8", skip=["rnn"]))["out"] == 8


def test_the_plan_accounts_for_every_parameter_and_is_json():
    plan = qat.plan_of(qat.prepare(network(), "w4a16", group_size=128, skip=["conv"]))
    rows = {row.name: row for row in plan.layers()}
    assert sum(row.parameters for row in rows.values()) == sum(
        parameter.numel() for parameter in network().parameters()
    )
    assert rows["head.fc1"].bytes == 128 * 64 // 2 + 64 * 4
    assert rows["head.fc2"].weight == "int4 per group of 64" and rows["head.fc2"].note
    assert rows["body.conv"].note == "skipped" and "skipped" in str(plan)
    adapter = TypeAdapter(qat.Plan)
    assert adapter.validate_json(adapter.dump_json(plan)) == plan


def test_a_leaf_and_a_stub_quantize_their_input():
    model = network()
    model.head.append(qat.Stub())
    model = qat.prepare(model, "w8a3", rules=[qat.Rule(name="body", leaf=True)])
    assert type(model.body.conv) is nn.Conv2d
    entered = []
    model.body.conv.register_forward_pre_hook(lambda _, inputs: entered.extend(inputs))
    assert 1 < model(images()).unique().numel() <= 8
    assert 1 < entered[0].unique().numel() <= 8


def test_output_ranges_are_recorded_and_frozen():
    model, x = qat.prepare(network(), "w8a16", record_outputs=True), images()
    y = model(x)
    recorded = frozen_activations(qat.freeze(model))["head.fc2.output_quantizer"]
    torch.testing.assert_close(recorded.scale * 127, y.abs().max())
    assert torch.equal(y, qat.prepare(network(), "w8a16")(x))


def test_freezing_before_any_data_says_what_to_do():
    with pytest.raises(InputError, match="calibration="):
        qat.freeze(qat.prepare(network(), "w8a8"))


def test_frozen_ranges_stay_put():
    model = qat.prepare(network(), "w8a8", calibration=[(images(), torch.zeros(16))])
    qat.freeze_ranges(model)
    before = model.body.conv.input_quantizer.scale.clone()
    for _ in range(3):
        model(10 * images())
    assert model.body.conv.input_quantizer.scale == before


def test_prepared_and_frozen_models_pickle():
    model, x = qat.prepare(network(), "w8a8", calibration=[images()]).eval(), images()
    for each in (model, qat.freeze(model)):
        assert torch.equal(pickle.loads(pickle.dumps(each))(x), model(x))


class Squash(nn.Module):
    def __init__(self):
        super().__init__()
        self.limit = nn.Parameter(torch.tensor(0.05))

    def forward(self, x):
        return self.limit * torch.tanh(x / self.limit)


class Sign(nn.Module):
    def forward(self, x):
        return x + (x.sign() * x.abs().mean() - x).detach()


def test_a_users_preprocess_trains_and_is_frozen_into_the_codes():
    rule = qat.Rule(name="fc1", weight_preprocess=Squash, activation_preprocess=Squash)
    model, x = qat.prepare(network(), "w8a8", rules=[rule]), images()
    model(x).square().sum().backward()
    limits = [p for name, p in model.named_parameters() if name.endswith("limit")]
    assert len(limits) == 2 and all(limit.grad != 0 for limit in limits)
    frozen = qat.freeze(model)
    assert frozen.head.fc1.weight.abs().max() <= 0.05
    torch.testing.assert_close(frozen(x), model.eval()(x))


def test_a_users_quantizer_takes_the_place_of_ours():
    rule = qat.Rule(name="fc1", weight_quantizer=Sign, activation_quantizer=Sign)
    model, x = qat.prepare(network(), "w8a8", rules=[rule], calibration=[images()]), images()
    assert model.head.fc1.weight_and_bias()[0].abs().std() < 1e-6
    frozen = qat.freeze(model)
    assert "head.fc1.weight" not in frozen_weights(frozen)
    torch.testing.assert_close(frozen(x), model.eval()(x))


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return x @ self.matrix.T


class QuantizedProjection(nn.Module):
    def __init__(self, layer, scheme):
        super().__init__()
        self.matrix = layer.matrix
        self.weights = qat.Quantizer(scheme.weight, like=layer.matrix)
        self.inputs = qat.Quantizer(scheme.activation)

    def forward(self, x):
        return self.inputs(x) @ self.weights(self.matrix).T


def test_a_users_layer_mapping():
    original, x = nn.Sequential(Projection()), torch.randn(8, 32)
    rule = qat.Rule(type=Projection, layer=QuantizedProjection)
    model = qat.prepare(original, "w4a8", rules=[rule], activation_method="lsq", calibration=[x])
    assert isinstance(model[0], QuantizedProjection) and model[0].inputs.started
    assert 0.01 < (model(x) - original(x)).norm() / original(x).norm() < 0.2
    assert torch.equal(qat.freeze(model)(x), model(x))
