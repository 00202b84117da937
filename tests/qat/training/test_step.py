import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DEVICE
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from qatforge import qat
from qatforge.qat.tasks import Batch
from qatforge.qat.training.step import Step

SETTINGS = [("w8a8", "onnx"), ("w8a8", "torch"), ("w4a16", "torch"), ("nvfp4", "torch")]


def batch(rows, seed, device=DEVICE):
    generator = torch.Generator().manual_seed(seed)
    x, labels = torch.randn(rows, 2, 6, 6, generator=generator), torch.arange(rows) % 8
    return Batch({"x": x}, labels).to(device)


def prepared(scheme, target, device=DEVICE):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 32), nn.GELU()
    model = nn.Sequential(*layers, nn.Linear(32, 8)).to(device)
    calibration = [batch(16, 99, device).inputs["x"]]
    return qat.prepare(model, scheme, target=target, calibration=calibration).train()


def make_step(model, autocast=None, run=None, **options):
    def loss(batch):
        return F.cross_entropy((run or model)(batch.inputs["x"]).float(), batch.labels)

    return Step(
        model, loss, [{"params": list(model.parameters()), "lr": 1e-3}], autocast, **options
    )


class NoWaiting(TorchDispatchMode):
    """Fails on any operator whose result, or whose result's shape, the host must wait for."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not waits, f"{op} waits for the device"
        return op(*args, **(kwargs or {}))


def test_the_watch_for_waiting_sees_a_wait():
    for wait in (torch.Tensor.item, torch.Tensor.nonzero, bool):
        with pytest.raises(AssertionError, match="waits"), NoWaiting():
            wait(torch.ones(1))


@pytest.mark.parametrize(("scheme", "target"), SETTINGS)
def test_a_step_never_waits_for_the_device(scheme, target):
    step, data = make_step(prepared(scheme, target, "cpu")), batch(8, 0, "cpu")
    with NoWaiting():
        losses = [step(data, 1.0) for _ in range(3)]
    assert losses[2] < losses[0]


def test_only_input_gains_that_do_something_cost_a_pass():
    model = prepared("w8a8", "onnx", "cpu")
    model[3].equaliser.gain.fill_(1)
    model[5].equaliser.gain[0] = 0.5
    make_step(model)
    x = torch.ones(64)
    assert model[3].equalised(x) is x
    assert model[5].equalised(x[:32])[0] == 0.5


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "target"), SETTINGS)
def test_cuda_sees_no_wait_in_a_step(scheme, target):
    step, data = make_step(prepared(scheme, target), torch.bfloat16, graphs=False), batch(8, 0)
    first = step(data, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(data, 1.0) for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "target"), SETTINGS)
def test_graphs_train_as_eager_steps_do(monkeypatch, scheme, target):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    first = prepared(scheme, target)
    models, runs = (first, copy.deepcopy(first)), []
    for model, graphs in zip(models, (False, True), strict=True):
        step, losses = make_step(model, torch.bfloat16, graphs=graphs), []
        for index, rows in enumerate([8, 16, 8, 8, 16, 24, 16, 8, 16]):
            losses.append(step(batch(rows, index), 1 / (index + 1)))
            if index == 4:
                names = {parameter: name for name, parameter in model.named_parameters()}
                step.load_state_dict(copy.deepcopy(step.state_dict(names)), names)
        runs.append((losses, model.state_dict()))
    assert len(step.graphs) == 2
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_model_that_waits_trains_without_graphs(caplog):
    model = prepared("w8a8", "onnx")
    step = make_step(model, run=lambda x: model(x if x.isfinite().all() else x * 0))
    with caplog.at_level(logging.WARNING):
        losses = [step(batch(8, 0), 1.0) for _ in range(4)]
    assert not step.graphs and "runs eagerly" in caplog.text
    assert losses[3] < losses[1] < losses[0]
    assert torch.rand(1, device=DEVICE) < 1  # a broken capture would leave the generator unusable


COMPILERS = [
    "aot_eager",
    pytest.param("inductor", marks=pytest.mark.gpu if DEVICE == "cuda" else pytest.mark.slow),
]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("scheme", "target"), SETTINGS[:3])
def test_a_prepared_model_compiles_into_one_graph(scheme, target, compiler):
    """In a user's own loop, so the ranges' update is compiled too, and then for any batch size."""
    torch.compiler.reset()
    eager, results = prepared(scheme, target), []
    for model in (copy.deepcopy(eager), eager):
        run = model if model is eager else torch.compile(model, fullgraph=True, backend=compiler)
        outputs = [run(batch(rows, 0).inputs["x"] * rows / 8) for rows in (8, 13)]
        outputs[1].square().mean().backward()
        results.append((outputs, [p.grad for p in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
