"""Replaces the markers of a traced graph by the nodes that onnxruntime runs fastest."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qatforge.kernels.grids import code_bias
from qatforge.kernels.scales import MIN_SCALE
from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.onnx.builder import Builder, Operand
from qatforge.qat.targets.onnx.trace import DOMAIN
from qatforge.qat.targets.onnx.weights import StoredWeight
from qatforge.schemes import Format
from qatforge.schemes.targets import ONNX_BLOCKS, UINT8

POINT = "qatforge.quantizer"
"""Node metadata: the quantizers, one a line, that this node applies to its first input."""
_NEVER_SATURATES = 7  # bits: 2 * 255 * 64 fits int16


@dataclass(frozen=True)
class Rounded:
    """What is known of an activation that a quantizer has rounded."""

    path: str
    codes: ir.Value | None = None
    """uint8. None where MatMulNBits does the rounding."""
    scale: Operand = None
    zero_point: Operand = None
    row_scale: ir.Value | None = None


def lower(model: ir.Model, contents: Contents) -> None:
    lowering = _Lowering(model.graph, contents)
    for marker in list(model.graph):
        if marker.domain == DOMAIN:
            names = {name: attribute.as_string() for name, attribute in marker.attributes.items()}
            value = getattr(lowering, marker.op_type.lower())(*marker.inputs, **names)
        elif marker.op_type == "MaxPool" and lowering.has_fixed_scale(marker):
            value = lowering.pool(marker)
        else:
            continue
        nodes, lowering.build.nodes = lowering.build.nodes, []
        model.graph.insert_before(marker, nodes)
        old = marker.outputs[0]
        if old.is_graph_output():
            value = ir.node("Identity", [value]).outputs[0]
            model.graph.insert_before(marker, value.producer())
            value.name, old.name = old.name, None
        value.type, value.shape = old.type, old.shape
        ir.convenience.replace_all_uses_with(old, value, replace_graph_outputs=True)
        model.graph.remove(marker, safe=True)
    model.opset_imports.pop(DOMAIN, None)
    model.opset_imports["com.microsoft"] = 1
    RemoveUnusedNodesPass()(model)


class _Lowering:
    """A method for each kind of marker."""

    def __init__(self, graph: ir.Graph, contents: Contents) -> None:
        self.build, self.contents = Builder(graph), contents
        self.weights: dict[str, StoredWeight] = {}
        self.rounded: dict[ir.Value, Rounded] = {}
        self.static: dict[object, tuple[ir.Node, Rounded]] = {}

    def stored(self, name: str) -> StoredWeight:
        if name not in self.weights:
            site, weight = self.contents.sites[name], self.contents.weights[name]
            self.weights[name] = StoredWeight(self.build, site, weight)
        return self.weights[name]

    def point(self, x: ir.Value, name: str) -> ir.Value:
        build, activation = self.build, self.contents.activations[name]
        if x in self.rounded and self.rounded[x].path == name:
            return x
        if activation.format.group_size:
            value = build.op("Identity", x)
            self.rounded[value] = Rounded(name)
            build.nodes[-1].metadata_props[POINT] = name
            return value
        if activation.scale is not None:
            rounded = self._static(x, name)
        elif activation.format == UINT8:
            node = build.node("DynamicQuantizeLinear", x, outputs=3)
            node.metadata_props[POINT] = name
            rounded = Rounded(name, *node.outputs)
        else:
            rounded = self._symmetric_dynamic(x, name, activation.format)
        value = build.op("DequantizeLinear", rounded.codes, rounded.scale, rounded.zero_point)
        value = value if rounded.row_scale is None else build.op("Mul", value, rounded.row_scale)
        self.rounded[value] = rounded
        return value

    def _static(self, x: ir.Value, name: str) -> Rounded:
        build, activation = self.build, self.contents.activations[name]
        assert activation.scale is not None
        format, step = activation.format, np.float32(activation.scale.item())
        shift = 0 if activation.zero_point is None else int(activation.zero_point)
        # Query, key and value read one tensor through equal quantizers, so one pass serves them.
        if twin := self.static.get(key := (x, format, step, shift)):
            node, rounded = twin
            node.metadata_props[POINT] += f"\n{name}"
            return replace(rounded, path=name)
        scale = build.store(f"{name}.scale", step)
        # Always uint8: onnxruntime leaves a layer in float if int8 codes have a second reader.
        zero_point = build.store(f"{name}.zero_point", np.uint8(shift + code_bias(format)))
        if format.ties == "away":
            x = build.op("Mul", self._round_away(build.op("Div", x, scale)), scale)
        if format.highest - format.lowest < 255:
            ends = (np.float32(end - shift) * step for end in (format.lowest, format.highest))
            x = build.op("Clip", x, *ends)
        node = build.node("QuantizeLinear", x, scale, zero_point)
        node.metadata_props[POINT] = name
        self.static[key] = node, Rounded(name, node.outputs[0], scale, zero_point)
        return self.static[key][1]

    def _symmetric_dynamic(self, x: ir.Value, name: str, format: Format) -> Rounded:
        build = self.build
        sizes = build.op("Abs", x)
        build.nodes[-1].metadata_props[POINT] = name
        axes = np.array([-1]) if format.granularity == "token" else None
        scale = build.op("Div", build.op("ReduceMax", sizes, axes), np.float32(format.highest))
        scale = build.op("Max", scale, np.float32(MIN_SCALE))
        steps = build.op("Div", x, scale)
        steps = self._round_away(steps) if format.ties == "away" else steps
        grid = np.float32(1), np.uint8(128)
        return Rounded(name, build.op("QuantizeLinear", steps, *grid), *grid, row_scale=scale)

    def _round_away(self, x: ir.Value) -> ir.Value:
        op = self.build.op
        return op("Mul", op("Sign", x), op("Floor", op("Add", op("Abs", x), np.float32(0.5))))

    def has_fixed_scale(self, node: ir.Node) -> bool:
        rounded = self.rounded.get(node.inputs[0])
        if rounded is None or len(node.outputs) > 1:
            return False
        return self.contents.activations[rounded.path].scale is not None

    def pool(self, node: ir.Node) -> ir.Value:
        """Rounding a maximum again changes nothing, and keeps all of its readers on integers."""
        x = node.inputs[0]
        assert x is not None
        return self.point(self.build.op(node.op_type, x, **node.attributes), self.rounded[x].path)

    def weight(self, _anchor: ir.Value, name: str) -> ir.Value:
        weight = self.stored(name)
        return self.build.op("Transpose", weight.values()) if weight.flipped else weight.values()

    def rows(self, ids: ir.Value, name: str) -> ir.Value:
        return self.stored(name).values(ids)

    def linear(self, x: ir.Value, bias: ir.Value | None = None, *, name: str) -> ir.Value:
        build, weight, rounded = self.build, self.stored(name), self.rounded.get(x)
        in_blocks = rounded is not None and rounded.codes is None
        if rounded and not in_blocks and weight.by_output:
            if rounded.row_scale is None:
                return self._integer_product(rounded, weight, bias)
            y = build.op("Mul", self._integer_product(rounded, weight, None), rounded.row_scale)
        # On float inputs, 8-bit MatMulNBits is three to twenty times slower than a float MatMul.
        elif weight.block_size in ONNX_BLOCKS and (in_blocks or weight.width < 8):
            operands = x, weight.blocks(), weight.scale(), None, None, bias
            sizes = dict(zip("NK", weight.shape, strict=True))
            sizes |= {"bits": weight.width, "block_size": weight.block_size}
            level = 4 if in_blocks else 0
            return build.op("com.microsoft::MatMulNBits", *operands, **sizes, accuracy_level=level)
        else:
            y = build.op("MatMul", x, build.op("Transpose", weight.values()))
        return y if bias is None else build.op("Add", y, bias)

    def _integer_product(self, x: Rounded, weight: StoredWeight, bias: ir.Value | None) -> ir.Value:
        """One kernel that also adds the bias, which the QDQ form leaves to a pass of its own."""
        columns = weight.labelled(self.build.op("Transpose", weight.codes()))

        def product(codes: ir.Value, zero_point: Operand) -> ir.Value:
            operands = x.codes, codes, x.scale, weight.scale(), x.zero_point, zero_point, bias
            return self.build.op("com.microsoft::MatMulIntegerToFloat", *operands)

        if weight.format.bits <= _NEVER_SATURATES:
            return product(columns, None)
        return self.build.by_processor(
            lambda: product(columns, None), lambda: product(weight.unsigned(columns), np.uint8(128))
        )

    def filter(self, _anchor: ir.Value, name: str) -> ir.Value:
        weight = self.stored(name)
        if not weight.by_output:
            return weight.values()
        codes, count = weight.codes(), self.contents.weights[name].scale.numel()

        def dequantized(codes: ir.Value, zero_point: Any) -> ir.Value:
            operands = codes, weight.scale(), np.full(count, zero_point)
            return self.build.op("DequantizeLinear", *operands, axis=0)

        if weight.format.bits <= _NEVER_SATURATES:
            return dequantized(codes, np.int8(0))
        return self.build.by_processor(
            lambda: dequantized(codes, np.int8(0)),
            lambda: dequantized(weight.unsigned(codes), np.uint8(128)),
        )

    def bias(self, bias: ir.Value, name: str, point: str, layer: str) -> ir.Value:
        tensors = self.contents.tensors
        if not self.stored(name).by_output:
            return bias
        step = (tensors[f"{point}.scale"] * tensors[f"{name}.scale"].flatten()).cpu()
        # Training has put the bias on this grid, so the quotient is its code.
        values = self.contents.model.get_submodule(layer).get_parameter("bias")
        codes = (values.detach().float().cpu() / step).round().int().numpy()
        stored = self.build.store(f"{layer}.bias.codes", codes)
        return self.build.op("DequantizeLinear", stored, step.numpy(), axis=0)
