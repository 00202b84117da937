"""SIGTERM and Ctrl-C, as a request to stop a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qatforge.errors import Interrupted


@contextmanager
def on_signals(stop: Callable[[], None]) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
    handlers = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def interrupted() -> Interrupted:
    return Interrupted("The job was stopped. Run it again to go on from its last checkpoint.")
