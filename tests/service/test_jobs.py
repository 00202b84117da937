import hashlib
import json
import math
from concurrent.futures import ThreadPoolExecutor

import cheap_job
import pytest
from serving import model_files, ok, problem, until

from qatforge import Client

ENDLESS = {"steps": 10**6, "lr": 0.05}


def occupy_worker(caller):
    job_id = caller.submit(**ENDLESS)
    caller.wait(job_id, lambda job: job["step"])
    return job_id


def test_a_job_streams_its_events_and_leaves_checked_artifacts(alice):
    data = ok(alice.upload("dataset", {"Train.TSV": b"a\tb\n"}))["id"]
    job_id = alice.submit(data=data, steps=7, seed=3, name="first")
    events = alice.events(job_id)
    assert list(events) == list(range(1, len(events) + 1))
    assert [event["step"] for event in events.values() if event["loss"]] == [1, 2, 3, 4, 5, 6, 7]
    assert (events[1]["stage"], events[len(events)]["stage"]) == ("load", "report")

    job = alice.job(job_id)
    assert (job["status"], job["name"], job["step"], job["attempts"]) == (
        "succeeded",
        "first",
        7,
        1,
    )
    assert job["report"]["layers"][0]["name"] == "fc"
    assert "input Train.TSV 4" in alice.log(job_id)
    assert "['config.json', 'model.safetensors']" in alice.log(job_id)
    artifacts = alice.get(f"/v1/jobs/{job_id}/artifacts")
    assert [file["name"] for file in artifacts] == ["model.bin", "report.html", "report.json"]
    for file in artifacts:
        content = alice.http.get(f"/v1/jobs/{job_id}/artifacts/{file['name']}").content
        assert (len(content), hashlib.sha256(content).hexdigest()) == (file["size"], file["sha256"])

    assert list(alice.events(job_id, **{"Last-Event-ID": "12"})) == list(events)[12:]
    over = alice.http.get(f"/v1/jobs/{job_id}/events", params={"after": len(events)})
    assert over.status_code == 204


def test_downloads_take_ranges_and_pages_run_nothing(alice):
    url = f"/v1/jobs/{alice.wait(alice.submit())['id']}/artifacts"
    whole = cheap_job.expected(seed=0, steps=3)

    def get(**headers):
        return alice.http.get(f"{url}/model.bin", headers=headers)

    for asked, part in {"3-9": whole[3:10], "4000-": whole[4000:], "-5": whole[-5:]}.items():
        response = get(Range=f"bytes={asked}")
        assert (response.status_code, response.content) == (206, part)
    assert get(Range="bytes=4090-9999").headers["content-range"] == "bytes 4090-4095/4096"
    assert get(Range="bytes=0-1,5-6").content == whole
    assert get(Range="bytes=0-1", **{"If-Range": '"other"'}).content == whole
    assert get(Range="bytes=0-1", **{"If-Range": get().headers["etag"]}).content == whole[:2]
    problem(get(Range="bytes=4096-"), 416)
    problem(alice.http.get(f"{url}/..%2F..%2Fqatforge.sqlite"), 404)

    assert get().headers["content-disposition"].startswith("attachment")
    page = alice.http.get(f"{url}/report.html").headers
    assert page["content-security-policy"].startswith("sandbox;")
    assert page["x-content-type-options"] == "nosniff"


def test_deleting_everything_frees_everything(alice):
    job_id = alice.submit(steps=20, lr=0.02)
    alice.http.delete(f"/v1/models/{alice.model}")  # The job holds its own copy.
    assert alice.wait(job_id)["status"] == "succeeded"
    assert alice.http.delete(f"/v1/jobs/{job_id}").status_code == 204
    problem(alice.http.get(f"/v1/jobs/{job_id}/log"), 404)
    until(lambda: alice.stored() == 0)


def test_cancel_ends_queued_and_running_jobs(alice):
    running, queued = occupy_worker(alice), alice.submit()
    process = alice.job_process(running)
    assert "Cancel it first" in problem(alice.http.delete(f"/v1/jobs/{running}"), 409)
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(alice.events, running)
        for job_id in (queued, running):
            assert ok(alice.http.post(f"/v1/jobs/{job_id}/cancel"))["status"] == "cancelled"
        assert stream.result()
    until(lambda: not process.is_running())

    done = alice.wait(alice.submit())["id"]
    assert ok(alice.http.post(f"/v1/jobs/{done}/cancel"))["status"] == "succeeded"
    assert (alice.job(queued)["attempts"], alice.job(running)["status"]) == (0, "cancelled")
    assert alice.get(f"/v1/jobs/{running}/artifacts") == []


def test_an_idempotency_key_makes_one_job(alice, new_tenant):
    def post(caller, **request):
        body = {"model": "acme/tiny", **request}
        return caller.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(6) as threads:
        responses = list(threads.map(post, [alice] * 6))
    assert {response.status_code for response in responses} == {202}
    (job_id,) = {response.json()["id"] for response in responses}
    assert "another request" in problem(post(alice, steps=1), 422)
    assert ok(post(new_tenant()))["id"] != job_id


def test_a_hub_name_is_resolved_to_a_commit_by_the_worker(alice):
    job = alice.wait(alice.submit(model="acme/tiny"))
    assert (job["status"], job["model_revision"]) == ("succeeded", "c0" * 20)


def test_only_the_operators_tenant_gets_the_operators_private_models(server, alice):
    operator = server.tenant("default")
    for name in ("acme/private", f"acme/private@{'c0' * 20}"):
        assert operator.wait(operator.submit(model=name))["status"] == "succeeded"
    job = alice.wait(alice.submit(model=name))
    assert job["status"] == "failed" and "input" not in alice.log(job["id"])


