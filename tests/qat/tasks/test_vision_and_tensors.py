import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import transformers
from PIL import Image
from safetensors.numpy import save_file

from qatforge.errors import InputError
from qatforge.qat.tasks import Batch
from qatforge.qat.tasks.measures import ClassMeasure


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    # In another order than the folders sort in.
    return tiny.vit(tmp_path_factory.mktemp("model"), id2label={0: "Red", 1: "Green", 2: "Blue"})


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return tiny.program(tmp_path_factory.mktemp("model") / "model.pt2")


def as_archive(folder):
    return Path(shutil.make_archive(str(folder), "gztar", folder.parent, folder.name))


def as_parquet(folder):
    files = sorted(folder.rglob("*.png"))
    rows = [
        {"img": {"bytes": it.read_bytes(), "path": None}, "label": it.parent.name} for it in files
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder.with_suffix(".parquet"))
    return folder.with_suffix(".parquet")


def brightest_channels(task):
    batches = [*task.evaluation]
    pixels = torch.cat([next(iter(batch.inputs.values())) for batch in batches])
    return pixels.mean((2, 3)).argmax(1), torch.cat([batch.labels for batch in batches])


@pytest.mark.parametrize("form", [Path, as_archive, as_parquet])
def test_images_get_the_models_own_labels(vit, tmp_path, task_for, form):
    scored = form(tiny.images(tmp_path / "scored", 21, size=40))
    task, _ = task_for(vit, tiny.images(tmp_path / "data"), scored)
    channels, labels = brightest_channels(task)
    assert (task.metric, len(labels)) == ("accuracy", 21)
    assert torch.equal(channels, labels)


def test_a_timm_model_trains_on_loose_images(tmp_path, task_for, disturbed, scores):
    data = tiny.images(tmp_path / "data") / "red"
    task, model = task_for(tiny.timm_resnet(tmp_path / "model"), data)
    student, batch = disturbed(model), task.evaluation[0]
    assert (task.metric, batch.inputs["pixel_values"].shape[1:]) == ("agreement", (3, 32, 32))
    kl = scores(task, model, student, [batch])[1].kl
    assert kl > 0 and task.loss(student, model, batch).item() == pytest.approx(kl, rel=1e-3)


def test_a_backbone_is_judged_by_its_features(vit, tmp_path, task_for, disturbed, scores):
    folder = shutil.copytree(vit, tmp_path / "model")
    transformers.AutoModel.from_pretrained(vit).save_pretrained(folder)
    task, model = task_for(folder, tiny.images(tmp_path / "data"))
    assert task.metric == "fidelity"
    assert 0 < scores(task, model, disturbed(model))[1].value < 1


def test_photos_are_turned_upright_and_deep_ones_are_scaled(program, tmp_path, task_for):
    (folder := tmp_path / "scored").mkdir()
    ramp, exif = np.tile(np.arange(16) * 17, (16, 1)), Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(ramp[:, ::-1].astype(np.uint8)).save(folder / "a.png", exif=exif)
    Image.fromarray((ramp * 257).astype(np.uint16)).save(folder / "b.png")
    task, _ = task_for(program, tiny.images(tmp_path / "data"), folder)
    expected = torch.from_numpy(ramp / 255).float().expand(2, 3, 16, 16)
    torch.testing.assert_close(task.evaluation[0].inputs["input"], expected)


