"""The engines on a GPU, with the one rank that one GPU allows."""

import pytest
import torch
import torch.distributed as dist
from rank_programs import job

pytestmark = pytest.mark.gpu
SETTINGS = {"device": "cuda", "scheme": "w4a16", "target": "torch", "steps": 10, "lr": 1e-3}
SETTINGS |= {"weight_method": "channel_wise_abs_max", "precision": "fp32"}


def test_each_engine_trains_over_nccl_as_a_plain_job_does(text, tmp_path, monkeypatch):
    alone, _ = job(text, tmp_path / "alone", SETTINGS)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for engine in ("ddp", "fsdp", "tensor"):
            settings = SETTINGS | {"parallel": engine, "micro_batch_size": 4, "recompute": True}
            with monkeypatch.context() as patch:
                patch.setattr("qatforge.qat.job.work.CHECKPOINT_SECONDS", 0)
                report, _ = job(text, tmp_path / engine, settings)
            losses = [[point.loss for point in each.curve[1:]] for each in (report, alone)]
            assert losses[0] == pytest.approx(losses[1], rel=0.02), engine
            assert report.verification.passed and report.backend == "triton"
    finally:
        dist.destroy_process_group()
        torch.cuda.empty_cache()
