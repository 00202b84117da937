"""KL divergence between two language models, without either's full logits in memory.

Each chunk of tokens gets its logits, its loss and at once its gradients, so nothing of the
vocabulary's size is saved or computed twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatforge.kernels.blocks import pieces
from qatforge.kernels.integer_linear import product_dtype
from qatforge.kernels.operators import operator

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**26}
"""Logits that exist at once for each model: enough rows to keep a product efficient."""


@operator("distillation", "student", "divergence")
def row_divergence(student: Tensor, teacher: Tensor, divergence: Tensor) -> None:
    """KL(teacher || student) of each row of logits. Its gradient overwrites `student`."""
    for ours, theirs, result in pieces(student, teacher, divergence):
        log_ours = ours.log_softmax(-1, dtype=torch.float32)
        log_theirs = theirs.log_softmax(-1, dtype=torch.float32)
        target = log_theirs.exp()
        torch.sum(log_theirs.sub_(log_ours).mul_(target), -1, out=result)
        ours.copy_(log_ours.exp_().sub_(target))


class _Distillation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_head: Tensor,
        teacher_bias: Tensor | None,
        weights: Tensor,
        needed: tuple[bool, ...],
    ) -> Tensor:
        grad_hidden, grad_head, grad_bias = (
            torch.zeros_like(t, dtype=torch.float32) if t is not None and wanted else None
            for t, wanted in zip((hidden, head, bias), needed, strict=True)
        )
        divergence = torch.empty_like(weights)
        rows = max(CHUNK_LOGITS["cpu" if hidden.is_cpu else "cuda"] // head.shape[0], 1)
        for start in range(0, hidden.shape[0], rows):
            part = slice(start, start + rows)
            logits = F.linear(hidden[part], head, bias)
            teacher = F.linear(teacher_hidden[part], teacher_head, teacher_bias)
            row_divergence(logits, teacher, divergence[part])
            # The mean's 1/tokens comes last, or fp16 would lose most of these gradients.
            weight = weights[part, None].to(logits.dtype)
            if grad_hidden is not None:
                grad_hidden[part] = (logits @ head) * weights[part, None]
            if grad_head is not None:
                grad_head += logits.T @ (hidden[part] * weight)
            if grad_bias is not None:
                grad_bias += (weight.T @ logits)[0]
        ctx.save_for_backward(grad_hidden, grad_head, grad_bias)
        return (divergence * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if saved is None else saved * grad for saved in ctx.saved_tensors]
        return *grads, None, None, None, None, None


def distillation_loss(
    student_hidden: Tensor,
    student_head: Tensor,
    teacher_hidden: Tensor,
    teacher_head: Tensor,
    weights: Tensor | None = None,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
) -> Tensor:
    """The mean of KL(teacher || student) over tokens [T, H], weighted by `weights` [T]."""
    if weights is None:
        weights = student_hidden.new_ones(student_hidden.shape[0])
    dtype, weights = product_dtype(student_hidden), weights.detach().float()
    student = student_hidden, student_head, student_bias
    teacher = (
        None if t is None else t.detach() for t in (teacher_hidden, teacher_head, teacher_bias)
    )
    needed = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in student)
    tensors = [None if t is None else t.to(dtype) for t in (*student, *teacher)]
    total: Tensor = _Distillation.apply(*tensors, weights, needed)
    return total / weights.sum().clamp(min=1e-30)
