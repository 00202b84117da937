"""onnxruntime's quantizer at its most faithful on DistilBERT: dynamic, with a scale per channel.

python classifier_peer.py MODEL OUT
"""

import sys
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModelForSequenceClassification, AutoTokenizer

if __name__ == "__main__":
    name, out = sys.argv[1], Path(sys.argv[2])
    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenize = AutoTokenizer.from_pretrained(name, return_token_type_ids=False)
    example = tokenize(["Short.", "A little longer."], padding=True, return_tensors="pt")
    example = {key: example[key] for key in ("input_ids", "attention_mask")}
    free = dict.fromkeys(example, dict.fromkeys((0, 1), torch.export.Dim.AUTO))
    plain = torch.onnx.export(model, kwargs=example, dynamic_shapes=free).model_proto
    del plain.graph.value_info[:]  # the quantizer transposes Gemm's weights, and trips over these
    out.mkdir()
    onnx.save(plain, out / "float.onnx")
    quantize_dynamic(out / "float.onnx", out / "model.onnx", per_channel=True)
