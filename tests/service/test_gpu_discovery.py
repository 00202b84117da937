"""AMD GPUs, on a mock of the kernel driver's topology."""

import os
from types import SimpleNamespace

import pytest

from qatforge.service.worker import devices
from qatforge.service.worker.launcher import job_environment


@pytest.fixture
def torch_library(tmp_path, monkeypatch):
    """Mock a CPU node, three accessible GPUs, an inaccessible one, and a ROCm build of torch."""
    for index, (simd_count, minor) in enumerate([(0, 0), *((1216, 128 + n) for n in range(4))]):
        node = tmp_path / "nodes" / str(index)
        node.mkdir(parents=True)
        (node / "properties").write_text(f"simd_count {simd_count}\ndrm_render_minor {minor}\n")
    for minor in (0, 128, 129, 131):
        (tmp_path / f"renderD{minor}").touch()
    library = tmp_path / "torch/lib/libtorch_hip.so"
    library.parent.mkdir(parents=True)
    library.touch()
    spec = SimpleNamespace(origin=str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr(devices, "find_spec", lambda name: spec)
    monkeypatch.setattr(devices, "KFD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(devices, "RENDER_DEVICES", tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    return library


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ["0", "1", "2"]),
        ({"CUDA_VISIBLE_DEVICES": "2"}, ["2"]),
        ({"HIP_VISIBLE_DEVICES": "1, 2", "CUDA_VISIBLE_DEVICES": "0"}, ["1", "2"]),
        ({"ROCR_VISIBLE_DEVICES": "1,2"}, ["0", "1"]),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
    ],
)
def test_find_gpus_lists_visible_amd_gpus(torch_library, environment, expected):
    os.environ.update(environment)
    assert devices.find_gpus() == expected


def test_find_gpus_ignores_amd_gpus_without_rocm_torch(torch_library):
    torch_library.unlink()
    assert devices.find_gpus() == []


def test_job_environment_passes_rocm_variables(tmp_path):
    expected = {"HSA_XNACK": "1", "ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "-1"}
    environment = job_environment(expected | {"ROCM_TOKEN": "secret"}, tmp_path)
    assert environment.items() >= expected.items() and "ROCM_TOKEN" not in environment


def test_job_environment_lets_the_assigned_gpu_override_hip_visible_devices(tmp_path):
    runner = {devices.POOL: "[]", "HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "1"}
    environment = job_environment(runner, tmp_path)
    assert environment["CUDA_VISIBLE_DEVICES"] == "1" and "HIP_VISIBLE_DEVICES" not in environment
