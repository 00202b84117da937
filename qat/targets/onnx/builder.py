"""A short way to write ONNX nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

type Operand = ir.Value | np.ndarray[Any, Any] | np.generic | None


class Builder:
    """Collects nodes in order. An array among a node's inputs becomes an initializer."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.nodes: list[ir.Node] = []
        self.count = 0
        self._exact: ir.Value | None = None

    def fresh_name(self, hint: str) -> str:
        self.count += 1
        return f"{hint}_q{self.count}"

    def store(self, name: str, tensor: Any) -> ir.Value:
        """The initializer of this name, which is made on first use."""
        if name not in self.graph.initializers:
            tensor = tensor if isinstance(tensor, ir.LazyTensor) else ir.tensor(np.asarray(tensor))
            kind = ir.TensorType(tensor.dtype)
            value = ir.Value(name=name, shape=tensor.shape, type=kind, const_value=tensor)
            self.graph.register_initializer(value)
        return self.graph.initializers[name]

    def node(self, kind: str, *inputs: Operand, outputs: int = 1, **attributes: Any) -> ir.Node:
        domain, _, op_type = kind.rpartition("::")
        values = [
            x if x is None or isinstance(x, ir.Value) else self.store(self.fresh_name("number"), x)
            for x in inputs
        ]
        name = self.fresh_name(op_type)
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        for output in node.outputs:
            output.name = self.fresh_name("value")
        self.nodes.append(node)
        return node

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(kind, *inputs, **attributes).outputs[0]

    def cast(self, x: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return x if x.dtype == dtype else self.op("Cast", x, to=dtype)

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return x if x.shape == shape else self.op("Reshape", x, np.array(shape, np.int64))

    def by_processor(
        self, exact: Callable[[], ir.Value], saturating: Callable[[], ir.Value]
    ) -> ir.Value:
        """Choose by whether this CPU multiplies uint8 by int8 exactly.

        Without VNNI, x86 adds pairs of products in saturating int16. The test is a constant, so
        onnxruntime works it out as the session starts, and keeps only the branch that it chose.
        """
        if self._exact is None:
            sums = self.op(
                "MatMulInteger", np.full((2, 4), 255, np.uint8), np.full((4, 2), 127, np.int8)
            )
            self._exact = self.op("Equal", self.op("ReduceMin", sums), np.int32(4 * 255 * 127))
        branches = {"then_branch": self._branch(exact), "else_branch": self._branch(saturating)}
        return self.op("If", self._exact, **branches)

    def _branch(self, build: Callable[[], ir.Value]) -> ir.Graph:
        outer, self.nodes = self.nodes, []
        output = build()
        output.dtype = ir.DataType.FLOAT
        nodes, self.nodes = self.nodes, outer
        return ir.Graph([], [output], nodes=nodes, name=self.fresh_name("branch"))
