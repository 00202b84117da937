"""The client and its jobs, for ordinary code. Each call waits for the asynchronous one."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from functools import cache, wraps
from typing import Any, Concatenate, Self

from qatforge import resources
from qatforge.client.asynchronous import PATIENCE_SECONDS, AsyncClient
from qatforge.client.jobs import AsyncJob, JobState
from qatforge.events import Event
from qatforge.resources import Status


@cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    """In a thread of its own, so that calls also work where a loop is running, as in Jupyter."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="qatforge-client", daemon=True).start()
    return loop


def _wait_for[Result](call: Coroutine[Any, Any, Result]) -> Result:
    future = asyncio.run_coroutine_threadsafe(call, _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the call must not go on behind the caller's back


class _Blocking[Inner]:
    _inner: Inner


def _blocking[Inner, **Arguments, Result](
    method: Callable[Concatenate[Inner, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[_Blocking[Inner], Arguments], Result]:
    @wraps(method)
    def call(self: _Blocking[Inner], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return _wait_for(method(self._inner, *args, **kwargs))

    return call


def _blocking_job[Inner, **Arguments](
    method: Callable[Concatenate[Inner, Arguments], Coroutine[Any, Any, AsyncJob]],
) -> Callable[Concatenate[_Blocking[Inner], Arguments], "Job"]:
    @wraps(method)
    def call(self: _Blocking[Inner], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> "Job":
        return Job(_wait_for(method(self._inner, *args, **kwargs)))

    return call


class Job(JobState, _Blocking[AsyncJob]):
    def __init__(self, inner: AsyncJob) -> None:
        self._inner = inner

    @property
    def info(self) -> resources.Job:
        return self._inner.info

    refresh = _blocking_job(AsyncJob.refresh)
    wait = _blocking_job(AsyncJob.wait)
    cancel = _blocking_job(AsyncJob.cancel)
    delete = _blocking(AsyncJob.delete)
    log = _blocking(AsyncJob.log)
    artifacts = _blocking(AsyncJob.artifacts)
    download = _blocking(AsyncJob.download)

    def events(self) -> Iterator[Event]:
        """Every event from the first, each once, until the job ends. It reconnects by itself."""
        stream = self._inner.events()

        async def following() -> Event | None:
            return await anext(stream, None)

        # If the caller leaves early, the loop closes the stream when it is collected.
        while event := _wait_for(following()):
            yield event


class Client(_Blocking[AsyncClient]):
    """A qatforge service. `url` and `key` default to QATFORGE_URL and QATFORGE_KEY.

    A call outlives an outage of up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, *, patience: float = PATIENCE_SECONDS
    ) -> None:
        self._inner = AsyncClient(url, key, patience=patience)
        self.url = self._inner.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    submit = _blocking_job(AsyncClient.submit)
    job = _blocking_job(AsyncClient.job)
    upload_model = _blocking(AsyncClient.upload_model)
    upload_dataset = _blocking(AsyncClient.upload_dataset)
    models = _blocking(AsyncClient.models)
    datasets = _blocking(AsyncClient.datasets)
    delete = _blocking(AsyncClient.delete)
    usage = _blocking(AsyncClient.usage)

    def jobs(self, status: Status | None = None, limit: int | None = None) -> list[Job]:
        """Newest first. Their reports lack the layers and the curve until `refresh`."""
        return [Job(job) for job in _wait_for(self._inner.jobs(status, limit))]
