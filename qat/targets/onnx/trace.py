"""Traces a model to ONNX, with a marker node in place of each frozen weight and quantizer."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import (
    CommonSubexpressionEliminationPass,
    DeduplicateInitializersPass,
    RemoveUnusedNodesPass,
)
from onnxscript.optimizer import optimize_ir
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_map_only

from qatforge.errors import InputError
from qatforge.qat.calls import Call, without_cache
from qatforge.qat.frozen import (
    FrozenActivation,
    FrozenConv,
    FrozenLayer,
    frozen_activations,
    frozen_weight,
)
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.planning import Site, plan_of
from qatforge.qat.targets.contents import shell
from qatforge.qat.targets.onnx.rewrites import keep_norms_apart, merge_heads

DOMAIN = "qatforge"
OPSET = 23  # the first with Attention, which onnxruntime runs as one kernel


def trace(model: nn.Module, example: Call) -> ir.Model:
    """A float model's graph, or a frozen model's with markers for `lowering` to replace."""
    model = shell(model).to("cpu", torch.float32).eval()
    if hasattr(model, "quantization_plan"):
        _mark(model)
    args, kwargs = tree_map_only(Tensor, _two_rows, (example.args, example.kwargs))
    kwargs |= without_cache(model)
    names = input_names(model, example)
    shapes = torch.export.ShapesCollection()
    tensors = tensor_leaves((args, kwargs))
    for name, x in zip(names, tensors, strict=True):
        shapes[x] = dict.fromkeys(_free_axes(model, name, x), torch.export.Dim.AUTO)
    with _exporting():
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
        converted = torch.onnx.export(
            program,
            input_names=names,
            output_names=_output_names(program, names),
            opset_version=OPSET,
            verbose=False,
            optimize=False,  # it would add a RotaryEmbedding node that fails on a batch
        )
        assert converted is not None
        optimize_ir(converted.model)
    # Query, key and value hold equal gains, however wide, and so share one product.
    DeduplicateInitializersPass(size_limit=2**16)(converted.model)
    CommonSubexpressionEliminationPass()(converted.model)
    merge_heads(converted.model.graph)
    keep_norms_apart(converted.model.graph)
    RemoveUnusedNodesPass()(converted.model)
    _name_axes(converted.model.graph)
    return converted.model


def input_names(model: nn.Module, example: Call) -> list[str]:
    """The model's own name for each tensor in the example, in order."""
    parameters = inspect.signature(model.forward).parameters.values()
    declared = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    declared += [f"input_{index}" for index in range(len(declared), len(example.args))]
    named = dict(zip(declared, example.args, strict=False)) | example.kwargs
    return [
        "_".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path)
        for path, leaf in tree_flatten_with_path(named)[0]
        if isinstance(leaf, Tensor)
    ]


def _two_rows(x: Tensor) -> Tensor:
    """torch.export would fix a batch of one for good."""
    x = x.detach().cpu()
    x = x.float() if x.is_floating_point() else x
    return torch.cat([x, x]) if x.ndim and len(x) == 1 else x.clone()


def _free_axes(model: nn.Module, name: str, x: Tensor) -> list[int]:
    """Those that a graph declares; or the batch, and all of a sequence's but no image's."""
    if declared := getattr(model, "inputs_spec", {}).get(name):
        return [axis for axis, size in enumerate(declared[1]) if size is None]
    return list(range(x.ndim if x.ndim < 4 else 1))


def _output_names(program: torch.export.ExportedProgram, taken: list[str]) -> list[str]:
    structure = program.call_spec.out_spec
    count = structure.num_leaves
    keys = structure.context
    if isinstance(keys, list) and len(keys) == count and not set(keys) & set(taken):
        return [str(key) for key in keys]
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _name_axes(graph: ir.Graph) -> None:
    """Call the free axes of the inputs and outputs batch and length, in place of s72 and s53."""
    names: dict[str | None, str] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and size.value not in names:
                name = "length" if axis else "batch"
                taken = sum(other.startswith(name) for other in names.values())
                names[size.value] = f"{name}_{taken + 1}" if axis and taken else name
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(
                [names.get(s.value, s) if isinstance(s, ir.SymbolicDim) else s for s in value.shape]
            )


