"""Lifts operators into ordinary modules, so that a plan treats a graph as any other model."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from qatforge.qat.graph.draft import Draft, joined, parent_of, unused
from qatforge.qat.graph.module import Run, like_parameters
from qatforge.qat.graph.reading import view_of
from qatforge.qat.graph.recipe import Layer, Ref, Step, Value, operator_named, refs
from qatforge.qat.layers import Stub

_CONV_OPTIONS = {
    **{f"conv{n}d": "stride padding dilation groups" for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": "stride padding output_padding groups dilation" for n in (1, 2, 3)},
    "convolution": "stride padding dilation transposed output_padding groups",
}
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout")


class Constants:
    """The results that depend on stored tensors alone, such as a transposed or normed weight."""

    def __init__(self, draft: Draft) -> None:
        self.tensors, self.steps = draft.tensors, draft.by_name()
        self.like = like_parameters(draft.tensors)
        self.sources: dict[str, list[str]] = {}
        self.computed: dict[str, Any] = {}
        overwritten = draft.overwritten()
        for step in draft.recipe.steps:
            if step.name in overwritten or step.kind == "module":
                continue
            if step.kind == "tensor":
                self.sources[step.name] = [step.target]
            elif all(name in self.sources for name in step.reads) and not _is_random(step):
                paths = (path for name in step.reads for path in self.sources[name])
                self.sources[step.name] = list(dict.fromkeys(paths))

    def holds(self, value: Value) -> bool:
        return all(name in self.sources for name in refs(value))

    def parameters(self, value: Value) -> list[str]:
        paths = (path for name in refs(value) for path in self.sources[name])
        return [path for path in paths if isinstance(self.tensors[path], nn.Parameter)]

    @torch.no_grad()
    def value(self, value: Value) -> Any:
        if not isinstance(value, Ref):
            return value
        step = self.steps[value.ref]
        if step.kind == "tensor":
            return self.tensors[step.target]
        if step.name not in self.computed:
            run = Run({name: self.value(Ref(name)) for name in step.reads}, self.like)
            self.computed[step.name] = run.call(operator_named(step.target), step)
        return self.computed[step.name]


def _is_random(step: Step) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator_named(step.target), "tags", ())


@dataclass
class _Use:
    """An operator that applies a weight to an input."""

    input: Value
    weight: Value
    bias: Value = None
    transposed: bool = False


def lift_layers(draft: Draft) -> None:
    """Turn each linear, convolution and embedding into a module that holds its weight."""
    constants = Constants(draft)
    lifter = _Lifter(draft, constants)
    # Weights that are parameters go first: a view of one of those must not become a second weight.
    for derived in (False, True):
        for step in draft.recipe.steps:
            use = _use_of(step, constants)
            if use and constants.holds([use.weight, use.bias]) and constants.parameters(use.weight):
                lifter.lift(step, use, derived=derived)
    layers = draft.recipe.layers
    draft.tensors = {
        path: tensor for path, tensor in draft.tensors.items() if parent_of(path) not in layers
    } | lifter.held
    draft.prune()
    for step in draft.recipe.steps:
        # What is read from outside a layer moves beside it. The plan then sees a weight's tie.
        if step.kind == "tensor" and parent_of(step.target) in layers:
            *scope, layer, name = step.target.split(".")
            path = unused(".".join([*scope, f"{name}_of_{layer}"]), lifter.taken)
            draft.tensors[path], step.target = constants.tensors[step.target], path


def _use_of(step: Step, constants: Constants) -> _Use | None:
    args = step.args
    if step.op == "linear" or (step.op in _CONV_OPTIONS and not refs(args[3:])):
        return _Use(args[0], args[1], args[2])
    if step.op == "embedding":
        return _Use(args[1], args[0])
    if step.op == "addmm" and all(factor == 1 for factor in step.kwargs.values()):
        return _Use(args[1], args[2], args[0], transposed=True)
    if step.op in ("mm", "matmul") and not constants.holds(args[0]):
        return _Use(args[0], args[1], transposed=True)
    return None


class _Lifter:
    def __init__(self, draft: Draft, constants: Constants) -> None:
        self.draft, self.constants = draft, constants
        self.taken = draft.taken_paths()
        self.lifted: set[Tensor] = set()
        self.held: dict[str, Tensor] = {}
        self.names: dict[Tensor, list[str]] = defaultdict(list)
        for path, tensor in draft.tensors.items():
            self.names[tensor].append(path)

    def lift(self, step: Step, use: _Use, *, derived: bool) -> None:
        paths = self.constants.parameters(use.weight)
        sources = [self.constants.tensors[path] for path in paths]
        values = self.constants.value(use.weight)
        if use.transposed and values.ndim != 2:
            return
        values = values.t() if use.transposed else values
        is_parameter = view_of(values) == view_of(sources[0])
        if not is_parameter and (not derived or self.lifted.intersection(sources)):
            return
        weight, bias = self._parameter(values, paths), self.constants.value(use.bias)
        layer = _layer(step, weight, has_bias=bias is not None)
        if layer is None or (bias is not None and bias.ndim != 1):
            return
        state = {"weight": weight}
        if bias is not None:
            state["bias"] = self._parameter(bias, self.constants.parameters(use.bias))
        path = self._path(step, layer, state, sources[0])
        if path not in self.draft.recipe.layers:
            self.held.update({f"{path}.{name}": held for name, held in state.items()})
        if is_parameter:
            self.lifted.add(weight)
        self.taken.add(path)
        self.draft.call_layer(step, path, layer, refs(use.input)[0])

    def _parameter(self, values: Tensor, paths: list[str]) -> Tensor:
        sources = [self.constants.tensors[path] for path in paths]
        if sources and view_of(values) == view_of(sources[0]):
            return sources[0]
        own = values.detach().clone(memory_format=torch.contiguous_format)
        return nn.Parameter(own, any(source.requires_grad for source in sources))

    def _path(self, step: Step, layer: Layer, state: dict[str, Tensor], source: Tensor) -> str:
        """The module that the weight came from. A second call of that module finds it again."""
        layers, tensors = self.draft.recipe.layers, self.draft.tensors
        paths = [_module_path(name) for name in self.names[source]]
        known = {self.draft.scopes.get(step.name)}
        if "bias" in state:
            known.update(map(parent_of, self.names.get(state["bias"], ())))
        paths = [path for path in paths if path in known] or paths
        for path in paths:
            if layers.get(path) == layer and all(
                _same(self.held[f"{path}.{name}"], held) for name, held in state.items()
            ):
                return path
        free = (path for path in paths if path not in layers and path not in tensors)
        return next(free, None) or unused(paths[0], self.taken)


def _same(one: Tensor, other: Tensor) -> bool:
    return one is other or torch.equal(one, other)


def _module_path(parameter: str) -> str:
    if ".parametrizations." in parameter:
        return parameter.partition(".parametrizations.")[0]
    parent, _, name = parameter.rpartition(".")
    if name in ("weight", "weight_v", "weight_g", "weight_orig"):
        return parent or "layer"
    return joined(parent, name.removesuffix("_weight") if "_weight" in name else f"{name}_layer")


def _layer(step: Step, weight: Tensor, *, has_bias: bool) -> Layer | None:
    rows, columns, *kernel = (*weight.shape, 0, 0)[: max(weight.ndim, 2)]
    if step.op not in _CONV_OPTIONS:
        if weight.ndim != 2:
            return None
        if step.op != "embedding":
            return Layer("Linear", {"in_features": columns, "out_features": rows, "bias": has_bias})
        padding = None if step.args[2] == -1 else step.args[2]
        sizes: dict[str, Value] = {"num_embeddings": rows, "embedding_dim": columns}
        return Layer(
            "Embedding", sizes | {"padding_idx": padding, "scale_grad_by_freq": step.args[3]}
        )
    options: dict[str, Any] = dict(zip(_CONV_OPTIONS[step.op].split(), step.args[3:], strict=True))
    transposed = options.pop("transposed", "transpose" in step.op)
    if not transposed:
        options.pop("output_padding", None)
    for name, sizes in options.items():
        if isinstance(sizes, list) and len(sizes) == 1:
            options[name] = sizes * len(kernel)
    channels = (rows, columns * options["groups"])
    options["in_channels"], options["out_channels"] = channels if transposed else channels[::-1]
    name = f"Conv{'Transpose' if transposed else ''}{len(kernel)}d"
    return Layer(name, options | {"kernel_size": kernel, "bias": has_bias})


def lift_modes(draft: Draft, model: nn.Module) -> None:
    """Bring back the modules that `.train()` and `.eval()` switch, and the user's own stubs."""
    modules, taken = dict(model.named_modules(remove_duplicate=False)), draft.taken_paths()
    taken.update(draft.scopes.values())
    for step in draft.recipe.steps:
        path = draft.scopes.get(step.name, "")
        module, input = modules.get(path), step.first
        if input is None or step.rank is None:
            continue
        if step.op == "clone" and isinstance(module, Stub):
            draft.call_layer(
                step, path, Layer("Stub", {"observe_only": module.observe_only}), input
            )
        elif step.op == "batch_norm" and isinstance(module, _BatchNorm) and path:
            settings = ("num_features", "eps", "momentum", "affine", "track_running_stats")
            options = {name: getattr(module, name) for name in settings}
            draft.call_layer(
                step, path, Layer(f"BatchNorm{max(step.rank - 2, 1)}d", options), input
            )
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            draft.tensors.update({f"{path}.{name}": tensor for name, tensor in own})
        elif step.op in _DROPOUTS and step.args[2] is False:
            if not isinstance(module, _DropoutNd):
                path = unused(joined(path, "dropout"), taken)
                taken.add(path)
            names = ("Dropout", f"Dropout{max(step.rank - 2, 1)}d", "AlphaDropout")
            layer = Layer(names[_DROPOUTS.index(step.op)], {"p": step.args[1]})
            draft.call_layer(step, path, layer, input)
