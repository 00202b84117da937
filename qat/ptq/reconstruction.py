"""Solves one layer so that, on the quantized model's inputs, it gives the float model's outputs.

With the student's inputs X, the teacher's inputs Y and the residual stream's error D, the output
is short of R = (Y - X) W.T + D. The least-squares remedy is R.T X inv(H), with H = X.T X. GPTQ
then quantizes W plus a fraction of that.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from qatforge.qat.precision import fast_dtype
from qatforge.qat.ptq.gptq import (
    GptqResult,
    factor_input_hessian,
    factor_output_hessian,
    quantize_weight_gptq,
)
from qatforge.qat.ptq.hessian import (
    EPSILON,
    INPUT_DAMPING,
    OUTPUT_DAMPING,
    HessianAccumulator,
    HessianFactor,
    add_product_,
    damp_,
    require_finite,
)
from qatforge.qat.quantizer import Quantizer

CORRECTION_RATIO = 0.5
"""The fraction of the earlier layers' error that a layer corrects. All of it would overfit."""
PATCHES_PER_CALL = 4096


class Sample(NamedTuple):
    """One calibration batch at a layer's input."""

    teacher_input: Tensor
    student_input: Tensor
    residual_error: Tensor | None = None
    """Teacher less student, of the residual stream that the layer's output is added to."""
    token_weights: Tensor | None = None


@dataclass(frozen=True)
class InputStatistics:
    """What a layer's reconstruction needs of its inputs. Layers with one input can share it."""

    factor: HessianFactor
    correction: Tensor
    """R.T X inv(H), or (Y - X).T X inv(H) where `is_shareable`: the weight then multiplies it."""
    is_shareable: bool
    means: Tensor
    """Of Y and of X, [2, stacks, inputs]."""


def as_matrices(layer: nn.Module, weight: Tensor) -> Tensor:
    """Return `weight` [outputs, ...] in fp32, as [convolution groups, outputs, inputs]."""
    stack_count = layer.groups if isinstance(layer, _ConvNd) else 1
    return weight.float().reshape(stack_count, len(weight) // stack_count, -1)


def accumulate_statistics(
    layer: nn.Module,
    weight: Tensor,
    samples: Iterable[Sample],
    group_size: int | None,
    *,
    shareable: bool,
) -> InputStatistics:
    """Sum the samples' weighted products, on tensor cores where there are any.

    Args:
        layer: A linear layer or a convolution.
        weight: From `as_matrices`.
        samples: They have no `residual_error` if `shareable`.
        group_size: Of the weight's format.
        shareable: Whether to leave `weight` out of the result, which costs inputs^2 a token in
            place of 2 * inputs * outputs.
    """
    stack_count, _, size = weight.shape
    dtype = fast_dtype(weight.device) or torch.float32
    hessian = HessianAccumulator(stack_count, size, weight.device)
    cross_covariance = weight.new_zeros(stack_count, size if shareable else weight.shape[1], size)
    sums, total_weight = weight.new_zeros(2, stack_count, size), weight.new_full((), EPSILON)
    fast_weight = weight.to(dtype)
    for sample in samples:
        x, y = _to_rows(layer, sample.student_input), _to_rows(layer, sample.teacher_input)
        weights = x.new_ones(x.shape[1]) if sample.token_weights is None else sample.token_weights
        weights = weights.flatten()
        sums += torch.stack([weights @ y, weights @ x])
        total_weight += weights.sum()
        root = weights.sqrt()[:, None]
        x, shortfall = (x * root).to(dtype), (y - x).mul_(root).to(dtype)
        hessian.add(x)
        if not shareable:
            shortfall = shortfall @ fast_weight.mT
        if sample.residual_error is not None:
            shortfall += sample.residual_error.reshape(shortfall.shape) * root
        add_product_(cross_covariance, shortfall.mT, x)
    require_finite(cross_covariance)
    damped = damp_(hessian.to_dense(), INPUT_DAMPING, hessian.sample_count)
    factor = factor_input_hessian(damped, group_size)
    return InputStatistics(factor, factor.solve(cross_covariance), shareable, sums / total_weight)


def reconstruct_weight(
    weight: Tensor,
    quantizer: Quantizer,
    statistics: InputStatistics,
    output_hessian: HessianAccumulator | None,
    candidate_count: int,
) -> tuple[GptqResult, Tensor]:
    """Return the quantized `weight` (from `as_matrices`), and the mean error in each output."""
    correction = statistics.correction
    correction = weight @ correction if statistics.is_shareable else correction
    target = weight + CORRECTION_RATIO * correction * (weight != 0)
    output_factor = None
    if output_hessian is not None:
        damped = damp_(output_hessian.to_dense(), OUTPUT_DAMPING, output_hessian.sample_count)
        output_factor = factor_output_hessian(damped, target)
    result = quantize_weight_gptq(
        target,
        quantizer.format,
        statistics.factor,
        output_factor,
        quantizer.global_scale,
        candidate_count,
    )
    teacher_mean, student_mean = statistics.means[..., None]
    return result, (weight @ teacher_mean - result.values @ student_mean).flatten()


def _to_rows(layer: Any, x: Tensor) -> Tensor:
    """The vectors that the weight's rows multiply, [convolution groups, vectors, inputs]."""
    if not isinstance(layer, _ConvNd):
        return x.reshape(1, -1, x.shape[-1]).float()
    rank = len(layer.kernel_size)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-rank - 1 :]), layer._reversed_padding_repeated_twice, mode)
    shape = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (kernel, stride, dilation) in enumerate(shape, start=2):
        x = x.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    patches = x.movedim(1, rank + 1)  # [batch, positions..., channels, kernel...]
    count = patches.shape[: rank + 1].numel()
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:PATCHES_PER_CALL]
    patches = patches[torch.unravel_index(chosen.to(x.device), patches.shape[: rank + 1])]
    return patches.reshape(len(chosen), layer.groups, -1).transpose(0, 1).float()
