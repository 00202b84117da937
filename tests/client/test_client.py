import asyncio
import inspect
import subprocess
import sys

import cheap_job
import pytest

from qatforge import AsyncClient, Client, InputError, JobSpec
from qatforge.client import AsyncJob, Job, JobCancelled, JobFailed, JobRefused, NotFound


def test_a_job_from_paths_to_files(client, model, tmp_path):
    data = tmp_path / "train.csv"
    data.write_text("text\nfine\n")
    (model / "pytorch_model.bin").write_bytes(b"never sent")
    seen = []
    job = client.submit(model=str(model), data=data, scheme="w4a8", seed=7, progress=seen.append)

    out = job.wait().download(tmp_path / "out", progress=seen.append)

    assert (out / "model.bin").read_bytes() == cheap_job.expected(7, 3)
    assert (job.status, job.report.scheme, job.info.name) == ("succeeded", "w4a8", "model")
    assert "['config.json', 'model.safetensors']" in job.log() and "train.csv 10" in job.log()
    ends = {transfer.name: transfer.done == transfer.total > 0 for transfer in seen}
    assert ends == {"model": True, "train.csv": True, "the result": True}
    assert [event.step for event in job.events() if event.stage == "train"] == [1, 2, 3]


def test_the_asynchronous_client_does_the_same(server, model, tmp_path):
    async def one(client, seed):
        job = await client.submit(model, spec=JobSpec(steps=2, seed=9), seed=seed)
        stages = [event.stage async for event in job.events()]
        out = await (await job.wait()).download(tmp_path / str(seed))
        return stages[-1], (out / "model.bin").read_bytes()

    async def both():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(one(client, 1), one(client, 2))

    assert asyncio.run(both()) == [("report", cheap_job.expected(seed, 2)) for seed in (1, 2)]


def test_the_blocking_client_works_inside_a_running_loop(client):
    async def notebook_cell():
        return client.usage()

    assert asyncio.run(notebook_cell()).tenant == "default"


@pytest.mark.parametrize(("blocking", "asynchronous"), [(Client, AsyncClient), (Job, AsyncJob)])
def test_both_have_the_same_calls(blocking, asynchronous):
    def calls(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {n: list(inspect.signature(f).parameters) for n, f in members if n[0] != "_"}

    assert calls(blocking) == calls(asynchronous)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shceme": "w8a8"}, 'There is no option "shceme". Did you mean "scheme"?'),
        ({"scheme": "int8"}, 'There is no scheme "int8"'),
        ({"steps": -1}, "steps cannot be -1. Input should be greater than or equal to 0."),
        ({"rules": [{"nmae": "fc"}]}, 'There is no option "rules[0].nmae".'),
        ({"eval": "absent.csv"}, 'There is no file "absent.csv"'),
        ({"model": "./absent"}, 'There is no model at "./absent"'),
        ({"model": object()}, "an nn.Module with example_inputs"),
    ],
)
def test_bad_input_is_refused_before_any_request(arguments, message, relay, model):
    with pytest.raises(InputError) as refusal:
        Client(relay.url).submit(**{"model": model} | arguments)
    assert str(refusal.value).count(message) == 1 and "\n" not in str(refusal.value)
    assert not relay.heads


def test_each_way_of_ending_has_its_own_error(client, model):
    with pytest.raises(JobRefused, match="no such column"):
        client.submit(model, text_column="bad-input").wait()
    with pytest.raises(JobFailed) as failure:
        client.submit(model, text_column="bug").wait()
    assert not isinstance(failure.value, InputError)

    job = client.submit(model, steps=1000, lr=0.05)
    with pytest.raises(TimeoutError, match=job.id):
        job.wait(timeout=0.1)
    with pytest.raises(InputError, match="is still"):
        job.download("unused")
    with pytest.raises(JobCancelled):
        job.cancel().wait()
    job.delete()
    with pytest.raises(NotFound):
        client.job(job.id)


def test_lists_cross_pages_and_assets_are_reused(client, model, monkeypatch):
    monkeypatch.setattr("qatforge.client.asynchronous.PAGE_SIZE", 2)
    asset = client.upload_model(model)
    ids = [client.submit(asset).cancel().id for _ in range(3)]
    assert [job.id for job in client.jobs(limit=3)] == ids[::-1]
    assert asset in client.models()
    client.delete(asset)
    assert asset not in client.models()


def test_a_folder_of_many_files_travels_as_one_archive(client, tmp_path):
    for copy in ("first", "second"):
        for index in range(40):
            image = tmp_path / copy / f"class {index % 2}" / f"{index}.png"
            image.parent.mkdir(parents=True, exist_ok=True)
            image.write_bytes(bytes([index]))
    first, second = (client.upload_dataset(tmp_path / copy) for copy in ("first", "second"))
    assert [file.name for file in first.files] == ["data.tar"]
    assert first.files == second.files


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://127.0.0.1", "http://127.0.0.1:port"])
def test_a_bad_url_says_how_to_write_one(url):
    with pytest.raises(InputError, match="is not a URL"):
        Client(url)


def test_importing_the_package_imports_nothing_heavy():
    code = "import qatforge, sys; print({'httpx', 'pydantic', 'rich', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
