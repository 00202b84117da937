"""A job on the service, for asyncio: following it, stopping it, and fetching its files."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Self
from urllib.parse import quote

from qatforge import resources
from qatforge.client import transfers
from qatforge.client.connection import Busy, Connection, Retry
from qatforge.client.errors import JobCancelled, JobFailed, JobRefused
from qatforge.client.sources import PathLike
from qatforge.client.transfers import Progress
from qatforge.errors import InputError
from qatforge.events import Event
from qatforge.report import Report
from qatforge.resources import FINISHED, File, Status

SILENCE_SECONDS = 45
"""The event stream says something every 10 s, so a longer silence is a dead connection."""


class JobState(ABC):
    """What the service last said of a job. All of it is in `info`."""

    @property
    @abstractmethod
    def info(self) -> resources.Job: ...

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def status(self) -> Status:
        return self.info.status

    @property
    def report(self) -> Report:
        """The report of a job that has succeeded. Of any other, this raises why there is none."""
        self._check_succeeded()
        assert self.info.report is not None
        return self.info.report

    def _check_succeeded(self) -> None:
        if self.status == "cancelled":
            raise JobCancelled(f"Job {self.id} was cancelled.")
        if self.status == "failed":
            kind = JobRefused if self.info.fault == "input" else JobFailed
            raise kind(self.info.error)
        if self.status != "succeeded":
            raise InputError(f"Job {self.id} is still {self.status}. Wait for it to finish.")

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.info.name!r}: {self.status}>"


class AsyncJob(JobState):
    def __init__(self, connection: Connection, info: resources.Job) -> None:
        self._connection = connection
        self._route = job_route(info.id)
        self._info = info

    @property
    def info(self) -> resources.Job:
        return self._info

    async def refresh(self) -> Self:
        self._info = await self._connection.ask(resources.Job, "GET", self._route)
        return self

    async def events(self) -> AsyncGenerator[Event, None]:
        """Every event from the first, each once, until the job ends. It reconnects by itself."""
        retry, last = Retry(self._connection), "0"
        route = f"{self._route}/events"
        while True:
            # Only a stream that was opened after the end is sure to hold the last event.
            was_finished = self.status in FINISHED
            headers = {"Last-Event-ID": last}
            async with (
                retry,
                self._connection.stream(
                    "GET", route, headers=headers, timeout=SILENCE_SECONDS
                ) as response,
            ):
                fields: dict[str, str] = {}
                async for line in _lines(response.aiter_bytes()):
                    retry.progressed()
                    name, _, value = line.partition(":")
                    fields[name] = value.strip()
                    if not line and "data" in fields:
                        last = fields["id"]
                        yield Event.model_validate_json(fields.pop("data"))
                if was_finished:
                    return
                if (await self.refresh()).status not in FINISHED:
                    raise Busy(f"{self._connection.url} keeps closing the event stream.", 200)

    async def wait(self, timeout: float | None = None) -> Self:
        """Return when the job has succeeded. Raises `JobFailed`, or `TimeoutError`."""
        if self.status not in FINISHED:
            try:
                async with asyncio.timeout(timeout):
                    async for _ in self.events():
                        pass
            except TimeoutError:
                raise TimeoutError(f"Job {self.id} goes on after {timeout} s.") from None
        self._check_succeeded()
        return self

    async def cancel(self) -> Self:
        self._info = await self._connection.ask(resources.Job, "POST", f"{self._route}/cancel")
        return self

    async def delete(self) -> None:
        """Remove a finished job and its files from the service."""
        await self._connection.send("DELETE", self._route)

    async def log(self) -> str:
        """What the job's process has printed."""
        return (await self._connection.send("GET", f"{self._route}/log")).text

    async def artifacts(self) -> list[File]:
        return await self._connection.ask(list[File], "GET", f"{self._route}/artifacts")

    async def download(
        self, folder: PathLike, *, overwrite: bool = False, progress: Progress | None = None
    ) -> Path:
        """Fetch the job's files. It refuses to replace a different file, unless `overwrite`."""
        if self.status not in FINISHED:
            await self.refresh()
        self._check_succeeded()
        path = Path(folder).expanduser()
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder.")
        files, route = await self.artifacts(), f"{self._route}/artifacts"
        await transfers.download(self._connection, route, files, path, overwrite, progress)
        return path


def job_route(id: str) -> str:
    return f"/v1/jobs/{quote(id.strip(), safe='')}"


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """httpx's own lines also end at U+2028, which JSON may hold, and include a torn last one."""
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line.decode().rstrip("\r")
