"""Marks the activations that a runtime holds as integers, with one stub for each tensor."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from torch import nn

from qatforge.errors import InputError
from qatforge.qat.graph.draft import Draft, joined, unused
from qatforge.qat.graph.module import WEIGHTED
from qatforge.qat.graph.recipe import Layer, Ref, Step, leaves, refs
from qatforge.schemes import Scheme

Points = Literal["onnx", "all"] | Collection[str]

_ATTENTION = "scaled_dot_product_attention"
_MAX_POOLS = {f"max_pool{n}d" for n in (1, 2, 3)}
_KINDS = {
    "conv": set[str](),
    "add": {"add", "sub"},
    "multiply": {"mul"},
    "concat": {"cat", "concat", "concatenate", "stack"},
    "pool": {"mean", "_adaptive_avg_pool2d", *_MAX_POOLS}
    | {f"{adaptive}avg_pool{n}d" for adaptive in ("", "adaptive_") for n in (1, 2, 3)},
    "activation": {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "gelu", "silu"}
    | {"mish", "hardswish", "hardsigmoid", "sigmoid", "tanh"},
    "matmul": {"matmul", "mm", "bmm", "baddbmm", "einsum", _ATTENTION},
}
POINT_KINDS = tuple(_KINDS)
_KIND_OF = {op: kind for kind, ops in _KINDS.items() for op in ops}
_ONNX_KINDS = ("conv", "add", "multiply", "concat", "pool")

_KEEPS_GRID = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"}
_KEEPS_GRID |= {"contiguous", "clone", "alias", "dropout", *_MAX_POOLS}
_SOFTMAXES = {"softmax", "log_softmax", "_softmax", "_log_softmax"}
_NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
_FILLS = {"masked_fill", "masked_fill_", "where", "mul", "fill_", "scalar_tensor"}
_FILLS |= {"full", "full_like", "new_full"}
_MASKING = 1e4  # the smallest magnitude that models use to shut a position out


def default_points(target: str, scheme: Scheme) -> Points:
    """The op set of a target's runtime, for a scheme."""
    if scheme.activation is None:
        return ()
    if target == "onnx":
        return "onnx"
    # Below 8 bits only what is multiplied by a weight gains from integers.
    return ("add", "concat", "pool", "matmul") if scheme.activation.format.bits >= 8 else ()


def mark_points(draft: Draft, points: Points, *, record_outputs: bool = False) -> None:
    named = {"onnx": _ONNX_KINDS, "all": POINT_KINDS}
    kinds = named.get(points, (points,)) if isinstance(points, str) else points
    if unknown := [kind for kind in kinds if kind not in POINT_KINDS]:
        raise InputError(
            f'There are no points of the kind "{unknown[0]}". Choose "onnx", "all", '
            f"or any of {', '.join(POINT_KINDS)}."
        )
    flow = _Flow(draft)
    for step in draft.recipe.steps:
        if flow.kind(step) in kinds:
            # onnxruntime gains only where integers arrive, which is behind a convolution.
            flow.mark(step, only_after_integers=points == "onnx")
    recorded = [
        step.name
        for step in draft.recipe.steps
        if record_outputs
        and step.op in _KIND_OF.keys() | _SOFTMAXES | _NORMS
        and flow.can_observe(step.name)
        and not flow.is_quantized(step.name)
    ]
    _insert_stubs(draft, dict.fromkeys(flow.marked, False) | dict.fromkeys(recorded, True))
    _note_feeding_stubs(draft)


