"""The processes that train one model together, and how they come to agree.

Tensors travel in the default process group. Decisions travel in a gloo group beside it, which
touches no GPU and may wait for as long as the first rank works alone.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qatforge.errors import Interrupted, QatforgeError

LONGEST_WAIT = timedelta(days=14)


_control: Any = None
_alone = False


def together() -> bool:
    """Whether other ranks are running this same code."""
    return not _alone and dist.is_available() and dist.is_initialized()


def launched() -> bool:
    """Whether this process was started as a rank, by torchrun or by its own program."""
    return together() or "TORCHELASTIC_RUN_ID" in os.environ


def count() -> int:
    return dist.get_world_size() if together() else 1


def index() -> int:
    return dist.get_rank() if together() else 0


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", count())) if together() else 1


def control_group() -> Any:
    return _control if together() else None


def own_device(device: torch.device) -> torch.device:
    """The GPU of this rank, which becomes the current one."""
    if device.type != "cuda" or not together():
        return device
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", index())))
    torch.cuda.set_device(device)
    return device


@contextmanager
def joined(store: str | None = None) -> Iterator[None]:
    """Meet the other ranks, if there are any. `store` is where, if torchrun has not said."""
    global _control
    if _control is not None or not (store or launched()):
        yield
        return
    if is_ours := not dist.is_initialized():
        # NCCL connects at its first collective, so a job on the CPU never starts it.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
            store,
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
        )
    control = _control = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
    try:
        yield
    finally:
        _control = None
    # Not after an error: NCCL would wait for a collective that never ends.
    dist.destroy_process_group(None if is_ours else control)


def keep_greatest(extremes: Tensor, group: Any = None) -> Tensor:
    """Each entry becomes the greatest of all ranks', in place. A NaN counts as infinite."""
    if together():
        extremes.nan_to_num_(torch.inf, torch.inf, -torch.inf)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return extremes


def on_any(*flags: bool) -> list[bool]:
    """For each flag, whether any rank has raised it."""
    return [bool(flag) for flag in _greatest(flags)]


def least(number: float) -> float:
    return -_greatest([-number])[0]


def _greatest(numbers: Sequence[float]) -> Sequence[float]:
    if not together():
        return numbers
    greatest = torch.tensor(numbers, dtype=torch.float64)
    with _in_touch():
        dist.all_reduce(greatest, dist.ReduceOp.MAX, _control)
    return greatest.tolist()


def agreed[Result](value: Result) -> Result:
    """The first rank's value."""
    box = [value]
    if together():
        with _in_touch():
            dist.broadcast_object_list(box, 0, _control)
    return box[0]


def on_first[Result](work: Callable[[], Result]) -> Result:
    """The first rank works as if it were the only one. All get its result, or its refusal."""
    global _alone
    if not together():
        return work()
    if index():
        result: Result | QatforgeError = agreed(QatforgeError())
        if isinstance(result, QatforgeError):
            raise result
        return result
    try:
        try:
            _alone = True
            result = work()
        finally:
            _alone = False
    except QatforgeError as error:
        with suppress(Interrupted):
            agreed(error)
        raise
    return agreed(result)


@contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Interrupted("Another rank has ended. Its own message says why.") from error
