"""A recipe with its tensors, while passes rewrite it."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec

from qatforge.intake.program_operators import OPERATORS
from qatforge.qat.graph.module import Graph, torch_name
from qatforge.qat.graph.recipe import (
    Layer,
    Recipe,
    Ref,
    Step,
    Stored,
    operator_named,
    refs,
    renamed,
)

_OUTPUT = Step("", "call", "output")


@dataclass
class Draft:
    recipe: Recipe
    tensors: dict[str, Tensor]
    """By path. Tied tensors are one object."""
    output_spec: TreeSpec | None = None
    scopes: dict[str, str] = field(default_factory=dict)
    """The path of the module whose forward made each step, where that is known."""

    @classmethod
    def of(cls, graph: Graph) -> "Draft":
        held = graph.state_dict(keep_vars=True)
        tensors = {path: held[path] for path in graph._recipe.tensors}
        return cls(copy.deepcopy(graph._recipe), tensors, graph._output_spec)

    def build(self) -> Graph:
        self.prune()
        holders: dict[Tensor, str] = {}
        self.recipe.tensors = {}
        for path, tensor in self.tensors.items():
            stored = Stored(torch_name(tensor.dtype), list(tensor.shape), "buffer")
            if isinstance(tensor, nn.Parameter):
                stored.role = "parameter" if tensor.requires_grad else "fixed parameter"
            self.recipe.tensors[path] = replace(stored, tied_to=holders.get(tensor))
            holders.setdefault(tensor, path)
        return Graph(self.recipe, self.tensors, self.output_spec)

    def by_name(self) -> dict[str, Step]:
        return {step.name: step for step in self.recipe.steps}

    def users(self) -> dict[str, list[Step]]:
        """The steps that read each result. Returning a result counts as one."""
        users = defaultdict(list)
        for step in self.recipe.steps:
            for name in step.reads:
                users[name].append(step)
        for name in refs(self.recipe.output):
            users[name].append(_OUTPUT)
        return users

    def layer_type(self, step: Step) -> str:
        return self.recipe.layers[step.target].type if step.kind == "module" else ""

    def call_layer(self, step: Step, path: str, layer: Layer, input: str) -> None:
        """Turn a step into a call of a module."""
        self.recipe.layers[path] = layer
        step.kind, step.target, step.args, step.kwargs = "module", path, [Ref(input)], {}

    def reroute(self, names: dict[str, str]) -> None:
        """Make the readers of each result read another. A step never comes to read itself."""
        for step in self.recipe.steps:
            if names.get(step.first or "") != step.name:
                step.args = [renamed(value, names) for value in step.args]
                step.kwargs = {key: renamed(value, names) for key, value in step.kwargs.items()}
        self.recipe.output = renamed(self.recipe.output, names)

    def prune(self) -> None:
        """Drop the steps, layers and tensors that the output does not depend on."""
        needed, kept = set(refs(self.recipe.output)), []
        for step in reversed(self.recipe.steps):
            if step.name in needed or writes(step):
                kept.append(step)
                needed.update(step.reads)
        self.recipe.steps = kept[::-1]
        called = {step.target for step in kept if step.kind == "module"}
        read = {step.target for step in kept if step.kind == "tensor"}
        layers = self.recipe.layers
        self.recipe.layers = {path: layer for path, layer in layers.items() if path in called}
        self.tensors = {
            path: tensor
            for path, tensor in self.tensors.items()
            if path in read or parent_of(path) in called
        }

    def taken_paths(self) -> set[str]:
        paths: set[str] = set()
        for path in (*self.tensors, *self.recipe.layers):
            paths.update(itertools.accumulate(path.split("."), "{}.{}".format))
        return paths

    def stop_writing_in_place(self) -> None:
        """Make `x += y` and `relu_` ordinary steps wherever nothing reads the old value again."""
        steps = self.recipe.steps
        last_read = {name: index for index, step in enumerate(steps) for name in step.reads}
        # Inputs and stored tensors outlive the call.
        lasting = [*self.recipe.inputs, *(step.name for step in steps if step.kind == "tensor")]
        last_read |= dict.fromkeys([*lasting, *refs(self.recipe.output)], len(steps))
        sharing: dict[str, set[str]] = {}
        for index, step in enumerate(steps):
            if not (step.first and self._shares_memory(step)):
                continue
            group = sharing.setdefault(step.first, {step.first})
            ordinary = step.target.replace(f".{step.op}.", f".{step.op and step.op[:-1]}.")
            unread = (last_read.get(name, 0) <= index for name in group)
            if writes(step) and ordinary in OPERATORS and all(unread):
                step.target = ordinary
            if self._shares_memory(step):
                group.add(step.name)
                sharing[step.name] = group

    def overwritten(self) -> set[str]:
        """The results whose memory some step writes to. Passes leave these alone."""
        owner: dict[str, str] = {}
        for step in self.recipe.steps:
            if step.first and self._shares_memory(step):
                owner[step.name] = owner.setdefault(step.first, step.first)
        written = {owner.get(step.name) for step in self.recipe.steps if writes(step)}
        return {name for name in owner if owner[name] in written}

    def _shares_memory(self, step: Step) -> bool:
        """Whether the result may be a view of the first argument."""
        if step.kind != "call":
            return "Dropout" in self.layer_type(step) or self.layer_type(step) == "Stub"
        schema = getattr(operator_named(step.target), "_schema", None)
        if schema is None or "dropout" in str(step.op):
            return step.op == "getitem" or schema is not None
        return any(result.alias_info is not None for result in schema.returns)


def writes(step: Step) -> bool:
    schema = getattr(operator_named(step.target), "_schema", None) if step.op else None
    return schema is not None and bool(schema.is_mutable)


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def joined(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)
