"""A rule: which layers depart from the default scheme, and how."""

from dataclasses import dataclass

from qatforge.schemes.methods import Method


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Applies to the modules that match, and to their children. A later rule wins."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str | None = None
    """A shell-style pattern for a module's path, or for its last parts."""
    type: str | None = None
    """A class name, such as Conv2d, or a kind of layer, such as depthwise_conv."""
    skip: bool | None = None
    leaf: bool | None = None
    """Count the module as one layer: quantize its input, and nothing inside it."""
    scheme: str | None = None
    group_size: int | None = None
    weight_method: str | None = None
    activation_method: str | None = None
    weight: Method | None = None
    """Any method at all, in place of the scheme's. The plan sets its axis."""
    activation: Method | None = None
