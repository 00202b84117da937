"""The GPTQ solver and its Hessians."""

import pytest
import torch

from benchmarks.solver import count_solver_calls
from qatforge.errors import InputError
from qatforge.kernels.backend import use_backend
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.scales import own_global_scale
from qatforge.qat.ptq import gptq, hessian
from qatforge.schemes import Format

INT4 = Format(4, span="full", granularity="group", group_size=32, signed_scale=True)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def create_hessian(size, stack_count=1):
    """Its directions differ in strength, as a real layer's do."""
    basis = torch.linalg.qr(torch.randn(stack_count, size, size))[0]
    mixing = basis * torch.logspace(0, -1.5, size)
    return mixing @ mixing.mT


def solve(weight, format, inputs, outputs=None, **options):
    input_factor = gptq.factor_input_hessian(inputs, format.group_size)
    output_factor = None if outputs is None else gptq.factor_output_hessian(outputs, weight)
    global_scale = own_global_scale(weight, format, None)
    return gptq.quantize_weight_gptq(
        weight, format, input_factor, output_factor, global_scale, **options
    )


def compute_loss(error, inputs, outputs):
    return float((outputs @ error @ inputs * error).sum())


@pytest.mark.parametrize(
    "format",
    [
        INT4,
        Format(3, span="unsigned", zero_point=True, granularity="group", group_size=24),
        Format(4, "e2m1", granularity="group", group_size=32, scale_type="pow2"),
        Format(4, "e2m1", granularity="group", group_size=16, scale_type="e4m3"),
        Format(4, span="full", granularity="channel", axis=0),
        Format(8, "e4m3"),
    ],
    ids=str,
)
def test_gptq_lowers_the_loss_with_each_hessian_and_stays_representable(format):
    weight = torch.randn(1, 32, 96)
    inputs, outputs = create_hessian(96), create_hessian(32)
    one_sided, two_sided = (solve(weight, format, inputs, side) for side in (None, outputs))
    candidates = fake_quantize(weight[0], format), one_sided.values, two_sided.values
    losses = [compute_loss(values - weight, inputs, outputs) for values in candidates]
    assert losses[2] < 0.6 * losses[1] and losses[1] < 0.6 * losses[0]

    values, global_scale = two_sided.values[0], own_global_scale(weight, format, None)
    scale = two_sided.scale[0, 0] if format.granularity == "tensor" else two_sided.scale
    again = fake_quantize(values, format, scale, two_sided.zero_point, global_scale=global_scale)
    assert torch.equal(again, values)


@pytest.mark.parametrize("format", [INT4, Format(4, granularity="channel", axis=0)], ids=str)
def test_gptq_reaches_the_definitions_loss_on_each_backend(format, backend):
    weight, inputs, outputs = torch.randn(1, 34, 96), create_hessian(96), create_hessian(34)
    actual = solve(weight.to(backend), format, inputs.to(backend), outputs.to(backend)).values.cpu()
    with use_backend("torch"):
        expected = solve(weight, format, inputs, outputs).values
    losses = [compute_loss(values - weight, inputs, outputs) for values in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
    assert (actual == expected).float().mean() > 0.5  # a GPU carries errors in bf16


def test_gptq_solves_each_stack_as_it_would_alone():
    weight, inputs, outputs = torch.randn(3, 8, 64), create_hessian(64, 3), create_hessian(8, 3)
    together = solve(weight, INT4, inputs, outputs).values
    for index in range(3):
        alone = solve(weight[None, index], INT4, inputs[None, index], outputs[None, index]).values
        assert (alone[0] == together[index]).float().mean() > 0.98


def test_gptq_keeps_most_of_the_gain_with_few_candidates():
    weight, inputs = torch.randn(1, 192, 96), create_hessian(96)
    counts = gptq.CANDIDATE_COUNT, gptq.FAST_CANDIDATE_COUNT
    results = [solve(weight, INT4, inputs, candidate_count=count).values for count in counts]
    default, fast, rtn = (
        compute_loss(values - weight, inputs, torch.eye(192))
        for values in (*results, fake_quantize(weight[0], INT4))
    )
    assert default < fast < 0.5 * rtn


def test_gptq_solves_a_4096_wide_layer_in_under_1500_calls(monkeypatch):
    pytest.importorskip("triton")
    # The count depends on neither the rows nor the values, so the kernel itself need not run.
    launch_arguments = []
    monkeypatch.setattr(
        "qatforge.kernels.fused.gptq.launch", lambda *args, **_: launch_arguments.append(args)
    )
    call_count = count_solver_calls(row_count=16, column_count=4096, group_size=128)["calls"]
    assert len(launch_arguments) == 32 + 16 - 1
    assert call_count + len(launch_arguments) < 1500


def test_accumulator_gives_the_whole_product():
    size = 2 * hessian.MIN_BLOCK_SIZE + 5
    batches = torch.randn(2, 3, 40, size)
    accumulator = hessian.HessianAccumulator(3, size, batches.device)
    for batch in batches:
        accumulator.add(batch)
    expected = (batches.mT @ batches).sum(0)
    torch.testing.assert_close(accumulator.to_dense(), expected, atol=1e-4, rtol=1e-4)
    assert accumulator.sample_count == 80


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_accumulator_sums_bf16_samples_in_fp32(device):
    accumulator = hessian.HessianAccumulator(1, 8, torch.device(device))
    for _ in range(301):  # bf16 cannot count past 256
        accumulator.add(torch.ones(1, 1, 8, dtype=torch.bfloat16, device=device))
    assert (accumulator.to_dense() == 301).all()


def test_factor_solves_in_the_original_order():
    matrix, rows = create_hessian(64), torch.randn(1, 5, 64)
    solution = gptq.factor_input_hessian(matrix, 16).solve(rows)
    torch.testing.assert_close(solution @ matrix, rows, atol=1e-3, rtol=1e-3)


def test_factor_damps_an_indefinite_hessian():
    matrix = torch.tensor([[[1.0, 1.2], [1.2, 1.0]]])
    assert gptq.factor_input_hessian(matrix, None).upper.isfinite().all()


def test_damping_rejects_a_hessian_with_nan():
    with pytest.raises(InputError, match="not finite"):
        hessian.damp_(torch.full((1, 2, 2), torch.nan), hessian.INPUT_DAMPING, 10)
