import math

import pytest
import torch
import torch.nn.functional as F

from qatforge.qat.tasks import Batch, measures


def score_tokens(logits, reference, ids):
    measure = measures.TokenMeasure()
    return measure.score(measure.tally(logits, reference, Batch({"input_ids": ids})))


@pytest.fixture
def sequences(monkeypatch):
    monkeypatch.setattr(measures, "CPU_CHUNK_ELEMENTS", 150)
    generator = torch.Generator().manual_seed(0)
    reference, noise = torch.randn(2, 2, 10, 50, generator=generator)
    return reference + noise, reference, torch.randint(1, 50, (2, 10), generator=generator)


@pytest.mark.parametrize("masks_token", [False, True])
def test_token_measure_equals_unchunked_formulas(sequences, masks_token):
    logits, reference, ids = sequences
    if masks_token:
        logits[..., 0] = reference[..., 0] = -math.inf
    score = score_tokens(logits, reference, ids)
    expected_nll = F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])
    expected_kl = measures.divergence(logits, reference)
    assert score.value == pytest.approx(expected_nll.exp().item(), rel=1e-5)
    assert score.kl == pytest.approx(expected_kl.mean().item(), rel=1e-5)
    assert score.worst == pytest.approx(expected_kl.mean(1).max().item(), rel=1e-5)
    assert score.changed == (logits.argmax(-1) != reference.argmax(-1)).sum().item() / 20


def test_token_measure_gives_nan_logits_infinite_kl(sequences):
    logits, reference, ids = sequences
    logits[0, 3, 7] = math.nan
    assert score_tokens(logits, reference, ids).kl == math.inf
