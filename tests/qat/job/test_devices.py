"""Whole jobs on two real ranks, against one process with the same batches."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import rank_programs
import tiny
import torch
import transformers
from processes import on_ranks
from rank_programs import job
from safetensors.torch import load_file

from qatforge import qat
from qatforge.errors import InputError, Interrupted
from qatforge.qat.distributed.engines import tensor_plan
from qatforge.qat.job import Inputs, run_job
from qatforge.report import Report
from qatforge.spec import JobSpec

ENGINES = ["ddp", "fsdp", "tensor"]
# An odd batch, so that the ranks' shares differ. From plain rounding, so that training gains.
CODES = {"scheme": "w2a16", "target": "torch", "weight_method": "channel_wise_abs_max"}
CODES |= {"group_size": 32, "steps": 20, "lr": 1e-3, "batch_size": 7, "precision": "fp32"}
LOSS, KL, DIFFERING = 1e-3, 1e-2, 1e-3
"""The tolerances: of each step's loss, of the final KL, and the share of codes that differ."""


def codes(folder):
    tensors = load_file(folder / "out/model.safetensors")
    return torch.cat([tensor.flatten() for name, tensor in tensors.items() if "codes" in name])


def assert_alike(report, alone, tolerance=1):
    assert isinstance(report, Report), report
    assert report.verification.passed and report.verification.mismatched_codes == 0
    losses = [[point.loss for point in each.curve[1:]] for each in (report, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=LOSS * tolerance)
    assert report.best_step == alone.best_step
    assert report.kl.exported == pytest.approx(alone.kl.exported, rel=KL * tolerance)


def test_each_engine_matches_one_process_and_checkpoints_move_between_them(text, tmp_path):
    settings = CODES | {"max_length": 32}
    alone, _ = job(text, tmp_path / "alone", settings)
    assert alone.best_step and alone.kl.exported < 0.9 * alone.kl.initial
    stop = ("train", 12, signal.SIGTERM)  # the first rank alone gets it
    assert isinstance(job(text, tmp_path / "from-one", settings, stop)[0], Interrupted)
    orders = [(text, tmp_path / name, settings | {"parallel": name}) for name in ENGINES]
    orders.append((text, tmp_path / "from-one", settings | {"parallel": "tensor"}))
    orders.append((text, tmp_path / "stopped", settings | {"parallel": "fsdp"}, stop))
    fixed_codes = {"scheme": "w3a16", "target": "torch", "max_length": 16, "batch_size": 32}
    fixed_codes |= {"steps": 2, "precision": "fp32"}
    orders.append((text, tmp_path / "fixed-codes", fixed_codes | {"parallel": "fsdp"}))
    first, second = on_ranks(2, rank_programs.jobs, *orders)
    alone_kl = job(text, tmp_path / "fixed-codes-alone", fixed_codes)[0].kl
    assert first[5][0].kl.initial == alone_kl.initial > 0
    assert torch.equal(codes(tmp_path / "fixed-codes"), codes(tmp_path / "fixed-codes-alone"))

    for index, (_, folder, _) in enumerate(orders[:4]):
        (report, events), (other, silence) = first[index], second[index]
        assert_alike(report, alone)
        assert (codes(folder) != codes(tmp_path / "alone")).float().mean() <= DIFFERING
        assert other == report and events and not silence
    assert sum(event.loss is not None for event in first[3][1]) == 8
    assert all(isinstance(results[4][0], Interrupted) for results in (first, second))

    shutil.copytree(tmp_path / "stopped", tmp_path / "to-one")
    assert_alike(job(text, tmp_path / "to-one", settings)[0], alone)
    (_, events), _ = on_ranks(2, job, *orders[4][:3])
    assert sum(event.loss is not None for event in events) == 8
    files = (tmp_path / name / "out/model.safetensors" for name in ("stopped", "fsdp"))
    assert len({file.read_bytes() for file in files}) == 1


@pytest.mark.parametrize("chosen", [slice(2), pytest.param(slice(2, None), marks=pytest.mark.slow)])
def test_the_engines_take_other_models_and_settings(reviews, text, tmp_path, chosen):
    program = Inputs(tiny.program(tmp_path / "net.pt2"), tiny.arrays(tmp_path / "data.npz"))
    short = CODES | {"steps": 4}
    scales = {"scheme": "w3a16", "target": "torch", "steps": 4, "precision": "fp32"}  # the default
    static = {"steps": 3, "activation_method": "moving_average_abs_max", "scheme": "w8a8"}
    cases = [
        (reviews, "fsdp", scales, {}),
        (text, "tensor", scales | {"max_length": 16}, {}),
        (reviews, "ddp", scales, {}),
        (reviews, "ddp", short | {"optimizer": "sgd", "lr": 0.05}, {"micro_batch_size": 1}),
        (reviews, "fsdp", short | {"optimizer": "lamb", "lora_rank": 4}, {"recompute": True}),
        (reviews, "tensor", short | {"optimizer": "lars", "lr": 0.01}, {"recompute": True}),
        (reviews, "fsdp", static, {"micro_batch_size": 3}),
        (program, "fsdp", {"steps": 3, "scheme": "w4a8", "precision": "fp32"}, {}),
    ][chosen]
    orders = [
        (inputs, tmp_path / str(index), settings | more | {"parallel": parallel})
        for index, (inputs, parallel, settings, more) in enumerate(cases)
    ]
    refused = [(program, tmp_path / "refused", {"parallel": "tensor"})]
    refused.append((program, tmp_path / "refused", {"devices": 3}))
    first, second = on_ranks(2, rank_programs.jobs, *orders, *refused)
    for index, (inputs, _, settings, _) in enumerate(cases):
        # With rounded activations, the last bit of a sum can change a code.
        tolerance = 1 if settings["scheme"].endswith("a16") else 50
        assert_alike(
            first[index][0], job(inputs, tmp_path / f"{index}-alone", settings)[0], tolerance
        )
    for results in (first, second):
        assert "Choose --parallel ddp or fsdp" in str(results[-2][0])
        assert "torchrun has started 2 processes" in str(results[-1][0])


def test_attention_with_a_norm_that_its_plan_does_not_name_is_not_paired():
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 8}
    for has_norms, style in ((False, qat.RowParallel), (True, qat.ColumnParallel)):
        config = transformers.PhiConfig(**shape, num_hidden_layers=1, qk_layernorm=has_norms)
        plan = tensor_plan(transformers.PhiModel(config), 2)
        assert type(plan["layers.0.self_attn.dense"]) is style


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": "fsdp"}, "Give --devices too"),
        ({"devices": 4000}, "asks for 4000 devices, and this machine has"),
    ],
)
def test_devices_that_cannot_be_had_are_refused_at_once(reviews, tmp_path, settings, message):
    error, events = job(reviews, tmp_path, settings)
    assert isinstance(error, InputError) and message in str(error) and not events


