"""The estimator against the allocator's own count, and the sizing table against the estimator."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path

import pytest
import tiny
import torch
from rank_programs import job
from torch.profiler import ProfilerActivity, profile

from qatforge import qat
from qatforge.qat.distributed.blocks import recomputed
from qatforge.qat.job import Inputs, peaks, run_job
from qatforge.qat.job.fitting import choose_strategy, language_load, refusal
from qatforge.qat.job.footprint import measure
from qatforge.qat.models import load_model
from qatforge.qat.tasks import Batch, make_task
from qatforge.qat.training.hidden import HiddenStates
from qatforge.qat.training.step import Step
from qatforge.qat.training.strategy import Strategy
from qatforge.spec import JobSpec

ROOT = Path(__file__).parents[3]
SHAPES = {"cpu": (128, 2, 2000, 32), "cuda": (1024, 6, 32_000, 256)}


def llama(folder, device):
    width, depth, vocabulary, tokens = SHAPES[device]
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    shape |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    shape |= {"vocab_size": vocabulary, "max_position_embeddings": tokens}
    return tiny.llama(folder / "model", initializer_range=0.02, **shape)


def peak_of(action, device):
    """The most that was allocated at once, beyond what was before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        action()
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("strategy", "weights"),
    [
        (Strategy(), True),
        (Strategy(), False),
        (Strategy(micro_batch=8, recompute=True), True),
        (Strategy(lora_rank=8, optimizer="sgd"), True),
    ],
    ids=["weights", "scales", "small passes", "lora"],
)
def test_a_step_takes_what_was_estimated(tmp_path, device, strategy, weights):
    loaded = load_model(llama(tmp_path, device))
    teacher, (_, _, vocabulary, tokens) = loaded.model.to(device), SHAPES[device]
    task = make_task(loaded, JobSpec(), None, None, device, tmp_path)
    student = qat.prepare(teacher, "w4a16", weight_method="channel_wise_lsq", group_size=32)
    teacher.requires_grad_(False)
    for name, parameter in student.named_parameters():
        is_free = weights or parameter.ndim == 1 or "quantizer" in name
        parameter.requires_grad_(is_free and "embed" not in name)

    def loss(batch):
        answers = partial(task.loss, student, teacher, batch)
        return HiddenStates(student, teacher, 1.0).added_to(answers, None)

    def steps():
        groups = [{"params": [p for p in student.parameters() if p.requires_grad], "lr": 1e-6}]
        step = Step(student, loss, groups, torch.bfloat16, strategy=strategy)
        with recomputed(student if strategy.recompute else torch.nn.Module()):
            for _ in range(2):
                step(batch, 1.0)

    batch = Batch({"input_ids": torch.randint(vocabulary, (16, tokens), device=device)})
    footprint = measure(student, loss, batch, torch.bfloat16)
    footprint = replace(footprint, tokens=tokens, vocabulary=vocabulary)
    load = language_load(batch.size, True)._replace(scored_batch=0)
    if strategy.lora_rank:
        qat.add_lora(student, strategy.lora_rank)
    held = [*teacher.parameters(), *student.parameters(), *student.buffers()]
    measured = sum(tensor.nbytes for tensor in held) + peak_of(steps, device)
    estimate = peaks.training_peak(footprint, load, strategy)
    print(f"estimated {estimate:.4g}, measured {measured:.4g}")
    assert estimate == pytest.approx(measured, rel=0.2)


@pytest.mark.gpu
def test_a_whole_job_on_a_gpu_takes_what_was_estimated(tmp_path):
    inputs = Inputs(llama(tmp_path, "cuda"), tiny.text(tmp_path / "train.txt", 3000))
    spec, estimates, found = JobSpec(steps=3, batch_size=32, lr=1e-5), [], {}
    before, stages = torch.cuda.memory_allocated(), ["load"]

    def emit(event):
        peak = torch.cuda.max_memory_allocated() - before
        found[stages[-1]] = max(peak, found.get(stages[-1], 0))
        torch.cuda.reset_peak_memory_stats()
        stages.append(event.stage)
        estimates.extend(filter(None, [event.estimate_bytes]))

    torch.cuda.reset_peak_memory_stats()
    run_job(spec, inputs, tmp_path / "out", tmp_path / "work", emit)
    print(f"estimated {estimates}, measured {found}")
    assert estimates[0] == pytest.approx(max(found.values()), rel=0.2), found


@pytest.fixture(scope="module")
def page():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        return import_module("benchmarks.scale.page")


def test_the_manuals_tables_are_the_estimators_and_the_benchmarks(page):
    text = page.PAGE.read_text()
    assert page.with_tables(text) == text, "Run python -m benchmarks.scale.page"


def test_less_room_means_smaller_passes_then_recomputation_then_advice(page):
    footprint, load = page.sizing.footprints("1B")[True], language_load(64, True)

    def chosen(gigabytes, count=1, **settings):
        return choose_strategy(JobSpec(**settings), footprint, load, count, gigabytes * 1e9)

    assert [chosen(room).micro_batch for room in (200, 80, 40)] == [64, 32, 8]
    assert not chosen(40).recompute and chosen(26).recompute
    assert (chosen(80, 2).parallel, chosen(22, 4).parallel) == ("ddp", "fsdp")

    assert chosen(20) is None and chosen(20, lora_rank=16)
    advice = refusal(JobSpec(), footprint, load, 1, 20e9)
    enough = int(advice.partition("--devices ")[2].partition(",")[0])
    assert "--lora-rank 16" in advice and chosen(20, enough) and not chosen(20, enough - 1)
    assert "own choice of --micro-batch-size" in refusal(
        JobSpec(micro_batch_size=64), footprint, load, 1, 40e9
    )


def test_a_job_plans_on_its_limit_and_is_refused_before_any_work(wide, tmp_path, monkeypatch):
    settings = {"steps": 1, "batch_size": 80, "scheme": "w8a16", "target": "torch"}
    settings |= {"weight_method": "abs_max"}

    def under(limit, **more):
        monkeypatch.setenv("QATFORGE_JOB_MEMORY_BYTES", str(round(limit)))
        return job(wide, tmp_path / str(limit), settings | more)

    limit = (peaks.LIBRARIES + 100e6) / 0.85
    report, events = under(limit)
    assert report.steps == 1 and any("passes a step" in (e.message or "") for e in events)
    error, events = under(limit + 1, micro_batch_size=80, recompute=False)
    assert "It would fit with the job's own choice of" in str(error)
    assert {event.stage for event in events} == {"load"}
    assert "Run the job with" in str(under(1e5)[0])
