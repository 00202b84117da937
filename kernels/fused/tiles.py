"""How one program finds its tile of a `Layout`: BLOCKS blocks by SPAN values of each."""
# mypy: disable-error-code="no-untyped-def"

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from qatforge.kernels.blocks import Layout
from qatforge.kernels.fused.arithmetic import INTERPRETED, round_scale
from qatforge.kernels.fused.launch import inline, launch

TILE = 2**15 if INTERPRETED else 2**12
"""Values for one program. The interpreter pays for each program, and has no registers."""
LONGEST_BLOCK = 2**14
"""Up to here a block stays in registers from its reduction to its store."""
_WORTH_A_LAUNCH = 2 if INTERPRETED else 1024
_NEIGHBOURS = 64
"""Blocks side by side in a tile that lies across them: 128 bytes of half-precision values."""


class Tiling(NamedTuple):
    layout: Layout
    blocks: int
    span: int
    tiles: int
    chunks: int

    @property
    def holds_blocks(self) -> bool:
        """Whether each block lies within one tile."""
        return self.chunks == 1 and not self.layout.shared

    def new_partials(self, like: Tensor, *leading: int) -> Tensor:
        """A slot for each tile's share of each block: [..., shares, blocks]."""
        shares = self.chunks * (self.layout.outer if self.layout.shared else 1)
        return like.new_empty(*leading, shares, like.numel())

    def launch(self, kernel: Any, *args: Any, per_thread: int = 32, **constants: Any) -> None:
        outer, blocks, length, across, shared = self.layout
        constants["TILE"] = Tile(self.blocks, self.span, across, shared)
        constants["num_warps"] = min(max(self.blocks * self.span // (32 * per_thread), 4), 32)
        parts = [(outer * self.tiles * self.chunks, 0, length)]
        if outer * blocks == 1 and length % 16 and self.chunks > _WORTH_A_LAUNCH:
            # Loads are 128 bits wide only if the length divides by 16, so the last tile goes apart.
            whole = self.chunks - 1
            parts = [(whole, 0, whole * self.span), (1, whole, length)]
        for programs, first, part in parts:
            shape = (outer, blocks, part, self.tiles, self.chunks, first)
            launch(kernel, programs, *args, shape, **constants)


@dataclass(frozen=True)
class Tile:
    blocks: int
    span: int
    across: bool
    shared: bool


@lru_cache(maxsize=4096)
def tiling(layout: Layout, longest: int = LONGEST_BLOCK, size: int = TILE) -> Tiling:
    """Tiles of about `size` values, or up to `longest` where that makes them hold whole blocks."""
    beside = min(_power_of_two(layout.blocks), _NEIGHBOURS) if layout.across else 1
    span = max(_power_of_two(layout.length), 8)
    if span * beside > longest:
        span = min(span, size // beside)
    blocks = min(max(size // span, beside), _power_of_two(layout.blocks))
    return Tiling(layout, blocks, span, -(-layout.blocks // blocks), -(-layout.length // span))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Place(NamedTuple):
    """Where a tile lies. Vectors are [BLOCKS, 1]; `offsets` and `inside` are [BLOCKS, SPAN]."""

    start: Any
    offsets: Any
    inside: Any
    present: Any
    """Which of its blocks exist."""
    index: Any
    """Of each block's scale."""
    slot: Any
    """Of this tile's share of each block, in `Tiling.new_partials`."""
    remaining: Any
    """Values from the tile's first to the end of the block."""


@inline
def locate(shape, TILE: tl.constexpr, FROM_THE_END: tl.constexpr = False):
    outers, blocks, length, tiles, chunks, first = shape
    program = first + (
        tl.num_programs(0) - 1 - tl.program_id(0) if FROM_THE_END else tl.program_id(0)
    )
    chunk = (program % chunks).to(tl.int64)
    first_block = (program // chunks % tiles).to(tl.int64) * TILE.blocks
    outer = (program // chunks // tiles).to(tl.int64)
    rows, columns = tl.arange(0, TILE.blocks)[:, None], tl.arange(0, TILE.span)[None, :]
    if TILE.across:
        start = (outer * length + chunk * TILE.span) * blocks + first_block
        offsets = rows + columns.to(tl.int64) * blocks
    else:
        start = (outer * blocks + first_block) * length + chunk * TILE.span
        offsets = rows * length + columns
    present, remaining = rows < blocks - first_block, length - chunk * TILE.span
    index = (first_block if TILE.shared else outer * blocks + first_block) + rows
    slot = (chunk * outers + outer) * blocks + first_block + rows
    return Place(start, offsets, present & (columns < remaining), present, index, slot, remaining)


@inline
def load_tile(x_ptr, at):
    return tl.load(x_ptr + at.start + at.offsets, mask=at.inside, other=0.0).to(tl.float32)


@inline
def load_per_block(values_ptr, index, at):
    """Zero where there is no such tensor."""
    if values_ptr is None:
        return 0.0
    else:
        return tl.load(values_ptr + index, mask=at.present, other=0.0)


@inline
def load_scale(scale_ptr, base_ptr, global_scale_ptr, index, at, GRID: tl.constexpr):
    scale = tl.load(scale_ptr + index, mask=at.present, other=1.0)
    if base_ptr is not None:
        scale = tl.load(base_ptr + index, mask=at.present, other=1.0) * tl.abs(scale)
    return round_scale(scale, global_scale_ptr, GRID)


@inline
def store_bits(out_ptr, fields, shape, at, BITS: tl.constexpr, PERIOD: tl.constexpr):
    """Pack a tile of BITS-wide fields. PERIOD of them fill whole bytes, as must each row."""
    BLOCKS: tl.constexpr = fields.shape[0]
    RUNS: tl.constexpr = fields.shape[1] // PERIOD
    BYTES: tl.constexpr = PERIOD * BITS // 8
    fields = tl.reshape(tl.where(at.inside, fields, 0), (BLOCKS, RUNS, PERIOD))
    rows, runs = tl.arange(0, BLOCKS)[:, None], tl.arange(0, RUNS)[None, :]
    pointers = out_ptr + (at.start // PERIOD + rows * (shape[2] // PERIOD) + runs) * BYTES
    for byte in tl.static_range(BYTES):
        shift = (tl.arange(0, PERIOD) * BITS - 8 * byte)[None, None, :]
        left, right = tl.minimum(tl.maximum(shift, 0), 8), tl.minimum(tl.maximum(-shift, 0), 16)
        packed = tl.sum(((fields << left) >> right) & 0xFF, 2).to(tl.uint8)
        wanted = at.present & ((runs * BYTES + byte) * 8 < at.remaining * BITS)
        tl.store(pointers + byte, packed, mask=wanted)
