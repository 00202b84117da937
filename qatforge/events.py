"""What a job says while it runs."""

from collections.abc import Callable
from typing import Literal

from qatforge.report import Figures, Layer

Stage = Literal[
    "load", "plan", "prepare", "initialise", "train", "freeze", "export", "verify", "report"
]


class Event(Figures):
    stage: Stage
    step: int | None = None
    total: int | None = None
    loss: float | None = None
    kl: float | None = None
    message: str | None = None
    plan: list[Layer] | None = None
    estimate_seconds: float | None = None
    estimate_bytes: int | None = None
    """The most memory that the job should take on one device."""
    saved: bool = False
    """The work folder has just gained a checkpoint."""


Emit = Callable[[Event], None]
