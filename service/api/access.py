"""Who is asking, and whether they may ask now."""

import ipaddress
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool

from qatforge.service import keys
from qatforge.service.backend import Backend
from qatforge.service.errors import Refusal

COOKIE = "qatforge_session"
_CURE = "The operator makes one with `qatforge keys create`."


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def bearer_key(request: Request) -> str | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() or None if scheme.lower() == "bearer" else None


class Gate:
    def __init__(self, backend: Backend, *, exposed: bool) -> None:
        self.backend = backend
        self.needs_key = exposed
        self.allowances: dict[str, tuple[float, float]] = {}

    async def admit(self, request: Request) -> str:
        if "tenant" not in request.scope:
            request.scope["tenant"] = await run_in_threadpool(self._identify, request)
            self._spend(request.scope["tenant"])
        return str(request.scope["tenant"])

    def _identify(self, request: Request) -> str:
        secret = bearer_key(request)
        cookie = request.cookies.get(COOKIE) if request.method == "GET" else None
        with self.backend.database.read() as connection:
            self.needs_key = self.needs_key or keys.any_key(connection)
            if not self.needs_key:
                _require_local(request)
                return keys.DEFAULT_TENANT
            if not (offered := secret or cookie):
                raise Refusal(
                    HTTPStatus.UNAUTHORIZED,
                    f"This service needs a key, in `Authorization: Bearer KEY`. {_CURE}",
                )
            tenant = keys.tenant_of(connection, offered, cookie=not secret)
        if tenant is None:
            raise Refusal(HTTPStatus.UNAUTHORIZED, f"That key is unknown or revoked. {_CURE}")
        return tenant

    def _spend(self, tenant: str) -> None:
        """A token bucket for each tenant, in this process."""
        settings, now = self.backend.settings, time.monotonic()
        left, then = self.allowances.get(tenant, (settings.request_burst, now))
        left = min(settings.request_burst, left + (now - then) * settings.requests_per_second)
        if left < 1:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The limit is {settings.requests_per_second:g} requests a second. Slow down.",
            )
        self.allowances[tenant] = left - 1, now


def _require_local(request: Request) -> None:
    """With no keys, any web page that the user visits could otherwise reach the service."""
    headers = request.headers
    host = headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if (
        not is_loopback(name)
        or headers.get("origin", f"http://{host}").lower() != f"http://{host}"
        or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        or "forwarded" in headers
        or "x-forwarded-for" in headers
    ):
        raise Refusal(
            HTTPStatus.FORBIDDEN,
            "Without keys, the service answers only programs on its own machine, at localhost. "
            f"Other hosts, proxies and web pages need a key. {_CURE}",
        )


class Seats:
    """How many long requests of one kind a tenant may have open in this process."""

    def __init__(self, limit: int, what: str) -> None:
        self.limit = limit
        self.what = what
        self.taken: Counter[str] = Counter()

    def require(self, tenant: str) -> None:
        if self.taken[tenant] >= self.limit:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"You have {self.limit} {self.what} open, which is the limit. Wait for one to end.",
            )

    @contextmanager
    def take(self, tenant: str) -> Iterator[None]:
        self.taken[tenant] += 1
        try:
            yield
        finally:
            self.taken[tenant] -= 1


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _tenant(request: Request) -> str:
    gate: Gate = request.app.state.gate
    return await gate.admit(request)


Shared = Annotated[Backend, Depends(_backend)]
Tenant = Annotated[str, Depends(_tenant)]
