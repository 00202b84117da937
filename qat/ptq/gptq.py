"""Quantizes a weight so that the layer's outputs, not its values, stay close.

With E = W - Q, input Hessian H and output Hessian G, the solver minimizes tr(G E H E.T). Each
column's error is fed into the columns after it (GPTQ, Frantar et al. 2022), and each row block's
into the row blocks below it (after YAQA, Tseng et al. 2025). A tile depends only on the tiles above
it and to its left, so one launch quantizes a whole anti-diagonal.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qatforge.kernels.gptq import quantize_tiles
from qatforge.kernels.search import search_scale
from qatforge.qat.precision import fast_dtype
from qatforge.qat.ptq.hessian import HessianFactor, factor_hessian, permute_matrices
from qatforge.schemes import Format

MAX_TILE_WIDTH = 64
"""For a format without groups. With groups, a tile is one group wide."""
MAX_ROW_BLOCKS = 16
"""Rows of one block exchange no errors, and each further block adds an anti-diagonal."""
CANDIDATE_COUNT, FAST_CANDIDATE_COUNT = 16, 4


@dataclass(frozen=True)
class GptqResult:
    values: Tensor
    """The dequantized weight, [stacks, rows, columns]."""
    scale: Tensor
    """[stacks * rows, groups], with one group if the format has none."""
    zero_point: Tensor | None


def get_clip_ratio_range(format: Format) -> tuple[float, float]:
    """Return the least and greatest multiple of the abs-max scale that are worth trying."""
    if format.grid != "int":
        return (0.5, 1.0) if format.scale_type == "pow2" else (0.8, 1.3)
    if format.granularity != "group":
        return {2: 0.2, 3: 0.3, 4: 0.4}.get(format.bits, 0.7), 1.0
    return {2: (0.4, 1.0), 3: (0.6, 1.08), 4: (0.78, 1.14)}.get(format.bits, (0.95, 1.1))


def factor_input_hessian(hessian: Tensor, group_size: int | None) -> HessianFactor:
    """Factor in activation order: the largest inputs first, while most columns can absorb errors.

    Args:
        hessian: Damped, [stacks, columns, columns].
        group_size: Columns that share a scale. They stay adjacent.
    """
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    if group_size is None:
        return factor_hessian(hessian, diagonal.argsort(descending=True, stable=True))
    ranked, within = diagonal.unflatten(1, (-1, group_size)).sort(descending=True, stable=True)
    groups = ranked.sum(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    order = within.take_along_dim(groups, 1) + groups * group_size
    return factor_hessian(hessian, order.flatten(1))


def factor_output_hessian(hessian: Tensor, weight: Tensor) -> HessianFactor:
    """Factor the damped `hessian`, with the rows of `weight` whose errors cost most first."""
    cost = hessian.diagonal(dim1=1, dim2=2) * weight.square().sum(2)
    return factor_hessian(hessian, cost.argsort(descending=True, stable=True))


def quantize_weight_gptq(
    weight: Tensor,
    format: Format,
    input_factor: HessianFactor,
    output_factor: HessianFactor | None = None,
    global_scale: Tensor | None = None,
    candidate_count: int = CANDIDATE_COUNT,
) -> GptqResult:
    """Return the values and scales that minimize tr(G E H E.T). Zeros stay zero.

    Args:
        weight: fp32, [stacks, rows, columns]. A stack is one group of a convolution.
        format: Of the weight. Groups run along the columns.
        input_factor: Of H, from `factor_input_hessian`.
        output_factor: Of G, from `factor_output_hessian`. None means the identity.
        global_scale: For a format whose scales are relative to one.
        candidate_count: Scales to try for each group. Each is tried with its error feedback.
    """
    stack_count, row_count, column_count = weight.shape
    group_size, column_order = format.group_size, input_factor.order
    row_order = torch.arange(row_count, device=weight.device).expand(stack_count, -1)
    row_blocks = 1
    if output_factor is not None:
        row_order, row_blocks = output_factor.order, _find_divisor(row_count, MAX_ROW_BLOCKS)
    weight = permute_matrices(weight, row_order, column_order)
    tile_width = group_size or _find_divisor(column_count, MAX_TILE_WIDTH)
    tiling = _Tiling(column_count // tile_width, row_blocks, weight.device)

    clip_ratios = None
    lowest, highest = get_clip_ratio_range(format)
    if group_size:
        clip_ratios = torch.linspace(highest, lowest, candidate_count, device=weight.device)
        scale = weight.new_empty(stack_count, row_count, tiling.column_blocks)
        zero_point = torch.empty_like(scale) if format.zero_point else None
    else:  # a scale that spans several tiles must be fixed before the first of them
        scale, zero_point = search_scale(
            weight,
            format if format.granularity == "tensor" else replace(format, granularity="token"),
            importance=input_factor.diagonal[:, None],
            lowest=lowest,
            highest=highest,
            global_scale=global_scale,
        )
    shape = stack_count, row_count, tiling.column_blocks
    scale = tiling.split(scale.expand(shape))
    zero_point = None if zero_point is None else tiling.split(zero_point.expand(shape))
    values = _quantize_diagonals(
        tiling.split(weight),
        tiling,
        _get_block_factor(input_factor, tile_width),
        _get_block_factor(output_factor, row_count // row_blocks) if output_factor else None,
        _Scales(format, clip_ratios, global_scale, scale, zero_point),
    )

    rows = row_order.argsort()
    groups = column_order[:, ::group_size].argsort() if group_size else rows.new_zeros(len(rows), 1)

    def restore(tiles: Tensor) -> Tensor:
        return permute_matrices(tiling.merge(tiles), rows, groups).flatten(0, 1)

    values = permute_matrices(tiling.merge(values), rows, column_order.argsort())
    return GptqResult(values, restore(scale), None if zero_point is None else restore(zero_point))


class _Tiling:
    """Stores a matrix as transposed tiles, sorted by anti-diagonal and then by column block."""

    def __init__(self, column_blocks: int, row_blocks: int, device: torch.device) -> None:
        self.column_blocks, self.row_blocks = column_blocks, row_blocks
        self.diagonals = [
            range(max(0, diagonal - row_blocks + 1), min(diagonal + 1, column_blocks))
            for diagonal in range(column_blocks + row_blocks - 1)
        ]
        """The column blocks on each anti-diagonal."""
        pairs = [(c, d - c) for d, columns in enumerate(self.diagonals) for c in columns]
        self._columns, self._rows = torch.tensor(pairs, device=device).unbind(1)

    def _view_as_grid(self, matrix: Tensor) -> Tensor:
        stack_count, row_count, _ = matrix.shape
        shape = stack_count, self.row_blocks, row_count // self.row_blocks, self.column_blocks, -1
        grid = matrix.view(shape)
        return grid.permute(3, 1, 0, 4, 2)

    def split(self, matrix: Tensor) -> Tensor:
        """[stacks, rows, columns] to [tiles * stacks, tile width, tile height]."""
        return self._view_as_grid(matrix)[self._columns, self._rows].flatten(0, 1).contiguous()

    def merge(self, tiles: Tensor) -> Tensor:
        """The inverse of `split`."""
        tiles = tiles.unflatten(0, (len(self._columns), -1))
        _, stack_count, width, height = tiles.shape
        matrix = tiles.new_empty(stack_count, self.row_blocks * height, self.column_blocks * width)
        self._view_as_grid(matrix)[self._columns, self._rows] = tiles
        return matrix


class _BlockFactor(NamedTuple):
    """A Hessian's block LDL factors. The first axis is blocks * stacks."""

    carry: Tensor
    """The fraction of each earlier index's error that a block absorbs, [., size, block size]."""
    feedback: Tensor
    """The same inside a block, as `quantize_tiles` takes it, [., block size, block size]."""
    cost: Tensor
    """The loss of a unit error at each index of a block, [., block size]."""


