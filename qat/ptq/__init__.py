"""Post-training quantization (PTQ): activation ranges, and GPTQ on the weights."""

from qatforge.qat.ptq.pipeline import calibrate_ranges, run_ptq
from qatforge.qat.ptq.scale_search import search_weight_scales

__all__ = ["calibrate_ranges", "run_ptq", "search_weight_scales"]
