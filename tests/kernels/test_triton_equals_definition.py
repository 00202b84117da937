"""Each kernel against its torch definition: on a GPU if there is one, else interpreted."""

import math
import random

import pytest
import torch
from kernel_cases import DEVICE, GPU, assert_same, on_both, random_case

from qatforge.kernels.anchors import Anchored
from qatforge.kernels.backend import use_backend
from qatforge.kernels.blocks import in_blocks, per_block
from qatforge.kernels.codes import dequantize, quantize
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.pack import quantize_and_pack, unpack
from qatforge.kernels.ranges import update_ranges
from qatforge.kernels.scales import find_range
from qatforge.kernels.search import search_scale
from qatforge.schemes import Format

pytest.importorskip("triton")
SEEDS = range(120 if GPU else 48)  # the interpreter is slow


def noise(like, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator).to(like.device, like.dtype)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_values_ranges_and_clipped_gradients(seed, given):
    case = random_case(seed, given=given)

    def run(device):
        here, seen = case.to(device), torch.full((2,), -math.inf, device=device)
        here.x.requires_grad_()
        options = {"seen": seen} if seed % 2 else {}
        options["out_dtype"] = torch.bfloat16 if seed % 7 == 0 else None
        y = fake_quantize(*here.arguments, global_scale=here.global_scale, **options)
        y.backward(noise(y))
        return y.detach(), here.x.grad, seen, *find_range(here.x, case.format)

    assert_same(*on_both(run, launching=case.x.numel() > 0))


@pytest.mark.parametrize("seed", SEEDS)
def test_codes_and_packed_codes(seed):
    case = random_case(seed + 1000, given=seed % 2 == 0)
    format = case.format

    def run(device):
        here = case.to(device)
        plain = quantize(*here.arguments, global_scale=here.global_scale)
        packed = quantize_and_pack(*here.arguments, global_scale=here.global_scale)
        # A block whose scale is not finite has no meaningful codes.
        finite = per_block(plain.scale, format).isfinite()
        codes = plain.codes, unpack(packed.codes, format, case.x.shape)
        codes = [in_blocks(each.float(), format).where(finite, 0) for each in codes]
        assert_same(*codes)
        assert_same([packed.scale, packed.zero_point], [plain.scale, plain.zero_point])
        values = dequantize(plain, case.x.dtype)
        if case.x.isfinite().all():
            assert_same(values, fake_quantize(*here.arguments, global_scale=here.global_scale))
            return codes[0], plain.scale, plain.zero_point, values, packed.codes
        assert not values[here.x.isnan()].isfinite().any()
        return codes[0], plain.scale, plain.zero_point

    assert_same(*on_both(run, launching=case.x.numel() > 0))


@pytest.mark.parametrize("seed", SEEDS[:75])
def test_learned_gradients(seed):
    case = random_case(seed + 2000, given=True, values=("normal", "ties", "zeros", "infinity"))

    def run(device):
        here = case.to(device)
        offset = (here.scale * 0.3).requires_grad_() if seed % 3 == 0 else None
        here.x.requires_grad_(seed % 4 != 0)
        base = here.scale / 2 if seed % 2 else None
        if base is not None:  # gains of 2 and -2
            here.scale = noise(base).sign() * 2
            if seed % 4 == 3 or seed % 8 == 5:
                here.format = Anchored(**vars(here.format))
        here.scale.requires_grad_()
        options = {"global_scale": here.global_scale, "scale_gradient": 0.5, "offset": offset}
        y = fake_quantize(*here.arguments, base=base, **options)
        y.backward(noise(y))
        return y.detach(), here.x.grad, here.scale.grad, None if offset is None else offset.grad

    actual, expected = on_both(run, launching=case.x.numel() > 0)
    assert_same(actual[:2], expected[:2])
    # The sums differ in their order alone. A term is as large as the highest code.
    terms = case.x.numel() / max(case.scale.numel(), 1)
    tolerance = 1e-6 * case.format.highest * (4 + math.sqrt(terms))
    torch.testing.assert_close(actual[2:], expected[2:], rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_search_finds_an_equally_good_scale(seed):
    case = random_case(seed + 3000, given=False, values=("normal", "one_sided", "zeros"))
    importance = noise(case.x.float())[..., :].abs()[:1] if seed % 2 else None

    def run(device):
        weights = None if importance is None else importance.to(device)
        return search_scale(case.x.to(device), case.format, importance=weights, candidates=5)

    def error(scale, zero_point):
        y = fake_quantize(case.x.float(), case.format, scale, zero_point)
        return ((y - case.x).double().square() * (1 if importance is None else importance)).sum()

    actual, expected = on_both(run, launching=case.x.numel() > 0)
    assert (actual[0] != expected[0]).sum() <= 0.001 * expected[0].numel()
    torch.testing.assert_close(error(*actual), error(*expected), rtol=1e-6, atol=0)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(
    ("source", "window"),
    [("moving_average", 0), ("running_max", 0), ("window", 3), ("window", 1500)],
)
def test_range_updates(source, window, zero_point):
    format = Format(span="unsigned", zero_point=True) if zero_point else Format(scale_type="bf16")
    records = noise(torch.empty(6, 4, 2)).abs()
    records[1, 0], records[2, 1, 0], records[3, 2, 1] = -math.inf, math.nan, math.inf

    def run(device):
        state, states = torch.zeros(4, 5, device=device), []
        history = torch.zeros(4, window, 2, device=device) if window else None
        for record in records:
            seen = record.to(device, copy=True)
            update_ranges(state, seen, format, source, 0.9, history)
            states += [state.clone(), seen]
        return *states, history

    assert_same(*on_both(run))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_division_is_exact_next_to_every_tie(dtype):
    """The kernels correct a product by the reciprocal, and this is where an error would show."""
    draw, rows = random.Random(0), 50_000 if GPU else 150
    scale = torch.tensor([2 ** draw.uniform(-30, 10) for _ in range(rows)]).view(-1, 1)
    scale[0] = torch.tensor(1.0).nextafter(torch.tensor(0.0))  # the hardest reciprocal
    ties = (torch.randint(-32767, 32767, (rows, 256)) >> torch.arange(256) % 15) + 0.5
    exact = (ties * scale).to(dtype)
    x = torch.cat([exact, exact.nextafter(exact * 2), exact.nextafter(exact * 0)], 1)
    format = Format(16, granularity="token")
    assert_same(*on_both(lambda on: [quantize(x.to(on), format, scale.to(on)).codes]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "format",
    [Format(), Format(granularity="token"), Format(granularity="channel", axis=1)],
    ids=str,
)
def test_offsets_past_two_billion_values(format):
    x = torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16, device=DEVICE)
    tail = noise(x[-4:])
    x[-4:] = tail
    with use_backend("triton"):
        scale = quantize(x, format).scale * 0.5
        y = fake_quantize(x.requires_grad_(), format, scale)
        y.backward(y.detach())
    tail.requires_grad_()
    expected = fake_quantize(tail, format, scale[-4:] if format.granularity == "token" else scale)
    expected.backward(expected.detach())
    assert_same([y[-4:], x.grad[-4:]], [expected, tail.grad])
    assert not y[:-4].any()
