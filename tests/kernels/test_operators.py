import math

import pytest
import torch
from kernel_cases import DEVICE
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from qatforge.errors import InputError
from qatforge.kernels import operators
from qatforge.kernels.backend import launches, use_backend, uses_triton
from qatforge.kernels.codes import dequantize, quantize
from qatforge.kernels.distillation import distillation_loss
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.gptq import quantize_tiles
from qatforge.kernels.integer_linear import Operand, integer_linear
from qatforge.kernels.pack import quantize_and_pack
from qatforge.kernels.ranges import update_ranges
from qatforge.kernels.search import search_scale
from qatforge.schemes import Format

pytestmark = pytest.mark.usefixtures("force_int8_product")

UINT8 = Format(span="unsigned", zero_point=True)
GROUPS = Format(4, span="full", granularity="group", group_size=8, scale_type="bf16")


def use_every_operator(x, weight, bias, scale, state, seen):
    static = Operand(UINT8, state[0, 0], state[0, 1], seen=seen[0])
    y = fake_quantize(x, UINT8, static.scale, static.zero_point)
    y = integer_linear(y, weight, bias, static, Operand(Format(granularity="channel", axis=0)))
    head = fake_quantize(weight, GROUPS, scale)
    update_ranges(state, seen, UINT8, "moving_average", 0.9)
    frozen = dequantize(quantize(weight, GROUPS, *search_scale(weight, GROUPS, candidates=2)))
    return distillation_loss(y, head, x, frozen), quantize_and_pack(weight, GROUPS).codes


def solve_gptq_tile():
    target, feedback = torch.randn(1, 8, 4, device=DEVICE), torch.rand(1, 8, 8, device=DEVICE)
    cost, clip_ratios = target.new_ones(1, 8), target.new_tensor([1.0, 0.9])
    outputs = target.new_zeros(1, 4), None, torch.zeros_like(target)
    quantize_tiles(target, GROUPS, feedback, cost, None, clip_ratios, None, *outputs)


def arguments():
    torch.manual_seed(0)
    leaves = torch.randn(6, 16), torch.randn(16, 16), torch.randn(16), torch.rand(16, 2) + 0.1
    state, seen = torch.tensor([[0.01, 120, -1.2, 1.35, 1]]), torch.full((1, 2), -math.inf)
    return *(t.to(DEVICE).requires_grad_() for t in leaves), state.to(DEVICE), seen.to(DEVICE)


def test_opcheck_passes_for_every_operator(monkeypatch):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "qatforge":
                # An output is still uninitialised, and may hold a NaN that no copy would equal.
                calls[op] = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
                op(*calls[op])
            return op(*args, **(kwargs or {}))

    with monkeypatch.context() as patch, Record():
        patch.setattr(operators, "is_traced", lambda x: True)
        use_every_operator(*arguments())[0].backward()
        solve_gptq_tile()
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("qatforge::")}
    assert {op.name() for op in calls} >= {n for n in registered if fills_its_arguments(n)}
    for op, args in calls.items():
        torch.library.opcheck(op, args)


def fills_its_arguments(name):
    """Exporters register operators of their own, which return their results."""
    return not getattr(torch.ops.qatforge, name.split("::")[1]).default._schema.returns


def test_one_graph_gives_the_eager_results():
    results = []
    for run in (
        use_every_operator,
        torch.compile(use_every_operator, fullgraph=True, backend="aot_eager"),
    ):
        *leaves, state, seen = arguments()
        loss, packed = run(*leaves, state, seen)
        results.append((loss, packed, state, seen, *torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_export_keeps_the_operator():
    class Snap(torch.nn.Module):
        def forward(self, x):
            return fake_quantize(x, GROUPS)

    x, rows = torch.randn(3, 16, device=DEVICE), {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Snap(), (x,), dynamic_shapes=rows)
    assert "qatforge.snap" in program.graph_module.code
    longer = torch.randn(5, 16, device=DEVICE)
    assert torch.equal(program.module()(longer), Snap()(longer))


def test_a_gpu_takes_the_kernels_with_no_setting():
    before = launches.total()
    fake_quantize(torch.ones(4, device=DEVICE), Format(granularity="token"))
    assert launches.total() - before == (DEVICE == "cuda")


def test_a_backend_that_cannot_run_says_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, cure in (("triton", "TRITON_INTERPRET=1"), ("cuda", "torch or triton")):
        with use_backend(name), pytest.raises(InputError, match=cure):
            uses_triton(torch.ones(1))
