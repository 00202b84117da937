"""Accumulates, damps and factors the Hessians of a layer's reconstruction loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qatforge.errors import InputError

MIN_BLOCK_SIZE, MAX_BLOCKS = 192, 8
"""The upper triangle is summed in blocks of rows. Smaller products would run less efficiently."""
EPSILON = 1e-20


class Damping(NamedTuple):
    """What is added to a Hessian's diagonal, so that the solution does not overfit its samples."""

    diagonal_ratio: float
    """The fraction of each diagonal entry."""
    mean_ratio: float
    """Times features / samples, the fraction of the mean diagonal, within the next two bounds."""
    min_fraction: float
    max_fraction: float


# Gradients have heavier tails than inputs, so their Hessian is the noisier estimate.
INPUT_DAMPING = Damping(0.01, 1.0, 0.1, 0.3)
OUTPUT_DAMPING = Damping(0.2, 2.0, 0.1, 0.5)


def require_finite(statistic: Tensor) -> None:
    """Raise InputError if a statistic of the calibration data holds NaN or infinity."""
    if not statistic.isfinite().all():
        raise InputError(
            "The model's activations are not finite on the calibration data. "
            "Check the data and the weights for NaN and infinity."
        )


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the batched product `left @ right` to the fp32 `total`. The factors may be bf16."""
    if left.dtype == total.dtype:
        total.baddbmm_(left, right)
    elif total.is_cuda:
        torch.baddbmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def count_hessian_bytes(size: int) -> int:
    """Return about what a `HessianAccumulator` of one stack takes: half a matrix, and a margin."""
    return 2 * size * (size + min(size, _get_block_size(size)))


def _get_block_size(size: int) -> int:
    return max(MIN_BLOCK_SIZE, size // MAX_BLOCKS // 64 * 64)


class HessianAccumulator:
    """Sums X.T @ X. Only blocks on and above the diagonal are computed and stored."""

    def __init__(self, stack_count: int, size: int, device: torch.device) -> None:
        self.size, self.sample_count = size, 0
        step = _get_block_size(size)
        self._blocks = {
            start: torch.zeros(stack_count, min(step, size - start), size - start, device=device)
            for start in range(0, size, step)
        }

    def add(self, samples: Tensor) -> None:
        """Add `samples`, [stacks, samples, size]."""
        self.sample_count += samples.shape[1]
        for start, block in self._blocks.items():
            columns = samples[..., start:]
            add_product_(block, columns[..., : block.shape[1]].mT, columns)

    def to_dense(self) -> Tensor:
        """Return the symmetric sum, [stacks, size, size]."""
        dense = self._blocks[0].new_empty(len(self._blocks[0]), self.size, self.size)
        for start, block in self._blocks.items():
            rows = slice(start, start + block.shape[1])
            dense[:, start:, rows], dense[:, rows, start:] = block.mT, block
        return dense


@dataclass(frozen=True)
class HessianFactor:
    """A damped Hessian H with its indices sorted by `order`, as U @ U.T with U upper triangular."""

    order: Tensor
    """[stacks, size]"""
    upper: Tensor
    """[stacks, size, size]"""
    diagonal: Tensor
    """Of H, sorted, [stacks, size]."""

    def solve(self, rows: Tensor) -> Tensor:
        """Return `rows @ inv(H)`. Both are [stacks, count, size], in the unsorted order."""
        index = self.order[:, None].expand_as(rows)
        solved = rows.gather(2, index)
        solved = torch.linalg.solve_triangular(self.upper.mT, solved, upper=False, left=False)
        solved = torch.linalg.solve_triangular(self.upper, solved, upper=True, left=False)
        return torch.empty_like(rows).scatter_(2, index, solved)


def damp_(hessian: Tensor, damping: Damping, sample_count: int) -> Tensor:
    """Raise the diagonal of `hessian`, [stacks, size, size], which sums `sample_count` samples."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    require_finite(diagonal)  # it bounds every other entry
    fraction = damping.mean_ratio * hessian.shape[1] / max(sample_count, 1)
    fraction = min(max(fraction, damping.min_fraction), damping.max_fraction)
    mean = diagonal.mean(1, keepdim=True)
    diagonal += damping.diagonal_ratio * diagonal + fraction * mean + EPSILON
    return hessian


def permute_matrices(matrices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return each of `matrices` at its own `rows` and `columns`, which are [stacks, count]."""
    stacks = torch.arange(len(matrices), device=matrices.device)[:, None]
    return matrices[stacks, rows].gather(2, columns[:, None].expand(-1, rows.shape[1], -1))


def factor_hessian(hessian: Tensor, order: Tensor) -> HessianFactor:
    """Factor the damped `hessian`, [stacks, size, size], with its indices sorted by `order`."""
    reverse = order.flip(1)  # Cholesky's L of the reversed matrix, reversed again, is U
    hessian = permute_matrices(hessian, reverse, reverse)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    increment = 0.1 * diagonal.mean(1, keepdim=True)
    while True:  # sums of bf16 products can leave it slightly indefinite
        lower, failures = torch.linalg.cholesky_ex(hessian)
        if not failures.any():
            return HessianFactor(order, lower.flip(1, 2), diagonal.flip(1))
        diagonal += increment
        require_finite(increment.mul_(2))
