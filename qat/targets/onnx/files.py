"""`model.onnx`, with its tensors in `model.onnx.data` where protobuf could not hold them."""

import weakref
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qatforge.errors import InputError
from qatforge.kernels.grids import code_bias
from qatforge.qat.planning import Plan
from qatforge.qat.targets.contents import Contents, activation_methods
from qatforge.qat.targets.onnx.lowering import lower
from qatforge.qat.targets.onnx.trace import trace
from qatforge.qat.targets.onnx.weights import read_weight

FILE = "model.onnx"
LARGEST_INLINE = 2**31 - 2**26  # protobuf's limit, less room for the nodes

_float_graphs: weakref.WeakKeyDictionary[nn.Module, ir.Model] = weakref.WeakKeyDictionary()


def check(model: nn.Module, plan: Plan, contents: Contents) -> None:
    if contents.example is None:
        raise InputError("ONNX follows the data through the model. Give export example_inputs=.")
    if not hasattr(model, "quantization_plan"):
        # Verification times this graph, so that tracing it before training costs nothing.
        _float_graphs[contents.model] = trace(model, contents.example)


def write(contents: Contents, out: Path) -> set[str]:
    assert contents.example is not None
    model = trace(contents.model, contents.example)
    lower(model, contents)
    save(model, out / FILE)
    stored = {name.replace(".packed", ".codes") for name in model.graph.initializers}
    # The exporter may fold a float tensor into another under the same name.
    return stored & (contents.tensors.keys() - contents.floats.keys())


def write_float(model: nn.Module, contents: Contents, path: Path) -> None:
    assert contents.example is not None
    if model not in _float_graphs:
        _float_graphs[model] = trace(model, contents.example)
    # External data is written straight from the tensors, where protobuf would copy them twice.
    save(_float_graphs[model], path, has_external_data=True)


def save(model: ir.Model, path: Path, *, has_external_data: bool = False) -> None:
    # The exporter notes each node's Python stack, with this machine's paths in it.
    for node in model.graph.all_nodes():
        for key in [key for key in node.metadata_props if not key.startswith("qatforge")]:
            del node.metadata_props[key]
    model.graph.metadata_props.clear()
    tensors = (value.const_value for value in model.graph.initializers.values())
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    has_external_data |= size > LARGEST_INLINE
    ir.save(model, path, external_data=f"{path.name}.data" if has_external_data else None)


def paths(folder: Path) -> list[Path]:
    return [path for path in (folder / FILE, folder / f"{FILE}.data") if path.exists()]


def read(folder: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    initializers = ir.load(folder / FILE).graph.initializers
    stored = {name: value.const_value for name, value in initializers.items()}
    for site in plan.sites:
        if site.weight and not site.tied_to:
            yield from read_weight(stored, site)
    for path, method in activation_methods(plan).items():
        if f"{path}.scale" in stored:
            yield f"{path}.scale", torch.tensor(stored[f"{path}.scale"].numpy())
            zero_point = int(stored[f"{path}.zero_point"].numpy()) - code_bias(method.format)
            if method.format.zero_point or zero_point:
                yield f"{path}.zero_point", torch.tensor(zero_point)
