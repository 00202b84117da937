import hashlib
import pickle
import random

import pytest
from serving import Caller, model_files, objects, ok, problem, serve, until

SIZE = 21_000_000  # several parts on S3, and read straight from the socket
CONTENT = random.Random(0).randbytes(SIZE)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


def begin(caller, sha256=SHA256, size=SIZE):
    return caller.http.post("/v1/uploads", json={"sha256": sha256, "size": size})


def append(caller, start, content):
    headers = {"Upload-Offset": str(start)}
    return caller.http.patch(f"/v1/uploads/{SHA256}", content=content, headers=headers)


def open_append(caller, start=0):
    """A request whose body the server has begun to wait for."""
    size = SIZE - start
    headers = {"Upload-Offset": start, "Content-Length": size, "Expect": "100-continue"}
    connection = caller.connect("PATCH", f"/v1/uploads/{SHA256}", headers)
    assert connection.recv(1000).startswith(b"HTTP/1.1 100")
    return connection


def name_it(caller, name="train.csv"):
    return caller.http.post("/v1/datasets", json={"files": [{"name": name, "sha256": SHA256}]})


def test_a_form_keeps_names_and_checksums_and_deleting_frees_the_storage(server, alice):
    before = set(objects(server.backend.store))
    response = alice.upload("dataset", {"set/träin 1.csv": CONTENT, "set/empty": b""})
    assert response.status_code == 201
    dataset = response.json()
    assert dataset["name"] == "set"
    assert dataset["files"] == [
        {"name": "set/empty", "size": 0, "sha256": hashlib.sha256().hexdigest()},
        {"name": "set/träin 1.csv", "size": SIZE, "sha256": SHA256},
    ]
    assert alice.get(f"/v1/datasets/{dataset['id']}") == dataset
    assert alice.stored() == SIZE

    assert alice.http.delete(f"/v1/datasets/{dataset['id']}").status_code == 204
    assert alice.stored() == 0
    assert set(objects(server.backend.store)) <= before
    problem(alice.http.get(f"/v1/datasets/{dataset['id']}"), 404)


def test_content_is_stored_once_and_stays_until_its_last_holder_goes(alice):
    first = ok(alice.upload("dataset", {"a.csv": CONTENT}))
    assert ok(alice.upload("dataset", {"a.csv": CONTENT})) == first
    assert ok(begin(alice))["offset"] == SIZE
    second = ok(name_it(alice, "b.csv"))
    assert alice.stored() == SIZE

    alice.http.delete(f"/v1/datasets/{first['id']}")
    job = alice.wait(alice.submit(data=second["id"]))
    assert f"input b.csv {SIZE}" in alice.log(job["id"])


def test_a_checksum_gives_no_access_to_another_tenants_content(alice, new_tenant):
    ok(alice.upload("dataset", {"a.csv": CONTENT}))
    bob = new_tenant()
    assert "not uploaded" in problem(name_it(bob), 409)
    assert ok(begin(bob))["offset"] == 0


def test_an_upload_goes_on_after_broken_connections(alice):
    assert ok(begin(alice))["offset"] == 0
    offset = 0
    for end in (3_000_000, 5_000_001, 6_000_000):  # the last has a small body
        with open_append(alice, offset) as connection:
            connection.sendall(CONTENT[offset:end])
        offset = until(lambda old=offset: (new := ok(begin(alice))["offset"]) > old and new)
        assert offset <= end
    assert f"at byte {offset}" in problem(append(alice, offset + 1, b"x"), 409)

    assert ok(append(alice, offset, CONTENT[offset:]))["offset"] == SIZE
    assert ok(name_it(alice))["files"][0]["sha256"] == SHA256
    assert alice.stored() == SIZE


def test_a_retry_that_overlaps_what_arrived_replaces_it(alice):
    ok(begin(alice))
    ok(append(alice, 0, CONTENT[:100]))
    ok(append(alice, 100, b"wrong"))
    assert ok(append(alice, 0, CONTENT[:50]))["offset"] == 105
    assert ok(append(alice, 100, CONTENT[100:]))["offset"] == SIZE
    assert alice.stored() == SIZE


def test_bytes_that_are_not_the_declared_ones_are_dropped(alice):
    ok(begin(alice, size=5))
    assert "past the size" in problem(append(alice, 0, b"123456"), 413)
    assert "SHA-256" in problem(append(alice, 0, b"12345"), 422)
    assert alice.stored() == 0
    problem(name_it(alice), 409)


