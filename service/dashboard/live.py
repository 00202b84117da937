"""What an unfinished job's events add up to. Each refresh reads only the new ones."""

import threading
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from qatforge.events import Event
from qatforge.report import Layer, Point
from qatforge.service.jobs import read_events

WATCHED_JOBS = 64
KEPT_POINTS = 2000
KEPT_MESSAGES = 20


@dataclass
class Live:
    last_event: int = 0
    plan: list[Layer] = field(default_factory=list)
    estimate_seconds: float | None = None
    total: int = 0
    curve: list[Point] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)

    def add(self, event: Event) -> None:
        self.plan = event.plan or self.plan
        self.estimate_seconds = event.estimate_seconds or self.estimate_seconds
        if event.message and event.message not in self.messages:
            self.messages = [*self.messages, event.message][-KEPT_MESSAGES:]
        if event.stage != "train" or event.step is None or (event.loss, event.kl) == (None, None):
            return
        self.total = event.total or self.total
        while self.curve and self.curve[-1].step >= event.step:  # it went back to a checkpoint
            self.curve.pop()
        if event.kl is not None or not self.curve or self._is_far(event.step):
            self.curve.append(Point(step=event.step, loss=event.loss, kl=event.kl))

    def _is_far(self, step: int) -> bool:
        return step - self.curve[-1].step >= self.total // KEPT_POINTS


_watched: dict[str, Live] = {}
_lock = threading.Lock()


def live_state(connection: sa.Connection, job_id: str) -> Live:
    """The caller has checked whose job it is."""
    with _lock:
        known = _watched.pop(job_id, Live())
    live = replace(known, curve=list(known.curve))  # another request may be drawing the known one
    for number, body in read_events(connection, job_id, live.last_event):
        live.add(Event.model_validate_json(body))
        live.last_event = number
    with _lock:
        _watched[job_id] = live
        if len(_watched) > WATCHED_JOBS:
            del _watched[next(iter(_watched))]
    return live
