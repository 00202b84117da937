"""Event streams. However many are open, the process polls the database with one query."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import sqlalchemy as sa
from starlette.concurrency import run_in_threadpool

from qatforge.resources import FINISHED
from qatforge.service.api.access import Seats
from qatforge.service.backend import Backend
from qatforge.service.database import OUTAGES, Row
from qatforge.service.jobs import read_events
from qatforge.service.tables import jobs

POLL_SECONDS = 0.2
KEEP_ALIVE_SECONDS = 10
EVENTS_AT_ONCE = 500
WAKE_AT_ONCE = 4
CROWD = 200
"""A job with this many streams sends its events once a second, and so in fewer writes."""


@dataclass
class Feed:
    """What the streams of one job share."""

    events: int
    finished: bool
    readers: set[asyncio.Event] = field(default_factory=set)
    woken: float = field(default_factory=time.monotonic)
    last_read: tuple[int, asyncio.Task[tuple[int, bytes]]] | None = None

    def is_due(self, events: int, finished: bool) -> bool:
        pause = min(1, len(self.readers) / CROWD) if events != self.events else KEEP_ALIVE_SECONDS
        return finished != self.finished or time.monotonic() - self.woken > pause


class Feeds:
    def __init__(self, backend: Backend, closing: Callable[[], bool]) -> None:
        self.database = backend.database
        self.closing = closing
        self.seats = Seats(backend.settings.max_open_streams, "event streams")
        self.feeds: dict[str, Feed] = {}
        self.poller: asyncio.Task[None] | None = None

    def open(self, tenant: str, job_id: str, job: Row, after: int) -> AsyncIterator[bytes]:
        self.seats.require(tenant)
        return self._stream(tenant, job_id, job, after)

    async def _stream(self, tenant: str, job_id: str, job: Row, after: int) -> AsyncIterator[bytes]:
        feed = self.feeds.setdefault(job_id, Feed(job.events, job.status in FINISHED))
        feed.readers.add(news := asyncio.Event())
        if self.poller is None or self.poller.done():
            self.poller = asyncio.create_task(self._poll())
        try:
            # In an outage the stream ends, and the client comes back with Last-Event-ID.
            with self.seats.take(tenant), suppress(*OUTAGES):
                yield b": open\n\n"
                while not self.closing():
                    if after < feed.events:
                        after, text = await self._read(job_id, feed, after)
                        if not text:
                            return  # The job has been deleted.
                        yield text
                    elif feed.finished:
                        return
                    else:
                        news.clear()
                        await news.wait()
                        if after >= feed.events:
                            yield b": alive\n\n"
        finally:
            feed.readers.remove(news)
            if not feed.readers:
                del self.feeds[job_id]

    async def _read(self, job_id: str, feed: Feed, after: int) -> tuple[int, bytes]:
        """Streams that keep up ask for the same events, and share one read of them."""
        if feed.last_read is None or feed.last_read[0] != after:
            reading = run_in_threadpool(self._format, job_id, after)
            feed.last_read = after, asyncio.create_task(reading)
        try:
            return await asyncio.shield(feed.last_read[1])
        except OUTAGES:
            feed.last_read = None
            raise

    def _format(self, job_id: str, after: int) -> tuple[int, bytes]:
        with self.database.read() as connection:
            events = read_events(connection, job_id, after, EVENTS_AT_ONCE)
        text = "".join(f"id: {number}\ndata: {body}\n\n" for number, body in events)
        return events[-1][0] if events else after, text.encode()

    async def _poll(self) -> None:
        while self.feeds:
            await asyncio.sleep(POLL_SECONDS)
            feeds = dict(self.feeds)
            due: list[asyncio.Event] = []
            try:
                states = await run_in_threadpool(self._states, list(feeds))
            except OUTAGES:
                states = {job_id: (feed.events, feed.finished) for job_id, feed in feeds.items()}
            for job_id, feed in feeds.items():
                state = states.get(job_id, (feed.events, True))
                if feed.is_due(*state) or self.closing():
                    feed.events, feed.finished = state
                    feed.woken = time.monotonic()
                    due += feed.readers
            # A few at a time, or other calls would wait behind all of their writes.
            for index, news in enumerate(due, 1):
                news.set()
                if index % WAKE_AT_ONCE == 0:
                    await asyncio.sleep(0.002)

    def _states(self, ids: list[str]) -> dict[str, tuple[int, bool]]:
        query = sa.select(jobs.c.id, jobs.c.events, jobs.c.status).where(jobs.c.id.in_(ids))
        with self.database.read() as connection:
            rows = connection.execute(query).all()
        return {job_id: (events, status in FINISHED) for job_id, events, status in rows}
