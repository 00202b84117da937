"""One attempt at a job: lay out its files, follow its process, and record how it ended."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from qatforge.errors import InputError, Interrupted, QatforgeError
from qatforge.events import Event
from qatforge.report import Report
from qatforge.service import leases
from qatforge.service.backend import Backend
from qatforge.service.database import OUTAGES, Row
from qatforge.service.errors import Refusal
from qatforge.service.logs import log
from qatforge.service.storage.batch import Batch
from qatforge.service.tables import jobs
from qatforge.service.worker.checkpoints import Checkpoints, files_in
from qatforge.service.worker.devices import Devices
from qatforge.service.worker.inputs import lay_out
from qatforge.service.worker.journal import Journal, printable
from qatforge.service.worker.launcher import Launcher
from qatforge.service.worker.messages import Failure, Order

FLUSH_SECONDS = 0.2
MAX_ERROR_LENGTH = 4000


def patiently[Result](action: Callable[[], Result]) -> Result:
    """Repeat an action until the database is back. Work that is done is worth waiting for."""
    tries = 0
    while True:
        try:
            return action()
        except OUTAGES as error:
            if tries % 30 == 0:
                log.warning("Waiting for the database: %s", getattr(error, "orig", error))
            tries += 1
            time.sleep(min(0.1 * tries, 1))


class Attempt:
    def __init__(
        self,
        backend: Backend,
        lease: leases.Lease,
        launcher: Launcher,
        folder: Path,
        stopping: threading.Event,
    ) -> None:
        self.backend = backend
        self.lease = lease
        self.launcher = launcher
        self.folder = folder
        self.stopping = stopping
        self.job = patiently(self._read_job)
        self.journal = Journal(backend.database, lease, folder, self.job.events)
        self.checkpoints = Checkpoints(backend, lease)
        self.flushed_at = -math.inf

    def run(self, devices: Devices) -> None:
        """Raises LeaseLost if the job is cancelled or given to another worker meanwhile."""
        log.info("Attempt started", extra=self.lease._asdict())
        locks = ExitStack()
        try:
            failure = self._try(partial(self._with_gpus, devices, locks))
            if failure:
                self.checkpoints.close(wait=failure.fault == "service")
        finally:
            self.launcher.kill()
            locks.close()
            self.checkpoints.close(wait=False)
            shutil.rmtree(self.folder, ignore_errors=True)
        if failure is None:
            return
        # Only now: on a full disk the database may have needed the folder's room.
        patiently(self.journal.flush)
        if failure.fault == "service" and self.stopping.is_set():
            patiently(partial(leases.hand_back, self.backend, self.lease))
        else:
            error = printable(failure.error, self.folder)[:MAX_ERROR_LENGTH]
            patiently(partial(leases.fail, self.backend, self.lease, failure.fault, error))

    def _read_job(self) -> Row:
        with self.backend.database.read() as connection:
            row = connection.execute(jobs.select().where(self.lease.holds)).first()
        if row is None:
            raise leases.LeaseLost
        return row

    def _try(self, with_gpus: Callable[[Order], Order]) -> Failure | None:
        try:
            outcome = self._follow(with_gpus(self._lay_out()))
            self.journal.read_log(last=True)
            if isinstance(outcome, Failure):
                return outcome
            self.checkpoints.close(wait=False)
            patiently(self.journal.flush)
            patiently(partial(self._publish, outcome))
        except leases.LeaseLost:
            raise
        except QatforgeError as error:
            # A refusal here is of the runner's own blobs, after a long pause.
            users = isinstance(error, InputError) and not isinstance(error, Refusal)
            return Failure(fault="input" if users else "service", error=str(error))
        except Exception as error:
            log.exception("The runner could not go on", extra=self.lease._asdict())
            # The whole message may name the store's address or the server's paths.
            cause = getattr(error, "strerror", None) or type(error).__name__
            return Failure(fault="service", error=f"{cause} in the worker.")
        return None

    def _lay_out(self) -> Order:
        """In a thread, so that a long download can be cancelled."""
        thread = ThreadPoolExecutor(1)
        arguments = (self.backend, self.lease, self.job, self.folder, self.checkpoints)
        order = thread.submit(patiently, partial(lay_out, *arguments))
        thread.shutdown(wait=False)
        try:
            while not wait([order], FLUSH_SECONDS).done:
                self._flush_if_due()
                if self.stopping.is_set():
                    raise Interrupted("The worker is stopping.")
        except BaseException:
            order.add_done_callback(lambda _: shutil.rmtree(self.folder, ignore_errors=True))
            raise
        return order.result()

    def _with_gpus(self, devices: Devices, locks: ExitStack, order: Order) -> Order:
        count = 1 if order.spec.get("device") == "cpu" else order.spec.get("devices") or 1
        news = [Event(stage="load", message="Waiting for other jobs to leave their GPUs.")]

        def wait() -> None:
            if news:
                self.journal.add(news.pop())
            self._flush_if_due()
            if self.stopping.wait(FLUSH_SECONDS):
                raise Interrupted("The worker is stopping.")

        return order.model_copy(update={"gpus": devices.take(count, locks, wait)})

    def _follow(self, order: Order) -> Report | Failure:
        self.launcher.start(order)
        outcome: Report | Failure | None = None
        deadline = None
        while True:
            if message := self.launcher.receive(FLUSH_SECONDS / 2):
                if message.event:
                    self.journal.add(message.event)
                if message.snapshot:
                    self.checkpoints.save(message.snapshot)
                outcome = outcome or message.report or message.failure
                if message.exit_code is not None:
                    return outcome or _crash(message.exit_code)
            self._flush_if_due()
            if self.stopping.is_set() and self.launcher.pid and deadline is None:
                # The other half of the time is for storing the checkpoint.
                deadline = time.monotonic() + self.backend.settings.stop_seconds / 2
                self.launcher.interrupt()
            if deadline and time.monotonic() > deadline:
                self.launcher.kill()
                return Failure(fault="service", error="The job did not stop in time.")

    def _flush_if_due(self) -> None:
        if time.monotonic() - self.flushed_at < FLUSH_SECONDS:
            return
        self.journal.read_log()
        with suppress(*OUTAGES):  # The job goes on, and its events wait in the journal.
            self.journal.flush()
        self.flushed_at = time.monotonic()

    def _publish(self, report: Report) -> None:
        with Batch(self.backend.ledger, self.lease.tenant) as batch:
            out = files_in(self.folder / "out")
            artifacts = {name: batch.add_file(path) for name, path in out.items()}
            leases.succeed(self.backend, self.lease, report, artifacts)


def _crash(exit_code: int) -> Failure:
    how = f"by signal {-exit_code}" if exit_code < 0 else f"with status {exit_code}"
    hint = " Most often that is the system, out of memory." if exit_code == -9 else ""
    return Failure(fault="service", error=f"The job's process was ended {how}.{hint}")
