"""The lines that load an exported model, from inside its folder."""

from dataclasses import dataclass

from qatforge.report import Report

_AUTO_CLASSES = {
    "causal-lm": "AutoModelForCausalLM",
    "text-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
}


@dataclass(frozen=True)
class Snippet:
    language: str
    code: str


def loading_lines(report: Report) -> Snippet:
    match report.target:
        case "onnx":
            return Snippet(
                "python",
                'import onnxruntime\n\nsession = onnxruntime.InferenceSession("model.onnx")',
            )
        case "compressed-tensors":
            auto = _AUTO_CLASSES.get(report.task, "AutoModel")
            return Snippet(
                "python", f'from transformers import {auto}\n\nmodel = {auto}.from_pretrained(".")'
            )
        case "gguf":
            return Snippet("sh", "llama-server -m model.gguf")
        case _:
            return Snippet("python", 'from qatforge import qat\n\nmodel = qat.load(".")')
