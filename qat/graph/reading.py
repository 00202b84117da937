"""Reads a torch.export program into a draft."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from qatforge.errors import InputError
from qatforge.qat.graph.draft import Draft, unused
from qatforge.qat.graph.module import like_parameters, torch_name
from qatforge.qat.graph.recipe import (
    Fields,
    Input,
    Own,
    Recipe,
    Ref,
    Step,
    Value,
)

_ATEN = "torch.ops.aten."


def read_program(program: ExportedProgram) -> Draft:
    stored = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    tensors = _tied({spec.target: stored[spec.target] for spec in specs if spec.target})
    reader = _Reader(Draft(Recipe({}, 0, {}, [], None), tensors))
    recipe = reader.draft.recipe

    given: list[Value] = []
    placeholders: list[Value] = []
    for spec, node in zip(specs, program.graph.find_nodes(op="placeholder"), strict=True):
        example = node.meta.get("val")
        if spec.target:
            placeholders.append(reader.add(Step(node.name, "tensor", spec.target), example))
            continue
        if isinstance(example, Tensor):
            reader.names.add(node.name)
            recipe.inputs[node.name] = reader.input(example)
        given.append(Ref(node.name) if isinstance(example, Tensor) else reader.value(example, {}))
        placeholders.append(given[-1])
    outputs = reader.read(program.graph_module, placeholders, autocast=True)
    if len(outputs) != program.call_spec.out_spec.num_leaves:
        raise InputError("This program changes its own buffers or inputs. Export model.eval().")

    call = program.module_call_graph[0].signature
    structure: Any = _nested(program.call_spec.in_spec, iter(given))
    args, kwargs = structure
    names = (call and call.forward_arg_names) or [f"input_{index}" for index in range(len(args))]
    recipe.arguments = dict(zip(names, args, strict=False)) | kwargs.fields
    recipe.positional = len(args)
    recipe.output = _nested(program.call_spec.out_spec, iter(outputs))
    reader.draft.output_spec = program.call_spec.out_spec
    reader.draft.stop_writing_in_place()
    return reader.draft


class _Reader:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.dtype = like_parameters(draft.tensors).dtype
        self.names: set[str] = set()
        self.batch: str | None = None

    def input(self, example: Tensor) -> Input:
        sizes: list[Any] = list(example.shape)
        free = [d for d, size in enumerate(sizes) if not str(size).isdigit()]
        self.batch = self.batch or (str(sizes[0]) if 0 in free else None)
        shape = [
            2 if str(size) == self.batch else int(size.node.hint if d in free else size)
            for d, size in enumerate(sizes)
        ]
        dtype = Own("dtype") if example.dtype == self.dtype else torch_name(example.dtype)
        return Input(dtype, shape, free)

    def add(self, step: Step, example: Any) -> Ref:
        step.name = unused(step.name, self.names)
        self.names.add(step.name)
        if isinstance(example, Tensor) and example.is_floating_point():
            step.rank = example.ndim
        self.draft.recipe.steps.append(step)
        return Ref(step.name)

    def value(self, value: Any, known: dict[fx.Node, Value]) -> Value:
        if isinstance(value, fx.Node):
            return known[value]
        if isinstance(value, list | tuple):
            return [self.value(item, known) for item in value]
        if isinstance(value, torch.device):
            return Own("device")
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return Own("dtype") if value == self.dtype else torch_name(value)
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputError(f"A graph cannot hold a {type(value).__name__}. Turn graph mode off.")

    def read(self, module: fx.GraphModule, inputs: list[Value], *, autocast: bool) -> list[Value]:
        known = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "call_function":
                known[node] = self._call(module, node, known, autocast)
        return [self.value(result, known) for result in module.graph.output_node().args[0]]  # type: ignore[union-attr]

    def _call(
        self, module: fx.GraphModule, node: Any, known: dict[fx.Node, Value], autocast: bool
    ) -> Value:
        function, example = node.target, node.meta.get("val")
        if isinstance(function, torch._ops.HigherOrderOperator):
            return self._inline(module, node, known, autocast)
        args, kwargs = list(node.args), dict(node.kwargs)
        if isinstance(function, torch._ops.OpOverload):
            target = f"torch.ops.{function}"
            for parameter in function._schema.arguments[len(args) :]:
                if not parameter.kwarg_only:
                    args.append(kwargs.pop(parameter.name, parameter.default_value))
        else:
            target = f"{function.__module__}.{function.__name__}"
        step = Step(node.name, "call", target, [self.value(item, known) for item in args])
        step.kwargs = {key: self.value(item, known) for key, item in kwargs.items()}
        step.autocast = autocast
        if step.op == "getitem" and isinstance(step.args[0], list):
            return step.args[0][int(args[1])]
        if step.target in (f"{_ATEN}view.default", f"{_ATEN}_unsafe_view.default"):
            # A quantizer's output need not have the strides that the view was traced on.
            step.target = f"{_ATEN}reshape.default"
        if step.op == "_native_batch_norm_legit_no_training":
            step.target = f"{_ATEN}batch_norm.default"
            step.args = [*step.args[:5], False, *step.args[5:], True]
            return [self.add(step, node.args[0].meta.get("val")), None, None]
        result = self.add(step, example)
        if stack := node.meta.get("nn_module_stack"):
            self.draft.scopes[step.name] = list(stack.values())[-1][0]
        return result

    def _inline(
        self, module: fx.GraphModule, node: Any, known: dict[fx.Node, Value], autocast: bool
    ) -> Value:
        """The body of a `with torch.no_grad()` or `with torch.autocast(...)` block."""
        name = node.target.name()
        if name not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            raise InputError(f"A graph cannot hold torch's {name}. Turn graph mode off.")
        about_gradients = name == "wrap_with_set_grad_enabled"
        body, *operands = node.args[1 if about_gradients else 4 :]
        results = self.read(
            getattr(module, body.target),
            [self.value(operand, known) for operand in operands],
            autocast=autocast if about_gradients else node.args[2],
        )
        if not about_gradients or node.args[0]:
            return results
        steps = self.draft.by_name()
        for index, result in enumerate(results):
            step = steps.get(result.ref) if isinstance(result, Ref) else None
            if step and step.rank is not None:
                detach = Step("detach", "call", f"{_ATEN}detach.default", [result], rank=step.rank)
                results[index] = self.add(detach, None)
        return results


def _tied(stored: dict[str, Any]) -> dict[str, Tensor]:
    """One object for each tensor. A loaded program has ties only as shared memory."""
    first: dict[Any, Tensor] = {}
    tensors = {}
    for path, tensor in stored.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"A graph cannot hold the object {path}. Turn graph mode off.")
        own = tensor if isinstance(tensor, nn.Parameter) else tensor.detach().contiguous()
        tensors[path] = first.setdefault((type(tensor), *view_of(tensor)), own)
    return tensors


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are the same view of the same memory."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _nested(spec: pytree.TreeSpec, values: Iterator[Value]) -> Value:
    """The values in the spec's structure, with lists and dicts for all its containers."""
    if spec.is_leaf():
        return next(values)
    children = [_nested(spec.child(index), values) for index in range(spec.num_children)]
    if issubclass(spec.type, Mapping):
        return Fields(dict(zip(spec.context, children, strict=True)))
    return children
