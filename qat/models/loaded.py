"""A float model, with what is needed to feed it and to write it again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatforge.spec import TaskName


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    """In fp32 and eval mode, on the CPU."""
    task: TaskName
    tokenizer: Any
    processor: Any
    stored_dtype: torch.dtype
    path: Path
    example_inputs: dict[str, Tensor] | None = None
    """Of a program, by the names of its arguments."""

    @property
    def config(self) -> Any:
        """The transformers config; None for a program."""
        return getattr(self.model, "config", None)
