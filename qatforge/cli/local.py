"""A job in the user's own process, or in those that torchrun has started."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from qatforge.cli.folder import open_folder, work_folders
from qatforge.cli.imports import hide_unused_packages, import_job_libraries, pause_gc
from qatforge.cli.order import Order
from qatforge.cli.progress import Progress
from qatforge.client.sources import files_of_model
from qatforge.errors import InputError, Interrupted
from qatforge.events import Event
from qatforge.extras import needs
from qatforge.intake.archives import emptied
from qatforge.intake.hub import fetch_model
from qatforge.report import Report

if TYPE_CHECKING:
    from qatforge.qat.planning import Plan

SECONDS_FOR_FIRST_RANK = 5


def run_here(order: Order, progress: Progress) -> Report:
    """Under torchrun the first rank holds the folder and speaks. The others only train."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return _lead(order, progress, lambda _: None)
    with needs("train", "Running a job under torchrun"):
        from qatforge.qat.distributed import ranks

    with ranks.joined():
        if ranks.index() == 0:
            called: list[str | None] = []
            report = _lead(order, progress, lambda revision: called.append(ranks.agreed(revision)))
            if not called:
                ranks.agreed(None)
            return report
        _follow(order, lambda: ranks.agreed(None))
    sys.exit(0)


def _follow(order: Order, await_call: Callable[[], str | None]) -> None:
    from qatforge.qat.job import Inputs, run_job

    try:
        if (revision := await_call()) is not None:
            inputs = Inputs(_local_model(order.model, None, revision), order.data, order.eval)
            run_job(order.spec, inputs, *work_folders(order.out), lambda _: None)
    except (InputError, Interrupted):
        # The first rank most often has the same to say, and torchrun ends this one when it has.
        time.sleep(SECONDS_FOR_FIRST_RANK)
        raise


def _lead(order: Order, progress: Progress, call_others: Callable[[str], None]) -> Report:
    """`call_others` gets the commit of a hub model, once the folder is ready for the job."""
    progress.show("Checking the inputs")
    with open_folder(order.out, order.identity()) as folder:

        def emit(event: Event) -> None:
            if event.saved and not folder.state.checkpointed:
                folder.remember(checkpointed=True)
            progress.event(event)

        progress.finish()
        if report := folder.result():
            progress.say(f"{order.out} already holds this job's result.")
            return report
        if folder.state.checkpointed:
            progress.say(f"Going on from the checkpoint in {order.out}.")
        try:
            with needs("train", "Running a job without --url"):
                model = _local_model(order.model, progress, folder.state.revision)
                if isinstance(order.model, str):
                    folder.remember(revision=model.name)
                emit(Event(stage="load"))
                with import_job_libraries(model):
                    from qatforge.qat.job import Inputs, run_job

                folder.work.mkdir(exist_ok=True)
                inputs = Inputs(model, order.data, order.eval)
                call_others(folder.state.revision or "")
                run_job(order.spec, inputs, emptied(folder.staging), folder.work, emit)
        except (Interrupted, KeyboardInterrupt):
            where = "go on from the checkpoint" if folder.state.checkpointed else "start"
            raise Interrupted(f"Run the same command again to {where}.") from None
        return folder.publish()


def plan_here(order: Order, progress: Progress) -> "Plan":
    if isinstance(order.model, Path):
        files_of_model(order.model)  # refuses a bad model before torch is imported
    with needs("train", "qatforge inspect"):
        model = _local_model(order.model, progress)
        progress.event(Event(stage="plan"))
        with pause_gc(), hide_unused_packages(model):
            from qatforge.qat.job import inspect_model

            return inspect_model(order.spec, model)


def _local_model(model: Path | str, progress: Progress | None, revision: str | None = None) -> Path:
    """`revision` keeps a resumed job on the commit that it began with."""
    if isinstance(model, Path):
        return model
    if progress:
        progress.show(f"Fetching {model}")
    return fetch_model(model, revision)
