"""Graph mode under `prepare`: the same losses as module swap, and the known faults of rewrites."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qatforge import qat
from qatforge.qat.frozen import frozen_activations, frozen_weights
from qatforge.qat.job import inspect_model
from qatforge.qat.job.choices import WIDE_ENDS
from qatforge.spec import JobSpec

LABELS = torch.arange(6) % 4


def losses(model, images, steps=6):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.02)
    found = []
    for step in range(steps):
        loss = F.cross_entropy(model(images.roll(step, -1) * (1 + step / 4)), LABELS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def same_losses(one, other):
    return one == pytest.approx(other, rel=1e-6)


def lenet():
    features = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(6, 16, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(144, 32), nn.Sigmoid(), nn.Linear(32, 4))


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w8a8", "paddle": True},
        {"scheme": "w4a4", "weight_method": "channel_wise_lsq", "activation_method": "lsq"},
    ],
)
def test_swap_and_graph_give_the_same_losses_on_lenet(images, options):
    model = lenet()
    swap = qat.prepare(model, **options, fold_batch_norm=True, example_inputs=images)
    graph = qat.prepare(model, **options, graph=True, points=(), example_inputs=images)
    unquantized = copy.deepcopy(model)
    qat.graph.fold_batch_norms(unquantized, images)

    expected = losses(swap, images)
    assert same_losses(losses(graph, images), expected)
    assert not same_losses(losses(unquantized, images), expected)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a4"])
def test_swap_and_graph_give_the_same_losses_on_a_residual_network(residual, images, scheme):
    options = {"scheme": scheme, "example_inputs": images}
    marked = residual(marked=True)
    marked.head.fed_by = "points.3"
    swap = qat.prepare(marked, **options, fold_batch_norm=True)
    graph = qat.prepare(residual(), **options, graph=True, points=("add", "pool"))
    without_points = qat.prepare(residual(), **options, fold_batch_norm=True)

    expected = losses(swap, images)
    assert same_losses(losses(graph, images), expected)
    assert not same_losses(losses(without_points, images), expected)
    assert not same_losses(losses(qat.graph.to_graph(residual(), images), images), expected)


def test_eval_shares_the_state_of_training_and_freezes_to_integers(residual, images, tmp_path):
    model = qat.prepare(residual(), "w8a8", graph=True, calibration=[images])
    start = model.eval()(images)
    losses(model, images)
    trained = model.eval()(images)
    assert not torch.equal(trained, start)

    frozen = qat.freeze(model)
    assert {weight.codes.dtype for weight in frozen_weights(frozen).values()} == {torch.int8}
    torch.testing.assert_close(frozen(images), trained)
    qat.export(frozen, tmp_path / "out")
    assert torch.equal(qat.load(tmp_path / "out")(images[:1]), frozen(images[:1]))

    fresh = qat.prepare(residual(), "w8a8", graph=True, calibration=[images * 9])
    fresh.load_state_dict(copy.deepcopy(model).state_dict())
    assert torch.equal(fresh.eval()(images), trained)


def test_output_scales_are_recorded_in_training_and_kept_frozen(images):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(400, 4))
    model = qat.prepare(model, "w8a16", graph=True, record_outputs=True, example_inputs=images)
    largest = model.train()(images).abs().max()
    recorded = {
        name: float(each.scale) * each.format.highest
        for name, each in frozen_activations(qat.freeze(model)).items()
    }
    assert recorded.pop("3.output_quantizer") == pytest.approx(largest.item())
    assert recorded.pop("0.output_quantizer") > 1
    assert 0.5 < recorded.pop("1.after_tanh.input_quantizer") < 1
    assert not recorded


def test_rules_and_flags_reach_the_layers_of_a_graph(residual, images):
    model = nn.Sequential(residual(), nn.Linear(4, 4))
    model[0].stem.skip_quant = True
    rules = [qat.Rule(type=type(model[0]), scheme="w4a8"), qat.Rule(module=model[1], scheme="w3a8")]
    plan = qat.plan_of(qat.prepare(model, "w8a8", rules=rules, graph=True, example_inputs=images))
    bits = {s.module: s.weight and s.weight.format.bits for s in plan.sites if s.parameter}
    assert bits == {"0.stem": None, "0.depthwise": 4, "0.head": 4, "1": 3}


def test_e3_batch_norm_and_dropout_keep_their_settings(images):
    norm = nn.BatchNorm2d(8, eps=1e-3, momentum=0.03)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), norm, nn.Dropout(0.1))
    graph = qat.prepare(model, "w8a8", graph=True, calibration=[images])
    norm, dropout = graph.get_submodule("2"), graph.get_submodule("3")

    torch.testing.assert_close(graph.eval()(images), model.eval()(images), atol=0.05, rtol=0)
    assert not norm.running_mean.any()
    dropped = graph.train()(images).eq(0).float().mean().item()

    assert (norm.eps, norm.momentum, dropout.p) == (1e-3, 0.03, 0.1)
    assert dropped == pytest.approx(0.1, abs=0.02)
    batch_mean = model[:2](images).mean((0, 2, 3))
    torch.testing.assert_close(norm.running_mean, 0.03 * batch_mean, atol=1e-3, rtol=0)


def test_e3_attention_keeps_its_dropout():
    attention, x = nn.MultiheadAttention(8, 2, dropout=0.5, batch_first=True), torch.randn(2, 5, 8)
    inputs = {"query": x, "key": x, "value": x, "need_weights": False}
    graph = qat.graph.to_graph(attention, inputs)
    for training in (True, False):
        outputs = []
        for model in (attention, graph):
            torch.manual_seed(0)
            outputs.append(model.train(training)(**inputs)[0])
        torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("how", [{"graph": True}, {"fold_batch_norm": True}])
def test_e10_a_zero_batch_norm_weight_still_trains(images, how):
    import timm

    model = timm.create_model("test_resnet", num_classes=4, zero_init_last=True)
    assert not model.layer1[0].bn2.weight.any()
    model = qat.prepare(model, "w8a8", calibration=[images], **how).train()
    weight = model.get_submodule("layer1.0.conv2").weight
    assert not weight.any()

    loss = F.cross_entropy(model(images), LABELS)
    loss.backward()
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert weight.grad.any()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_e14_the_attention_mask_enters_no_range(attention):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=30, num_hidden_layers=1, attn_implementation=attention, **sizes)
    mask = torch.tensor([[1] * 7, [1] * 3 + [0] * 4])
    batch = {"input_ids": torch.randint(1, 30, (2, 7)), "attention_mask": mask}
    options = {"graph": True, "points": "all", "record_outputs": True}
    model = qat.prepare(BertModel(config), "w8a8", calibration=[batch], **options)
    model.train()(**batch)

    frozen = qat.freeze(model)
    scales = {n: q.scale for n, q in frozen_activations(frozen).items() if q.scale is not None}
    assert any("after_query" in name for name in scales)
    assert max(scales.values()) < 1
    other = batch | {"input_ids": batch["input_ids"].masked_fill(mask == 0, 29)}
    real = mask.bool()
    assert torch.equal(frozen(**other).last_hidden_state[real], frozen(**batch)[0][real])


@pytest.mark.gpu
def test_a_graph_trains_on_another_device_than_it_was_captured_on():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(9, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.linear(x) + self.table(torch.arange(x.shape[1], device=x.device))

    x = torch.randn(2, 5, 32)
    model = qat.prepare(Positions(), "w8a8", graph=True, calibration=[x]).eval()
    expected = model(x)
    torch.testing.assert_close(model.cuda()(x.cuda()).cpu(), expected, atol=0.1, rtol=0)
    model.train()(x.cuda()).sum().backward()
    assert model.linear.weight.grad.any()


def test_a_job_keeps_a_cnns_ends_at_8_bits_unless_a_rule_says_otherwise(tmp_path, images):
    convolutions = [nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 2, 1)]
    free_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        nn.Sequential(*convolutions), (images,), dynamic_shapes=free_batch
    )
    torch.export.save(program, tmp_path / "model.pt2")

    spec = JobSpec(scheme="w2a4", rules=[{"name": "2", "scheme": "w2a4"}])
    rows = inspect_model(spec, tmp_path / "model.pt2").layers()[:3]
    assert [row.weight.split()[0] for row in rows] == ["int8", "int2", "int2"]
    assert [row.activation.split()[0] for row in rows] == ["uint8", "uint4", "uint4"]
    assert [row.note for row in rows] == [WIDE_ENDS, None, None]