def test_api_processes_share_keys_uploads_and_jobs(tmp_path, server, alice):
    with serve(tmp_path, workers=0, **server.settings) as second:
        elsewhere = Caller(second.url, alice.http.headers["Authorization"].split()[1])
        ok(begin(alice))
        ok(append(alice, 0, CONTENT[:100]))
        ok(append(elsewhere, ok(begin(elsewhere))["offset"], CONTENT[100:]))
        job_id = alice.submit(data=ok(name_it(alice))["id"])
        assert list(elsewhere.events(job_id).values())[-1]["stage"] == "report"


def test_an_empty_file_needs_no_bytes(alice):
    empty = hashlib.sha256().hexdigest()
    assert ok(begin(alice, empty, 0)) == {"sha256": empty, "size": 0, "offset": 0}
    ok(alice.upload("dataset", {"a.csv": CONTENT}))
    files = [{"name": "a.csv", "sha256": SHA256}, {"name": "b", "sha256": empty}]
    assert len(ok(alice.http.post("/v1/datasets", json={"files": files}))["files"]) == 2


WEIGHTS = model_files()["model.safetensors"]
BAD_UPLOADS = {
    "truncated": ("model", model_files() | {"model.safetensors": WEIGHTS[:-1]}),
    "is a pickle": ("model", {"model.pt": pickle.dumps({})}),
    "pytorch_model.bin is a pickle": ("model", {"config.json": b"{}", "pytorch_model.bin": b"x"}),
    "auto_map": ("model", model_files() | {"config.json": b'{"auto_map": {"a": "b"}}'}),
    "no config.json": ("model", {"m/model.safetensors": WEIGHTS, "m/notes.txt": b"x"}),
    "not a kind of file": ("dataset", {"train.docx": b"x"}),
    "train.csv is empty": ("dataset", {"train.csv": b""}),
    "'../x.csv' cannot name a file": ("dataset", {"../x.csv": b"x"}),
    "'/etc/x.csv' cannot name a file": ("dataset", {"/etc/x.csv": b"x"}),
    "both a file and a folder": ("dataset", {"a": b"x", "a/b.csv": b"y"}),
}


@pytest.mark.parametrize("message", BAD_UPLOADS)
def test_a_bad_upload_is_refused_at_once_and_leaves_nothing(alice, message):
    assert message in problem(alice.upload(*BAD_UPLOADS[message]), 422)
    assert alice.stored() == 0


def test_a_wrong_form_is_explained(alice):
    post = alice.http.post
    assert 'field "file"' in problem(post("/v1/datasets", files={"data": ("a.csv", b"x")}), 422)
    assert "Two files" in problem(post("/v1/datasets", files=[("file", ("a", b"x"))] * 2), 422)
    assert "multipart" in problem(post("/v1/datasets", content=b"a,b"), 415)
    cut = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\na,b'
    for content_type in ("multipart/form-data; boundary=b", "multipart/form-data"):
        response = post("/v1/datasets", content=cut, headers={"Content-Type": content_type})
        assert "cut short" in problem(response, 400)
    assert alice.stored() == 0


def test_the_limits_on_size_and_storage_hold_however_the_bytes_come(alice):
    def chunked(size):
        head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
        body = iter([head, *[bytes(10**6)] * size, b"\r\n--b--\r\n"])
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        return alice.http.post("/v1/datasets", content=body, headers=headers)

    assert "at most 30.0 MB" in problem(begin(alice, size=30_000_001), 413)
    assert "at most 30.0 MB" in problem(chunked(31), 413)
    ok(chunked(29))
    assert "storage limit of 50.0 MB" in problem(begin(alice, size=22_000_000), 413)
    assert "storage limit of 50.0 MB" in problem(chunked(22), 413)
    assert alice.stored() == 29_000_000


def test_open_uploads_are_limited_for_each_tenant(alice, new_tenant):
    ok(begin(alice))
    connections = [open_append(alice) for _ in range(2)]
    assert "2 uploads open" in problem(alice.upload("dataset", {"a.csv": b"x"}), 429)
    ok(new_tenant().upload("dataset", {"a.csv": b"x"}))
    for connection in connections:
        connection.close()
    until(lambda: alice.upload("dataset", {"a.csv": b"x"}).is_success)