class _Flow:
    """What each result is: an activation, a mask, or neither; and which are quantized."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.steps, self.users = draft, draft.by_name(), draft.users()
        self.overwritten = draft.overwritten()
        self.marked: set[str] = set()
        self.activations = self._activations()
        self.masked = self._before_softmax() | self._after_masking()

    def kind(self, step: Step) -> str | None:
        layer = self.draft.layer_type(step)
        if layer.startswith("Conv") and "Transpose" not in layer:
            return "conv"
        if step.op == "mean":  # a pool only over the positions of a feature map
            source = self.steps.get(step.first or "")
            over = step.args[1] if len(step.args) > 1 else None
            rank = (source and source.rank) or 0
            axes = {d % rank for d in leaves(over) if isinstance(d, int) and rank}
            return "pool" if rank > 3 and axes == set(range(2, rank)) else None
        return _KIND_OF.get(step.op or "")

    def origin(self, name: str) -> str:
        """The result whose values these are, before any reshaping or selection."""
        while name not in self.marked and (step := self.steps.get(name)) and step.first:
            keeps = step.op in _KEEPS_GRID or self.draft.layer_type(step).startswith("Dropout")
            if not keeps or step.first in self.overwritten:
                break
            name = step.first
        return name

    def stub_of(self, name: str) -> str | None:
        step = self.steps.get(self.origin(name))
        if step is None or self.draft.layer_type(step) != "Stub":
            return None
        return (
            None if self.draft.recipe.layers[step.target].options["observe_only"] else step.target
        )

    def is_quantized(self, name: str) -> bool:
        stubs = (self.stub_of(user.name) for user in self.users[name] if user.kind == "module")
        return self.origin(name) in self.marked or bool(self.stub_of(name)) or any(stubs)

    def can_observe(self, name: str) -> bool:
        return name in self.activations and name not in self.masked and name not in self.overwritten

    def mark(self, step: Step, *, only_after_integers: bool) -> None:
        kind, result = self.kind(step), self._after_fused_relu(step)
        if kind == "conv":
            if result not in self.overwritten and not self.is_quantized(result):
                self.marked.add(result)
            return
        operands = refs(
            {_ATTENTION: step.args[:3], "baddbmm": step.args[1:3]}.get(str(step.op), step.args)
        )
        operands = operands[:1] if kind in ("pool", "activation") else operands
        enough = len(operands) > 1 or kind in ("pool", "activation")
        tensors = [*operands, *map(self.origin, operands), *([] if kind == "matmul" else [result])]
        fused = _is_relu(step) and self.is_quantized(step.name)
        if not enough or fused or not all(map(self.can_observe, tensors)):
            return
        if only_after_integers and not all(map(self.is_quantized, operands)):
            return
        self.marked.update(self.origin(name) for name in operands if not self.is_quantized(name))
        returned = result in refs(self.draft.recipe.output)
        if kind != "matmul" and not returned and not self.is_quantized(result):
            self.marked.add(result)

    def _after_fused_relu(self, step: Step) -> str:
        """A runtime gets a ReLU for free, as the clamp of the quantizer behind it."""
        user, *others = self.users[step.name] or [step]
        return (
            user.name if _is_relu(user) and not others and step.op not in _MAX_POOLS else step.name
        )

    def _activations(self) -> set[str]:
        """The float tensors that a layer reads, or that are computed from what one wrote."""
        computed: set[str] = set()
        read: set[str] = set()
        for step in self.draft.recipe.steps:
            op, layer = step.op or "", self.draft.layer_type(step)
            if layer in WEIGHTED or layer == "Stub":
                computed.add(step.name)
                read.update(step.reads if layer != "Embedding" else ())
            elif not op.endswith("_like") and not op.startswith("new_"):
                values = step.reads[:1] if op.endswith("_as") else step.reads
                several = any(user.op == "getitem" for user in self.users[step.name])
                if (step.rank is not None or several) and computed.intersection(values):
                    computed.add(step.name)
        floats = {name for name in computed if self.steps[name].rank is not None}
        return floats | read | set(map(self.origin, read))

    def _stops_masks(self, step: Step) -> bool:
        layer = self.draft.layer_type(step)
        mixes = self.kind(step) in ("matmul", "pool") and step.op != "baddbmm"
        return mixes or step.op in _NORMS | _SOFTMAXES or layer in WEIGHTED or "Norm" in layer

    def _before_softmax(self) -> set[str]:
        """Attention scores and their masks, whatever values the caller's mask holds."""
        found: set[str] = set()
        for step in reversed(self.draft.recipe.steps):
            if step.name in found and self._stops_masks(step):
                found.remove(step.name)
            if step.op == _ATTENTION:
                found.update(refs(step.args[3]))
            elif step.op == "baddbmm":
                found.update(refs(step.args[0]) if step.name in found else ())
            elif step.op in _SOFTMAXES or step.name in found:
                found.update(step.reads)
        return found

    def _after_masking(self) -> set[str]:
        """What holds a huge constant, as in front of a masked maximum."""
        found: set[str] = set()
        for step in self.draft.recipe.steps:
            if step.kind == "tensor":
                tensor = self.draft.tensors[step.target]
                is_float_buffer = step.rank is not None and not isinstance(tensor, nn.Parameter)
                huge = is_float_buffer and bool((tensor.abs() >= _MASKING).any())
            else:
                numbers = leaves(step.args[1:] if step.op == "full" else step.args)
                huge = step.op in _FILLS and any(
                    isinstance(n, int | float) and abs(n) >= _MASKING for n in numbers
                )
            if (huge or found.intersection(step.reads)) and not self._stops_masks(step):
                found.add(step.name)
        return found


def _insert_stubs(draft: Draft, observe_only: dict[str, bool]) -> None:
    """Each stub goes in the module whose result it follows, so that rules by name reach it."""
    recipe, taken = draft.recipe, draft.taken_paths()
    names = {*recipe.inputs, *draft.by_name()}
    paths = {name: f"after_{name}" for name in recipe.inputs}
    steps, stubs, scope = [], {}, ""

    def follow(name: str, rank: int | None) -> None:
        if name in observe_only:
            path, stubs[name] = unused(paths[name], taken), unused(f"after_{name}", names)
            taken.add(path)
            names.add(stubs[name])
            recipe.layers[path] = Layer("Stub", {"observe_only": observe_only[name]})
            steps.append(Step(stubs[name], "module", path, [Ref(name)], rank=rank))

    for name, input in recipe.inputs.items():
        follow(name, len(input.example_shape))
    for step in recipe.steps:
        if step.kind == "module":
            scope, _, label = step.target.rpartition(".")
            paths[step.name] = joined(scope, f"after_{label}")
        elif _is_relu(step) and step.first in paths and step.first not in observe_only:
            paths[step.name] = paths[step.first]
        else:
            label = (step.op or "tensor").strip("_")
            paths[step.name] = joined(draft.scopes.get(step.name, scope), f"after_{label}")
        steps.append(step)
        follow(step.name, step.rank)
    recipe.steps = steps
    draft.reroute(stubs)


def _is_relu(step: Step) -> bool:
    return step.op in ("relu", "relu6") or (step.op == "hardtanh" and step.args[1] == 0)


def _note_feeding_stubs(draft: Draft) -> None:
    flow, feeding = _Flow(draft), defaultdict(set)
    for step in draft.recipe.steps:
        if step.first and draft.layer_type(step) in WEIGHTED:
            feeding[step.target].add(flow.stub_of(step.first))
    for path, stubs in feeding.items():
        draft.recipe.layers[path].fed_by = stubs.pop() if len(stubs) == 1 else None
