"""Folds BatchNorm into the layer before it, once, so that the weights that train are the ones
that ship. Nothing is divided by BatchNorm's weight, which may be zero."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from qatforge.qat.graph.capture import as_arguments
from qatforge.qat.graph.draft import Draft
from qatforge.qat.graph.lifting import Constants
from qatforge.qat.modules import evaluating, tensor_leaves


class Folded(NamedTuple):
    factor: Tensor
    weight: Tensor
    bias: Tensor


@torch.no_grad()
def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    *,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    transposed: bool = False,
    groups: int = 1,
) -> Folded:
    """The weight and bias of one layer that computes a layer and then its BatchNorm."""
    factor = (1 if gamma is None else gamma.double()) / torch.sqrt(var.double() + eps)
    shift = -mean.double() if bias is None else bias.double() - mean.double()
    shift = shift * factor + (0 if beta is None else beta.double())
    if transposed:  # stored [inputs, outputs of one group, ...]
        grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].numel())
        scaled = grouped * factor.reshape(groups, 1, -1, 1)
    else:
        scaled = weight.flatten(1) * factor[:, None]
    return Folded(
        *(part.to(weight.dtype) for part in (factor, scaled.reshape(weight.shape), shift))
    )


def _folded_parameters(weight: Tensor, bias: Tensor | None, **norm: Any) -> list[nn.Parameter]:
    _, *folded = fold_batch_norm(weight, bias, **norm)
    return [nn.Parameter(tensor, weight.requires_grad) for tensor in folded]


def fold_in_graph(draft: Draft) -> None:
    """Fold each BatchNorm that is the only reader of a layer with weights of its own."""
    steps, users, constants = draft.by_name(), draft.users(), Constants(draft)
    calls = Counter(step.target for step in draft.recipe.steps if step.kind == "module")
    holders = Counter(draft.tensors.values())
    folded = {}
    for norm in draft.recipe.steps:
        before = steps.get(norm.first or "") if norm.op == "batch_norm" else None
        if before is None or not draft.layer_type(before).startswith(("Conv", "Linear")):
            continue
        path, layer = before.target, draft.recipe.layers[before.target]
        weight = draft.tensors[f"{path}.weight"]
        alone = calls[path] == holders[weight] == len(users[before.name]) == 1
        running = norm.args[5] is False and constants.holds(norm.args[1:5])
        # At another rank, BatchNorm's channels are not the layer's outputs.
        if alone and running and before.rank == weight.ndim:
            gamma, beta, mean, var = map(constants.value, norm.args[1:5])
            draft.tensors[f"{path}.weight"], draft.tensors[f"{path}.bias"] = _folded_parameters(
                weight,
                draft.tensors[f"{path}.bias"] if layer.options["bias"] else None,
                gamma=gamma,
                beta=beta,
                mean=mean,
                var=var,
                eps=norm.args[7],
                transposed="Transpose" in layer.type,
                groups=layer.options.get("groups", 1),
            )
            layer.options["bias"] = True
            folded[norm.name] = before.name
    draft.reroute(folded)


class _Call(NamedTuple):
    function: Callable[..., Any]
    tensors: list[Tensor]
    result: Any


class _Recorder(TorchFunctionMode):
    """Notes each call that makes a tensor, or writes into one."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensor_leaves(result) or func is Tensor.__setitem__:
            self.calls.append(_Call(func, tensor_leaves((args, kwargs)), result))
        return result


def fold_batch_norms(model: nn.Module, example_inputs: Any) -> list[tuple[str, str]]:
    """Fold an eager model in place, and return each (layer, BatchNorm) pair that was folded.

    Pairs come from the data flow of one call, so the model need not be exportable.
    """
    args, kwargs = as_arguments(example_inputs)
    with evaluating(model), torch.no_grad(), _Recorder() as recorder:
        output = model(*args, **kwargs)
    reads = Counter(tensor for call in recorder.calls for tensor in call.tensors)
    reads.update(tensor_leaves(output))
    modules = list(model.named_modules())
    layers = {m.weight: (path, m) for path, m in modules if isinstance(m, _ConvNd | nn.Linear)}
    norms = {m.running_mean: (path, m) for path, m in modules if isinstance(m, _BatchNorm)}
    made_by = {
        call.result: layers[call.tensors[1]]
        for call in recorder.calls
        if call.function.__name__.startswith(("conv", "linear")) and call.tensors[1] in layers
    }
    pairs = []
    for call in recorder.calls:
        if call.function is not F.batch_norm or call.tensors[0] not in made_by:
            continue
        if len(call.tensors) < 2 or call.tensors[1] not in norms:  # no running statistics
            continue
        x, mean = call.tensors[:2]
        (path, layer), (norm_path, norm) = made_by[x], norms[mean]
        rest = _without_norm(norm)
        alone = reads[x] == reads[layer.weight] == reads[mean] == 1
        if alone and rest is not None and x.ndim == layer.weight.ndim:
            layer.weight, layer.bias = _folded_parameters(
                layer.weight,
                layer.bias,
                gamma=norm.weight,
                beta=norm.bias,
                mean=mean,
                var=norm.running_var,
                eps=norm.eps,
                transposed=getattr(layer, "transposed", False),
                groups=getattr(layer, "groups", 1),
            )
            pairs.append((path, norm_path))
            _replace(model, norm, rest.train(norm.training))
    return pairs


def _without_norm(norm: _BatchNorm) -> nn.Module | None:
    """What is left of the module. None for a subclass whose forward is not known."""
    if type(norm).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return nn.Identity()
    if type(norm).__name__ == "BatchNormAct2d":  # timm's: the norm, then its children
        return nn.Sequential(OrderedDict(norm.named_children()))
    return None


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(path, new)