def test_bad_images_are_named(vit, tmp_path, task_for):
    data = tiny.images(tmp_path / "data")
    (data / "red/bad.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"red/bad\.jpg' is cut short"):
        task_for(vit, data)
    (data / "red").rename(data / "pink")
    with pytest.raises(InputError, match="'pink' is not one of the model's labels"):
        task_for(vit, data)


def test_a_program_takes_images_of_its_own_size(program, tmp_path, task_for):
    task, _ = task_for(program, tiny.images(tmp_path / "data"))
    channels, labels = brightest_channels(task)
    assert task.name == "image-classification" and torch.equal(2 - channels, labels)
    assert "pixels from 0 to 1" in task.notes[0] and "sorted order" in task.notes[1]
    with pytest.raises(InputError, match="is 20 x 20, and the program takes 16 x 16"):
        task_for(program, tiny.images(tmp_path / "large", size=20))


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("one_hot", [False, True])
def test_arrays_with_labels_give_accuracy(program, tmp_path, task_for, scores, suffix, one_hot):
    given = dict(np.load(data := tiny.arrays(tmp_path / "data.npz")))
    labels = np.eye(3)[given["labels"]] if one_hot else given["labels"].astype(np.uint8)
    named, scored = {"x": given["input"].astype(np.float64), "y": labels}, tmp_path / f"a{suffix}"
    np.savez_compressed(scored, **named) if suffix == ".npz" else save_file(named, scored)
    task, model = task_for(program, data, scored)
    answers = model(torch.from_numpy(given["input"])).argmax(1).numpy()
    assert (task.name, task.metric) == ("tensors", "accuracy")
    assert scores(task, model, model)[0].value == (answers == given["labels"]).mean()


def test_arrays_alone_give_the_relative_error(program, tmp_path, task_for, disturbed, scores):
    task, model = task_for(program, tiny.arrays(tmp_path / "data.npz", labels=False))
    student, (batch,) = disturbed(model), task.evaluation
    expected, output = model(**batch.inputs), student(**batch.inputs)
    error = ((output - expected).norm() / expected.norm()).item() ** 2
    _, score = scores(task, model, student)
    assert (score.kl, score.value) == pytest.approx((error, 1 - error), rel=1e-4)
    assert task.loss(student, model, batch).item() == pytest.approx(error, rel=1e-4)


def test_any_transformers_model_takes_arrays(tmp_path, task_for, disturbed):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_ff=16, d_kv=8, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    ids, data = np.random.default_rng(0).integers(0, 32, (20, 6), np.int32), tmp_path / "a.npz"
    np.savez(data, input_ids=ids, decoder_input_ids=ids[:, :4], labels=ids[:, :4])
    task, model = task_for(tmp_path / "model", data)
    assert task.metric == "fidelity"
    assert task.predictor(model)(task.selection[0]).shape[1:] == (4, 32)
    assert task.loss(disturbed(model), model, task.train_batch(0)) > 0
    np.savez(data, input_ids=ids)
    with pytest.raises(InputError, match=r"cannot run on a\.npz \(input_ids \[2, 6\]\)"):
        task_for(tmp_path / "model", data)


GOOD = np.zeros((8, 3, 16, 16), np.float32)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": GOOD, "b": GOOD}, 'no array "input", which the model takes. Its arrays are a, b'),
        ({"input": GOOD.transpose(0, 2, 3, 1)}, r"shape \[16, 16, 3\], .* needs \[3, 16, 16\]"),
        ({"input": GOOD.astype(np.uint8)}, "Convert it, and scale it"),
        ({"input": GOOD, "labels": np.zeros(7)}, "first axis of one length"),
        ({"input": GOOD, "labels": np.arange(8)}, "row 3 of labels.* classes are 0 to 2"),
        ({"input": np.concatenate([GOOD, GOOD + np.nan])}, "row 8 of input.* NaN"),
        ({"input": GOOD[:0]}, "is empty"),
        ({"input": np.array([{}] * 8)}, "pickled objects are not accepted"),
    ],
)
def test_bad_arrays(program, tmp_path, task_for, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        task_for(program, tmp_path / "a.npz")


def test_a_model_that_ends_in_softmax_has_the_same_kl():
    logits = torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(0))
    losses = [
        ClassMeasure.for_output(p, labelled=True).loss([q], [p], Batch({}))
        for p, q in (logits, logits.softmax(-1))
    ]
    torch.testing.assert_close(*losses)
