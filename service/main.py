"""What the command line calls: `serve`, `worker` and `keys`."""

import signal
import threading
from pathlib import Path

from qatforge.resources import Key
from qatforge.service import keys
from qatforge.service.backend import Backend
from qatforge.service.housekeeping import start_housekeeping
from qatforge.service.logs import start_logging
from qatforge.service.settings import read_settings
from qatforge.service.worker.supervisor import supervise

ENGINE = "qatforge.service.worker.engine"


def _open(home: Path | None) -> Backend:
    settings = read_settings(home)
    start_logging(settings.log_level)
    backend = Backend(settings)
    backend.prepare()
    return backend


def serve(
    host: str = "127.0.0.1",
    port: int = 8000,
    home: Path | None = None,
    workers: int | None = None,
    engine: str = ENGINE,
) -> None:
    """Run the API and `workers` runners (None: one for each GPU, or else one) until a signal."""
    from qatforge.service.api import server

    with server.bind(host, port) as listener:
        backend = _open(home)
        start_housekeeping(backend)
        with supervise(backend.settings, workers, engine):
            server.run(backend, listener)


def work(home: Path | None = None, engine: str = ENGINE) -> None:
    """Take jobs, one for each GPU at a time, until a signal."""
    settings = _open(home).settings
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with supervise(settings, None, engine):
        while not stopping.wait(0.5):
            pass


def create_key(tenant: str = keys.DEFAULT_TENANT, home: Path | None = None) -> tuple[Key, str]:
    """The key's record, and its secret, which cannot be shown again."""
    with _open(home).database.write() as connection:
        return keys.create_key(connection, tenant)


def list_keys(home: Path | None = None) -> list[Key]:
    with _open(home).database.read() as connection:
        return keys.list_keys(connection)


def revoke_key(key_id: str, home: Path | None = None) -> Key:
    with _open(home).database.write() as connection:
        return keys.revoke_key(connection, key_id)
