"""The distance between the student's hidden states and the teacher's, after each block.

An answer says little about each token: a classifier's has one number for a whole sentence. Hidden
states give hundreds, so a short run learns more from them than from the answers alone.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.modules import tensor_leaves

QUIET = 0.05
"""No channel counts as smaller than this share of the mean square."""


def hidden_error(output: Tensor, wanted: Tensor, mask: Tensor | None) -> Tensor:
    """A mean over examples, in which each token and each channel counts alike whatever its size."""
    output, wanted = (
        x.float().flatten(2).mT if x.ndim > 3 else x.float().reshape(len(x), -1, x.shape[-1])
        for x in (output, wanted)
    )
    is_masked = mask is not None and mask.shape == wanted.shape[:2]
    real = mask[..., None].float() if is_masked else torch.ones_like(wanted[..., :1])  # type: ignore[index]
    real = real / real.sum(1, keepdim=True).clamp(min=1)
    sizes = wanted.square()
    usual = (sizes * (real / sizes.mean(2, keepdim=True).clamp(min=1e-12))).sum(1, keepdim=True)
    channels = 1 / (usual + QUIET)
    tokens = real / (sizes * channels).sum(2, keepdim=True).clamp(min=1e-12)
    return ((output - wanted).square() * (tokens * channels)).sum() / len(output)


class HiddenStates:
    """Adds `weight` times the blocks' mean error to a loss that runs the teacher first."""

    def __init__(self, student: nn.Module, teacher: nn.Module, weight: float) -> None:
        ours = dict(student.named_modules())
        paths = {module: path for path, module in teacher.named_modules()}
        blocks = find_blocks(teacher) if weight else []
        self.pairs = [(ours[paths[block]], block) for block in blocks if paths[block] in ours]
        self.weight = weight

    def added_to(self, loss: Callable[[], Tensor], mask: Tensor | None) -> Tensor:
        wanted: dict[int, Tensor] = {}
        errors: list[Tensor] = []

        def keep(index: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
            wanted.setdefault(index, tensor_leaves(output)[0].clone())  # it may change in place

        def compare(index: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
            ours, theirs = tensor_leaves(output)[0], wanted.pop(index, None)
            if theirs is not None and ours.ndim > 1 and ours.shape == theirs.shape:
                errors.append(hidden_error(ours, theirs, mask))

        with ExitStack() as hooks:
            for index, (ours, theirs) in enumerate(self.pairs):
                hooks.enter_context(theirs.register_forward_hook(partial(keep, index)))
                hooks.enter_context(ours.register_forward_hook(partial(compare, index)))
            answers = loss()
        return answers + self.weight * torch.stack(errors).mean() if errors else answers
