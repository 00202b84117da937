import gzip
import json
import math

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.data import corpus
from qatforge.qat.data.own_text import OwnText
from qatforge.qat.data.sampling import sample
from qatforge.qat.data.sources import Source
from qatforge.qat.models import load_model
from qatforge.qat.tasks.heads import logit_scale
from qatforge.spec import JobSpec


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("model"))


@pytest.fixture
def text(tmp_path):
    return tiny.text(tmp_path / "text.txt")


def windows_of(batches):
    return [tuple(ids) for batch in batches for ids in batch.inputs["input_ids"].tolist()]


def test_scores_are_of_consecutive_windows(
    llama, text, tmp_path, task_for, disturbed, scores, monkeypatch
):
    monkeypatch.setattr(corpus, "PIECE", 100)  # the text is tokenized in many pieces
    scored = tiny.text(tmp_path / "eval.txt", seed=1)
    task, model = task_for(llama, text, scored)
    student = disturbed(model)
    ids = torch.tensor(tiny.byte_tokenizer()(scored.read_text()).input_ids[:512]).view(8, 64)
    with torch.no_grad():
        p, q = model(ids, labels=ids), student(ids, labels=ids)
    kl = F.kl_div(q.logits.log_softmax(-1), p.logits.softmax(-1), reduction="none").sum(-1)
    exact, score = scores(task, model, student)
    assert (exact.value, score.value) == pytest.approx((math.exp(p.loss), math.exp(q.loss)), 1e-4)
    assert (score.kl, score.worst) == pytest.approx(
        (float(kl.mean()), float(kl.mean(1).max())), 1e-3
    )
    assert score.examples == 8


@pytest.mark.parametrize("has_data", [True, False])
def test_splits_and_the_share_of_own_text(llama, text, task_for, has_data):
    task, _ = task_for(llama, text if has_data else None)
    training = windows_of(map(task.train_batch, range(20)))
    calibration, selection = windows_of(task.calibration()), windows_of(task.selection)
    rows = [*set(training + calibration), *selection, *windows_of(task.evaluation)]
    assert len(rows) == len(set(rows))
    given = set(
        map(
            tuple,
            torch.tensor(tiny.byte_tokenizer()(text.read_text()).input_ids)
            .unfold(0, 64, 64)
            .tolist(),
        )
    )
    for split, count in ((training, 40), (calibration, 32), (selection, 4)):
        assert len(split) == count
        assert sum(window in given for window in split) == (count // 2 if has_data else 0)
    assert not set(training) & set(calibration)
    more = set(windows_of(task.calibration(128)))
    assert len(more) == 128 and more >= set(calibration)
    assert not more & {*selection, *windows_of(task.evaluation)}


def test_own_text_is_lazy_seeded_and_kept(llama, tmp_path, task_for):
    task, _ = task_for(llama)
    assert task.example_inputs and not list(tmp_path.rglob("own-text*"))
    written = windows_of(task.calibration())
    assert len({window[0] for window in written}) > 24
    assert windows_of(task_for(llama, seed=1)[0].calibration()) != written

    resumed, model = task_for(llama)
    model.model.norm.weight.data.zero_()  # this model would write other text
    assert windows_of(resumed.calibration()) == written
    for path in list(tmp_path.rglob("own-text*")):
        path.unlink()
    assert windows_of(task_for(llama)[0].calibration()) == written


def test_own_text_is_drawn_from_the_models_distribution(llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.model.norm.weight.data *= 3
    model.generation_config.repetition_penalty = 5.0
    rounds = {"first_round": 64, "later_rounds": 1, "device": torch.device("cpu"), "emit": None}
    own = OwnText(
        model, tiny.byte_tokenizer(), length=64, start=[], seed=0, folder=tmp_path, **rounds
    )
    ids = torch.stack([own.window(index) for index in range(64)])[:, :-1]
    with torch.no_grad():
        output = model(ids, labels=ids)
    # A model's surprise at its own samples is its entropy: less if greedy, more if distorted.
    entropy = torch.distributions.Categorical(logits=output.logits[:, :-1]).entropy().mean()
    assert float(output.loss) == pytest.approx(float(entropy), abs=0.1)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 1),
        ({"model_type": "granite", "logits_scaling": 4.0}, 0.25),
        ({"model_type": "gemma2", "final_logit_softcapping": 30.0, "head_dim": 32}, None),
    ],
)
def test_the_loss_is_the_kl_of_the_real_logits(tmp_path, text, task_for, disturbed, config, scale):
    task, model = task_for(tiny.llama(tmp_path / "model", **config), text)
    assert logit_scale(model) == pytest.approx(scale)
    assert_loss_is_kl(task, disturbed(model), model)


def test_the_loss_sees_a_quantized_head(tmp_path, text, task_for):
    task, model = task_for(tiny.llama(tmp_path / "model", tie_word_embeddings=False), text)
    student = qat.prepare(model, "w4a8", rules=[qat.Rule(name="lm_head", scheme="w8a8")]).eval()
    assert not torch.equal(student.lm_head.weight_and_bias()[0], model.lm_head.weight)
    assert_loss_is_kl(task, student, model)


