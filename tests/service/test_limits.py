"""Input past the default limits, against a server whose memory is capped."""

import itertools
import json
from contextlib import suppress

import psutil
import pytest
import serving
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import ok, problem

from qatforge.errors import InputError
from qatforge.service.api.json_limits import check_json_shape
from qatforge.service.settings import Settings

JSON = {"Content-Type": "application/json"}
HEADROOM = 100_000_000


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with serving.serve(tmp_path_factory.mktemp("capped"), workers=0) as server:
        server.submit()
        process = psutil.Process(server.api.popen.pid)
        cap = process.memory_info().data + HEADROOM
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        yield server
        ok(server.http.get("/readyz"))


@pytest.mark.parametrize(
    ("path", "content_type", "size"),
    [
        ("/v1/models", "multipart/form-data; boundary=b", 200 * 10**9 + 1),
        ("/v1/jobs", "application/json", 2 * 10**6 + 1),
        ("/v1/jobs/x/cancel", "multipart/form-data; boundary=b", 10**12),
    ],
)
def test_a_declared_size_is_refused_before_any_byte_is_sent(capped, path, content_type, size):
    headers = {"Content-Type": content_type, "Content-Length": size, "Expect": "100-continue"}
    with capped.connect("POST", path, headers) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_json_body_without_end_is_cut_off(capped):
    endless = itertools.repeat(b" " * 2**16)
    assert "2.0 MB" in problem(capped.http.post("/v1/jobs", content=endless, headers=JSON), 413)


def test_a_form_header_without_end_is_cut_off(capped):
    endless = itertools.chain([b"--b\r\nName: "], itertools.repeat(b"x" * 2**16))
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    problem(capped.http.post("/v1/datasets", content=endless, headers=headers), 400)


def test_a_request_header_without_end_is_cut_off(capped):
    sent = 0
    with capped.connect("GET", "/healthz", {}) as connection, suppress(ConnectionError):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nName: ")
        while sent < HEADROOM:
            sent += connection.send(b"x" * 2**16)
    assert sent < HEADROOM / 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[" * 1_900_000, "nested at most 32"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested at most 32"),
        ('"' + '\\"' * 900_000, "not valid JSON"),
        (json.dumps({"model": "m", "skip": [0] * 600_000}), "at most 20,000 values"),
        (json.dumps({"model": "m", "skip": [0] * 19_000}), "skip"),
        ('"' * 1_900_000, "at most 20,000 values"),
        (json.dumps({"model": "m", "rules": [{"x": 0}] * 9_000}), "rules"),
        (json.dumps({"model": "m"} | {f"k{index}": 0 for index in range(19_000)}), "k0"),
        ('{"model": "m", "lr": NaN, "name": "\\ud800"}', "lr"),
    ],
    ids=range(9),
)
def test_json_that_is_made_to_cost_is_refused(capped, body, message):
    assert message in problem(capped.http.post("/v1/jobs", content=body, headers=JSON), 422)


def test_too_many_files_are_refused(capped):
    files = [{"name": f"{index}", "sha256": "0" * 64} for index in range(2001)]
    assert "2000" in problem(capped.http.post("/v1/models", json={"files": files}), 422)


def test_an_upload_larger_than_the_cap_streams_through(capped, tmp_path):
    path = tmp_path / "big.csv"
    with path.open("wb+") as file:
        file.truncate(2 * HEADROOM)
        dataset = ok(capped.upload("dataset", {"big.csv": file}))
    assert dataset["size"] == 2 * HEADROOM
    capped.http.delete(f"/v1/datasets/{dataset['id']}")


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


TEXT = st.text('[]{}"\\a', max_size=5)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)
)
def test_depth_is_counted_outside_strings(value):
    body = json.dumps([[value]]).encode()
    check_json_shape(body, Settings.model_construct(max_json_depth=depth(value) + 2))
    with pytest.raises(InputError, match="nested"):
        check_json_shape(body, Settings.model_construct(max_json_depth=depth(value) + 1))
