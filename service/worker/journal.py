"""An attempt's events and log, written to the database in batches."""

import codecs
import math
import os
import time
from pathlib import Path

from qatforge.events import Event
from qatforge.service import leases
from qatforge.service.database import Database
from qatforge.service.tables import events, log_chunks

LOG_HEAD_BYTES = 2**20
LOG_TAIL_BYTES = 2**16
STEP_EVENTS = 1000
STEP_SECONDS = 2
_PLAIN_STEP = {"stage", "step", "total", "loss", "estimate_seconds"}


def printable(text: str, folder: Path) -> str:
    """Without the server's own paths, and without what PostgreSQL cannot store."""
    for inner in ("/model/", "/data/", "/eval/", "/"):
        text = text.replace(f"{folder}{inner}", "")
    return text.replace("\0", "").encode(errors="replace").decode()


class Journal:
    def __init__(self, database: Database, lease: leases.Lease, folder: Path, written: int) -> None:
        self.database = database
        self.lease = lease
        self.folder = folder
        self.written = written
        self.pending: list[Event] = []
        self.columns: dict[str, object] = {}
        self.kept, self.kept_at = Event(stage="load"), -math.inf
        self.text = f"--- attempt {lease.attempt} ---\n"
        self.chunks = self.log_offset = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, event: Event) -> None:
        self.columns["stage"] = event.stage
        if event.stage == "train" and event.step is not None:
            self.columns.update(step=event.step, total=event.total)
        if self._worth_keeping(event):
            self.pending.append(event)
            self.kept, self.kept_at = event, time.monotonic()

    def _worth_keeping(self, event: Event) -> bool:
        """A million quick steps need not be a million rows."""
        if event.step is None or event.total is None or event.stage != self.kept.stage:
            return True
        return (
            not event.model_dump(exclude_defaults=True).keys() <= _PLAIN_STEP
            or event.step == event.total
            or abs(event.step - (self.kept.step or 0)) >= event.total / STEP_EVENTS
            or time.monotonic() - self.kept_at > STEP_SECONDS
        )

    def read_log(self, *, last: bool = False) -> None:
        """Keep the start of the output, and its end, where a traceback is."""
        try:
            file = (self.folder / "log").open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self.log_offset)
            data = file.read(LOG_HEAD_BYTES - self.log_offset)
            self.log_offset += len(data)
            if last:
                skipped = max(0, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES - self.log_offset)
                file.seek(self.log_offset + skipped)
                gap = f"\n--- {skipped:,} bytes left out ---\n".encode() if skipped else b""
                data += gap + file.read()
        self.text += self.decoder.decode(data)

    def flush(self) -> None:
        """Raises LeaseLost if the job is no longer ours. After an outage it can be called again."""
        if not (self.columns or self.text):
            with self.database.read() as connection:
                leases.require(connection, self.lease)
            return
        job, count = self.lease.job, self.written + len(self.pending)
        rows = [
            {"job": job, "number": number, "body": printable(event.model_dump_json(), self.folder)}
            for number, event in enumerate(self.pending, self.written + 1)
        ]
        chunk = {"job": job, "attempt": self.lease.attempt, "number": self.chunks}
        with self.database.write() as connection:
            leases.update(connection, self.lease, events=count, **self.columns)
            if rows:
                connection.execute(self.database.insert(events).on_conflict_do_nothing(), rows)
            if self.text:
                insert = self.database.insert(log_chunks).on_conflict_do_nothing()
                connection.execute(insert, {**chunk, "text": printable(self.text, self.folder)})
        self.written, self.chunks = count, self.chunks + 1
        self.pending, self.columns, self.text = [], {}, ""
