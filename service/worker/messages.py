"""What a runner and its job's process say to each other: lines of JSON on one socket."""

import json
import socket
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from qatforge.events import Event
from qatforge.report import Report
from qatforge.resources import Fault


class Order(BaseModel):
    spec: dict[str, Any]
    model: Path
    data: Path | None
    eval: Path | None
    folder: Path
    """Holds `out`, `work`, `snapshots` and `log`."""
    memory_bytes: int
    seconds: float
    gpus: list[str] = []


class Failure(BaseModel):
    fault: Fault
    error: str


class Message(BaseModel):
    """Sets one field, or an event and the snapshot that it announces."""

    ready: bool = False
    pid: int | None = None
    event: Event | None = None
    snapshot: Path | None = None
    report: Report | None = None
    failure: Failure | None = None
    exit_code: int | None = None


def send(channel: socket.socket, message: Order | Message) -> None:
    # The first newline ends what a killed process left half said. `json` keeps NaN; pydantic not.
    channel.sendall(f"\n{json.dumps(message.model_dump(), default=str)}\n".encode())
