import os

import pytest

from qatforge.service.worker.devices import find_gpus

HAS_GPU = bool(find_gpus())

# Triton reads this when it is imported, which any test module may do by way of torch.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Where there is a GPU, the Triton side of `backend` runs on it, so `-m gpu` selects it."""
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        on_kernels = (
            item.path.parent.name == "kernels" or (parameters or {}).get("backend") == "triton"
        )
        if HAS_GPU and on_kernels and not item.get_closest_marker("slow"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def need():
    """Skips a test for want of a program or a server, except in CI, where it fails."""

    def skip_unless(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("QATFORGE_REQUIRE_ALL") else pytest.skip)(reason)

    return skip_unless


@pytest.fixture
def force_int8_product(monkeypatch):
    """Select the integer forward on any CPU, even where the simulated one is faster."""
    monkeypatch.setattr("qatforge.kernels.integer_linear.CPU_HAS_VNNI", True)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Runs a test on each implementation, and gives the device to put its tensors on."""
    import torch

    from qatforge.kernels.backend import use_backend

    on_gpu = request.param == "triton" and torch.cuda.is_available()
    if request.param == "triton":
        pytest.importorskip("triton")
    with use_backend(request.param):
        yield torch.device("cuda" if on_gpu else "cpu")
