"""What the tests' own processes run: users' training loops, and jobs."""

import os
import resource
import signal
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from qatforge import qat
from qatforge.errors import QatforgeError
from qatforge.qat.job import run_job, work
from qatforge.qat.training.step import Step
from qatforge.spec import JobSpec

TRACKED = {"activation_method": "moving_average_abs_max"}
LOOPS = {
    "dynamic": ("w8a8", {}),
    "zero points": ("w4a4", {"weight_method": "abs_max"}),
    "tracked": ("w8a8", TRACKED),
    "paddle": ("w8a8", {"paddle": True, **TRACKED}),
    "learned": ("w4a4", {"weight_method": "channel_wise_lsq", "activation_method": "lsq"}),
    "onnx": ("w8a8", {"target": "onnx", "calibrated": True}),
    "groups": ("w4a16", {"calibrated": True}),
    "nvfp4": ("nvfp4", {"calibrated": True}),
    "lora": ("w4a16", {"calibrated": True, "lora": True}),
}


def inputs(seed):
    """The second half of the rows is larger, and one channel is an outlier."""
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(seed))
    x[8:] *= 3
    x[:, 40] *= 30
    return x


def network():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)) for _ in range(2)]
    blocks[0][0].weight.data[:, 40] /= 30
    return nn.Sequential(*blocks)


def prepared(name):
    scheme, options = LOOPS[name][0], dict(LOOPS[name][1])
    calibration = [inputs(99)] if options.pop("calibrated", False) else None
    lora = options.pop("lora", False)
    model = qat.prepare(network(), scheme, calibration=calibration, **options).train()
    for weight in (p for p in model.parameters() if calibration and p.shape[-1] >= 64):
        weight.data += 0.01 * torch.randn_like(weight)  # off the middle of their bins
    if lora:
        qat.add_lora(model, 4)
    return model


def spread(model, engine):
    """As a user would. Returns what to call, and which rows of each batch are this rank's."""
    if engine is None:
        return model, slice(None)
    shape = {"fsdp": (-1, 1), "tensor": (1, -1), "both": (2, 2), "ddp": (-1, 1)}[engine]
    shape = tuple(dist.get_world_size() if size < 0 else size for size in shape)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    if engine in ("tensor", "both"):
        styles = {"0.0": qat.ColumnParallel(), "0.2": qat.RowParallel()}
        styles |= {"1.0": qat.RowParallel(split=True), "1.2": qat.ColumnParallel(gather=True)}
        parallelize_module(model, mesh["tensor"], styles)
    if engine in ("fsdp", "both"):
        if not any(
            getattr(module, "method", None) and module.method.paddle for module in model.modules()
        ):
            model[1] = checkpoint_wrapper(model[1])
        for module in (*model, model):
            fully_shard(module, mesh=mesh["data"])
    rows = 16 // shape[0]
    first = rows * mesh["data"].get_local_rank()
    return DistributedDataParallel(model) if engine == "ddp" else model, slice(first, first + rows)


def own_loop(name, engine=None):
    """Three steps. Returns the frozen model's tensors, and its outputs beside the trained one's."""
    model, teacher = prepared(name), network()
    run, rows = spread(model, engine)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for step in range(3):
        x = inputs(step)[rows]
        (run(x) - teacher(x).detach().roll(1, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        qat.update_ranges(model)
    with torch.no_grad():
        trained = run.eval()(inputs(7))
    frozen = qat.freeze(run)
    return frozen.state_dict(), frozen(inputs(7)), trained


def own_loops(engines):
    return {(name, engine): own_loop(name, engine) for name in LOOPS for engine in engines}


def refusal(action):
    try:
        action()
    except QatforgeError as error:
        return str(error)


def details():
    """What is checked once: the count of collectives, overflow on one rank, and refusals."""
    found, mesh = {}, init_device_mesh("cpu", (2,))
    model = prepared("tracked")
    model(inputs(0))
    qat.update_ranges(model)
    before = model[0][0].input_quantizer.state.clone()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        model(inputs(1) * (torch.nan if dist.get_rank() else 2))
        qat.update_ranges(model)
    found["collectives"] = collective.call_count
    found["unmoved"] = torch.equal(model[0][0].input_quantizer.state, before)
    wide = qat.prepare(network(), "w4a16", group_size=128)
    found["groups"] = refusal(lambda: parallelize_module(wide, mesh, {"0.2": qat.RowParallel()}))
    cast = fully_shard(prepared("learned"), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    found["cast"] = refusal(lambda: cast(inputs(0)))
    return found


def manual(folder):
    """The example in docs/scale.md, and its model through a distributed checkpoint."""
    page = (Path(__file__).parents[1] / "docs/scale.md").read_text()
    os.chdir(folder)
    exec(page.partition("```python\n")[2].partition("```")[0], names := {})
    dcp.save(names["model"].state_dict(), checkpoint_id="saved")
    whole = qat.prepare(names["network"], "w4a8", calibration=[torch.randn(64, 64)])
    qat.add_lora(whole, rank=8)
    dcp.load(state := whole.state_dict(), checkpoint_id="saved")
    whole.load_state_dict(state)
    return names["frozen"].state_dict(), qat.freeze(whole).state_dict()


def library(folder):
    return own_loops(["ddp", "fsdp", "tensor"]), details() | {"manual": manual(folder)}


def job(inputs, folder, settings, stop=None):
    """Returns the report or the refusal, and the events. `stop` is a stage, a step and a signal."""
    events = []

    def emit(event):
        events.append(event)
        counts_layers = event.stage == "train" and event.step and event.loss is None
        if stop and (event.stage, event.step) == stop[:2] and not counts_layers:
            os.kill(os.getpid(), stop[2])

    try:
        spec = JobSpec(**{"device": "cpu"} | settings)
        return run_job(spec, inputs, folder / "out", folder / "work", emit), events
    except QatforgeError as error:
        return error, events


def jobs(*orders):
    return [job(*order) for order in orders]


def job_saving_always(*order):
    with mock.patch.multiple(work, CHECKPOINT_SECONDS=0, WORK_PER_SAVE=0):
        return job(*order)


def job_killed_while_saving(*order):
    """After the tensors of its third checkpoint are written, and before the record names them."""
    commit, calls = work.Work._commit, []

    def die_or_commit(self):
        calls.append(self)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        commit(self)

    with mock.patch.object(work.Work, "_commit", die_or_commit):
        return job_saving_always(*order)


def _status(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def cramped_job(*order):
    """While it trains, the system gives this process 40 MB more than it has, and no more."""
    take_step = Step.__call__

    def cramped(*arguments):
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (_status("VmSize") + 4 * 10**7, before[1]))
        try:
            return take_step(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    with mock.patch.object(Step, "__call__", cramped):
        return job(*order)


def peak_of_job(*order):
    assert job(*order)[0].verification.passed
    return _status("VmHWM")
