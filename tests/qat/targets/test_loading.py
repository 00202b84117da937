import json

import pytest
import timm
import tiny
import torch
import transformers
from torch import nn

from qatforge import qat
from qatforge.errors import InputError
from qatforge.qat.frozen import frozen_activations
from qatforge.qat.graph import from_program
from qatforge.qat.targets import shards
from qatforge.qat.targets.contents import first_output


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.stub = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), qat.Stub()
        self.up, self.head = nn.ConvTranspose2d(8, 8, 2), nn.Linear(8, 4)
        self.unused = nn.Linear(8, 8)
        self.register_buffer("gain", torch.rand(4), persistent=False)

    def forward(self, x):
        x = self.stub(self.norm(self.conv(x)).relu())
        return self.head(self.up(x).mean((2, 3))) * self.gain


IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def exported(model, out, scheme="w8a8", x=IMAGES, **options):
    model = qat.prepare(model.eval(), scheme, **options)
    model.train()(x)
    frozen = qat.freeze(model)
    qat.export(frozen, out)
    return frozen


@pytest.mark.parametrize("options", [{}, {"graph": True}, {"fold_batch_norm": True}], ids=str)
def test_a_users_module_loads_without_its_class(tmp_path, options):
    frozen = exported(Own(), tmp_path, calibration=[IMAGES], record_outputs=True, **options)
    loaded = qat.load(tmp_path)
    assert torch.equal(loaded(IMAGES[:1]), frozen(IMAGES[:1]))
    recorded = {path: a.scale for path, a in frozen_activations(frozen).items() if a.observe_only}
    recorded.pop("unused.output_quantizer", None)
    assert recorded and all(
        loaded.get_buffer(f"{p}.scale") == scale for p, scale in recorded.items()
    )


@pytest.mark.parametrize(
    "options", [{}, {"fold_batch_norm": True, "example_inputs": IMAGES}], ids=["plain", "folded"]
)
def test_a_users_module_loads_into_a_copy_of_its_class(tmp_path, options):
    model = Own()
    frozen = exported(model, tmp_path, "w4a4", **options)
    nn.init.zeros_(model.head.bias)
    loaded = qat.load(tmp_path, model=model)
    assert isinstance(loaded, Own) and torch.equal(loaded(IMAGES), frozen(IMAGES))
    assert type(model.head) is nn.Linear and not model.head.bias.any()
    with pytest.raises(InputError, match="do not fit the model"):
        qat.load(tmp_path, model=nn.Sequential(nn.Linear(8, 4)))


def test_with_no_example_load_asks_for_the_class(tmp_path):
    exported(Own(), tmp_path)
    with pytest.raises(InputError, match=r"model=\.\.\..*example_inputs"):
        qat.load(tmp_path)


def test_a_users_own_preprocessing_loads_into_a_model_prepared_alike(tmp_path):
    rules = [qat.Rule(name="head", activation_preprocess=nn.PReLU)]
    model = Own()
    frozen = exported(model, tmp_path, rules=rules)
    with pytest.raises(InputError, match="same rules"):
        qat.load(tmp_path, model=model)
    prepared = qat.prepare(model, "w8a8", rules=rules, calibration=[5 * IMAGES])
    assert torch.equal(qat.load(tmp_path, model=prepared)(IMAGES), frozen(IMAGES))


@pytest.mark.parametrize("name", ["test_resnet", "mobilenetv3_small_050"])
def test_a_timm_model_loads_as_itself(tmp_path, name):
    frozen = exported(timm.create_model(name, num_classes=5), tmp_path)
    loaded = qat.load(tmp_path)
    assert type(loaded) is type(frozen) and torch.equal(loaded(IMAGES), frozen(IMAGES))


def test_a_changed_stock_model_is_not_mistaken_for_the_stock_one(tmp_path):
    exported(timm.create_model("test_resnet", act_layer="gelu"), tmp_path)
    with pytest.raises(InputError, match="only your own code"):
        qat.load(tmp_path)


