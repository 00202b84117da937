"""Jobs that name a size, a drop or a time, in place of a scheme or a number of steps."""

import itertools
import random

import pytest
import tiny
import torch
from pydantic import ValidationError
from torch import nn

from qatforge.qat.calls import Call
from qatforge.qat.job import Inputs, run_job
from qatforge.qat.outcomes.allocation import Option, allocate, total
from qatforge.qat.outcomes.drops import drop_to_expect
from qatforge.qat.outcomes.ladder import Ladder
from qatforge.qat.outcomes.search import within_drop
from qatforge.qat.planning import Config
from qatforge.qat.tasks import Score
from qatforge.rendering.summary import promise
from qatforge.spec import JobSpec


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    return Inputs(tiny.llama(folder / "model", num_hidden_layers=1), tiny.text(folder / "a.txt"))


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    return Inputs(tiny.classifier(folder / "model"), tiny.reviews(folder / "train.csv"))


def run(inputs, folder, emit=lambda event: None, **settings):
    spec = JobSpec(**{"device": "cpu", "steps": 0} | settings)
    return run_job(spec, inputs, folder / "out", folder / "work", emit)


def random_options(seed, units):
    draw = random.Random(seed)
    sizes = [(draw.randint(10, 40), draw.lognormvariate(0, 2)) for _ in range(units)]
    return [[Option(size * bits, cost / 4**bits) for bits in (2, 4, 8)] for size, cost in sizes]


@pytest.mark.parametrize("seed", range(5))
def test_an_allocation_fits_and_is_near_the_best(seed):
    options = random_options(seed, 7)
    every = [total(options, rungs) for rungs in itertools.product(range(3), repeat=7)]
    limit = 2 * min(every).bytes
    found = total(options, allocate(options, limit))
    assert found.bytes <= limit
    assert found.cost <= 1.3 * min(each.cost for each in every if each.bytes <= limit)


@pytest.mark.parametrize("steepness", [10, 30, 300])
def test_the_search_returns_only_what_it_measured_to_hold_and_nears_the_limit(steepness):
    options, tried = random_options(0, 60), []

    def drop(rungs):
        tried.append(rungs)
        return steepness * total(options, rungs).cost

    found = within_drop(options, 10, allocate(options, 10**9), drop)
    assert found in tried and len(tried) <= 4
    assert drop(found) <= 10 < drop(allocate(options, 0.88 * total(options, found).bytes))


def test_the_layer_that_matters_gets_the_bytes():
    torch.manual_seed(0)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud, self.idle = (nn.Linear(128, 64) for _ in range(3))

        def forward(self, x):
            return 0.01 * self.faint(x), self.loud(x)

    ladder = Ladder(Branches().requires_grad_(False), Config("w8a16", calibrated=True))
    options = ladder.options([Call((torch.randn(32, 128),))])
    plan = ladder.plan(allocate(options, 128 * 64 * 17 / 8))
    widths = {site.module: site.weight.format.bits for site in plan.sites}
    assert widths == {"faint": 2, "loud": 6, "idle": 8} and plan.scheme == "w2a16+w6a16+w8a16"


def test_changed_answers_that_cancel_are_not_taken_for_no_drop():
    before, after = Score(0.9, 0, 0, None, 400), Score(0.9, 0.1, 0.09, None, 400)
    assert drop_to_expect("accuracy", before, after) == pytest.approx(3.0)


def test_a_perplexity_that_held_by_luck_is_not_taken_for_no_drop():
    before, after = Score(20, 0, 0, 0, 4, 2000), Score(19.9, 0.025, 0.1, 0.03, 4, 2000)
    assert drop_to_expect("perplexity", before, after) == pytest.approx(3.562, abs=1e-3)


