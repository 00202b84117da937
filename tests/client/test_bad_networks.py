import random
import re
import socket

import cheap_job
import pytest
import serving

from qatforge import Client, InputError
from qatforge.client import ChecksumError, Unauthorized, Unreachable

MODEL_BIN = r"GET \S+/artifacts/model.bin"


@pytest.fixture
def job(client, relay, model):
    return Client(relay.url).job(client.submit(model).wait().id)


def flip(data):
    return data.replace(cheap_job.expected(0, 3)[:64], b"x" * 64, 1)


def test_a_lost_answer_does_not_start_a_second_job(relay, client, model):
    relay.spoil("POST /v1/jobs ", received=0)
    job = Client(relay.url).submit(model, name="once")
    assert len(relay.requests("POST /v1/jobs ")) == 2
    assert [found.id for found in client.jobs() if found.info.name == "once"] == [job.id]


def test_a_broken_upload_goes_on_and_a_whole_one_is_not_sent_again(relay, tmp_path):
    data = tmp_path / "large.txt"
    data.write_bytes(random.Random(0).randbytes(6_000_000))
    relay.spoil("PATCH", sent=4_000_000)
    for _ in range(2):
        assert Client(relay.url).upload_dataset(data).size == 6_000_000
    first, second = (int(re.search(r"Offset: (\d+)", h)[1]) for h in relay.requests("PATCH"))
    assert first == 0 and 0 < second < 4_000_000


def test_events_arrive_once_each_through_broken_streams(relay, model):
    relay.spoil(r"GET \S+/events", received=700, times=4)
    job = Client(relay.url).submit(model, steps=30, lr=0.02)
    assert [event.step for event in job.events() if event.stage == "train"] == [*range(1, 31)]
    assert job.status == "succeeded"


def test_a_broken_download_goes_on_from_where_it_broke(job, relay, tmp_path):
    relay.spoil(MODEL_BIN, received=2000, times=2)
    out = job.download(tmp_path / "out")
    assert (out / "model.bin").read_bytes() == cheap_job.expected(0, 3)
    assert ["Range" in head for head in relay.requests(MODEL_BIN)] == [False, True, True]
    assert sorted(path.name for path in out.iterdir()) == [file.name for file in job.artifacts()]


def test_a_later_download_completes_what_an_earlier_one_left(job, relay, tmp_path):
    relay.spoil(MODEL_BIN, received=2000)
    with pytest.raises(Unreachable):
        Client(relay.url, patience=0).job(job.id).download(tmp_path / "out")
    assert not {"model.bin", "report.json"} & {path.name for path in (tmp_path / "out").iterdir()}
    for _ in range(2):
        job.download(tmp_path / "out")
    assert ["Range" in head for head in relay.requests(MODEL_BIN)] == [False, True]


def test_damaged_bytes_are_fetched_again_and_never_kept(job, relay, tmp_path):
    relay.spoil(MODEL_BIN, change=flip, times=3)
    with pytest.raises(ChecksumError, match=r"model\.bin"):
        job.download(tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())
    assert (job.download(tmp_path / "out") / "model.bin").read_bytes() == cheap_job.expected(0, 3)


def test_a_download_replaces_nothing_unasked(job, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"report\.html exists"):
        job.download(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert not (tmp_path / "model.bin").exists()
    job.download(tmp_path, overwrite=True)
    assert (tmp_path / "report.html").read_text() != "mine"


def test_a_listed_name_cannot_leave_the_folder(job, relay, tmp_path):
    relay.spoil(r"GET \S+/artifacts ", change=lambda data: data.replace(b"model.bin", b"../ab.bin"))
    with pytest.raises(InputError, match="cannot name a file"):
        job.download(tmp_path / "out")


def test_a_service_that_never_answered_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("qatforge.client.connection.FIRST_CONTACT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable, match="qatforge serve"):
            Client(f"http://127.0.0.1:{closed.getsockname()[1]}", patience=10_000).jobs()


def test_keys_and_rate_limits(tmp_path, monkeypatch):
    with serving.serve(tmp_path, workers=0, requests_per_second=2, request_burst=1) as server:
        key = server.create_key("team")
        with pytest.raises(Unauthorized, match="QATFORGE_KEY"):
            Client(server.url).usage()
        monkeypatch.setenv("QATFORGE_URL", server.url)
        monkeypatch.setenv("QATFORGE_KEY", f"{key}\n")
        patient, hasty = Client(), Client(patience=0)
        assert [patient.usage().tenant for _ in range(2)] == ["team"] * 2
        with pytest.raises(Unreachable, match="Slow down"):
            for _ in range(20):
                hasty.usage()


def test_a_local_service_is_not_reached_through_a_proxy(server, relay, monkeypatch):
    monkeypatch.setenv("http_proxy", relay.url)
    monkeypatch.setenv("no_proxy", "")
    relay.process_request = lambda request, _: request.close()
    assert Client(server.url, patience=0).usage().tenant == "default"
