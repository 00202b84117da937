"""The `onnx` target: one graph for onnxruntime."""
