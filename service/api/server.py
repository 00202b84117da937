"""Serving the application on a socket."""

import resource
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from qatforge.errors import InputError
from qatforge.service.api.access import is_loopback
from qatforge.service.api.app import create_app
from qatforge.service.api.body import Protocol
from qatforge.service.backend import Backend
from qatforge.service.keys import create_first_key


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from None
    # Connections inherit it. Without it, an answer's body waits until its head is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(backend: Backend, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    host, port = listener.getsockname()[:2]
    exposed = not is_loopback(host)
    server: uvicorn.Server = uvicorn.Server(
        uvicorn.Config(
            create_app(backend, exposed=exposed, closing=lambda: server.should_exit),
            http=Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
    )
    # uvicorn raises the signal again when it has stopped, but the workers still have to.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with suppress(ValueError, OSError):  # Each event stream is an open file.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    if exposed and (secret := create_first_key(backend)):
        print(f"The first key, which is shown only once: {secret}")
    print(f"qatforge serves at http://{f'[{host}]' if ':' in host else host}:{port}")
    sys.stdout.flush()
    server.run([listener])
