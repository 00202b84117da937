"""One matrix product, whose epilogue applies int8 scales and a bias, or a gradient's mask."""
# mypy: disable-error-code="no-untyped-def"

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qatforge.kernels.fused.arithmetic import INTERPRETED, cast
from qatforge.kernels.fused.gradients import keep_where_set, mask_gradient
from qatforge.kernels.fused.launch import inline, launch


@dataclass(frozen=True)
class Plan:
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    copy_engine: bool = True
    """Hopper's tensor memory accelerator moves the tiles, and a program works through many."""
    halved: bool = False
    """Storing a tile in two halves frees shared memory for one more stage."""


@inline
def _pointers(matrix, row, column, shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = (row + tl.arange(0, ROWS))[:, None], (column + tl.arange(0, COLUMNS))[None, :]
    return matrix + rows.to(tl.int64) * shape[1] + columns, (rows < shape[0]) & (columns < shape[1])


@inline
def _load(
    matrix, row, column, shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLAN: tl.constexpr
):
    if PLAN.copy_engine:
        tile = matrix.load([row, column])
    else:
        pointers, inside = _pointers(matrix, row, column, shape, ROWS, COLUMNS)
        tile = tl.load(pointers, mask=inside, other=0)
    return tile.to(tl.float32) if INTERPRETED and tile.dtype != tl.int8 else tile


@inline
def _finish(
    totals, out, row, column,
    row_scales_ptr, zero_points_ptr, column_scales_ptr, sums_ptr, bias_ptr, mask_ptr,
    height, WIDTH: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    COLUMNS: tl.constexpr = totals.shape[1]
    rows = (row + tl.arange(0, PLAN.rows))[:, None]
    columns = (column + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column = rows < height, (columns < WIDTH) | (WIDTH % PLAN.columns == 0)
    if sums_ptr is not None:
        zero_points = tl.load(zero_points_ptr + rows, mask=has_row).to(tl.int32)
        totals -= zero_points * tl.load(sums_ptr + columns, mask=has_column)
    values = totals.to(tl.float32)
    if row_scales_ptr is not None:
        values *= tl.load(row_scales_ptr + rows, mask=has_row)
        values *= tl.load(column_scales_ptr + columns, mask=has_column)
    if bias_ptr is not None:
        values += tl.load(bias_ptr + columns, mask=has_column).to(tl.float32)
    if mask_ptr is not None:
        shape = (height, WIDTH // 8)
        pointers, inside = _pointers(mask_ptr, row, column // 8, shape, PLAN.rows, COLUMNS // 8)
        values = keep_where_set(values, tl.load(pointers, mask=inside))
    if PLAN.copy_engine:
        out.store([row, column], cast(values, out.dtype))
    else:
        pointers, inside = _pointers(out, row, column, (height, WIDTH), PLAN.rows, COLUMNS)
        tl.store(pointers, cast(values, out.dtype.element_ty), mask=inside)


@triton.jit
def matmul_kernel(
    a,
    b,
    out,
    row_scales_ptr,
    zero_points_ptr,
    column_scales_ptr,
    sums_ptr,
    bias_ptr,
    mask_ptr,
    height,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PLAN: tl.constexpr,
):
    """[height, DEPTH] times [DEPTH, WIDTH]. An int8 `b` is stored transposed, as a weight is."""
    INTEGER: tl.constexpr = row_scales_ptr is not None
    ACROSS: tl.constexpr = (WIDTH + PLAN.columns - 1) // PLAN.columns
    tiles, programs = (height + PLAN.rows - 1) // PLAN.rows * ACROSS, tl.num_programs(0)
    # A second counter lets the next tile's loads start during this one's epilogue.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=PLAN.copy_engine):
        row, column = tile // ACROSS * PLAN.rows, tile % ACROSS * PLAN.columns
        totals = tl.full((PLAN.rows, PLAN.columns), 0, tl.int32 if INTEGER else tl.float32)
        for step in range((DEPTH + PLAN.step - 1) // PLAN.step):
            depth = step * PLAN.step
            left = _load(a, row, depth, (height, DEPTH), PLAN.rows, PLAN.step, PLAN)
            if INTEGER:
                right = _load(b, column, depth, (WIDTH, DEPTH), PLAN.columns, PLAN.step, PLAN).T
            else:
                right = _load(b, depth, column, (DEPTH, WIDTH), PLAN.step, PLAN.columns, PLAN)
            totals = tl.dot(left, right, totals, out_dtype=totals.dtype)
        finished += programs
        row, column = finished // ACROSS * PLAN.rows, finished % ACROSS * PLAN.columns
        if PLAN.halved:
            halves = tl.permute(tl.reshape(totals, (PLAN.rows, 2, PLAN.columns // 2)), (0, 2, 1))
            parts = tl.split(halves)
        else:
            parts = (totals,)
        for part in tl.static_range(len(parts)):
            _finish(
                parts[part], out, row, column + part * (PLAN.columns // 2),
                row_scales_ptr, zero_points_ptr, column_scales_ptr, sums_ptr, bias_ptr, mask_ptr,
                height, WIDTH, PLAN,
            )  # fmt: skip


def _has_copy_engine(*matrices: Tensor) -> bool:
    if any(m.data_ptr() % 16 or m.shape[1] * m.itemsize % 16 or m.itemsize > 4 for m in matrices):
        return False
    return bool(INTERPRETED or triton.runtime.driver.active.get_current_target().arch == 90)


def _plan(a: Tensor, b: Tensor, out: Tensor, processors: int) -> Plan:
    """Measured on an H100. The first is small enough for any GPU's shared memory."""
    if not _has_copy_engine(a, b, out):
        return Plan(64, 128, 64, 4, 3, copy_engine=False)
    step = 128 // a.itemsize
    if out.numel() < processors * 128 * 256:
        return Plan(64, 128, step, 4, 3)
    if a.itemsize == 1 and out.itemsize == 2:
        return Plan(256, 128, step, 8, 3)
    # With Triton 3.9, a fourth stage would exceed the H100's shared memory.
    return Plan(128, 256, step, 8, 3, halved=True)


def _multiply(a: Tensor, b: Tensor, out: Tensor, *epilogue: Tensor | None) -> None:
    (height, depth), width = a.shape, out.shape[1]
    processors = (
        torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 2
    )
    plan = _plan(a, b, out, processors)
    programs = -(-height // plan.rows) * -(-width // plan.columns)
    matrices: Any = a, b, out
    if plan.copy_engine:
        b_tile = [plan.columns, plan.step] if a.itemsize == 1 else [plan.step, plan.columns]
        tiles = [plan.rows, plan.step], b_tile, [plan.rows, plan.columns // (1 + plan.halved)]
        matrices = map(TensorDescriptor.from_tensor, matrices, tiles)
        programs = min(programs, processors * (1 if plan.warps == 8 else 2))
    arguments = *matrices, *epilogue, height, width, depth, plan
    launch(matmul_kernel, programs, *arguments, num_warps=plan.warps, num_stages=plan.stages)


def scaled_product(
    x: Tensor,
    x_scales: Tensor,
    x_zero_points: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    weight_sums: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    epilogue = x_scales, x_zero_points, weight_scales, weight_sums, bias, None
    _multiply(x, weight, out.view(len(x), -1), *epilogue)


def masked_product(a: Tensor, b: Tensor, mask: Tensor | None, out: Tensor) -> None:
    # The vendor's product is the faster one, unless ours saves a pass and has the copy engine.
    if mask is not None and a.itemsize == 2 and a.is_contiguous() and _has_copy_engine(a, b, out):
        _multiply(a, b, out, None, None, None, None, None, mask)
        return
    if a.dtype == out.dtype:
        torch.mm(a, b, out=out)
    elif a.is_cuda and out.dtype == torch.float32:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    else:
        out.copy_(a @ b)
    if mask is not None:
        mask_gradient(out, mask, out)
