import itertools
import json
import math

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

from qatforge.errors import InputError
from qatforge.qat.models import load_model
from qatforge.qat.tasks import make_task
from qatforge.qat.tasks.text_embedding import pool
from qatforge.spec import JobSpec


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return tiny.classifier(tmp_path_factory.mktemp("model"))


def rows_of(batches):
    pairs = (zip(it.inputs["input_ids"], it.mask.bool(), strict=True) for it in batches)
    return [tuple(ids[mask].tolist()) for ids, mask in itertools.chain(*pairs)]


def one_at_a_time(folder, model, count, seed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        texts = (text for text, _ in tiny.sentences(count, seed))
        return [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]


def test_scores_are_those_of_each_sentence_alone(classifier, tmp_path, task_for, disturbed, scores):
    data, scored = tiny.reviews(tmp_path / "a.csv"), tiny.reviews(tmp_path / "b.tsv", 37, seed=1)
    task, model = task_for(classifier, data, scored)
    student = disturbed(model, 0.1)
    for it in (model, student):  # so that each gives both answers
        it.classifier.bias.data -= torch.stack(one_at_a_time(classifier, it, 37, 1)).mean(0)
    exact, score = scores(task, model, student)
    p, q = (torch.stack(one_at_a_time(classifier, it, 37, 1)) for it in (model, student))
    labels = torch.tensor([label for _, label in tiny.sentences(37, 1)])
    kl = F.kl_div(q.log_softmax(1), p.softmax(1), reduction="batchmean")
    assert (task.metric, score.examples, exact.kl) == ("accuracy", 37, 0)
    assert score.value == pytest.approx((q.argmax(1) == labels).float().mean())
    assert score.changed == pytest.approx((q.argmax(1) != p.argmax(1)).float().mean())
    assert score.kl == pytest.approx(float(kl), rel=1e-3)
    assert score.changed > 0


def test_without_labels_the_score_is_agreement(classifier, tmp_path, task_for, disturbed, scores):
    task, model = task_for(classifier, tiny.reviews(tmp_path / "a.csv", labels=False))
    exact, score = scores(task, model, disturbed(model, 0.1))
    assert (task.metric, exact.value) == ("agreement", 1)
    assert score.value == pytest.approx(1 - score.changed)
    assert scores(task, model, disturbed(model, math.nan))[1].kl == math.inf


@pytest.mark.parametrize("eval_is_data", [False, True])
def test_splits_are_disjoint_and_use_every_row(classifier, tmp_path, task_for, eval_is_data):
    data = tiny.reviews(tmp_path / "a.csv", 200)
    task, _ = task_for(classifier, data, data if eval_is_data else None, batch_size=5)
    epoch = rows_of(map(task.train_batch, range(task.train_size // 5)))
    rows = epoch + rows_of(task.selection) + rows_of(task.evaluation)
    assert len(rows) == len(set(rows)) == 200
    assert set(rows_of(task.calibration())) <= set(epoch)


def test_a_batch_depends_on_seed_and_index_alone(classifier, tmp_path, task_for):
    data = tiny.reviews(tmp_path / "a.csv", 300)
    first, again, other = (task_for(classifier, data, seed=seed)[0] for seed in (1, 1, 2))
    in_order = [rows_of([first.train_batch(index)]) for index in range(30)]
    assert all(rows_of([again.train_batch(index)]) == in_order[index] for index in (29, 3, 14))
    assert rows_of([other.train_batch(3)]) != in_order[3]
    assert rows_of(other.evaluation) == rows_of(first.evaluation)
    assert {len(rows) for rows in in_order} == {first.batch_size}


def test_the_tokenizer_that_ships_is_left_as_it_was(classifier, tmp_path):
    loaded = load_model(classifier)
    before = loaded.tokenizer.backend_tokenizer.to_str()
    data = tiny.reviews(tmp_path / "a.csv")
    task = make_task(loaded, JobSpec(max_length=6), data, None, "cpu", tmp_path)
    assert task.train_batch(0).mask.shape[1] == 6
    assert loaded.tokenizer.backend_tokenizer.to_str() == before


def test_a_predictor_runs_in_eval_mode_and_restores_it(classifier, tmp_path, task_for):
    task, model = task_for(classifier, tiny.reviews(tmp_path / "a.csv"))
    expected = task.predictor(model)(task.selection[0])
    model.train().dropout.eval()
    assert torch.equal(task.predictor(model)(task.selection[0]), expected)
    assert model.bert.training and not model.dropout.training


def test_refusals(classifier, tmp_path, task_for):
    with pytest.raises(InputError, match="Give some with --data"):
        task_for(classifier)
    with pytest.raises(InputError, match="has 3 examples, too few"):
        task_for(classifier, tiny.reviews(tmp_path / "a.csv", 3))
    with pytest.raises(InputError, match="more than the model's 64"):
        task_for(classifier, tiny.reviews(tmp_path / "a.csv"), max_length=65)
    with pytest.raises(InputError, match="not data for this model"):
        task_for(classifier, tiny.arrays(tmp_path / "a.npz"))


def test_the_smallest_data_fills_every_split(classifier, tmp_path, task_for):
    task, _ = task_for(classifier, tiny.reviews(tmp_path / "a.csv", 4))
    splits = [task.train_batch(7)], task.calibration(), task.selection, task.evaluation
    assert [len(rows_of(split)) for split in splits] == [2, 2, 1, 1]


def test_a_reranker_is_judged_by_value(tmp_path, task_for, disturbed, scores):
    folder = tiny.classifier(tmp_path / "model", id2label={0: "LABEL_0"})
    task, model = task_for(folder, tiny.reviews(tmp_path / "a.csv"))
    _, score = scores(task, model, disturbed(model))
    assert task.metric == "fidelity"
    assert score.kl == pytest.approx(1 - score.value) and score.kl > 0


@pytest.mark.parametrize("padding", [None, 0])
def test_a_decoder_with_no_padding_token_classifies_in_batches(tmp_path, task_for, padding):
    folder = tiny.llama(tmp_path / "model", pad_token_id=padding)
    transformers.AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    task, model = task_for(folder, tiny.reviews(tmp_path / "a.csv"))
    batch = task.selection[0]
    alone = model(torch.tensor(rows_of([batch])[:1])).logits
    assert not batch.mask[0].all()
    torch.testing.assert_close(task.predictor(model)(batch)[:1], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_embeddings_use_the_models_pooling(tmp_path, task_for, disturbed, scores, pooling):
    folder = tiny.embedder(tmp_path / "model", pooling)
    data, scored = tiny.reviews(tmp_path / "a.csv"), tiny.reviews(tmp_path / "b.csv", 16, seed=1)
    task, model = task_for(folder, data, scored)
    student = disturbed(model)
    vectors = [
        torch.stack([it[0] if pooling == "cls_token" else it.mean(0) for it in tokens])
        for tokens in (one_at_a_time(folder, it, 16, 1) for it in (model, student))
    ]
    exact, score = scores(task, model, student)
    assert (task.metric, exact.value) == ("cosine", pytest.approx(1))
    assert score.value == pytest.approx(float(F.cosine_similarity(*vectors).mean()), abs=1e-5)
    assert task.loss(student, model, task.evaluation[0]).item() == pytest.approx(score.kl, rel=1e-3)


def test_an_embedder_takes_both_texts_of_a_pair(tmp_path, task_for):
    pairs = [{"anchor": "a film", "positive": "the story"}] * 10
    (tmp_path / "a.json").write_text(json.dumps(pairs))
    task, _ = task_for(tiny.embedder(tmp_path / "model"), tmp_path / "a.json")
    assert task.train_size + len(rows_of([*task.selection, *task.evaluation])) == 20


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("cls", 1), ("lasttoken", 4), ("max", 4), ("mean", 2.5), ("weightedmean", 3)],
)
def test_pooling_ignores_padding_on_either_side(mode, expected):
    hidden = torch.tensor([[1.0, 4, 9], [9, 1, 4]])[..., None]
    pooled = pool(hidden, torch.tensor([[1, 1, 0], [0, 1, 1]]), mode)
    assert pooled.flatten().tolist() == pytest.approx([expected] * 2)
