"""Runs a job here or on its ranks, and again with smaller passes while it runs out of memory."""

import gc
from collections.abc import Callable

import torch

from qatforge.errors import InputError, QatforgeError
from qatforge.events import Emit, Event
from qatforge.qat.distributed import ranks
from qatforge.qat.job.ceiling import RanOutOfMemory, is_out_of_memory
from qatforge.qat.job.launch import run_ranks
from qatforge.qat.job.settings import check_devices
from qatforge.report import Report
from qatforge.spec import JobSpec


def attempt_until_it_fits(attempt: Callable[[Emit], Report], spec: JobSpec, emit: Emit) -> Report:
    """All ranks begin again, since the others wait in a collective for the one that failed."""
    with ranks.joined():
        check_devices(spec)
        while True:
            try:
                if spec.devices in (None, 1) or ranks.together():
                    return attempt(emit)
                return run_ranks(attempt, spec.devices, emit)
            except RanOutOfMemory as error:
                if ranks.together():
                    raise QatforgeError(f"{error} Run the same command again.") from error
                emit(Event(stage="train", message=str(error)))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise InputError(
                    "The job ran out of memory outside training, where no smaller batch helps. "
                    "Free the device of other programs, lower --max-length, or use a larger one."
                ) from error
            gc.collect()
            torch.cuda.empty_cache()
