"""HTTP with the service: the key, retries, and problem documents as typed errors."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
from pydantic import TypeAdapter, ValidationError

from qatforge.client.errors import NotFound, Refused, ServiceError, Unauthorized, Unreachable
from qatforge.errors import InputError
from qatforge.resources import Problem

FIRST_CONTACT_SECONDS = 2.0
"""Until the service has answered once, a wrong URL is likelier than an outage."""
LONGEST_PAUSE_SECONDS = 5.0
_BUSY = (408, 429, 502, 503, 504)
_REFUSALS = {401: Unauthorized, 403: Unauthorized, 404: NotFound}


class Busy(Exception):
    """The same request may work later."""

    def __init__(self, detail: str, status: int, pause: float = 0) -> None:
        super().__init__(detail)
        self.status = status
        self.pause = pause


class Connection:
    def __init__(self, url: str, key: str | None, patience: float) -> None:
        key = key and key.strip()
        if key and not (key.isascii() and key.isprintable()):
            raise InputError("The key has characters that no key has. Copy it again.")
        base_url = _checked_url(url)
        self._http = httpx.AsyncClient(
            base_url=base_url,
            # HTTP_PROXY would send the key and the data for a local service off this machine.
            mounts=dict.fromkeys(f"all://{host}" for host in ("localhost", "127.0.0.1", "[::1]")),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(300, connect=10),
        )
        self.url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")
        self.patience = patience
        self.has_answered = False

    async def close(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def stream(self, method: str, path: str, **request: Any) -> AsyncIterator[httpx.Response]:
        """One attempt, whose body is still to be read."""
        async with self._http.stream(method, path, **request) as response:
            self.has_answered = True
            if not response.is_success:
                await response.aread()
                raise self._error(response)
            yield response

    async def send(self, method: str, path: str, **request: Any) -> httpx.Response:
        """A request that is safe to repeat."""
        retry = Retry(self)
        while True:
            async with retry, self.stream(method, path, **request) as response:
                await response.aread()
                return response

    async def ask[Body](self, body: type[Body], method: str, path: str, **request: Any) -> Body:
        response = await self.send(method, path, **request)
        try:
            return TypeAdapter(body).validate_json(response.content)
        except ValidationError as error:
            raise ServiceError(
                f"{self.url} did not answer as this version of qatforge does. Check the URL, and "
                "that the service and the client have the same version.",
                response.status_code,
            ) from error

    def _error(self, response: httpx.Response) -> Exception:
        status = response.status_code
        try:
            detail = Problem.model_validate_json(response.content).detail
        except ValidationError:
            detail = f"{self.url} answered {status} {response.reason_phrase}. Check the URL."
        if status in _BUSY:
            pause = response.headers.get("Retry-After", "")
            return Busy(detail, status, int(pause) if pause.isdecimal() else 0)
        if status >= 500:
            return ServiceError(detail, status)
        if status == 401:
            detail += " In the SDK and the CLI, set QATFORGE_KEY."
        return _REFUSALS.get(status, Refused)(detail, status)


class Retry:
    """Wraps each attempt in a loop. It swallows a passing fault and pauses, until patience ends."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.progressed()

    def progressed(self) -> None:
        """Start the clock again, so that a long transfer outlives any number of breaks."""
        self._first_fault: float | None = None
        self._pause = 0.1

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if not isinstance(error, Busy | httpx.TransportError):
            return False
        connection = self._connection
        self._first_fault = self._first_fault or time.monotonic()
        pause = self._pause * random.uniform(0.5, 1)
        patience = connection.patience
        if isinstance(error, Busy):
            pause = max(pause, error.pause)
            failure = Unreachable(str(error), error.status)
        else:
            failure = Unreachable(
                f"Cannot reach {connection.url}: {str(error).rstrip('.') or 'it timed out'}. "
                "Check the URL, and that `qatforge serve` is running there."
            )
            if not connection.has_answered:
                patience = min(patience, FIRST_CONTACT_SECONDS)
        if time.monotonic() + pause > self._first_fault + patience:
            raise failure from error
        await asyncio.sleep(pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return True


def _checked_url(url: str) -> httpx.URL:
    refusal = InputError(f'"{url}" is not a URL. Write it as http://127.0.0.1:8000.')
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        raise refusal from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise refusal
    return parsed
