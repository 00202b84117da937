"""A method: a format, and where its scale comes from. The named methods are presets of it."""

from dataclasses import dataclass, replace
from typing import Literal

from qatforge.errors import InputError
from qatforge.schemes.formats import Format, Granularity

Source = Literal["current", "running_max", "moving_average", "window", "learned", "pact"]


@dataclass(frozen=True)
class Method:
    """Everything that one quantizer needs to know."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    format: Format
    source: Source = "current"
    rate: float = 0.9
    """How much of a moving average survives a step."""
    window: int = 10_000
    observe_only: bool = False
    """Record the range, and pass the tensor through unchanged."""
    learn_offset: bool = False
    anchored: bool = False
    """A weight's learned scale moves its values and leaves its codes, where LSQ rounds again."""
    paddle: bool = False
    """Follow PaddlePaddle's initial state, order of update and gradients."""
    initial: float = 1.0
    """Under that setting, what a moving average's sum and count start at."""

    def __post_init__(self) -> None:
        if self.tracks_range and self.format.granularity != "tensor":
            raise InputError(f"The source {self.source} keeps one range. Use it per tensor.")
        if self.learn_offset and self.source != "learned":
            raise InputError(
                'Only a learned scale has a learned offset. Choose the source "learned".'
            )
        if self.anchored and (self.source != "learned" or self.learn_offset or self.paddle):
            raise InputError("Only a plain learned scale can be anchored. Leave that out.")
        if not 0 <= self.rate < 1 or not 1 <= self.window <= 100_000:
            raise InputError("Choose a rate from 0 to below 1, and a window of 1 to 100,000 steps.")

    @property
    def tracks_range(self) -> bool:
        return self.source in ("running_max", "moving_average", "window")

    def as_paddle(self) -> "Method":
        """This method with PaddlePaddle's grid, rounding and state."""
        format = replace(self.format, ties="away", zero_point=False, signed_scale=False)
        if self.source != "learned":
            format = replace(format, span="narrow")
        elif format.span == "narrow" or self.format.zero_point:
            format = replace(format, span="full")
        return replace(self, format=format, paddle=True, anchored=False)

    def __str__(self) -> str:
        if self.observe_only:
            return "range recorded"
        source = "" if self.source == "current" else f", {self.source.replace('_', ' ')}"
        return f"{self.format}{source}"


_NAMED: dict[str, tuple[Source, Granularity]] = {
    "abs_max": ("current", "tensor"),
    "channel_wise_abs_max": ("current", "channel"),
    "moving_average_abs_max": ("moving_average", "tensor"),
    "range_abs_max": ("window", "tensor"),
    "running_abs_max": ("running_max", "tensor"),
    "lsq": ("learned", "tensor"),
    "channel_wise_lsq": ("learned", "channel"),
    "pact": ("pact", "tensor"),
}
METHOD_NAMES = tuple(_NAMED)


def named_method(name: str, format: Format) -> Method:
    """The method of this name, on the grid of `format`."""
    if name not in _NAMED:
        raise InputError(f'There is no method "{name}". Choose from {", ".join(_NAMED)}.')
    source, granularity = _NAMED[name]
    format = replace(format, granularity=granularity, group_size=None, signed_scale=False)
    return Method(format, source, observe_only=name == "running_abs_max")
