"""A number format: which values a tensor may take, and which of them share a scale."""

from dataclasses import dataclass
from typing import Literal

from qatforge.errors import InputError

Grid = Literal["int", "e4m3", "e2m1"]
Span = Literal["narrow", "full", "unsigned"]
Granularity = Literal["tensor", "channel", "token", "group"]
ScaleType = Literal["fp32", "fp16", "bf16", "e4m3", "pow2"]

_FLOAT_GRIDS = {"e4m3": (8, 448), "e2m1": (4, 6)}  # width, largest value


@dataclass(frozen=True)
class Format:
    """`value = (code - zero_point) * scale`, with `code = clamp(round(x / scale) + zero_point)`."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    bits: int = 8
    grid: Grid = "int"
    span: Span = "narrow"
    """Integer codes, with Q = 2^(bits-1) - 1: -Q..Q, -Q-1..Q, or 0..2^bits - 1."""
    zero_point: bool = False
    granularity: Granularity = "tensor"
    """One scale for the tensor, each index of `axis`, each row, or each group along `axis`."""
    axis: int = -1
    group_size: int | None = None
    ties: Literal["even", "away"] = "even"
    scale_type: ScaleType = "fp32"
    """The precision that a scale is stored in. e4m3 scales are relative to a global scale."""
    signed_scale: bool = False
    """The value of largest magnitude takes the lowest code, as in GGUF's Q4_0."""

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 16:
            raise InputError(f"A width of {self.bits} bits is not possible. Choose 2 to 16.")
        if self.grid != "int" and (self.bits != _FLOAT_GRIDS[self.grid][0] or self.zero_point):
            width = _FLOAT_GRIDS[self.grid][0]
            raise InputError(f"{self.grid} has {width} bits and no zero point.")
        if (self.granularity == "group") != (self.group_size is not None):
            raise InputError('Give a group size with the granularity "group", and only then.')
        if self.group_size is not None and self.group_size < 1:
            raise InputError(f"A group size of {self.group_size} is not possible. Try 32 or 128.")
        if self.signed_scale and (self.span != "full" or self.zero_point or self.grid != "int"):
            raise InputError("A signed scale needs full-range integers with no zero point.")

    @property
    def highest(self) -> int:
        if self.grid != "int":
            return _FLOAT_GRIDS[self.grid][1]
        return (1 << (self.bits if self.span == "unsigned" else self.bits - 1)) - 1

    @property
    def lowest(self) -> int:
        if self.grid != "int" or self.span == "narrow":
            return -self.highest
        return 0 if self.span == "unsigned" else -self.highest - 1

    @property
    def scale_bytes(self) -> int:
        return {"fp32": 4, "fp16": 2, "bf16": 2, "e4m3": 1, "pow2": 1}[self.scale_type]

    def __str__(self) -> str:
        integer = f"{'u' if self.span == 'unsigned' else ''}int{self.bits}"
        shared = f"group of {self.group_size}" if self.group_size else self.granularity
        offset = ", zero point" if self.zero_point else ""
        return f"{integer if self.grid == 'int' else self.grid} per {shared}{offset}"
