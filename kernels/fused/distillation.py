"""One program for each token: two passes over its logits, the second from cache."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from qatforge.kernels.fused.arithmetic import INFINITY, store_as
from qatforge.kernels.fused.launch import inline, launch


@inline
def _load_logits(row_ptr, columns, WORDS: tl.constexpr):
    return tl.load(row_ptr + columns, mask=columns < WORDS, other=-INFINITY).to(tl.float32)


@inline
def _accumulate(logits, top, total):
    """A running sum of exponentials, relative to the largest logit so far."""
    new_top = tl.maximum(top, tl.max(logits))
    return new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top))


@triton.jit
def divergence_kernel(
    student_ptr, teacher_ptr, divergence_ptr, WORDS: tl.constexpr, SPAN: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    student_ptr += row * WORDS
    teacher_ptr += row * WORDS
    student_top, student_total = tl.full((), -INFINITY, tl.float32), tl.zeros((), tl.float32)
    teacher_top, teacher_total = student_top, student_total
    for start in range(0, WORDS, SPAN):
        columns = start + tl.arange(0, SPAN)
        student = _load_logits(student_ptr, columns, WORDS)
        teacher = _load_logits(teacher_ptr, columns, WORDS)
        student_top, student_total = _accumulate(student, student_top, student_total)
        teacher_top, teacher_total = _accumulate(teacher, teacher_top, teacher_total)
    terms = tl.zeros((SPAN,), tl.float32)
    for start in range(0, WORDS, SPAN):
        columns = start + tl.arange(0, SPAN)
        student = _load_logits(student_ptr, columns, WORDS) - student_top - tl.log(student_total)
        teacher = _load_logits(teacher_ptr, columns, WORDS) - teacher_top - tl.log(teacher_total)
        target = tl.exp(teacher)
        terms += tl.where(columns < WORDS, target * (teacher - student), 0.0)
        store_as(student_ptr + columns, tl.exp(student) - target, columns < WORDS)
    tl.store(divergence_ptr + row, tl.sum(terms))


def row_divergence(student: Tensor, teacher: Tensor, divergence: Tensor) -> None:
    rows, words = student.shape
    span = min(triton.next_power_of_2(words), 8192)
    launch(divergence_kernel, rows, student, teacher, divergence, words, span, num_warps=16)
