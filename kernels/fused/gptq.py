"""GPTQ's column loop for a few rows under all candidate scales, with the errors in registers."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from qatforge.kernels.fused.arithmetic import (
    INTERPRETED,
    clamp,
    grid_of,
    round_to_grid,
    scale_from_range,
)
from qatforge.kernels.fused.launch import inline, launch
from qatforge.schemes import Format

LANES = 2**13 if INTERPRETED else 32
"""(Row, candidate) pairs in one program: one warp, so that no column needs a barrier."""
ERRORS_PER_WARP = 32 * 128
"""More errors than 128 for each thread would spill, so a wider tile takes more warps."""
MAX_WARPS = 16


@inline
def _compute_scales(target_ptr, is_row, ratio, global_scale_ptr, shape, GRID: tl.constexpr):
    """The scale and zero point of `ratio` times each lane's range, [1, lanes]."""
    column_count, row_count, columns = shape
    is_value = is_row & (columns < column_count)
    # Padding repeats the first column, which leaves the range as it is.
    offsets = tl.where(is_value, columns, 0) * row_count
    tile = tl.load(target_ptr + offsets, mask=is_row, other=0.0)
    low, high = tl.min(tile, 0, keep_dims=True), tl.max(tile, 0, keep_dims=True)
    return scale_from_range(low * ratio, high * ratio, global_scale_ptr, GRID)


@inline
def _round_columns(
    pointers, values_ptr, lanes, is_row, scale, zero_point, shape, GRID: tl.constexpr
):
    """Return each lane's loss, [1, lanes]. With `values_ptr`, store its dequantized values too."""
    target_ptr, feedback_ptr, cost_ptr, nonzero_ptr = pointers
    column_count, row_count, columns = shape
    reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    errors = tl.zeros((columns.shape[0], scale.shape[1]), tl.float32)
    loss = tl.zeros_like(scale)
    for column in range(column_count):
        offsets = lanes + column * row_count
        feedback_row = feedback_ptr + column * column_count + columns
        feedback = tl.load(feedback_row, mask=columns < column_count, other=0.0)
        x = tl.load(target_ptr + offsets, mask=is_row, other=0.0) * reciprocal
        x -= tl.sum(feedback * errors, 0, keep_dims=True)
        point = clamp(round_to_grid(x, GRID), zero_point, GRID)
        if nonzero_ptr is not None:
            point = tl.where(tl.load(nonzero_ptr + offsets, mask=is_row, other=0) != 0, point, 0.0)
        if values_ptr is not None:
            tl.store(values_ptr + offsets, point * scale, mask=is_row)
        error = x - point
        errors = tl.where(columns == column, error, errors)
        loss += tl.load(cost_ptr + column) * (error * error)
    return loss * (scale * scale)


@triton.jit(do_not_specialize=["row_count", "candidate_count"])
def gptq_kernel(
    target_ptr,
    feedback_ptr,
    cost_ptr,
    nonzero_ptr,
    ratios_ptr,
    global_scale_ptr,
    scale_ptr,
    zero_point_ptr,
    values_ptr,
    row_count,
    candidate_count,
    COLUMN_COUNT: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    GRID: tl.constexpr,
):
    programs_per_tile = tl.cdiv(row_count, ROWS)
    tile = (tl.program_id(0) // programs_per_tile).to(tl.int64)
    first_row = tl.program_id(0) % programs_per_tile * ROWS
    shape = COLUMN_COUNT, row_count, tl.arange(0, PADDED_COLUMNS)[:, None]
    start = tile * COLUMN_COUNT * row_count
    pointers = (
        target_ptr,
        feedback_ptr + tile * COLUMN_COUNT * COLUMN_COUNT,
        cost_ptr + tile * COLUMN_COUNT,
        nonzero_ptr,
    )
    rows = first_row + tl.arange(0, ROWS)[None, :]
    is_row, scale_offsets = rows < row_count, tile * row_count + rows

    if ratios_ptr is None:
        scale = tl.load(scale_ptr + scale_offsets, mask=is_row, other=1.0)
        zero_point = tl.zeros_like(scale)
        if zero_point_ptr is not None:
            zero_point = tl.load(zero_point_ptr + scale_offsets, mask=is_row, other=0.0)
    else:
        lanes = tl.arange(0, ROWS * CANDIDATES)[None, :]
        lane_rows = first_row + lanes // CANDIDATES
        is_lane, lane_starts = lane_rows < row_count, start + lane_rows
        # Lanes past the last candidate repeat it, and lose the tie.
        ratio = tl.load(ratios_ptr + tl.minimum(lanes % CANDIDATES, candidate_count - 1))
        scales, zero_points = _compute_scales(
            target_ptr + lane_starts, is_lane, ratio, global_scale_ptr, shape, GRID
        )
        loss = _round_columns(
            pointers, None, lane_starts, is_lane, scales, zero_points, shape, GRID
        )
        best = tl.argmin(tl.reshape(loss, (ROWS, CANDIDATES)), 1)[None, :]
        ratio = tl.load(ratios_ptr + tl.minimum(best, candidate_count - 1))
        scale, zero_point = _compute_scales(
            target_ptr + start + rows, is_row, ratio, global_scale_ptr, shape, GRID
        )
        tl.store(scale_ptr + scale_offsets, scale, mask=is_row)
        if zero_point_ptr is not None:
            tl.store(zero_point_ptr + scale_offsets, zero_point, mask=is_row)
    # Running the winner again is cheaper than keeping every candidate's values in registers.
    _round_columns(pointers, values_ptr, start + rows, is_row, scale, zero_point, shape, GRID)


def quantize_tiles(
    target: Tensor,
    format: Format,
    feedback: Tensor,
    cost: Tensor,
    nonzero: Tensor | None,
    clip_ratios: Tensor | None,
    global_scale: Tensor | None,
    scale: Tensor,
    zero_point: Tensor | None,
    values: Tensor,
) -> None:
    tile_count, column_count, row_count = target.shape
    candidate_count = 1 if clip_ratios is None else len(clip_ratios)
    padded_columns, candidates = map(triton.next_power_of_2, (column_count, candidate_count))
    rows = max(LANES // candidates, 1)
    if INTERPRETED:  # it pays for each program and for each padded lane
        rows = min(rows, triton.next_power_of_2(row_count), 2**20 // padded_columns // candidates)
    launch(
        gptq_kernel,
        tile_count * triton.cdiv(row_count, rows),
        *(target, feedback, cost, nonzero, clip_ratios, global_scale, scale, zero_point, values),
        *(row_count, candidate_count),
        COLUMN_COUNT=column_count,
        PADDED_COLUMNS=padded_columns,
        ROWS=rows,
        CANDIDATES=candidates,
        GRID=grid_of(format),
        num_warps=min(max(padded_columns * rows * candidates // ERRORS_PER_WARP, 1), MAX_WARPS),
    )