@contextmanager
def _exporting() -> Iterator[None]:
    """The exporter logs pages about itself, and raises every kind of error."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0][:300]
        raise InputError(
            f"torch.onnx cannot export this model: {cause} Choose the target torch."
        ) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _marker(kind: str, inputs: list[Tensor | None], shape: Any, **names: Any) -> Tensor:
    operator = f"{DOMAIN}::{kind}"
    return torch.onnx.ops.symbolic(
        operator, inputs, names, dtype=torch.float32, shape=shape, version=1
    )


def _mark(model: nn.Module) -> None:
    paths: dict[Any, str] = {
        activation: path for path, activation in frozen_activations(model).items()
    }
    for activation, path in paths.items():
        vars(activation)["forward"] = partial(_point, activation, path)
    for site in plan_of(model).sites:
        if (weight := frozen_weight(model, site)) is None:
            continue
        owner, layer = site.tied_to or site.name, model.get_submodule(site.module)
        vars(weight)["forward"] = partial(_weight, weight.scale, owner, site.shape)
        vars(weight)["rows"] = partial(_rows, owner, site.shape)
        is_plain = isinstance(layer, FrozenLayer) or type(layer).forward is nn.Linear.forward
        if site.kind == "transposed_linear" or (site.kind == "linear" and is_plain):
            vars(layer)["forward"] = partial(_linear, layer, site)
        elif isinstance(layer, FrozenConv):
            source = paths.get(layer.input_quantizer or layer.upstream)
            vars(layer)["forward"] = partial(_conv, layer, site, source)


def _point(activation: FrozenActivation, path: str, x: Tensor) -> Tensor:
    x = x if activation.preprocess is None else activation.preprocess(x)
    if activation.observe_only or not x.is_floating_point():
        return x
    return _marker("Point", [x], x.shape, name=path)


def _weight(anchor: Tensor, name: str, shape: tuple[int, ...], _: Tensor | None = None) -> Tensor:
    return _marker("Weight", [anchor], shape, name=name)


def _rows(name: str, shape: tuple[int, ...], ids: Tensor) -> Tensor:
    return _marker("Rows", [ids], (ids.shape[0], shape[1]), name=name)


def _quantized_input(layer: nn.Module, x: Tensor) -> Tensor:
    if not isinstance(layer, FrozenLayer):
        return x  # a hook has quantized it
    # A stub's codes may have passed a pool or a reshape since. Rounding again changes nothing,
    # and lets onnxruntime keep them as integers all the way.
    return layer.quantized_input(x) if layer.upstream is None else layer.upstream(x)


def _linear(layer: Any, site: Site, input: Tensor) -> Tensor:
    outputs = site.shape[site.kind == "transposed_linear"]
    x = _quantized_input(layer, input)
    y = _marker("Linear", [x, layer.bias], (*x.shape[:-1], outputs), name=site.tied_to or site.name)
    return layer.quantized_output(y) if isinstance(layer, FrozenLayer) else y


def _conv(layer: Any, site: Site, source: str | None, input: Tensor) -> Tensor:
    x, bias, name = _quantized_input(layer, input), layer.bias, site.tied_to or site.name
    quantizer = layer.input_quantizer or layer.upstream
    on_integers = source and quantizer.scale is not None and not quantizer.observe_only
    if not on_integers or (bias is not None and not site.integer_bias):
        return layer.quantized_output(layer._conv_forward(x, layer.weight, bias))  # type: ignore[no-any-return]
    weight = _marker("Filter", [layer.weight_quantizer.scale], site.shape, name=name)
    if bias is not None:
        bias = _marker("Bias", [bias], bias.shape, name=name, point=source, layer=site.module)
    return layer.quantized_output(layer._conv_forward(x, weight, bias))  # type: ignore[no-any-return]