def test_a_size_is_met_in_onnx_with_little_left_over(tmp_path):
    model = tiny.classifier(tmp_path / "model", num_hidden_layers=1, hidden_size=256)
    report = run(Inputs(model, tiny.reviews(tmp_path / "train.csv")), tmp_path, max_size="220 kB")
    assert report.target == "onnx" and "+" in report.scheme and report.verification.passed
    assert 190_000 < (tmp_path / "out/model.onnx").stat().st_size <= 220_000
    assert report.outcome.met and "was met" in promise(report)


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors", "torch"])
def test_a_tighter_drop_gives_a_larger_file(text, tmp_path, target):
    loose, tight = (run(text, tmp_path / str(d), max_drop=d, target=target) for d in (500, 0.5))
    assert loose.size_bytes.exported < tight.size_bytes.exported
    assert loose.kl.trained > tight.kl.trained
    assert loose.outcome.met and tight.outcome.met
    assert tight.verification.mismatched_codes == 0 and tight.verification.passed is not False


def test_an_outcome_that_cannot_be_met_is_reported_as_not_met(text, tmp_path):
    report = run(text, tmp_path, max_size=1000, target="torch")
    assert report.scheme == "w2a16" and not report.outcome.met
    assert "NOT met" in promise(report) and "smallest" in promise(report)
    assert "NOT met" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_drop_is_judged_on_the_file_even_when_a_size_forces_it(text, tmp_path):
    report = run(text, tmp_path, max_drop=0.001, max_size=1000, target="torch")
    rise = 100 * (report.scores.exported / report.scores.float - 1)
    assert report.outcome.drop == pytest.approx(rise) and not report.outcome.met


def test_a_rule_pins_a_tied_table(text, tmp_path):
    rules = [{"name": "lm_head", "scheme": "w8a16"}]
    report = run(text, tmp_path, max_size=1000, target="torch", rules=rules)
    assert report.scheme == "w2a16+w8a16" and report.layers[0].weight.startswith("int8")


def test_a_size_still_holds_when_training_has_changed_the_norms(tmp_path):
    model = tiny.llama(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=1)
    inputs, settings = Inputs(model, tiny.text(tmp_path / "a.txt")), {"target": "torch"}
    limit = run(inputs, tmp_path / "start", max_size=24_000, **settings).size_bytes.exported
    report = run(inputs, tmp_path / "trained", max_size=limit, steps=40, batch_size=16, **settings)
    assert report.best_step and report.outcome.met


def test_a_resumed_job_does_not_search_again(text, tmp_path):
    first, events = run(text, tmp_path, max_drop=5, target="torch"), []
    assert run(text, tmp_path, events.append, max_drop=5, target="torch").layers == first.layers
    assert [event.stage for event in events].count("plan") == 1


def test_a_budget_that_nothing_fits_gives_a_file_and_says_so(text, tmp_path):
    report = run(text, tmp_path, time_budget=0.001, steps=None)
    assert report.steps == 0 and report.examples == 1 and report.verification.passed
    assert "over its budget" in report.notes[-1]


def test_a_budget_ends_a_run_that_would_take_days(reviews, tmp_path):
    report = run(reviews, tmp_path, time_budget="3s", steps=10**8, target="torch")
    assert report.steps < 10**5 and report.verification.passed


def test_an_ample_budget_changes_nothing(reviews, tmp_path):
    settings = {"steps": 3, "scheme": "w4a16", "target": "torch"}
    bounded = run(reviews, tmp_path / "bounded", time_budget="2h", **settings)
    assert bounded.curve == run(reviews, tmp_path / "free", **settings).curve


def test_sizes_and_times_are_read_as_people_write_them():
    spec = JobSpec(max_size=" 1.5 gb", time_budget="10 Min")
    assert (spec.max_size, spec.time_budget) == (1_500_000_000, 600)
    for settings, cure in [
        ({"max_size": "small"}, "30MB"),
        ({"time_budget": "soon"}, "10m"),
        ({"max_drop": 1, "scheme": "w4a16"}, "Leave out --scheme"),
    ]:
        with pytest.raises(ValidationError, match=cure):
            JobSpec(**settings)