class _Scales(NamedTuple):
    format: Format
    clip_ratios: Tensor | None
    global_scale: Tensor | None
    scale: Tensor
    zero_point: Tensor | None


def _get_block_factor(factor: HessianFactor, block_size: int) -> _BlockFactor:
    def view_diagonal_blocks(columns: Tensor) -> Tensor:
        grid = torch.unflatten(columns, 2, (-1, block_size))
        return grid.diagonal(dim1=0, dim2=2).movedim(3, 0)

    columns = factor.upper.unflatten(2, (-1, block_size)).movedim(2, 0)
    blocks = view_diagonal_blocks(columns)  # [blocks, stacks, block size, block size]
    identity = torch.eye(block_size, device=blocks.device)
    inverse = torch.linalg.solve_triangular(blocks, identity, upper=True)
    pivots = blocks.diagonal(dim1=2, dim2=3)
    carry = columns @ inverse
    view_diagonal_blocks(carry).zero_()
    # Carried errors are fractions of a quantization step, so bf16's rounding does not show.
    carry = carry.to(fast_dtype(carry.device) or torch.float32)
    parts = carry, (inverse * pivots[..., None]).mT, pivots.square()
    return _BlockFactor(*(part.flatten(0, 1).contiguous() for part in parts))


def _quantize_diagonals(
    tiles: Tensor,
    tiling: _Tiling,
    inputs: _BlockFactor,
    outputs: _BlockFactor | None,
    scales: _Scales,
) -> Tensor:
    """Return the quantized `tiles`, and fill `scales` where they are searched."""
    column_blocks, row_blocks = tiling.column_blocks, tiling.row_blocks
    stacks = len(tiles) // (column_blocks * row_blocks)
    _, width, height = tiles.shape
    values = torch.empty_like(tiles)
    # Row blocks are stored bottom first, so that an anti-diagonal is a slice of both buffers.
    # column_errors holds W - Q, and row_errors that plus what was carried down from above.
    column_errors = inputs.carry.new_zeros(column_blocks * stacks, width, row_blocks * height)
    row_errors = inputs.carry.new_zeros(row_blocks * stacks, column_blocks * width, height)
    if outputs is not None:
        carry_down = outputs.carry.unflatten(0, (row_blocks, stacks)).flip(0).flatten(0, 1)

    sizes = [len(columns) * stacks for columns in tiling.diagonals]
    nonzero = None if tiles.all() else tiles != 0
    parts = (
        [None] * len(sizes) if part is None else part.split(sizes)
        for part in (tiles, values, nonzero, scales.scale, scales.zero_point)
    )
    for diagonal, (original, result, mask, scale, zero_point) in enumerate(
        zip(*parts, strict=True)
    ):
        columns = tiling.diagonals[diagonal]
        lowest_row = diagonal - columns.start
        across = slice(columns.start * stacks, columns.stop * stacks)
        down_start = (row_blocks - 1 - lowest_row) * stacks
        down = slice(down_start, down_start + len(original))

        from_above = original
        if outputs is not None:
            above = slice(lowest_row * height)
            from_above = original + column_errors[across, :, above].bmm(carry_down[down, above])
        left = slice((columns.stop - 1) * width)
        target = from_above + inputs.carry[across, left].mT.bmm(row_errors[down, left])
        quantize_tiles(
            target,
            scales.format,
            inputs.feedback[across],
            inputs.cost[across],
            mask,
            scales.clip_ratios,
            scales.global_scale,
            scale[:, 0],
            None if zero_point is None else zero_point[:, 0],
            result,
        )

        shape = len(columns), stacks, width, height
        left_edge = columns.start * width * height
        view = _view_diagonal(row_errors, shape, down.start, left_edge, width * height)
        view.copy_((from_above - result).view(shape))
        if outputs is not None:
            view = _view_diagonal(column_errors, shape, across.start, lowest_row * height, -height)
            view.copy_((original - result).view(shape))
    return values


def _view_diagonal(
    errors: Tensor, shape: tuple[int, ...], first: int, offset: int, shift: int
) -> Tensor:
    """View tiles from `errors[first]` on: the first at `offset`, each next one `shift` further."""
    stride = errors.stride()
    tile_stride = shape[1] * stride[0] + shift
    return errors.as_strided(shape, (tile_stride, *stride), first * stride[0] + offset)


def _find_divisor(number: int, limit: int) -> int:
    """Return the largest divisor of `number` that is at most `limit`."""
    return next(divisor for divisor in range(limit, 0, -1) if number % divisor == 0)
