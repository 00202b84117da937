"""The exported graph in onnxruntime, on the CPU and with the default options."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from qatforge.qat.targets.contents import Contents
from qatforge.qat.targets.onnx.files import FILE, write_float
from qatforge.qat.targets.onnx.lowering import POINT
from qatforge.qat.targets.registry import Inputs, Runtime, Seen, race

_INTEGER_KERNELS = {"QLinearConv", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"}


def open_session(model: Path | bytes, optimized: Path | None = None, **entries: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
        entries["optimized_model_external_initializers_file_name"] = f"{optimized.name}.data"
    # Idle threads that spin would take the cores from the model that it is compared with.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run(session: Any, inputs: Inputs, outputs: list[str] | None = None) -> list[Tensor]:
    feed = {each.name: inputs[each.name].cpu().numpy() for each in session.get_inputs()}
    return [torch.from_numpy(array) for array in session.run(outputs, feed)]


def float_layers(optimized: Path, contents: Contents, stored: set[str]) -> list[str]:
    """The layers with quantized weights and inputs that the optimized graph runs in float."""
    nodes = onnx.load(optimized, load_external_data=False).graph.node
    operands = " ".join(
        f"[{name.removesuffix('.codes').removesuffix('.packed')}]"
        for node in nodes
        if node.op_type in _INTEGER_KERNELS
        for name in node.input
    )
    return [
        site.module or site.name
        for site in contents.plan.sites
        if ((site.input and not site.input.observe_only) or site.input_from)
        and f"{site.tied_to or site.name}.scale" in stored
        and f"[{site.tied_to or site.name}]" not in operands
    ]


class Opened(Runtime):
    name = f"onnxruntime {onnxruntime.__version__}"

    def open(self) -> None:
        optimized = self.scratch / "optimized.onnx"
        self.session = open_session(self.folder / FILE, optimized)
        self.first = [self.session.get_outputs()[0].name]
        graph = onnx.load(self.folder / FILE, load_external_data=False).graph
        if names := float_layers(
            optimized, self.contents, {each.name for each in graph.initializer}
        ):
            self.notes.append(f"onnxruntime runs these layers in float: {', '.join(names)}.")

    def predict(self, inputs: Inputs) -> Tensor:
        return run(self.session, inputs, self.first)[0]

    def observe(self, inputs: Inputs) -> tuple[Tensor, Seen]:
        model = onnx.load(self.folder / FILE, load_external_data=False)
        paths = _expose_activations(model.graph)
        if not paths:
            return super().observe(inputs)
        session = open_session(
            model.SerializeToString(), model_external_initializers_file_folder_path=str(self.folder)
        )
        output, *values = run(session, inputs, [*self.first, *paths])
        seen = defaultdict(list)
        for names, value in zip(paths.values(), values, strict=True):
            for path in names.splitlines():
                seen[path].append(value)
        return output, seen

    def latencies(self, inputs: Inputs, float_model: nn.Module) -> tuple[float, float]:
        write_float(float_model, self.contents, self.scratch / "float.onnx")
        session = open_session(self.scratch / "float.onnx")
        return race(lambda: run(session, inputs), lambda: run(self.session, inputs))


def _expose_activations(graph: onnx.GraphProto) -> dict[str, str]:
    """Add an output for each quantizer, and return their paths by output name."""
    paths: dict[str, str] = {}
    for node in list(graph.node):
        for path in (entry.value for entry in node.metadata_props if entry.key == POINT):
            name = f"seen_{len(paths)}"
            paths[name] = path
            # A static quantizer's float input is fused away, so its rounded value stands in.
            if node.op_type == "QuantizeLinear":
                operands = [node.output[0], *node.input[1:]]
                graph.node.append(onnx.helper.make_node("DequantizeLinear", operands, [name]))
            else:
                graph.node.append(onnx.helper.make_node("Identity", node.input[:1], [name]))
            graph.output.append(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            )
    return paths