def command(inputs, out, *options):
    settings = [f"--{name.replace('_', '-')}={value}" for name, value in CODES.items()]
    paths = [inputs.model, "--data", inputs.data, "--out", out]
    return ["-m", "qatforge", "run", *map(str, paths), "--device=cpu", *settings, *options]


@pytest.mark.slow
def test_the_command_starts_ranks_that_stop_and_die_with_it(reviews, tmp_path):
    arguments = [sys.executable, *command(reviews, tmp_path / "out", "--devices=2", "--steps=100")]
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 1)):
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("Training:"))
            time.sleep(1)  # into the steps
            ranks = psutil.Process(process.pid).children()
            process.send_signal(number)
        assert process.returncode == status and len(ranks) == 2
        _, left = psutil.wait_procs(ranks, 10)
        assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in left)
    assert torch.load(tmp_path / "out/.qatforge/work/record.pt")["done"]["training"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "2 devices with ddp" in done.stdout and "Verified" in done.stdout


@pytest.mark.slow
def test_ranks_that_run_out_of_memory_are_started_again(text, tmp_path):
    events = []

    def emit(event):
        events.append(event)
        if event.saved and event.stage == "initialise":  # the ranks wait until this returns
            last = [p for p in psutil.Process().children() if "launch" in str(p.cmdline())][-1]
            last.rlimit(psutil.RLIMIT_AS, (last.memory_info().vms + 3 * 10**8, -1))

    spec = JobSpec(**CODES | {"steps": 1, "batch_size": 2048, "devices": 2, "device": "cpu"})
    assert run_job(spec, text, tmp_path / "out", tmp_path / "work", emit).steps == 1
    assert any("uses a micro-batch of 512" in (event.message or "") for event in events)


@pytest.mark.slow
def test_two_machines_run_the_same_command_under_torchrun(reviews, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={torch.distributed.elastic.utils.distributed.get_free_port()}")
    arguments = command(reviews, tmp_path / "out", "--parallel=fsdp")
    for said in ("2 devices with fsdp", "already holds this job's result"):
        nodes = [
            subprocess.Popen([*torchrun, f"--node-rank={node}", *arguments], stdout=subprocess.PIPE)
            for node in range(2)
        ]
        first, second = (node.communicate()[0].decode() for node in nodes)
        assert [node.returncode for node in nodes] == [0, 0]
        assert said in first and not second
    report = Report.model_validate_json((tmp_path / "out/report.json").read_bytes())
    assert_alike(report, job(reviews, tmp_path / "alone", CODES)[0])
