"""The process that takes jobs for one device, one at a time.

Its supervisor writes the settings to its stdin, and closes that to stop it.
"""

import os
import queue
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial

from qatforge.service import leases
from qatforge.service.backend import Backend
from qatforge.service.database import OUTAGES
from qatforge.service.housekeeping import retire_workers, start_housekeeping
from qatforge.service.logs import log, start_logging
from qatforge.service.queue import Ticket
from qatforge.service.settings import Settings
from qatforge.service.tables import new_id, workers
from qatforge.service.worker.attempt import Attempt, patiently
from qatforge.service.worker.devices import Devices
from qatforge.service.worker.folders import clear_abandoned, occupy
from qatforge.service.worker.launcher import Launcher, has_gpu

POSTPONE_SECONDS = 2


class Runner:
    def __init__(self, settings: Settings, engine: str, stopping: threading.Event) -> None:
        self.launcher = Launcher(engine, settings.home / "job-home", fork_ahead=has_gpu())
        self.backend = Backend(settings)
        self.stopping, self.devices = stopping, Devices.of_runner()
        self.id = new_id("worker")
        self.folder = settings.home / "work" / self.id
        self.tickets: queue.Queue[Ticket] = queue.Queue()

    def run(self) -> None:
        """Until it is told to stop, or its warm process dies."""
        with occupy(self.folder):
            patiently(partial(clear_abandoned, self.backend, self.folder.parent))
            while self._goes_on() and not self.launcher.ready.wait(0.1):
                pass
            if self._goes_on():
                self._take_jobs()
            shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(*OUTAGES):
            retire_workers(self.backend, workers.c.id == self.id)

    def _goes_on(self) -> bool:
        return self.launcher.alive and not self.stopping.is_set()

    def _take_jobs(self) -> None:
        self.backend.queue.listen(self.id, self._offer)
        threading.Thread(target=self._beat, daemon=True).start()
        start_housekeeping(self.backend)
        log.info("Worker ready", extra={"worker": self.id})
        while self._goes_on():
            with suppress(queue.Empty):
                self._use(self.tickets.get(timeout=0.2))
                if self._goes_on():  # Otherwise the queue must not think that we are free.
                    self.tickets.task_done()
        with suppress(queue.Empty):
            self._use(self.tickets.get_nowait())

    def _offer(self, ticket: Ticket) -> None:
        self.tickets.put(ticket)
        self.tickets.join()

    def _use(self, ticket: Ticket) -> None:
        if not self._goes_on():
            patiently(partial(leases.reissue, self.backend, ticket))
        elif shutil.disk_usage(self.folder).free < self.backend.settings.min_free_bytes:
            # Trying would only use up the attempts of one job after another.
            log.warning("The disk is full, so the job waits", extra={"job": ticket.job})
            patiently(partial(leases.reissue, self.backend, ticket))
            self.stopping.wait(POSTPONE_SECONDS)
        elif self.devices.is_lent():
            # Until this returns, the queue offers the job only to other workers.
            patiently(partial(leases.reissue, self.backend, ticket))
            while self._goes_on() and self.devices.is_lent():
                self.stopping.wait(0.2)
        elif lease := patiently(partial(leases.claim, self.backend, ticket, self.id)):
            folder = self.folder / f"{lease.job}-{lease.attempt}"
            try:
                Attempt(self.backend, lease, self.launcher, folder, self.stopping).run(self.devices)
            except leases.LeaseLost:
                log.info("The job is no longer this worker's", extra=lease._asdict())

    def _beat(self) -> None:
        database = self.backend.database
        while True:
            try:
                with database.write() as connection:
                    leases.beat(database, connection, self.id)
                clear_abandoned(self.backend, self.folder.parent)
            except Exception as error:
                log.warning("A heartbeat failed: %s", error, extra={"worker": self.id})
            time.sleep(self.backend.settings.worker_timeout_seconds / 6)


def main(engine: str) -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    settings = Settings.model_validate_json(sys.stdin.readline())
    start_logging(settings.log_level)

    def stop_with_supervisor() -> None:
        os.read(0, 1)
        stopping.set()
        time.sleep(settings.stop_seconds)
        os._exit(1)

    threading.Thread(target=stop_with_supervisor, daemon=True).start()
    try:
        Runner(settings, engine, stopping).run()
    except Exception:
        log.exception("The worker failed")
    # The queue's thread waits for ever in `_offer`, so an ordinary exit would never come.
    os._exit(0 if stopping.is_set() else 1)


if __name__ == "__main__":
    main(sys.argv[1])
