"""Two real DDP processes, each of which runs this file."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qatforge import qat
from qatforge.qat.quantizer import HIGH

MAXIMA = [1.0, 2.0, 1.0], [100.0, 50.0, 1.0]


def range_after(batches, wrap=lambda model: model):
    model = qat.prepare(nn.Linear(4, 4), "w8a8", activation_method="moving_average_abs_max")
    wrapped = wrap(model)
    for x in batches:
        wrapped(x).square().mean().backward()
    return model.input_quantizer.state


def batches_of(rank):
    return [torch.full((2, 4), largest) for largest in MAXIMA[rank]]


def output_after_calibrating(rank):
    """Rank 0 alone meets an outlying channel, and so it alone rescales its weight."""
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 8), torch.randn(256, 64)
    layer.weight.data[:, 0] /= 60
    calibration = x * torch.tensor([1.0 if rank else 60.0] + [1.0] * 63)
    model = qat.prepare(layer, "w8a8", target="onnx", calibration=calibration)
    output = DistributedDataParallel(model)(x).detach()
    return output, model.equaliser.gain


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, "-P", __file__, str(rank), folder] for rank in range(2))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_e5_ranks_hold_the_range_of_the_joined_batch(ranks):
    alone = range_after(map(torch.cat, zip(batches_of(0), batches_of(1), strict=True)))
    assert 50 < alone[HIGH] < 100
    assert all(torch.equal(state, alone) for state, _ in ranks)


def test_ranks_that_calibrated_on_other_data_compute_alike(ranks):
    (output, gain), (other, _) = (result for _, result in ranks)
    assert gain[0] < 1 and torch.equal(output, other)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    state = range_after(batches_of(rank), DistributedDataParallel)
    torch.save((state, output_after_calibrating(rank)), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
