"""Every way of saving the same rows gives the same examples, or a message that names the cause."""

import gzip
import io
import json
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from qatforge.errors import InputError
from qatforge.qat.data import sentences
from qatforge.qat.data.labels import Classes
from qatforge.qat.data.sentences import Sentences, padded_length
from qatforge.qat.data.sources import Source
from qatforge.qat.models import load_model
from qatforge.spec import JobSpec

ROWS = [("warm, clever", 1), ('a " dull " film', 0), ("very good", 1)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
CSV = 'text,label\n"warm, clever",1\n"a "" dull "" film",0\nvery good,1\n'
TSV = 'sentence\tlabel\nwarm, clever\t1\na " dull " film\t0\nvery good\t1\n'
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_class_names():
    features = {"label": {"names": ["positive", "negative"], "_type": "ClassLabel"}}
    table = pa.Table.from_pylist([{"text": text, "label": 1 - label} for text, label in ROWS])
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    return parquet(table.replace_schema_metadata(about))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return load_model(tiny.classifier(tmp_path_factory.mktemp("model")))


@pytest.fixture
def read(loaded, tmp_path):
    def read(name, content, whole=False, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = Source.open(path, tmp_path / "scratch", read.notes, scored=True, whole=whole)
        classes = Classes.of(loaded.config)
        return Sentences(source, loaded, JobSpec(**options), 64, coarse=False, classes=classes)

    read.notes = []
    return read


def decoded(examples, loaded):
    rows = np.arange(len(examples))
    inputs = examples.inputs(rows)
    kept = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
    texts = [loaded.tokenizer.decode(ids[mask][1:-1]) for ids, mask in kept]
    return list(zip(texts, examples.labels(rows).tolist(), strict=True))


SAME = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": 'Text ;LABEL\nwarm, clever;1\n"a "" dull "" film";0\nvery good;1\n;\n;\n',
    "tabs.csv": TSV,
    "title.csv": "Reviews of May,\nExported,2024-05-01\n\n" + CSV,
    "sep.csv": "sep=,\n" + CSV,
    "blank-rows.csv": CSV.replace("\nvery", "\n\n  \nvery") + "\n\n",
    "extra.csv": ',label,id,text,\n0,1,a,"warm, clever",\n1,0,b,a " dull " film,\n2,1,c,very good,',
    "other-names.csv": CSV.replace("text,label", "Opinion,Verdict"),
    "names.csv": CSV.replace(",1", ", Positive").replace(",0", ",negative."),
    "floats.csv": CSV.replace(",1", ",1.0").replace(",0", ",0e0"),
    "line-break.csv": CSV.replace("warm, ", "warm,\n\n"),
    "unquoted.tsv": TSV,
    "quoted.tsv": 'text\tlabel\n"warm,\nclever"\t"1"\n"a "" dull "" film"\t0\nvery good\t1',
    "excel.txt": TSV,
    "gzipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSONL,
    "lines.json": JSONL.replace("text", "Text"),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "last-commas.jsonl": JSONL.replace("}", ", }"),
    "last-commas.json": json.dumps({"data": RECORDS}).replace("}", ",}").replace("]", ",\n]"),
    "table.parquet": parquet(pa.Table.from_pylist(RECORDS)),
    "other-order.parquet": with_class_names(),
    "mac.zip": zipped({"my/a.csv": CSV, "my/README.md": "Hi", "__MACOSX/my/._a.csv": "\0"}),
    "shards.zip": zipped({f"{i}.jsonl": json.dumps(record) for i, record in enumerate(RECORDS)}),
}


@pytest.mark.parametrize("name", SAME)
def test_same_rows(read, loaded, name):
    assert decoded(read(name, SAME[name]), loaded) == ROWS


REFUSED = {
    "empty.csv": ("", "empty.csv is empty"),
    "blank.jsonl": ("\n \n", "blank.jsonl is empty"),
    "header.csv": ("text,label\n", "header.csv is empty"),
    "no-text.csv": ("id,label\n1,0\n", 'no column "text". Its columns are id, label. .*--text-col'),
    "two.csv": ("pro,con\nvery good,very bad\n", "several columns of text: pro, con"),
    "twice.csv": ("text,Text\na b,c d\n", 'two columns named "text"'),
    "headless.tsv": ("very good\t1\nvery bad\t0\n", "no header: line 1"),
    "comma.csv": (CSV + "bad, cold,0\n", "line 5: .* this row has 3"),
    "short.tsv": (TSV + "bad\n", "line 5: .* this row has 1"),
    "quote.csv": (CSV + '"bad,0\ncold,0\n', "line 5: a quote is not closed"),
    "label.csv": (SAME["line-break.csv"] + "bad,2\n", "line 7: '2' is not one of .*NEGATIVE, POS"),
    "half.csv": (CSV + "bad,0.5\n", "line 5: '0.5' is not one of"),
    "gap.csv": (CSV + "bad,\n", "line 5: the row has no label"),
    "broken.jsonl": (JSONL + '{"text": bad}\n' + JSONL, "line 4: .* not valid JSON"),
    "wrapped.json": (json.dumps({"a": {"data": []}, "data": [*RECORDS, 7]}, indent=1), "line 18:"),
    "cut.json": (json.dumps(RECORDS)[:-1], "ends early"),
    "deep.json": ('{"text":' * 100_000, "not valid JSON"),
    "nested.jsonl": ('{"text": {"en": "good"}}', "line 1: the text is a dict"),
    "latin.csv": ("text\ncafé\n".encode("cp1252"), "not UTF-8"),
    "utf-16.txt": (TSV.encode("utf-16"), "not UTF-8"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], "cut short"),
    "cut.parquet": (SAME["table.parquet"][:-9], "cut short"),
    "book.xlsx": ("PK", "not a kind of file that can be read. Give CSV"),
    "splits.zip": (zipped({"train.csv": CSV, "test.csv": CSV}), "more than one split"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(read, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("option", ["text_column", "label_column"])
def test_a_chosen_column_that_is_missing(read, option):
    message = f'no column "stars". Its columns are text, label. .*--{option.replace("_", "-")}'
    with pytest.raises(InputError, match=message):
        read("a.csv", CSV, **{option: "stars"})


def test_quotes_in_an_unquoted_tsv_join_no_rows(read, loaded):
    rows = [('" very good', 1), ('" dull " film', 0), ('bad "', 0), ('" cold', 0)]
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert decoded(read("a.tsv", content), loaded) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\nwarm, clever\nbad, cold\n"),
        ("a.txt", "warm, clever\n\nbad, cold\n"),
        ("a.json", '["warm, clever", "bad, cold"]'),
        ("a.tsv", "text\tlabel\nwarm, clever\t-1\nbad, cold\t-1\n"),
    ],
)
def test_labels_are_optional(read, loaded, name, content):
    examples = read(name, content)
    assert not examples.labelled
    assert [text for text, _ in decoded(examples, loaded)] == ["warm, clever", "bad, cold"]


@pytest.mark.parametrize(("header", "chosen"), [("premise,hypothesis", None), ("a,b", "A, b")])
def test_pairs(read, loaded, header, chosen):
    examples = read("a.csv", f"{header},label\nvery good,a film,1\n", text_column=chosen)
    assert decoded(examples, loaded) == [("very good [SEP] a film", 1)]


def test_a_comma_in_a_text_stays_where_a_last_comma_goes(read, loaded):
    examples = read("a.jsonl", '{"text": "good \\" ,] bad", "label": 1,}\n' * 2)
    assert decoded(examples, loaded) == [('good ", [UNK] bad', 1)] * 2


def test_what_is_left_out_is_told(read):
    assert len(read("a.csv", "My reviews\n" + CSV + ",1\n ,0\nTotal,3\n")) == 3
    assert read.notes == [
        "a.csv: the header is on line 2; what is above is left out.",
        "Left out the row of totals at a.csv, line 8.",
        "Rows left out for having no text: 2, from a.csv, line 6.",
    ]


def test_a_label_that_is_a_name_is_not_taken_for_a_number():
    assert [Classes(["1", "2", "3"]).find(label) for label in (0, 1, "3.0")] == [None, 0, 2]
    assert Classes(["crane", "crane", "tench, Tinca"]).find("crane") is None
    assert Classes(["crane", "crane", "tench, Tinca"]).find("tinca") == 2
    assert [Classes(["A+", "A-", "A"]).find(label) for label in ("a", "a-")] == [2, 1]


def test_json_rows_across_the_readers_pieces(read):
    rows = [{"text": "good " * (index % 500 + 1), "label": index % 2} for index in range(2000)]
    examples = read("a.json", json.dumps(rows, indent=1))
    assert examples.labels(np.arange(len(examples))).tolist() == [0, 1] * 1000


def test_training_data_is_read_only_as_far_as_needed(read, monkeypatch):
    monkeypatch.setattr(sentences, "LEAST_READ", 1000)
    content = "text,label\n" + "very good,1\n" * 500
    assert len(read("a.csv", content + "broken\n")) < 100
    assert "larger than this job needs" in read.notes[0]
    assert len(read("a.csv", content, steps=100)) == len(read("a.csv", content, whole=True)) == 500


def test_memory_does_not_grow_with_the_data(read):
    def peak(count):
        content = b"text,label\n" + (b"very good " * 400 + b",1\n") * count
        tracemalloc.start()
        try:
            examples = read("a.csv", content)
            assert len(examples) == count
            return tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes()
        finally:
            tracemalloc.stop()

    assert peak(15_000) < 1.3 * peak(1_500)


def test_few_lengths_for_a_gpu():
    lengths = {padded_length(length, coarse=True) for length in range(1, 513)}
    assert lengths == {16, 32, 48, 64, 96, 128, 192, 256, 384, 512}
