"""Seeded formats and awkward tensors for the kernels' property tests."""

import math
import random
from dataclasses import dataclass, replace

import torch

from qatforge.kernels.backend import launches, use_backend
from qatforge.kernels.scales import find_range, own_global_scale, scale_from_range
from qatforge.schemes import Format

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHAPES = [
    (1,), (7,), (96,), (0, 32), (4, 0), (1, 1), (3, 64), (33, 48), (5, 131), (64, 96),
    (2, 3, 32), (4, 8, 3, 3), (2, 16, 5, 4), (2, 40_000), (700, 70),
    (70_001,),
]  # fmt: skip
VALUES = ("normal", "normal", "one_sided", "ties", "zeros", "tiny", "nan", "infinity")


def random_format(draw, shape):
    grid = draw.choice(["int"] * 4 + ["e4m3", "e2m1"])
    fields = {
        "ties": draw.choice(["even", "away"]),
        "axis": draw.randrange(-len(shape), len(shape)),
    }
    fields["granularity"] = draw.choice(["tensor", "channel", "token", "group", "group"])
    if fields["granularity"] == "group":
        sizes = [size for size in (1, 3, 4, 16, 32, 35, 48) if shape[fields["axis"]] % size == 0]
        fields["group_size"] = draw.choice(sizes[-2:])
    if grid != "int":
        scale_type = draw.choice(["fp32", "bf16", "e4m3", "pow2"])
        return Format({"e4m3": 8, "e2m1": 4}[grid], grid, scale_type=scale_type, **fields)
    span, zero_point = draw.choice(["narrow", "full", "unsigned"]), draw.random() < 0.35
    return Format(
        draw.choice([*range(2, 17), 4, 4, 8, 8, 8]),
        span=span,
        zero_point=zero_point,
        signed_scale=span == "full" and not zero_point and draw.random() < 0.5,
        scale_type=draw.choice(["fp32", "fp32", "fp16", "bf16", "pow2"]),
        **fields,
    )


def random_values(draw, shape, kind):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32)))
    flat = x.view(-1)
    match kind:
        case "one_sided":
            x = (x.abs() + 0.25) * draw.choice([-1, 1])
        case "ties":  # every half step of a scale of 1/8, and the floats next to them
            x = (x * 24).round() / 16
            x.view(-1)[::3] = x.view(-1)[::3].nextafter(torch.tensor(0.0))
        case "zeros":
            flat[: len(flat) // 2 + 1] = 0
        case "tiny":
            x *= 1e-4
        case "nan" | "infinity" if len(flat):
            special = math.nan if kind == "nan" else math.inf
            flat[draw.randrange(len(flat))] = special * draw.choice([-1, 1])
    return x


def random_layout(draw, x):
    match draw.choice(["contiguous", "contiguous", "transposed", "strided"]):
        case _ if x.ndim == 4 and draw.random() < 0.6:
            return x.contiguous(memory_format=torch.channels_last)
        case "transposed":
            return x.transpose(0, -1).contiguous().transpose(0, -1)
        case "strided":
            return torch.stack([x, x], -1)[..., 1]
    return x


@dataclass
class Case:
    x: torch.Tensor
    format: Format
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None

    def to(self, device):
        tensors = {k: v for k, v in vars(self).items() if isinstance(v, torch.Tensor)}
        return replace(self, **{k: v.detach().to(device) for k, v in tensors.items()})

    @property
    def arguments(self):
        return self.x, self.format, self.scale, self.zero_point


def random_case(seed, *, given, values=VALUES):
    """A tensor and a format; if `given`, also scales that clip some of it."""
    draw = random.Random(seed)
    shape, kind = SHAPES[seed % len(SHAPES)], draw.choice(values)
    format = random_format(draw, shape)
    x = random_layout(draw, random_values(draw, shape, kind).to(draw.choice(DTYPES)))
    if not given:
        return Case(x, format)
    with use_backend("torch"):
        finite = x.nan_to_num(0.0, 0.0, 0.0)
        global_scale = own_global_scale(finite, format, None)
        low, high = find_range(finite, format)
        scale, zero_point = scale_from_range(low * 0.7, high * 0.7, format, global_scale)
    scale = torch.full_like(scale, 0.125) if kind == "ties" else scale * 1.01
    return Case(x, format, scale, zero_point, global_scale)


def on_both(run, *, launching=True):
    """The lists of tensors from `run(device)`: by the definition on the CPU, and by Triton."""
    with use_backend("torch"):
        before = launches.total()
        expected = run("cpu")
        assert launches.total() == before
    with use_backend("triton"):
        actual = run(DEVICE)
    assert launches.total() > before or not launching, "no kernel was launched"
    return [None if t is None else t.cpu() for t in actual], list(expected)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
