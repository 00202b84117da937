"""The exported folder in plain transformers, which computes with the values of the codes."""

import io
from contextlib import redirect_stderr
from typing import Any

import compressed_tensors
import torch
import transformers
from compressed_tensors.offload import remove_dispatch
from torch import nn

from qatforge.qat.targets.native.runtime import InTorch


class Opened(InTorch):
    name = (
        f"transformers {transformers.__version__} "
        f"with compressed-tensors {compressed_tensors.__version__}"
    )

    def open(self) -> None:
        model_class: Any = type(self.contents.model)
        # In fp32, as the float model is scored: bf16 arithmetic would hide a small fault.
        with redirect_stderr(io.StringIO()):  # five progress bars
            model = model_class.from_pretrained(
                self.folder,
                dtype=torch.float32,
                device_map=self.device,
                use_kernels=False,  # as in the float model
                local_files_only=True,
            )
            model.hf_quantizer.compressor.decompress_model(model)  # as its first call would
        remove_dispatch(model, onload_tensors=True)
        self.model = nn.Module.to(model, self.device, torch.float32)  # FP4 unpacks to bf16
        self.notes.append(
            "transformers unpacks the codes and computes in float, so its latency is not vLLM's."
        )
