import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from qatforge.kernels import distillation
from qatforge.kernels.distillation import distillation_loss


def models(device, tokens, words):
    torch.manual_seed(0)
    student = [torch.randn(size) * 0.5 for size in [(tokens, 16), (words, 16), (words,)]]
    teacher = [torch.randn(size) * 0.5 for size in [(tokens, 24), (words, 24), (words,)]]
    return [t.to(device).requires_grad_() for t in student], [t.to(device) for t in teacher]


def chunk_into(monkeypatch, logits):
    monkeypatch.setattr(distillation, "CHUNK_LOGITS", {"cpu": logits, "cuda": logits})


@pytest.mark.parametrize(("words", "autocast"), [(37, False), (9000, False), (304, True)])
def test_equals_the_divergence_of_full_logits(backend, monkeypatch, words, autocast):
    chunk_into(monkeypatch, 4 * words)
    student, teacher = models(backend, 11, words)
    weights = torch.tensor([1.0, 0, 2] + [1] * 8, device=backend)
    with torch.autocast(backend.type, torch.bfloat16, enabled=autocast):
        biases = {"student_bias": student[2], "teacher_bias": teacher[2]}
        loss = distillation_loss(*student[:2], *teacher[:2], weights, **biases)
    logs = [F.linear(*model).double().log_softmax(-1) for model in (student, teacher)]
    per_token = F.kl_div(*logs, log_target=True, reduction="none").sum(-1)
    expected = (per_token * weights).sum() / weights.sum()
    results = [(each, *torch.autograd.grad(each * 3, student)) for each in (loss, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= (2e-2 if autocast else 1e-5) * theirs.norm()


def test_no_tensor_holds_all_logits(monkeypatch):
    chunk_into(monkeypatch, 20 * 500)
    student, teacher = models("cpu", 200, 500)
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        distillation_loss(*student[:2], *teacher[:2]).backward()
    assert max(sizes) < 200 * 500 / 8


def test_no_real_token_gives_no_loss(backend):
    student, teacher = models(backend, 3, 10)
    loss = distillation_loss(*student[:2], *teacher[:2], torch.zeros(3, device=backend))
    assert loss == 0
    assert not torch.autograd.grad(loss, student[0])[0].any()
