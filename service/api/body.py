"""A large request body, handed to ordinary blocking code as an iterator."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import anyio.to_thread
from fastapi import Request
from uvicorn.protocols.http.h11_impl import H11Protocol

from qatforge.service.errors import BrokenUpload

BATCH_BYTES = 2**22
READ_BYTES = 2**20
LARGE_BYTES = 2**24
"""A larger body that the HTTP server has not read to its end closes the connection."""
SILENCE_SECONDS = 120


class Protocol(H11Protocol):
    """Lets a request reach its transport. Of uvicorn's two parsers, only h11 bounds the headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {"transport": transport}
        super().connection_made(transport)


def declared_size(request: Request) -> int | None:
    """None for a chunked body. The HTTP server has already checked the header."""
    if "transfer-encoding" in request.headers:
        return None
    return int(request.headers.get("content-length", 0))


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def consume[Result](
    request: Request, tenant: str, use: Callable[[Iterator[bytes]], Result]
) -> Result:
    """Run `use` in a thread of its own, so that slow uploads starve no other call.

    The iterator raises BrokenUpload after the last byte of a body that broke off.
    """
    seats = request.app.state.upload_seats
    seats.require(tenant)
    with seats.take(tenant):
        read = _from_socket if (declared_size(request) or 0) > LARGE_BYTES else _from_server
        with closing(read(request, asyncio.get_running_loop())) as chunks:
            return await anyio.to_thread.run_sync(use, chunks, limiter=anyio.CapacityLimiter(1))


def _from_socket(request: Request, loop: asyncio.AbstractEventLoop) -> Generator[bytes]:
    """Past the HTTP server, which would copy each byte five times and hold up the event loop."""
    first, connection = asyncio.run_coroutine_threadsafe(_take_socket(request), loop).result()
    with connection:
        yield first
        left, heard = (declared_size(request) or 0) - len(first), time.monotonic()
        while left:
            if _gives_up(request, heard):
                raise BrokenUpload
            try:
                chunk = connection.recv(min(left, READ_BYTES))
            except TimeoutError:
                continue
            except OSError:
                chunk = b""
            if not chunk:
                raise BrokenUpload
            yield chunk
            left, heard = left - len(chunk), time.monotonic()


async def _take_socket(request: Request) -> tuple[bytes, socket.socket]:
    """All that the server has read of the body, and a socket with the rest."""
    batch, ending = await _batch(request, 1)
    transport = request.state.transport
    if ending == "broken" or transport.is_closing():
        raise BrokenUpload
    transport.pause_reading()
    connection = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
    connection.settimeout(1)
    return b"".join(batch), connection


def _gives_up(request: Request, heard: float) -> bool:
    return request.app.state.closing() or time.monotonic() - heard > SILENCE_SECONDS


def _from_server(request: Request, loop: asyncio.AbstractEventLoop) -> Generator[bytes]:
    """The next batch arrives while this one is hashed and written."""
    coming = asyncio.run_coroutine_threadsafe(_batch(request), loop)
    try:
        while True:
            batch, ending = coming.result()
            if ending is None:
                coming = asyncio.run_coroutine_threadsafe(_batch(request), loop)
            yield from batch
            if ending == "broken":
                raise BrokenUpload
            if ending == "whole":
                return
    finally:
        coming.cancel()


async def _batch(request: Request, enough: int = BATCH_BYTES) -> tuple[list[bytes], str | None]:
    batch: list[bytes] = []
    size, heard = 0, time.monotonic()
    while size < enough and len(batch) < 1000:
        if _gives_up(request, heard):
            return batch, "broken"
        try:
            async with asyncio.timeout(1):
                message = await request.receive()
        except TimeoutError:
            if batch:
                break
            continue
        if message["type"] != "http.request":
            return batch, "broken"
        batch.append(message["body"])
        size, heard = size + len(message["body"]), time.monotonic()
        if not message["more_body"]:
            return batch, "whole"
    return batch, None