def test_a_program_loads(tmp_path):
    model, _ = from_program(tiny.program(tmp_path / "model.pt2"))
    frozen = exported(model, tmp_path / "out", "w2a4")
    assert torch.equal(qat.load(tmp_path / "out")(IMAGES), frozen(IMAGES))


@pytest.fixture
def llama(tmp_path):
    folder = tiny.llama(tmp_path / "model", dtype=torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_a_second_export_replaces_the_shards_of_the_first(llama, tmp_path, monkeypatch):
    ids, out = torch.randint(288, (1, 8)), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 20_000)
        frozen = exported(llama, out, "w3a16", ids)
    assert torch.equal(qat.load(out)(ids).logits, frozen(ids).logits)
    (out / "notes.txt").write_text("mine")

    frozen = exported(llama, out, "w4a16", ids)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").exists()
    assert torch.equal(
        qat.load(out).generate(ids, max_new_tokens=4), frozen.generate(ids, max_new_tokens=4)
    )


@pytest.mark.parametrize(("scheme", "target"), [("w4a16", "torch"), ("q4_0", "gguf")])
def test_export_does_not_write_over_the_float_model(llama, tmp_path, scheme, target):
    (tmp_path / "model/config.json").write_text("mine")
    frozen = qat.freeze(qat.prepare(llama, scheme, target=target))
    before = {path: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    with pytest.raises(InputError, match="not an earlier export"):
        qat.export(frozen, tmp_path / "model", tokenizer=tiny.byte_tokenizer())
    assert {path: path.read_bytes() for path in (tmp_path / "model").iterdir()} == before


def test_export_asks_for_a_frozen_model(llama, tmp_path):
    with pytest.raises(InputError, match=r"qat\.freeze"):
        qat.export(qat.prepare(llama, "w4a16"), tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("qatforge.json", {"format_version": 2}, "newer qatforge"),
        ("qatforge.json", {"plan": None}, "is damaged"),
        ("qatforge.json", {"architecture": {"kind": "timm", "name": "hf-hub:a/b"}}, "has no"),
        (
            "qatforge.json",
            {"architecture": {"kind": "transformers", "name": "pipeline"}},
            "own code",
        ),
        ("config.json", {"attn_implementation": "someone/kernel"}, "code from outside"),
        ("model.safetensors", None, "cannot be read"),
    ],
)
def test_a_folder_that_is_not_ours_gets_one_clear_error(llama, tmp_path, file, change, message):
    qat.export(qat.freeze(qat.prepare(llama, "w4a16")), tmp_path / "out")
    path = tmp_path / "out" / file
    if change is None:
        path.write_bytes(path.read_bytes()[:-100])
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        qat.load(tmp_path / "out")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "nvfp4"])
def test_a_model_exports_from_a_gpu_and_loads_on_one(llama, tmp_path, scheme):
    inputs = {"input_ids": torch.randint(288, (4, 32), device="cuda")}
    frozen = exported(llama.float().cuda(), tmp_path / "out", scheme, inputs["input_ids"])
    loaded = qat.load(tmp_path / "out", device="cuda")
    assert torch.equal(first_output(loaded, inputs), first_output(frozen, inputs))


def test_a_transformer_with_input_gains_loads_as_its_own_class(tmp_path):
    folder = tiny.classifier(tmp_path / "model", num_hidden_layers=1)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    network.bert.embeddings.LayerNorm.weight.data[3] = 60
    batch = {"input_ids": torch.randint(5, 30, (8, 12), generator=torch.Generator().manual_seed(0))}
    frozen = qat.freeze(qat.prepare(network, "w8a4", calibration=[batch]))
    assert frozen.bert.encoder.layer[0].attention.self.query.equaliser.active
    qat.export(frozen, tmp_path / "out")
    loaded = qat.load(tmp_path / "out")
    assert type(loaded) is type(network)
    assert torch.equal(loaded(**batch).logits, frozen(**batch).logits)
