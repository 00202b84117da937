"""Counts the operator calls and kernel launches that GPTQ takes for one layer on the Triton path.

    python -m benchmarks.solver [--rows 4096] [--columns 4096] [--group-size 128]

The count includes views, and the factoring of both Hessians. It is the same for any multiple of 16
rows, so without a GPU use TRITON_INTERPRET=1 and --rows 16. The interpreter adds calls of its own.
"""

import argparse

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qatforge.kernels.backend import launches, use_backend
from qatforge.qat.ptq import gptq
from qatforge.schemes import Format


class CallCounter(TorchDispatchMode):
    call_count = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.call_count += 1
        return function(*args, **kwargs or {})


def count_solver_calls(row_count, column_count, group_size):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    format = Format(4, span="full", granularity="group", group_size=group_size, signed_scale=True)
    weight = torch.randn(1, row_count, column_count, device=device)
    inputs, outputs = (torch.eye(n, device=device)[None] + 0.1 for n in (column_count, row_count))
    launch_count = launches.total()
    with use_backend("triton"), CallCounter() as counter:
        input_factor = gptq.factor_input_hessian(inputs, group_size)
        output_factor = gptq.factor_output_hessian(outputs, weight)
        gptq.quantize_weight_gptq(weight, format, input_factor, output_factor)
    return {"calls": counter.call_count, "launches": launches.total() - launch_count}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--rows", 4096), ("--columns", 4096), ("--group-size", 128)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    print(count_solver_calls(options.rows, options.columns, options.group_size))
