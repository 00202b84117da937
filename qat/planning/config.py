"""What a user asks for: a default scheme, and rules that depart from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from qatforge import schemes
from qatforge.schemes import Scheme

Factory = Callable[[], nn.Module]


@dataclass(frozen=True, kw_only=True)
class Rule(schemes.Rule):
    """A job spec's rule, with what only Python can say."""

    type: Any = None
    """A class, a class name, or a kind of layer."""
    module: nn.Module | None = None
    path: str | None = None
    """Where `module` is in the model, which is how a copy of the model finds it."""
    weight_preprocess: Factory | None = None
    activation_preprocess: Factory | None = None
    weight_quantizer: Factory | None = None
    activation_quantizer: Factory | None = None
    layer: Callable[[Any, Scheme], nn.Module] | None = None
    """Makes the user's own quantized layer from the float one."""

    def __str__(self) -> str:
        kind = getattr(self.type, "__name__", self.type)
        parts = (
            self.name and f'the name "{self.name}"',
            kind and f"the type {kind}",
            None if self.module is None else f"that {type(self.module).__name__}",
        )
        return " and ".join(filter(None, parts)) or "every layer"

    @property
    def is_custom(self) -> bool:
        """Whether a user's module stays in the frozen model. A weight's preprocess does not."""
        return any((self.activation_preprocess, self.weight_quantizer, self.activation_quantizer))

    def matches(self, path: str, module: nn.Module, kinds: Iterable[str | None]) -> bool:
        if self.module is not None and module is not self.module and path != self.path:
            return False
        if self.name and not any(fnmatchcase(path, p) for p in (self.name, f"*.{self.name}")):
            return False
        if isinstance(self.type, str):
            classes = (base.__name__ for base in type(module).__mro__)
            names = (*kinds, *classes, *getattr(module, "original_types", ()))
            return self.type.lower() in (name.lower() for name in names if name)
        if self.type is None or isinstance(module, self.type):
            return True
        wanted = self.type if isinstance(self.type, tuple) else (self.type,)
        return any(each.__name__ in getattr(module, "original_types", ()) for each in wanted)

    def over(self, earlier: "Rule") -> "Rule":
        """This rule's settings, and the earlier one's where this is silent."""
        said = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) is not None}
        if self.scheme:  # a new scheme starts afresh
            said = {"weight": None, "activation": None, "group_size": None} | said
        for role in ("weight", "activation"):
            if role in said or f"{role}_method" in said:
                said = {role: None, f"{role}_method": None} | said
        return replace(earlier, **said)


@dataclass(frozen=True)
class Config:
    scheme: str
    target: str = "torch"
    group_size: int | None = None
    weight_method: str | None = None
    activation_method: str | None = None
    paddle: bool = False
    skip: Sequence[str] = ()
    rules: Sequence[schemes.Rule] = ()
    record_outputs: bool = False
    graph: bool = False
    """The model is a lifted graph, whose stubs mark the activations."""
    points: str | Sequence[str] | None = None
    """The kinds of op that get stubs, if not those that the target wants."""
    calibrated: bool = False
    """A start from data will choose the weights' scales, so they must be stored."""
    dtype: torch.dtype = torch.float32
    """The dtype that the model ships in."""

    @property
    def default_rule(self) -> Rule:
        return Rule(
            scheme=self.scheme,
            group_size=self.group_size,
            weight_method=self.weight_method,
            activation_method=self.activation_method,
        )

    @property
    def all_rules(self) -> list[Rule]:
        """In rising order of precedence."""
        rules = [rule if isinstance(rule, Rule) else Rule(**vars(rule)) for rule in self.rules]
        return rules + [Rule(name=pattern, skip=True) for pattern in self.skip]
