"""PTQ of whole models, each small enough to show one claim."""

import copy
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from torch import nn

from qatforge import qat
from qatforge.qat.calls import Call
from qatforge.qat.precision import autocast, fastest
from qatforge.qat.ptq import deadline, layer_reconstructor, run_ptq
from qatforge.qat.ptq.tracing import trace_connections, trace_gated_pairs


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@torch.no_grad()
def compute_error(model, reference, x):
    actual, expected = (getattr(y, "logits", y) for y in (model.eval()(x), reference(x)))
    return float((actual - expected).norm() / expected.norm())


def prepare_llama(llama, scheme, **options):
    """With stored scales, which `run_ptq` can solve for."""
    return qat.prepare(llama, scheme, weight_method="channel_wise_lsq", skip="lm_head", **options)


@pytest.fixture
def llama(tmp_path):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.llama(tmp_path / "llama"))


@pytest.fixture
def token_calls(llama):
    batches = torch.randint(llama.config.vocab_size, (8, 4, 32))
    return [Call((), {"input_ids": ids}) for ids in batches]


@pytest.fixture
def batch_counts(monkeypatch):
    """The number of batches behind each input Hessian, in order."""
    counts, accumulate = [], layer_reconstructor.accumulate_statistics

    def count_batches(layer, weight, samples, *args, **kwargs):
        samples = list(samples)
        counts.append(len(samples))
        return accumulate(layer, weight, samples, *args, **kwargs)

    monkeypatch.setattr(layer_reconstructor, "accumulate_statistics", count_batches)
    return counts


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 16, 3, stride=2, padding=2, dilation=2), (4, 12, 12)),
        (lambda: nn.Conv1d(8, 8, 9, groups=4, padding=1, padding_mode="circular"), (8, 40)),
        (lambda: nn.Conv3d(2, 16, 3, padding="same"), (2, 5, 6, 7)),
    ],
)
def test_ptq_solves_a_convolution_on_its_patches(layer, shape):
    layer, x = layer(), torch.randn(128, *shape).cumsum(-1).cumsum(-2)  # correlated neighbors
    solved, rtn = qat.prepare(layer, "w3a16", calibration=[x[:64]]), qat.prepare(layer, "w3a16")
    assert compute_error(solved, layer, x[64:]) < 0.75 * compute_error(rtn, layer, x[64:])


@pytest.mark.parametrize(("scheme", "target"), [("w8a8", "onnx"), ("w8a4", "torch")])
def test_ptq_smooths_an_outlier_channel(scheme, target, tmp_path):
    network, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(512, 64)
    x[:, 7] *= 60
    network[0].weight.data[:, 7] /= 60
    rtn = qat.prepare(network, scheme, target=target)
    rtn(x[:256])
    solved = qat.prepare(network, scheme, target=target, calibration=[x[:256]])
    assert compute_error(solved, network, x[256:]) < 0.3 * compute_error(rtn, network, x[256:])

    resumed = qat.prepare(network, scheme, target=target, calibration=[torch.randn(64, 64)])
    resumed.load_state_dict(solved.state_dict())
    qat.export(qat.freeze(solved), tmp_path)
    assert compute_error(resumed, solved, x) == 0
    assert compute_error(qat.load(tmp_path), solved, x) < 1e-6


def test_ptq_shares_one_hessian_among_layers_with_one_input(llama, token_calls, batch_counts):
    model = prepare_llama(llama, "w4a16")
    run_ptq(model, token_calls)
    # Query, key and value; output; gate and up; down.
    assert batch_counts == [8] * 4 * llama.config.num_hidden_layers


def test_ptq_does_not_share_a_hessian_between_input_formats(llama, token_calls, batch_counts):
    rules = [qat.Rule(name="*k_proj", scheme="w4a4", weight_method="channel_wise_lsq")]
    run_ptq(prepare_llama(llama, "w4a16", rules=rules), token_calls)
    assert len(batch_counts) == 5 * llama.config.num_hidden_layers


def test_ptq_gains_from_batches_that_are_not_probed(llama, token_calls):
    few, many = (prepare_llama(llama, "w3a16") for _ in range(2))
    run_ptq(few, token_calls[:1])
    run_ptq(many, token_calls[:7], probe_count=1)
    ids = token_calls[7].kwargs["input_ids"]
    assert compute_error(many, llama, ids) < 0.95 * compute_error(few, llama, ids)


