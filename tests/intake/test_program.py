import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

from qatforge.errors import InputError
from qatforge.intake.program import admit_program, check_program
from qatforge.intake.program_operators import OPERATORS
from qatforge.intake.program_strings import size_expression
from qatforge.qat.graph import from_program
from qatforge.qat.graph.recipe import operator_named

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
FREE_BATCH = ({0: torch.export.Dim.DYNAMIC},)
X = torch.randn(3, 2, 5, 5)


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())


def save(model, path, shapes=FREE_BATCH):
    program = torch.export.export(model, (X,), dynamic_shapes=shapes)
    torch.export.save(program, path, extra_files={"notes.txt": "mine"})
    return path


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return save(cnn().eval(), tmp_path_factory.mktemp("programs") / "good.pt2")


def entries_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(entries, path, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(f"m/{name}", content)
    return path


def changed(good, path, entry, where, value):
    """A copy in which the JSON value at the keys `where` is another."""
    entries = entries_of(good)
    holder = document = json.loads(entries[entry])
    *parents, last = (int(key) if key.isdigit() else key for key in where.split("/"))
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return zipped(entries | {entry: json.dumps(document)}, path)


def test_a_program_loads_with_no_pickle_and_gives_its_outputs(good, monkeypatch):
    monkeypatch.delattr(torch, "load")
    graph, example = from_program(good)
    assert example["input"].shape == (2, 2, 5, 5)
    torch.testing.assert_close(graph(X), cnn().eval()(X))


def test_what_torch_would_run_is_left_out_of_the_copy(good, tmp_path):
    entries = entries_of(changed(good, tmp_path / "a.pt2", GRAPH, "guards_code", ["MARKER()"]))
    assert b"stack_trace" in entries[GRAPH]
    upload = zipped(entries | {"data/sample_inputs/model.pt": b"MARKER"}, tmp_path / "b.pt2")
    copy = admit_program(upload, tmp_path / "new" / "model.pt2")
    assert not any(word in copy.read_bytes() for word in (b"MARKER", b"stack_trace", b"notes.txt"))
    assert admit_program(copy, tmp_path / "again.pt2").read_bytes() == copy.read_bytes()


def test_a_program_from_a_gpu_loads_on_the_cpu(good, tmp_path):
    entries = {
        name: data.replace(b'"cpu", "index": null', b'"cuda", "index": 3')
        for name, data in entries_of(good).items()
    }
    assert b"cuda" in entries[GRAPH]
    torch.testing.assert_close(
        from_program(zipped(entries, tmp_path / "m.pt2"))[0](X), cnn().eval()(X)
    )


def test_the_check_needs_no_torch(good):
    code = "import sys, pathlib; sys.modules['torch'] = None; import qatforge.intake.program as p;"
    code += "p.check_program(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, good], check=True)


NODE, CALL = "graph_module/graph/nodes/0", "graph_module/module_call_graph/0/signature"
INPUT = "graph_module/graph/tensor_values/input/sizes"
WEIGHT = "config/0.weight"
IMPORTING = {"type": "collections.defaultdict", "context": "{}", "children_spec": []}


@pytest.mark.parametrize(
    ("entry", "where", "value", "message"),
    [
        (GRAPH, f"{NODE}/target", "torch.ops.aten.from_file.default", "from_file.*not among"),
        (GRAPH, f"{NODE}/target", "torch.load", "not among the operators"),
        (GRAPH, f"{NODE}/target", "torch.ops.higher_order.cond", "nested graph"),
        (GRAPH, f"{NODE}/name", "a = print()", "not a plain name"),
        (GRAPH, f"{NODE}/name", "__class__", "not a plain name"),
        (GRAPH, f"{NODE}/inputs/0/arg", {"as_operator": "torch.load"}, "as_operator"),
        (GRAPH, f"{NODE}/inputs/0/arg", {"as_graph": {}}, "as_graph"),
        (GRAPH, f"{NODE}/inputs/0/arg", {"as_custom_obj": {}}, "as_custom_obj"),
        (GRAPH, f"{NODE}/inputs/0/arg", {"as_string": "'); print('"}, "as_string"),
        (GRAPH, f"{NODE}/inputs/0/arg", {"as_int": "print()"}, "as_int"),
        (GRAPH, f"{INPUT}/0/as_expr/expr_str", "print('hello')", "not arithmetic"),
        (GRAPH, f"{INPUT}/1", {"as_int": 2**40}, "One example of input"),
        (GRAPH, f"{CALL}/forward_arg_names/0", "x=print()", "not a plain name"),
        (GRAPH, f"{CALL}/out_spec", json.dumps([1, IMPORTING]), "defaultdict"),
        (GRAPH, f"{CALL}/in_spec", "[1, {}]", "damaged"),
        (GRAPH, "graph_module/signature/input_specs/0/parameter/parameter_name", 'a")', "plain"),
        (GRAPH, "graph_module/graph", 5, "damaged"),
        (WEIGHTS, f"{WEIGHT}/use_pickle", True, "pickled"),
        (WEIGHTS, f"{WEIGHT}/path_name", "../sample_inputs/model.pt", "path_name"),
        (WEIGHTS, f"{WEIGHT}/path_name", "weight_99", "does not hold the values of 0.weight"),
        (WEIGHTS, f"{WEIGHT}/tensor_meta/sizes/0", {"as_int": 5}, "does not hold the values"),
        (WEIGHTS, f"{WEIGHT}/tensor_meta/strides/0", {"as_int": -1}, "does not hold the values"),
    ],
)
def test_a_changed_document_is_refused(good, tmp_path, entry, where, value, message):
    upload = changed(good, tmp_path / "upload.pt2", entry, where, value)
    with pytest.raises(InputError, match=f"^upload.pt2 cannot be used.*{message}"):
        admit_program(upload, tmp_path / "copy.pt2")
    assert [file.name for file in tmp_path.iterdir()] == ["upload.pt2"]


def test_a_few_bytes_cannot_stand_for_a_huge_tensor(good, tmp_path):
    meta = f"{WEIGHT}/tensor_meta"
    path = changed(good, tmp_path / "m.pt2", WEIGHTS, f"{meta}/strides/0", {"as_int": 0})
    with pytest.raises(InputError, match="far larger"):
        check_program(changed(path, path, WEIGHTS, f"{meta}/sizes/0", {"as_int": 10**10}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data/weights/model.pt", b"pickle", "no graph or tensor"),
        ("data/aotinductor/model/code.so", b"binary", "no graph or tensor"),
        ("data/constants/custom_obj_0", b"pickle", "no graph or tensor"),
        ("data/weights/weight_0", b"", "does not hold the values"),
        ("byteorder", b"big", "byteorder"),
        pytest.param(GRAPH, b"[" * 100_000, "damaged", id="deep"),
    ],
)
def test_a_changed_archive_is_refused(good, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        check_program(zipped(entries_of(good) | {name: content}, tmp_path / "m.pt2"))


def test_files_that_users_bring_by_mistake_are_named_for_what_they_are(good, tmp_path):
    path = tmp_path / "m.pt2"
    mistakes = {
        "pickle from torch.save": lambda: torch.save(cnn().state_dict(), path),
        "cut short": lambda: path.write_bytes(good.read_bytes()[:2000]),
        "zipped again": lambda: zipped(entries_of(good), path, zipfile.ZIP_DEFLATED),
        "not laid out": lambda: zipped({"serialized_state_dict.pt": b"old"}, path),
        r"training mode. Export model.eval\(\)": lambda: save(cnn().train(), path),
        "There is no file": path.unlink,
    }
    for message, make in mistakes.items():
        make()
        with pytest.raises(InputError, match=message):
            check_program(path)


def test_a_fixed_batch_is_refused_with_a_line_that_cures_it(tmp_path):
    with pytest.raises(InputError, match="batch size of input is fixed") as refusal:
        check_program(save(cnn().eval(), tmp_path / "m.pt2", shapes=None))
    line = str(refusal.value).partition(" and: ")[2]
    torch.export.save(eval(line, {"torch": torch, "model": cnn(), "input": X}), tmp_path / "m.pt2")
    check_program(tmp_path / "m.pt2")


def test_a_program_that_makes_no_sense_is_the_users_error(good, tmp_path):
    upload = changed(good, tmp_path / "m.pt2", GRAPH, f"{INPUT}/1", {"as_int": 7})
    with pytest.raises(InputError, match=r"m\.pt2 does not run"):
        from_program(upload)


@pytest.mark.parametrize(
    "text",
    [
        "Symbol('s1').__class__",
        "Integer('1')",
        "Add('print(1)')",
        "Mul(Integer(2), evaluate=print())",
        "Pow(Integer(9), Integer(999999999))",
        "Pow(Pow(Integer(9), Integer(4)), Integer(4))",
        "9**9**9",
        pytest.param("Add(" * 500 + ")" * 500, id="deep"),
    ],
)
def test_a_size_is_arithmetic_and_nothing_else(text):
    assert size_expression("Mul(Integer(4),  Symbol('s7', positive=True))  # note") == (
        "Mul(Integer(4), Symbol('s7', positive=True))"
    )
    with pytest.raises(ValueError, match="not arithmetic"):
        size_expression(text)


def test_each_listed_operator_exists():
    assert all(callable(operator_named(target)) for target in OPERATORS)