def test_figures_that_are_not_finite_reach_the_sdk(server, alice):
    job = alice.submit(text_column="ruined")
    with Client(server.url, alice.http.headers["Authorization"].split()[1]) as client:
        event = next(event for event in client.job(job).events() if event.loss is not None)
        report, (listed,) = client.job(job).wait().report, client.jobs()
    assert math.isnan(event.loss) and math.isnan(listed.report.scores.rounded)
    assert math.isnan(report.kl.rounded) and math.isnan(report.curve[0].loss)
    assert report.worst_kl == report.layers[0].error == math.inf
    assert alice.http.get(f"/dashboard/jobs/{job}").is_success
    assert alice.http.get("/dashboard/compare").is_success


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scheme": "w99"}, "w99"),
        ({"shceme": "w8a8"}, 'Did you mean "scheme"'),
        ({"steps": -1}, "steps cannot be -1"),
        ({"model": "/etc/passwd"}, "cannot name a path"),
        ({"model": "../home"}, "cannot name a path"),
        ({"data": "train.csv"}, "cannot name a path"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(alice, fields, message):
    response = alice.http.post("/v1/jobs", json={"model": "acme/tiny", **fields})
    assert message in problem(response, 422)
    assert alice.get("/v1/jobs")["items"] == []


@pytest.mark.parametrize(
    ("quirk", "fault", "attempts", "message"),
    [
        ("bad-input", "input", 1, "model has no such column."),
        ("bad-export", "verification", 1, "3 codes differ."),
        ("greedy", "input", 1, "The job passed the limit of 0.3 GB of memory."),
        ("bug", "service", 2, "Gave up after 2 failed attempts. The last: RuntimeError: a bug"),
        ("crash", "service", 2, "Gave up after 2 failed attempts. The last: The job's process"),
    ],
)
def test_only_the_services_faults_are_retried_and_not_for_ever(
    alice, quirk, fault, attempts, message
):
    job = alice.wait(alice.submit(text_column=quirk))
    assert (job["status"], job["fault"], job["attempts"]) == ("failed", fault, attempts)
    assert job["error"].startswith(message)
    assert ("Traceback" in alice.log(job["id"])) == (quirk == "bug")
    assert alice.stored() == sum(map(len, model_files().values()))


def test_a_jobs_process_gets_no_credentials(server, alice):
    job_id = alice.wait(alice.submit(text_column="environment"))["id"]
    environment = json.loads(alice.log(job_id).splitlines()[3])
    assert environment["HF_HUB_OFFLINE"] == "1"
    assert environment["HOME"].endswith("job-home")
    assert not [value for value in environment.values() if "hush" in value or "://" in value]
    assert "hush" not in str(server.api.running("warm")[0].environ())


def test_the_log_and_the_events_of_a_job_are_bounded(alice):
    job_id = alice.wait(alice.submit(text_column="noisy", steps=2000))["id"]
    log = alice.log(job_id)
    assert len(log) < 1_200_000
    assert "bytes left out" in log and "the last word" in log
    steps = [event["step"] for event in alice.events(job_id).values() if event["loss"]]
    assert 500 < len(steps) < 1500 and steps[-1] == 2000


def test_priority_orders_a_tenants_jobs(alice):
    blocker = occupy_worker(alice)
    ids = [alice.submit(priority=priority) for priority in (0, -5, 7, 0)]
    alice.http.post(f"/v1/jobs/{blocker}/cancel")
    order = sorted(range(4), key=lambda index: alice.wait(ids[index])["started"])
    assert order == [2, 0, 3, 1]


def test_a_backlog_is_limited_and_starves_no_other_tenant(alice, new_tenant):
    blocker = occupy_worker(alice)
    backlog = [alice.submit(priority=100) for _ in range(24)]
    refused = alice.http.post("/v1/jobs", json={"model": alice.model})
    assert "25 unfinished jobs" in problem(refused, 429)
    bob = new_tenant()
    late = bob.submit(priority=-100)
    alice.http.post(f"/v1/jobs/{blocker}/cancel")
    # Each pick is a fair coin, so this fails once in 2**24 runs.
    assert bob.wait(late)["started"] < (alice.job(backlog[-1])["started"] or "never")


def test_lists_are_paged_newest_first(alice):
    done = alice.wait(alice.submit())["id"]
    ids = [done, occupy_worker(alice), *(alice.submit() for _ in range(3))]
    pages = [alice.get("/v1/jobs", limit=2)]
    while pages[-1]["next"]:
        pages.append(alice.get("/v1/jobs", limit=2, after=pages[-1]["next"]))
    assert [len(page["items"]) for page in pages] == [2, 2, 1]
    assert [job["id"] for page in pages for job in page["items"]] == ids[::-1]

    (job,) = alice.get("/v1/jobs", status="succeeded")["items"]
    assert (job["id"], job["report"]["scores"]["float"], job["report"]["layers"]) == (done, 0.9, [])
    assert [model["id"] for model in alice.get("/v1/models")["items"]] == [alice.model]


def test_open_streams_are_limited_and_free_their_seats(alice):
    url = f"/v1/jobs/{occupy_worker(alice)}/events"

    def status():
        with alice.http.stream("GET", url) as response:
            return response.status_code

    connections = [alice.connect("GET", url, {}) for _ in range(3)]
    for connection in connections:
        assert b"200" in connection.recv(12)
    until(lambda: status() == 429)
    connections[0].close()
    until(lambda: status() == 200)
    for connection in connections:
        connection.close()