def test_ptq_drops_batches_to_solve_every_layer_by_its_deadline(
    llama, token_calls, batch_counts, monkeypatch
):
    # A second passes for each batch of each Hessian, and half of the usual time is available.
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: sum(batch_counts)))
    hessian_count = 4 * llama.config.num_hidden_layers
    model = prepare_llama(llama, "w4a16")
    run_ptq(model, token_calls, deadline=4 * hessian_count)
    assert len(batch_counts) == hessian_count and batch_counts[0] == 8
    assert sum(batch_counts) <= 4 * hessian_count


class GatedMlp(nn.Module):
    def __init__(self, leaks=False, limit=torch.inf):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)
        self.activation, self.leaks, self.limit = nn.SiLU(), leaks, limit

    def forward(self, x):
        gate, up = self.activation(self.gate(x)), self.up(x)
        return self.down(gate * up.clamp(max=self.limit)) + self.leaks * up[:, :64]


@pytest.mark.parametrize("options", [{}, {"leaks": True}, {"limit": 7.0}], ids=str)
def test_trace_finds_a_gated_pair_only_if_its_channels_can_be_scaled(options):
    mlp = GatedMlp(**options)
    pairs = trace_gated_pairs(mlp, {mlp.gate, mlp.up, mlp.down}, Call((torch.randn(4, 64),)))
    assert pairs == ({} if options else {mlp.down: mlp.up})


def test_rebalancing_lowers_the_error_and_freezes_exactly(monkeypatch):
    model, x = nn.Sequential(GatedMlp()), torch.randn(2048, 64)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)  # as trained weights are; uniform ones need no rebalancing
    model[0].up.weight.data[::16] *= 10  # a few channels carry most of the output
    rebalanced = qat.prepare(model, "w4a16", skip="*gate", calibration=[x[:1024]])
    monkeypatch.setattr(layer_reconstructor, "trace_gated_pairs", lambda *_: {})
    plain = qat.prepare(model, "w4a16", skip="*gate", calibration=[x[:1024]])
    errors = [compute_error(each, model, x[1024:]) for each in (rebalanced, plain)]
    assert errors[0] < 0.99 * errors[1]
    frozen = qat.freeze(rebalanced)
    assert torch.equal(frozen[0].up.weight, rebalanced[0].up.weight)


def test_deadline_tracker_gives_the_fraction_of_work_that_fits(monkeypatch):
    clock = iter([100, 102, 103, 103.5])
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=clock.__next__))
    tracker = deadline.DeadlineTracker(40, deadline=105)
    assert [tracker.advance(10) for _ in range(4)] == [1, 0.5, 1, 1]


def test_ptq_leaves_shared_float_weights_unchanged():
    network, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(256, 64)
    x[:, 7] *= 60  # so that smoothing rewrites the weight too
    expected = network[0].weight.clone()
    alias = copy.deepcopy(network)
    alias[0].weight.data = network[0].weight.data
    qat.prepare(alias, "w4a4", calibration=[x], inplace=True)
    assert torch.equal(network[0].weight, expected) and not torch.equal(alias[0].weight, expected)


def test_fastest_attention_equals_autocast():
    x, device = torch.randn(2, 3, 8, 16, dtype=torch.bfloat16), torch.device("cpu")
    for mask in (None, torch.ones(8, 8, dtype=torch.bool).tril(), x[0, 0, :, :8]):
        outputs = []
        for scope in (autocast, fastest):
            with scope(device, torch.bfloat16):
                outputs.append(nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask))
        torch.testing.assert_close(*outputs, atol=0.03, rtol=0.02)


def test_ptq_keeps_pruned_weights_zero():
    layer = nn.Linear(64, 32)
    layer.weight.data[:, ::2] = 0
    x = torch.randn(256, 64).cumsum(1)
    assert not qat.freeze(qat.prepare(layer, "w4a16", calibration=[x])).weight[:, ::2].any()


@pytest.mark.parametrize("norm_first", [True, False])
def test_trace_finds_residual_connections(norm_first):
    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, norm_first=norm_first)
    model, call = nn.Sequential(block, nn.LayerNorm(16)), Call((torch.randn(5, 2, 16),))
    connections = trace_connections(model, [block.linear1, block.linear2], call)
    assert connections.residual == {block.linear2: 0 if norm_first else 1}


def test_ptq_leaves_no_trace_on_the_model():
    network = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    network[0].bias.requires_grad_(False)
    model = qat.prepare(network, "w4a4", calibration=[torch.randn(16, 8)])
    assert all(module.training for module in model.modules())
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["0.bias"]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model[1].num_batches_tracked == 0
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model)
