"""Precision, accumulation, recomputation, each optimizer and LoRA, in every pair."""

import signal
from itertools import combinations, product

import pytest
from rank_programs import job

from qatforge.errors import Interrupted

BASE = {"scheme": "w3a8", "target": "torch", "steps": 10, "weight_method": "abs_max"}
BASE |= {"activation_method": "moving_average_abs_max", "batch_size": 12}
CHOICES = {
    "optimizer": ["adamw", "sgd", "lars", "lamb"],
    "precision": ["fp32", "bf16", "fp16"],
    "micro_batch_size": [None, 6],
    "lora_rank": [None, 4],
}
ROWS = [
    dict(zip(CHOICES, (optimizer, precision, micro, rank), strict=True))
    for row, optimizer in enumerate(CHOICES["optimizer"])
    for column, precision in enumerate(CHOICES["precision"])
    for micro, rank in [((None, 6)[(row + column) % 2], (None, 4)[(row + column) // 2 % 2])]
]


def test_the_rows_hold_every_pair():
    for first, second in combinations(CHOICES, 2):
        pairs = {(row[first], row[second]) for row in ROWS}
        assert pairs == set(product(CHOICES[first], CHOICES[second]))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(map(str, row.values())))
def test_each_trains_and_neither_recomputing_nor_resuming_changes_a_code(reviews, tmp_path, row):
    plain, _ = job(reviews, tmp_path / "False", BASE | row)
    order = reviews, tmp_path / "True", BASE | row | {"recompute": True}
    assert isinstance(job(*order, ("train", 4, signal.SIGTERM))[0], Interrupted)
    again, _ = job(*order)
    assert plain.verification.passed and plain.best_step and plain.kl.trained < plain.kl.initial
    assert plain.curve == again.curve
    files = (tmp_path / name / "out/model.safetensors" for name in ("False", "True"))
    assert len({file.read_bytes() for file in files}) == 1


def test_micro_batches_add_up_to_the_whole_batch(reviews, tmp_path):
    settings = BASE | {"scheme": "w3a16", "activation_method": None, "precision": "fp32"}
    whole, parts = (
        job(reviews, tmp_path / str(size), settings | {"micro_batch_size": size})[0]
        for size in (None, 5)
    )
    losses = [[point.loss for point in each.curve[1:]] for each in (whole, parts)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[1] != losses[0]
