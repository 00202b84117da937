"""Compile the kernels for GPUs that need not be present, and read what the compiler made.

    python -m benchmarks.kernels.compiled sm_75 sm_90 gfx942

Each case calls the library on tensors with no memory, so a kernel gets exactly the constants and
the alignment that a real launch would give it.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from qatforge.kernels.anchors import Anchored
from qatforge.kernels.backend import use_backend
from qatforge.kernels.codes import dequantize, quantize
from qatforge.kernels.distillation import distillation_loss
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.fused.tiles import LONGEST_BLOCK
from qatforge.kernels.gptq import quantize_tiles
from qatforge.kernels.integer_linear import LONGEST_ROW, Operand, integer_linear
from qatforge.kernels.integer_ops import masked_product
from qatforge.kernels.pack import quantize_and_pack
from qatforge.kernels.ranges import update_ranges
from qatforge.kernels.search import search_scale
from qatforge.schemes import Format, parse_scheme


class Target(NamedTuple):
    gpu: GPUTarget
    max_shared_bytes: int
    """Shared memory (LDS on AMD) that one block may use."""


MAX_THREADS = 1024
TARGETS = {
    "sm_75": Target(GPUTarget("cuda", 75, 32), 64 * 1024),
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": Target(GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_89": Target(GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm_120": Target(GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "gfx1100": Target(GPUTarget("hip", "gfx1100", 32), 64 * 1024),
}
UINT8 = Format(span="unsigned", zero_point=True)
BY_ROW = Format(granularity="channel", axis=0)
GROUP = Format(4, span="full", granularity="group", group_size=32, scale_type="bf16")


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def scales(*shape):
    return tensor(*shape, dtype=torch.float32)


def with_backward(y):
    y.backward(torch.empty_like(y))


def solve_gptq_tiles(format, column_count, clip_ratios):
    target, scale = scales(8, column_count, 128), scales(8, 128)
    feedback, cost = scales(8, column_count, column_count), scales(8, column_count)
    outputs = scale, scale if format.zero_point else None, torch.empty_like(target)
    quantize_tiles(target, format, feedback, cost, None, clip_ratios, None, *outputs)


def cases():
    """Calls that between them reach every kernel, and each of its branches."""
    x = tensor(4096, 4096).requires_grad_()
    weight = scales(4096, 4096).requires_grad_()
    bias = scales(4096).requires_grad_()
    fp8, nvfp4, mxfp4, q4_0 = (
        parse_scheme(name).weight.format for name in ("fp8", "nvfp4", "mxfp4", "q4_0")
    )
    static = Operand(UINT8, scales(), scales(), seen=scales(2))
    learned = scales(4096, 128).requires_grad_()
    long_rows = tensor(4096, LONGEST_ROW).requires_grad_()
    return {
        "int4, groups of 32": lambda: fake_quantize(x, GROUP),
        "uint8 per token, ties away": lambda: fake_quantize(
            x, replace(UINT8, granularity="token", ties="away")
        ),
        "int8 per column": lambda: fake_quantize(x, replace(BY_ROW, axis=1)),
        "uint8 per tensor, tracked": lambda: with_backward(
            fake_quantize(x, UINT8, scales(), scales(), seen=scales(2))
        ),
        "int4, learned groups": lambda: with_backward(
            fake_quantize(x, GROUP, learned, base=scales(4096, 128))
        ),
        "int4, anchored groups": lambda: with_backward(
            fake_quantize(x, Anchored(**vars(GROUP)), learned, base=scales(4096, 128))
        ),
        "FP8 codes": lambda: dequantize(quantize(x, replace(fp8, axis=0)), x.dtype),
        "NVFP4": lambda: fake_quantize(x, nvfp4, global_scale=scales()),
        "MXFP4, packed": lambda: quantize_and_pack(x, mxfp4),
        "Q4_0": lambda: fake_quantize(x, q4_0),
        "search of 16 scales": lambda: search_scale(x, GROUP),
        "integer forward": lambda: with_backward(
            integer_linear(x, weight, bias, static, Operand(BY_ROW))
        ),
        "integer forward, longest row": lambda: integer_linear(
            long_rows, long_rows, None, static, Operand(BY_ROW)
        ),
        "integer forward, fp32": lambda: integer_linear(
            weight, weight, bias, static, Operand(BY_ROW)
        ),
        "integer forward, 8 tokens": lambda: integer_linear(
            tensor(8, 4096), weight, bias, static, Operand(BY_ROW)
        ),
        "masked gradient, fp32": lambda: masked_product(
            *[x.detach()] * 2, tensor(4096 * 4096 // 8, dtype=torch.uint8), scales(4096, 4096)
        ),
        "int8 per token, longest row": lambda: fake_quantize(
            tensor(4096, LONGEST_BLOCK), Format(granularity="token")
        ),
        "GPTQ, groups of 32": lambda: solve_gptq_tiles(GROUP, 32, scales(16)),
        "GPTQ, groups of 128": lambda: solve_gptq_tiles(GROUP, 128, scales(16)),
        "GPTQ, given scales": lambda: solve_gptq_tiles(UINT8, 128, None),
        "moving average": lambda: update_ranges(
            scales(64, 5), scales(64, 2), UINT8, "moving_average", 0.9
        ),
        "window": lambda: update_ranges(
            scales(64, 5), scales(64, 2), Format(), "window", 0.9, scales(64, 10_000, 2)
        ),
        "distillation": lambda: distillation_loss(*[tensor(64, 64), tensor(49152, 64)] * 2),
    }


class AbsentGpu:
    """As much of a driver as compiling needs."""

    def __init__(self, name):
        self.get_current_device = lambda: name
        self.get_current_stream = lambda device: None
        self.get_current_target = lambda: TARGETS[name].gpu


def cuobjdump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_nvidia(compiled):
    usage = cuobjdump(compiled.asm["cubin"], "-res-usage")
    code = cuobjdump(compiled.asm["cubin"], "-sass")
    # What follows the last exit is the division's slow path, for operands that are not normal.
    lines = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.+?);", code[: code.rindex("EXIT")], re.M)
    accesses = [line for line in lines if re.search(r"\b(LDG|STG|LDGSTS|UTMALDG)\b", line)]
    # The copy engine moves whole tiles, in pieces of at least 128 bits.
    widths = [128 if re.search(r"\.128|UTMA", a) else 64 if ".64" in a else 32 for a in accesses]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "vector_bits": max(widths),
        "instructions": len(lines),
    }


def read_amd(compiled):
    code = compiled.asm["amdgcn"]
    # CDNA names an access by its dwords, and RDNA by its bits.
    accesses = re.findall(r"(?:global|buffer)_(?:load|store)_(?:dwordx(\d)|b(\d+))", code)
    widths = [32 * int(dwords) if dwords else int(bits) for dwords, bits in accesses]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", code)[1]),
        "spilled_bytes": 4 * int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1]),
        "vector_bits": max(widths, default=32),
        "instructions": len(re.findall(r"^\s+(?:[vs]|ds|global|buffer)_\w+", code, re.M)),
    }


def describe(kernel, args, options, target):
    compiled = kernel.warmup(*args, grid=(1,), **options)
    row = (read_amd if target.startswith("gfx") else read_nvidia)(compiled)
    tile = options.get("TILE")
    threads = compiled.metadata.num_warps * compiled.metadata.warp_size
    # A count for each value means something only where the code has no loop.
    straight = tile and kernel.fn.__name__ != "search_kernel"
    instructions = row.pop("instructions") * threads
    per_value = instructions / (tile.blocks * tile.span) if straight else None
    return {
        "kernel": kernel.fn.__name__,
        **row,
        "instructions_per_value": per_value,
        "threads": threads,
        "shared_bytes": compiled.metadata.shared,
    }


def compile_for(target):
    """A row for each launch of each case."""
    triton.runtime.driver.set_active(AbsentGpu(target))
    rows = []

    def compile_instead(kernel, _grid):
        return lambda *args, **options: rows.append(describe(kernel, args, options, target))

    gpu = TARGETS[target].gpu
    capability = gpu.arch if gpu.backend == "cuda" else None
    with (
        patch.object(triton.JITFunction, "__getitem__", compile_instead),
        patch("qatforge.kernels.backend.get_compute_capability", return_value=capability),
        use_backend("triton"),
    ):
        for name, call in cases().items():
            call()
            for row in rows:
                row.setdefault("case", name)
    check_launch_limits(target, rows)
    return rows


def check_launch_limits(target, rows):
    """Triton checks these limits only when it loads a kernel onto the GPU."""
    limits = {"threads": MAX_THREADS, "shared_bytes": TARGETS[target].max_shared_bytes}
    violations = [
        f"{row['kernel']} in case {row['case']!r}: {name} is {row[name]}, over {target}'s {limit}."
        for row in rows
        for name, limit in limits.items()
        if row[name] > limit
    ]
    if violations:
        raise ValueError("\n".join(violations))


def run(targets=TARGETS):
    return {"triton": triton.__version__, "targets": {name: compile_for(name) for name in targets}}


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(TARGETS):
        sys.exit(f"Unknown target {', '.join(unknown)}. Choose from {', '.join(TARGETS)}.")
    print(json.dumps(run(sys.argv[1:] or TARGETS), indent=1))
