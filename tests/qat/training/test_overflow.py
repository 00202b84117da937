"""fp16: a pass that overflows changes no weight and no range."""

import pytest
import torch
from torch import nn

from qatforge import qat
from qatforge.qat.quantizer import COUNT, HIGH
from qatforge.qat.tasks import Batch
from qatforge.qat.training.step import FIRST_LOSS_SCALE, Step

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def prepared(device, method="moving_average_abs_max"):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).to(device)
    options = {"weight_method": "channel_wise_lsq", "activation_method": method}
    return qat.prepare(network, "w8a8", **options).train(), torch.randn(32, 64, device=device)


def make_step(model, dtype):
    def loss(batch):
        return 1000 * model(batch.inputs["x"]).float().square().mean()

    return Step(
        model, loss, [{"params": list(model.parameters()), "lr": 1e-3}], dtype, graphs=False
    )


@pytest.mark.parametrize("device", DEVICES)
def test_overflowing_gradients_cost_neither_the_batch_nor_a_range(device):
    (half, x), (full, _) = prepared(device), prepared(device)
    steps = make_step(half, torch.float16), make_step(full, None)
    for _ in range(3):
        losses = [float(step(Batch({"x": x}), 1.0)) for step in steps]
        assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert steps[0].loss_scale < FIRST_LOSS_SCALE / 4
    assert half[2].input_quantizer.state[COUNT] == full[2].input_quantizer.state[COUNT]
    assert {tensor.dtype for tensor in half.state_dict().values()} == {torch.float32}


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflowing_forward_changes_nothing(device):
    model, x = prepared(device)
    step = make_step(model, torch.float16)
    step(Batch({"x": x}), 1.0)
    model[2].bias.data[0] = 1e6
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert step(Batch({"x": 50 * x}), 1.0).isnan()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["moving_average_abs_max", "lsq"])
def test_a_first_batch_that_overflows_starts_no_range(method):
    (model, x), (clean, _) = prepared("cpu", method), prepared("cpu", method)
    model(x.index_fill(0, torch.tensor(3), torch.inf))
    for each in (model, clean):
        each(x)
    assert torch.equal(model[0].input_quantizer.scale, clean[0].input_quantizer.scale)


def test_a_users_grad_scaler_drops_the_record_of_a_skipped_step():
    model, x = prepared("cpu")
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 1e-3),
        torch.amp.GradScaler("cpu", 2.0**40),
    )
    model(x)
    qat.update_ranges(model)
    high = float(model[0].input_quantizer.state[HIGH])
    with torch.autocast("cpu", torch.float16):
        scaler.scale(model(9 * x).float().square().mean()).backward()
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    qat.update_ranges(model, skipped=scaler.get_scale() < scale)
    assert float(model[0].input_quantizer.state[HIGH]) == high