def assert_loss_is_kl(task, student, teacher):
    batch = task.evaluation[0]
    p, q = teacher(**batch.inputs).logits.detach(), student(**batch.inputs).logits
    kl = F.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="sum") / batch.mask.numel()
    weights = [student.lm_head.weight, student.model.layers[0].mlp.up_proj.weight]
    found = [
        (it, torch.autograd.grad(it, weights)) for it in (task.loss(student, teacher, batch), kl)
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
        {"prompt": "hi", "completion": "yes"},
        {"instruction": "hi", "input": "", "output": "yes"},
        {"chat": [{"from": "Human.", "value": "hi"}, {"from": "\uff47pt", "value": "yes"}]},
    ],
)
def test_chat_uses_the_template(llama, tmp_path, task_for, row):
    (tmp_path / "chat.jsonl").write_text((json.dumps(row) + "\n") * 40)
    task, _ = task_for(llama, tmp_path / "chat.jsonl")
    decoded = tiny.byte_tokenizer().decode(windows_of(task.evaluation)[0])
    assert decoded.startswith("<s>user: hi</s><s>assistant: yes</s>" * 2)


def test_a_model_that_expects_a_first_token_gets_it(tmp_path, text, task_for):
    folder, tokenizer = tiny.llama(tmp_path / "model"), tiny.byte_tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    task, _ = task_for(folder, text)
    windows = windows_of([*task.evaluation, *task.calibration()])
    assert {(window[0], len(window)) for window in windows} == {(tokenizer.bos_token_id, 64)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.txt", "A few words.", "too few to train on"),
        ("a.jsonl", '{"messages": []}\n{"messages": [{"text": "hi"}]}', "line 2: a message must"),
    ],
)
def test_refusals(llama, tmp_path, task_for, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        task_for(llama, tmp_path / name)


def test_text_from_windows_and_gzip_is_the_same_text(llama, text, tmp_path, task_for):
    saved = ("\ufeff" + text.read_text().replace("\n", "\r\n")).encode()
    (tmp_path / "a.TXT.gz").write_bytes(gzip.compress(saved))
    found = [windows_of(task_for(llama, it)[0].evaluation) for it in (text, tmp_path / "a.TXT.gz")]
    assert found[0] == found[1]


def test_a_long_text_is_sampled_all_over(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PIECE", 100)
    (tmp_path / "a.txt").write_text("a " * 5000 + "b " * 5000)
    loaded, notes = load_model(llama), []
    source = Source.open(tmp_path / "a.txt", tmp_path / "scratch", notes, scored=True, whole=False)
    tokens = corpus.read_tokens(source, loaded, loaded.tokenizer, JobSpec(), 1000)
    text = loaded.tokenizer.decode(tokens.tolist())
    assert (text.count("a"), text.count("b")) == pytest.approx((500, 500), abs=60)
    assert "more text than this job needs" in notes[0]


def test_a_short_text_gets_short_windows(llama, tmp_path, task_for):
    task, _ = task_for(llama, tiny.text(tmp_path / "a.txt", 3))
    lengths = set(map(len, windows_of([*task.evaluation, *task.selection, task.train_batch(5)])))
    assert len(lengths) == 1 and f"a window has {lengths.pop()}" in task.notes[0]


def test_samples_are_greedy_whatever_their_padding(tmp_path, text, task_for):
    task, model = task_for(tiny.llama(tmp_path / "model", max_position_embeddings=128), text)
    tokenizer, question = tiny.byte_tokenizer(), "Why is the sky blue?"
    ids = tokenizer(f"<s>user: {question}</s><s>assistant: ", return_tensors="pt").input_ids
    alone = model.generate(ids, max_new_tokens=32)[0, ids.shape[1] :]
    assert (
        task.samples(model)[0] == f"{question}\n{tokenizer.decode(alone, skip_special_tokens=True)}"
    )


@pytest.mark.gpu
def test_on_a_gpu_the_loss_can_be_captured(llama, text, task_for, disturbed, scores):
    task, model = task_for(llama, text, device="cuda")
    student, batch = disturbed(model), task.train_batch(0)
    task.loss(student, model, batch).backward()
    torch.cuda.synchronize()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), torch.no_grad():  # a wait cannot be captured
        task.loss(student, model, batch)
    assert 0 < scores(task, model, student)[1].kl < 1
    assert len(task.samples(model)) == 3


@pytest.mark.parametrize("config", [{}, {"model_type": "mistral", "sliding_window": 4}])
def test_sampling_with_a_cache_follows_the_whole_model(tmp_path, monkeypatch, config):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    folder = tiny.llama(tmp_path, num_attention_heads=4, num_key_value_heads=2, **config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    chances = torch.rand(3, 12, generator=torch.Generator().manual_seed(0))
    ids = sample(model, torch.tensor([[5], [6], [7]]), chances, 288, torch.device("cpu"))
    totals = model(ids[:, :-1]).logits.softmax(-1).cumsum(-1)
    assert torch.equal(ids[:, 1:], (totals < chances[..., None]).sum(-1))
    assert model.config._attn_implementation == "sdpa"
