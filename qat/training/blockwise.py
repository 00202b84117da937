"""Trains one block at a time to give the float block's outputs, from the inputs it really gets.

All calls are paused in front of the block, so memory holds one block's inputs, activations and
optimizer state, however many blocks there are.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor, nn

from qatforge.qat.calls import Call
from qatforge.qat.distributed.blocks import find_blocks
from qatforge.qat.modules import evaluating, tensor_leaves
from qatforge.qat.precision import autocast
from qatforge.qat.ptq.sequential import SuspendedForward, suspend_at
from qatforge.qat.ptq.tracing import trace_module_calls
from qatforge.qat.training.hidden import hidden_error
from qatforge.qat.training.recipe import Recipe, parameter_groups, peak_rates

HELD_OUT = 8
"""One call in this many is not trained on, and decides whether a block keeps what it learned."""


@torch.no_grad()
def train_blocks(
    student: nn.Module,
    teacher: nn.Module,
    calls: Sequence[Call],
    recipe: Recipe,
    progress: Callable[[int, int], None],
) -> None:
    """`recipe.steps` are each block's. The teacher has the student's modules, in float."""
    rates, names = peak_rates(student, recipe), {m: path for path, m in teacher.named_modules()}
    with evaluating(student), evaluating(teacher):
        (_, our_kept), (repeated, kept) = (
            trace_module_calls(student, calls[0]),
            trace_module_calls(teacher, calls[0]),
        )
        paths = [names[block] for block in find_blocks(teacher) if block not in repeated]
        blocks = {student.get_submodule(path): path for path in paths}
        ours = [
            SuspendedForward(student, call, index, our_kept) for index, call in enumerate(calls)
        ]
        floats = [SuspendedForward(teacher, call, index, kept) for index, call in enumerate(calls)]

        def advance(runners: Sequence[SuspendedForward]) -> None:
            for runner in runners:
                runner.resume()

        originals = [teacher.get_submodule(path) for path in paths]
        with (
            suspend_at(list(blocks), ours),
            suspend_at(originals, floats),
            autocast(calls[0].device, recipe.autocast),
        ):
            advance([*ours, *floats])
            for done, (block, path) in enumerate(blocks.items(), start=1):
                original = teacher.get_submodule(path)
                here = [runner for runner in ours if runner.next_module is block]
                wanted = _outputs(
                    original, [twin for twin in floats if twin.next_module is original]
                )
                pairs = [(each, wanted[each.index]) for each in here if each.index in wanted]
                own = {name: rates.get(f"{path}.{name}") for name, _ in block.named_parameters()}
                _train_block(block, pairs, {k: rate for k, rate in own.items() if rate}, recipe)
                del pairs, wanted
                progress(done, len(blocks))
                if done == len(blocks) or time.monotonic() > recipe.deadline:
                    break
                advance(here)


def _outputs(block: nn.Module, runners: Sequence[SuspendedForward]) -> dict[int, Tensor]:
    """Let the calls pass the block, and keep its first output for each."""
    outputs: dict[int, Tensor] = {}

    def keep(_block: nn.Module, _inputs: Any, output: Any) -> None:
        runner: Any = getcurrent()
        outputs[runner.index] = tensor_leaves(output)[0].clone()  # the next may work in place

    with block.register_forward_hook(keep):
        for runner in runners:
            runner.resume()
    return outputs


def _train_block(
    block: nn.Module,
    pairs: list[tuple[SuspendedForward, Tensor]],
    rates: dict[str, float],
    recipe: Recipe,
) -> None:
    if len(pairs) < 2 or not rates:
        return
    count = -(-len(pairs) // HELD_OUT)
    held_out, training = pairs[:count], pairs[count:]

    def error(runner: SuspendedForward, wanted: Tensor) -> Tensor:
        args, kwargs = runner.arguments
        output = tensor_leaves(block(*args, **kwargs))[0]
        return hidden_error(output, wanted, runner.mask)

    before = sum(error(*pair) for pair in held_out)
    groups = parameter_groups(block, rates)
    saved = {parameter: parameter.clone() for group in groups for parameter in group["params"]}
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)
    peaks = [group["lr"] for group in groups]
    for step in range(recipe.steps):
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * recipe.rate_at(step)
        with torch.enable_grad():
            error(*training[step % len(training)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    if not sum(error(*pair) for pair in held_out) < before:
        torch._foreach_copy_(list(saved), list(saved.values()))
