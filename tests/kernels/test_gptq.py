"""The GPTQ tile kernel against its definition, and the definition against the equations."""

import pytest
import torch

from qatforge.kernels import gptq
from qatforge.kernels.backend import launches, use_backend
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.scales import own_global_scale, scale_from_range
from qatforge.schemes import Format

GROUPS = {"granularity": "group", "group_size": 8}
FORMATS = [
    Format(4, span="full", signed_scale=True, scale_type="bf16", **GROUPS),
    Format(8, scale_type="fp16", ties="away", **GROUPS),
    Format(2, span="unsigned", zero_point=True, **GROUPS),
    Format(4, "e2m1", scale_type="pow2", **GROUPS),
    Format(4, "e2m1", scale_type="e4m3", **GROUPS),
    Format(8, "e4m3", **GROUPS),
]


def solve_tiles(format, shape, ratio_count, device="cpu", is_pruned=False):
    """Return the inputs, and the values, scales and zero points."""
    generator = torch.Generator().manual_seed(0)
    tile_count, column_count, _ = shape
    target = torch.randn(shape, generator=generator)
    feedback = 0.1 * torch.randn(tile_count, column_count, column_count, generator=generator)
    cost = torch.rand(tile_count, column_count, generator=generator)
    nonzero = torch.rand(shape, generator=generator) < 0.5 if is_pruned else None
    ratios = torch.linspace(1.1, 0.6, ratio_count) if ratio_count else None
    global_scale = own_global_scale(target, format, None)
    scale, zero_point = scale_from_range(target.amin(1), target.amax(1), format, global_scale)
    tensors = feedback, cost, nonzero, ratios, global_scale, scale, zero_point, target.clone()
    tensors = [None if tensor is None else tensor.to(device) for tensor in tensors]
    gptq.quantize_tiles(target.to(device), format, *tensors)
    scale, zero_point, values = (None if t is None else t.cpu() for t in tensors[-3:])
    return (target, feedback, cost, ratios, global_scale), (values, scale, zero_point)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "ratio_count", "is_pruned"),
    [((2, 8, 37), 16, False), ((1, 6, 3), 5, True), ((2, 9, 40), 0, False)],
)
def test_kernel_equals_definition(format, shape, ratio_count, is_pruned):
    pytest.importorskip("triton")
    with use_backend("torch"):
        _, expected = solve_tiles(format, shape, ratio_count, is_pruned=is_pruned)
    launch_count = launches["gptq_kernel"]
    with use_backend("triton"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        _, actual = solve_tiles(format, shape, ratio_count, device, is_pruned)
    assert launches["gptq_kernel"] == launch_count + 1
    # The order of a sum may move a tie, and with it the rest of that row.
    equal_rows = (actual[0] == expected[0]).all(1) & (actual[1] == expected[1])
    if format.zero_point:
        equal_rows &= actual[2] == expected[2]
    assert equal_rows.float().mean() >= 0.97


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_definition_picks_the_candidate_with_the_least_loss(format, monkeypatch):
    monkeypatch.setattr(gptq, "CHUNK_ELEMENTS", {"cpu": 1})
    with use_backend("torch"):
        inputs, (values, _, _) = solve_tiles(format, (2, 8, 1), 4)
    target, feedback, cost, ratios, global_scale = inputs
    scalar = Format(**vars(format) | {"granularity": "tensor", "group_size": None})
    for tile, row in enumerate(target[..., 0]):
        candidates = []
        for ratio in ratios:
            scales = scale_from_range(row.min() * ratio, row.max() * ratio, format, global_scale)
            errors, result = torch.zeros(8), torch.zeros(8)
            for column in range(8):
                x = row[column, None] - feedback[tile, column] @ errors
                result[column] = fake_quantize(x, scalar, *scales, global_scale=global_scale)[0]
                errors[column] = x[0] - result[column]
            candidates.append((float(cost[tile] @ errors.square()), result))
        assert torch.equal(values[tile, :, 0], min(candidates, key=lambda pair: pair[0])[1])
