"""Which implementation an operator runs on a GPU that lacks its kernel."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from kernel_cases import DEVICE, assert_same

from qatforge.kernels import backend, operators
from qatforge.kernels.backend import UnsupportedKernelError, launches, use_backend, uses_triton
from qatforge.kernels.fake_quantize import fake_quantize
from qatforge.kernels.integer_linear import pays
from qatforge.schemes import Format

triton = pytest.importorskip("triton")

PER_TOKEN = Format(granularity="token")
TARGET_ERRORS = [
    triton.OutOfResources(2048, 1024, "threads"),
    RuntimeError("PassManager::run failed"),
]


@pytest.mark.parametrize(
    ("hip_version", "major", "minor", "has_kernels", "has_int8_product"),
    [
        (None, 6, 1, False, False),
        (None, 7, 5, True, False),
        (None, 8, 0, True, True),
        (None, 12, 0, True, True),
        ("7.0", 9, 4, True, True),
    ],
)
def test_uses_triton_follows_the_compute_capability(
    monkeypatch, hip_version, major, minor, has_kernels, has_int8_product
):
    properties = SimpleNamespace(major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip_version)
    x = SimpleNamespace(is_cuda=True, is_cpu=False, device="cuda:0")
    assert (uses_triton(x, "snap"), pays(x, x)) == (has_kernels, has_int8_product)


@pytest.fixture
def break_kernel(monkeypatch):
    """Select Triton as a GPU would, with no forced backend, and make a kernel raise `error`."""

    def raise_on_launch(error):
        def run(*args, **options):
            raise error

        monkeypatch.setattr("qatforge.kernels.fused.quantize.quantize_kernel.run", run)

    gpu_tensor = SimpleNamespace(is_cuda=True, is_cpu=False)
    monkeypatch.setattr(backend, "_disabled_operators", set())
    monkeypatch.setattr(backend, "get_compute_capability", lambda x: 90)
    monkeypatch.setattr(operators, "uses_triton", lambda x, name: uses_triton(gpu_tensor, name))
    return raise_on_launch


@pytest.mark.parametrize("error", TARGET_ERRORS, ids=["launch limit", "compiler pass"])
def test_operator_falls_back_to_torch_with_one_warning(break_kernel, error):
    x = torch.randn(4, 32, device=DEVICE)
    with use_backend("torch"):
        expected = fake_quantize(x, PER_TOKEN)
    break_kernel(error)
    launch_count = launches["quantize_kernel"]
    with pytest.warns(UserWarning, match="quantize_kernel cannot run on this GPU") as warnings:
        results = [fake_quantize(x, PER_TOKEN) for _ in range(2)]
    assert_same(results, [expected, expected])
    assert (len(warnings), launches["quantize_kernel"]) == (1, launch_count)


def test_operator_does_not_fall_back_when_triton_is_forced(break_kernel):
    break_kernel(TARGET_ERRORS[0])
    with use_backend("triton"), pytest.raises(UnsupportedKernelError, match="threads"):
        fake_quantize(torch.ones(4, 32, device=DEVICE), PER_TOKEN)


def test_operator_does_not_fall_back_on_other_errors(break_kernel):
    break_kernel(RuntimeError("illegal memory access"))
    with pytest.raises(RuntimeError, match=r"^illegal memory access"):
        fake_quantize(torch.ones(4, 32, device=DEVICE), PER_TOKEN)


def test_exit_after_gc_freeze_prints_no_leak_report():
    code = "import gc, triton, qatforge.kernels.backend; gc.freeze()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
