"""Fake quantization, forward and backward, beside its peers and a plain copy."""

import math

import torch
from torch.ao.quantization import (
    FusedMovingAvgObsFakeQuantize,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
)
from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

from benchmarks.kernels.timing import device_seconds, host_seconds, interleaved
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.ranges import update_ranges
from qatforge.kernels.scales import find_range, own_global_scale, scale_from_range
from qatforge.schemes import Format, parse_scheme

UINT8 = Format(span="unsigned", zero_point=True)
GROUPS = Format(4, span="full", granularity="group", group_size=32)
KB, MB = 2**10, 2**20
ODD_SHAPES = [(37, 113), (1031, 1027), (8209, 4099), (50257, 768)]


def dynamic(format):
    return lambda x: fake_quantize(x, format)


def tracked(x):
    """As in training, but with an update of its own, which a model shares among all ranges."""
    state, seen = x.new_zeros(1, 5, dtype=torch.float32), x.new_ones(1, 2, dtype=torch.float32)
    scale, zero_point, record = state[0, 0], state[0, 1], seen[0]

    def quantize(x):
        update_ranges(state, seen, UINT8, "moving_average", 0.9)
        return fake_quantize(x, UINT8, scale, zero_point, seen=record)

    return quantize


def learned(x):
    scale = scale_from_range(*find_range(x, GROUPS), GROUPS)[0].requires_grad_()
    return (lambda x: fake_quantize(x, GROUPS, scale)), scale


def torchao(dtype, **config):
    return IntxFakeQuantizer(IntxFakeQuantizeConfig(dtype, **config))


def torchao_learned(x):
    peer = torchao(torch.int4, group_size=32, is_dynamic=False, range_learning=True,
                   zero_point_precision=torch.float32)  # fmt: skip
    peer._initialized = True
    peer(x.detach())
    return peer, peer.scale


def torch_ao(x, observer, **config):
    return FusedMovingAvgObsFakeQuantize(observer, **config).to(x.device)


def contenders(case, x):
    """Each is a function of `x`, and then any scale that it learns."""
    by_row = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "quant_min": -128}
    match case:
        case "int4, groups of 32":
            return {"ours": [dynamic(GROUPS)], "torchao": [torchao(torch.int4, group_size=32)]}
        case "int4, learned groups":
            return {"ours": learned(x), "torchao": torchao_learned(x)}
        case "int8 per token":
            ours = dynamic(Format(span="full", zero_point=True, granularity="token"))
            peer = torchao(torch.int8, granularity="per_token", is_symmetric=False)
            return {"ours": [ours], "torchao": [peer]}
        case "int8 per channel":
            return {
                "ours": [dynamic(Format(granularity="channel", axis=0))],
                "torchao": [torchao(torch.int8, granularity="per_channel")],
                "torch.ao": [
                    torch_ao(x, MovingAveragePerChannelMinMaxObserver, quant_max=127, **by_row)
                ],
            }
        case "uint8 per tensor, tracked":
            return {"ours": [tracked(x)], "torch.ao": [torch_ao(x, MovingAverageMinMaxObserver)]}
    format = parse_scheme(case).activation.format
    stored = own_global_scale(x, format, None)  # as a quantizer keeps NVFP4's
    return {"ours": [lambda x: fake_quantize(x, format, global_scale=stored)]}


CASES = {  # what a forward and backward must move: tensors like x, and more bytes for each value
    "int4, groups of 32": (2, 0),
    "int4, learned groups": (5, 3 * 4 / 32),
    "int8 per token": (2, 0),
    "int8 per channel": (2, 0),
    "uint8 per tensor, tracked": (4, 2 / 8),
    "fp8": (2, 0),
    "mxfp4": (2, 0),
    "nvfp4": (2, 0),
}


def shape_of(size, dtype):
    count = size // dtype.itemsize
    width = min(4096, 2 ** (int(math.log2(count)) // 2 + 1))
    return count // width, width


def forward_and_backward(x, grad, quantize, *scales):
    return lambda: torch.autograd.grad(quantize(x), (x, *scales), grad)


def measure(case, shape, dtype, device, *, compiled):
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    grad, copy = torch.randn_like(x), torch.empty_like(x)
    peers = contenders(case, x)
    if dtype != torch.float32:  # its observer is fp32, and it takes no other input
        peers.pop("torch.ao", None)
    if compiled and "torchao" in peers:
        torch.compiler.reset()
        quantize, *scales = contenders(case, x)["torchao"]
        peers["torchao compiled"] = [torch.compile(quantize, dynamic=False), *scales]
    calls = {name: forward_and_backward(x, grad, *peer) for name, peer in peers.items()}
    calls["copy"] = lambda: copy.copy_(x.detach())
    row = {"case": case, "shape": shape, "dtype": str(dtype)[6:], "bytes": x.nbytes}
    row["least_bytes"] = x.nbytes * CASES[case][0] + x.numel() * CASES[case][1]
    for call in calls.values():
        call()
    if device == "cpu":
        repeats = max(1, min(50, MB // x.nbytes))
        return row | {"seconds": interleaved(calls, device, 5, repeats)}
    row["seconds"] = {name: device_seconds(call, 5) for name, call in calls.items()}
    if x.nbytes <= 4 * KB:
        row["host_seconds"] = {
            name: host_seconds(call, device, 100) for name, call in calls.items()
        }
    return row


def grid(device):
    """(case, shape, dtype, whether the compiled peer runs too)."""
    if device == "cpu":
        sizes, dtypes, compiled = [4 * KB, 256 * KB, 4 * MB, 32 * MB], [torch.float32], [32 * MB]
    else:
        sizes = [4 * KB, 64 * KB, MB, 16 * MB, 64 * MB, 256 * MB, 1024 * MB]
        dtypes, compiled = [torch.bfloat16, torch.float32], [64 * MB, 256 * MB]
    for case in CASES:
        for dtype in dtypes:
            for size in sizes:
                yield case, shape_of(size, dtype), dtype, size in compiled
            for shape in ODD_SHAPES[: 2 if device == "cpu" else None]:
                if shape[1] % 32 == 0 or not ("groups" in case or "fp4" in case):
                    yield case, shape, dtype, False


def fill_caches(share, shares):
    """Compile a share of the grid's peers, which otherwise is most of the run's time."""
    for case, shape, dtype, _ in [row for row in grid("cuda") if row[3]][share::shares]:
        measure(case, shape, dtype, "cuda", compiled=True)
        torch.cuda.empty_cache()


def run(device):
    return [measure(*row, device, compiled=compiled) for *row, compiled in grid(device)]
