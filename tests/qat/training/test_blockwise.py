"""Training block by block, and running a model that its device holds only a block of."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from qatforge import qat
from qatforge.qat.calls import Call
from qatforge.qat.job import Inputs, memory, ptq_stage, run, run_job
from qatforge.qat.modules import tensor_leaves
from qatforge.qat.ptq.sequential import SuspendedForward, suspend_at
from qatforge.qat.streaming import streamed
from qatforge.qat.tasks.measures import divergence
from qatforge.qat.training.blockwise import train_blocks
from qatforge.qat.training.recipe import Recipe, by_blocks_alone
from qatforge.spec import JobSpec

RECIPE = Recipe(30, False, 0.0, 0.01, 0.01, None, False, None)


def llama(layers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=layers, initializer_range=0.1, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def calls(count, seed=0):
    ids = torch.randint(64, (count, 4, 32), generator=torch.Generator().manual_seed(seed))
    return [Call((), {"input_ids": each}) for each in ids]


def rounded(teacher):
    format = qat.Format(3, span="full", granularity="group", group_size=32)
    rule = qat.Rule(type="linear", weight=qat.Method(format, "learned", anchored=True))
    return qat.prepare(teacher, "w3a16", rules=[rule], skip=["lm_head", "embed_tokens"])


@torch.no_grad()
def kl(student, teacher):
    call = calls(1, seed=9)[0]
    return float(divergence(call(student).logits, call(teacher).logits).mean())


def test_blocks_come_nearer_on_other_text_and_a_ruinous_rate_changes_nothing():
    student, seen = rounded(teacher := llama(3)), []
    before = kl(student, teacher)
    train_blocks(student, teacher, calls(16), replace(RECIPE, scale_rate=30.0), lambda *_: None)
    assert kl(student, teacher) == before
    train_blocks(student, teacher, calls(16), RECIPE, lambda *counts: seen.append(counts))
    assert kl(student, teacher) < 0.9 * before and seen == [(1, 3), (2, 3), (3, 3)]


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside have held at once."""

    def __init__(self, *models):
        super().__init__()
        held = (t for model in models for t in (*model.parameters(), *model.buffers()))
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in held)
        self.live = self.most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (tensor.untyped_storage() for tensor in tensor_leaves(result)):
            if storage not in self.known:
                self.known.add(storage)
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, change):
        self.live += change
        self.most = max(self.most, self.live)


def test_peak_memory_stays_flat_with_ten_times_the_layers():
    def peak(layers):
        student = rounded(teacher := llama(layers))
        with Peak(student, teacher) as watch:
            train_blocks(student, teacher, calls(3), replace(RECIPE, steps=1), lambda *_: None)
        return watch.most

    few, many = peak(3), peak(30)
    assert few > 500_000 and many < 1.1 * few


def test_a_streamed_model_has_one_block_on_the_device_at_a_time():
    pytest.importorskip("torch._lazy.ts_backend").init()  # a second device that needs no hardware
    block = partial(torch.nn.TransformerEncoderLayer, 8, 2, 16, 0.0)
    model, seen = torch.nn.Sequential(block(), block(), block(), torch.nn.Linear(8, 2)), []
    expected = model(x := torch.randn(4, 1, 8))
    for block in model[:3]:
        block.linear1.register_forward_hook(
            lambda *_: seen.append([not each.linear1.weight.is_cpu for each in model[:3]])
        )
    with streamed(model, torch.device("lazy")), torch.no_grad():
        cancelled = SuspendedForward(model, Call((x,)), 0, [])
        with suspend_at([model[0].linear1], [cancelled]):
            cancelled.resume()  # it never leaves the first block, which must not pin that block
        output = model(x)
    assert not output.is_cpu and torch.allclose(output.cpu(), expected, atol=1e-5)
    assert seen == [[True, False, False], [False, True, False], [False, False, True]]
    assert all(parameter.is_cpu for parameter in model.parameters())


def job(folder, device, **config):
    inputs = Inputs(tiny.llama(folder / "model", **config), tiny.text(folder / "text.txt", 600))
    spec, events = JobSpec(scheme="w2a16", target="torch", device=device, steps=32), []
    report = run_job(spec, inputs, folder / "out", folder / "work", events.append)
    assert any(event.message == "Training block by block." for event in events)
    assert report.verification.passed and report.steps == 0
    return report


def test_a_job_may_train_by_blocks_alone(tmp_path, monkeypatch):
    usual = run.choose_recipe
    monkeypatch.setattr(ptq_stage, "limit_calibration_count", lambda *_: 4)  # leaves room to gain
    monkeypatch.setattr(
        run, "choose_recipe", lambda *given: by_blocks_alone(usual(*given), given[2])
    )
    report = job(tmp_path, "cpu")
    assert report.kl.exported < report.kl.initial


@pytest.mark.gpu
def test_a_job_runs_on_a_gpu_that_cannot_hold_its_model(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    for name in ("home_of", "writer_of"):
        monkeypatch.setattr(memory, name, lambda *_: torch.device("cpu"))
    peaks = []
    for layers in (2, 20):
        torch.cuda.reset_peak_memory_stats()
        report = job(tmp_path / str(layers), "cuda", num_hidden_layers=layers, **sizes)
        assert report.kl.exported < report.kl.rounded
        peaks.append(torch.cuda.max_memory_allocated())
    # The start's output moments, up to their cap, are all that grows.
    moments = 18 * 4 * (3 * 256**2 + 2 * 512**2 + 2 * 64**2)
    assert peaks[1] < 1.1 * peaks[0] + moments
