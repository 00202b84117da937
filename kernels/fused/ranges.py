"""One program for each tracked range."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from qatforge.kernels.fused.arithmetic import INFINITY, grid_of, scale_from_range
from qatforge.kernels.fused.launch import launch
from qatforge.schemes import Format


@triton.jit
def update_kernel(
    state_ptr,
    seen_ptr,
    history_ptr,
    rate,
    GRID: tl.constexpr,
    AVERAGED: tl.constexpr,
    WINDOW: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    state_ptr += row * 5
    seen_ptr += row * 2
    below, above = tl.load(seen_ptr), tl.load(seen_ptr + 1)
    valid = (tl.abs(below) < INFINITY) & (tl.abs(above) < INFINITY)
    if not GRID.zero_point:
        below = tl.maximum(below, above)
        above = below
    old_below, old_above = -tl.load(state_ptr + 2), tl.load(state_ptr + 3)
    count = tl.load(state_ptr + 4)
    tl.debug_barrier()  # every thread has read the row before one of them writes it
    if AVERAGED:
        count *= rate
        below = old_below + tl.div_rn(below - old_below, count + 1)
        above = old_above + tl.div_rn(above - old_above, count + 1)
    elif history_ptr is None:
        below = tl.where(count > 0, tl.maximum(old_below, below), below)
        above = tl.where(count > 0, tl.maximum(old_above, above), above)
    else:
        history_ptr += row * WINDOW * 2
        slot = count.to(tl.int32) % WINDOW
        tl.store(history_ptr + 2 * slot, below, mask=valid)
        tl.store(history_ptr + 2 * slot + 1, above, mask=valid)
        for start in range(0, WINDOW, 1024):
            steps = start + tl.arange(0, 1024)
            pointers, others = history_ptr + 2 * steps, (steps < WINDOW) & (steps != slot)
            below = tl.maximum(below, tl.max(tl.load(pointers, mask=others, other=-INFINITY)))
            above = tl.maximum(above, tl.max(tl.load(pointers + 1, mask=others, other=-INFINITY)))
    scale, zero_point = scale_from_range(-below, above, None, GRID)
    tl.store(state_ptr, scale, mask=valid)
    tl.store(state_ptr + 1, zero_point, mask=valid)
    tl.store(state_ptr + 2, -below, mask=valid)
    tl.store(state_ptr + 3, above, mask=valid)
    tl.store(state_ptr + 4, count + 1, mask=valid)
    tl.store(seen_ptr + tl.arange(0, 2), -INFINITY)


def fold_ranges(
    state: Tensor, seen: Tensor, format: Format, averaged: bool, rate: float, history: Tensor | None
) -> None:
    window = 0 if history is None else history.shape[1]
    arguments = state, seen, history, float(rate), grid_of(format), averaged, window
    launch(update_kernel, len(state), *arguments)
