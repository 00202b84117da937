"""Real servers and workers for tests, each a process of its own on loopback.

with serving.serve(tmp_path) as server:
    job = server.wait(server.submit(steps=3))
"""

import json
import os
import re
import secrets
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import sqlalchemy as sa

from qatforge.resources import FINISHED
from qatforge.service import keys
from qatforge.service.backend import Backend
from qatforge.service.main import ENGINE
from qatforge.service.settings import Settings
from qatforge.service.storage.stores import Bucket

PATIENCE = float(os.environ.get("QATFORGE_TEST_PATIENCE", 120))
END_WITH_PARENT = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
"""


def until(condition, what="a condition", seconds=PATIENCE):
    """Poll until the condition gives something true, and return that."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(pause := min(pause * 1.3, 0.25))
    return value


def model_files(size=64):
    """The smallest model that the checks at upload accept."""
    tensor = {"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    header = json.dumps(tensor).encode()
    weights = struct.pack("<Q", len(header)) + header + bytes(size)
    return {"config.json": b'{"model_type": "bert"}', "model.safetensors": weights}


def model_folder(path, size=64):
    path.mkdir(parents=True, exist_ok=True)
    for name, content in model_files(size).items():
        (path / name).write_bytes(content)
    return path


def cache_model(folder, name, cache):
    """Move a model to where the hub library finds it offline, as the commit c0c0..."""
    repository = cache / f"models--{name.replace('/', '--')}"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text("c0" * 20)
    folder.rename(repository / "snapshots" / ("c0" * 20))


class Caller:
    """One tenant's view of a server."""

    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False
        )
        self.model = None

    def upload(self, kind, files):
        form = [("file", file) for file in files.items()]
        return self.http.post(f"/v1/{kind}s", files=form)

    def submit(self, **request):
        if "model" not in request:
            self.model = self.model or ok(self.upload("model", model_files()))["id"]
        return ok(self.http.post("/v1/jobs", json={"model": self.model, **request}))["id"]

    def get(self, path, **query):
        return ok(self.http.get(path, params=query))

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}")

    def log(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}/log").text

    def stored(self):
        return self.get("/v1/usage")["stored_bytes"]

    def events(self, job_id, **headers):
        """Numbers and events, until the job ends."""
        text = self.http.get(f"/v1/jobs/{job_id}/events", headers=headers).text
        found = re.findall(r"^id: (\d+)\ndata: (.*)\n\n", text, re.MULTILINE)
        return {int(number): json.loads(body) for number, body in found}

    def job_process(self, job_id, attempt=1):
        """The process of a cheap job."""
        pattern = rf"attempt {attempt} ---\npid (\d+)\n"
        return psutil.Process(int(until(lambda: re.search(pattern, self.log(job_id)))[1]))

    def connect(self, method, path, headers):
        """A socket that has sent a request's head, and none of its body."""
        url = self.http.base_url
        lines = {"Host": url.netloc.decode(), **self.http.headers, **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        connection = socket.create_connection((url.host, url.port), PATIENCE)
        connection.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode())
        return connection

    def wait(self, job_id, condition=lambda job: job["status"] in FINISHED):
        return until(lambda: condition(job := self.job(job_id)) and job, f"{job_id} to get there")


def ok(response):
    assert response.is_success, f"{response.status_code}: {response.text}"
    return response.json()


def problem(response, status):
    """The message of a refusal, which must be a problem document."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


class Process:
    """`qatforge.service.main.<call>`, with its output in a file."""

    def __init__(self, call, environment, output):
        code = f"{END_WITH_PARENT}\nfrom qatforge.service import main\nmain.{call}"
        self.output = output
        with output.open("w") as file:
            self.popen = subprocess.Popen(
                [sys.executable, "-c", code],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
            )
        self.seen = set()

    def running(self, module):
        """Its descendants that run `python -m qatforge.service.worker.<module>`, eldest first."""
        found = []
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                if f"qatforge.service.worker.{module}" in process.cmdline():
                    found.append((len(process.parents()), process.pid, process))
        return [process for *_, process in sorted(found)]

    def expect(self, pattern):
        def found():
            assert self.popen.poll() is None, self.output.read_text()
            return re.search(pattern, self.output.read_text())

        return until(found, pattern)

    def family(self):
        """The process, its runners, their warm processes and their jobs."""
        with suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                process = psutil.Process(self.popen.pid)
                self.seen |= {process, *process.children(recursive=True)}
        return [process for process in self.seen if process.is_running()]

    def kill(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()
        self.popen.stdin.close()

    def terminate(self):
        self.family()
        self.popen.terminate()
        return self.popen.wait(PATIENCE)


class Server(Caller):
    def __init__(self, folder, real, workers, host, environment, settings):
        self.environment = environment or {}
        self.folder, self.workers, self.host = folder, workers, host
        self.engine = ENGINE if real else "cheap_job"
        self.settings = {"home": folder / "home", **settings}
        self.processes = []
        self.port = 0
        self._backend = None

    def start(self):
        """Again after `api.kill()`, it keeps its port."""
        call = f"serve({self.host!r}, {self.port}, None, {self.workers}, {self.engine!r})"
        self.api = self._spawn(call, {})
        self.port = int(self.api.expect(r"serves at http://.*:(\d+)\n")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(self.url)

    def add_worker(self, **settings):
        return self._spawn(f"work(None, {self.engine!r})", settings)

    def _spawn(self, call, settings):
        environment = {
            name: value for name, value in os.environ.items() if not name.endswith("_URL")
        }
        environment |= self.environment
        for name, value in (self.settings | settings).items():
            environment[f"QATFORGE_{name.upper()}"] = str(value)
        if self.engine != ENGINE:
            environment["HF_HUB_OFFLINE"] = "1"
        environment["PYTHONPATH"] = str(Path(__file__).parent)
        self.folder.mkdir(parents=True, exist_ok=True)
        output = self.folder / f"process-{len(self.processes)}.log"
        self.processes.append(Process(call, environment, output))
        return self.processes[-1]

    @property
    def backend(self):
        """The server's database and store, opened in the test's own process."""
        unset = {"database_url": None, "storage_url": None}
        self._backend = self._backend or Backend(Settings(**unset | self.settings))
        return self._backend

    def create_key(self, tenant="default"):
        """From here on the server requires a key."""
        with self.backend.database.write() as connection:
            return keys.create_key(connection, tenant)[1]

    def tenant(self, name):
        return Caller(self.url, self.create_key(name))

    def close(self):
        for process in self.processes:
            process.kill()
        if self._backend:
            self._backend.database.engine.dispose()


@contextmanager
def cluster(database_url=None):
    """Settings for a new database and a new prefix, on the servers of `.ci/services start`."""
    name = f"test_{secrets.token_hex(6)}"
    url = sa.make_url(database_url or os.environ["QATFORGE_TEST_DATABASE_URL"])
    storage_url = os.environ["QATFORGE_TEST_STORAGE_URL"].replace("?", f"/{name}?")

    def run(statement):
        with psycopg.connect(url.render_as_string(False), autocommit=True) as connection:
            connection.execute(statement)

    run(f"CREATE DATABASE {name}")
    try:
        yield {
            "database_url": url.set(database=name).render_as_string(False),
            "storage_url": storage_url,
        }
    finally:
        run(f"DROP DATABASE {name} WITH (FORCE)")
        bucket = Bucket(storage_url, 0)
        bucket.delete(objects(bucket))


def objects(store):
    if isinstance(store, Bucket):
        return [entry["path"] for entry in store.store.list().collect()]
    return [str(path.relative_to(store.root)) for path in store.root.glob("*/*/*")]


@contextmanager
def serve(folder, *, real=False, workers=1, host="127.0.0.1", environment=None, **settings):
    """`real` runs the engine and not tests/cheap_job.py. `settings` are fields of Settings."""
    server = Server(folder, real, workers, host, environment, settings)
    try:
        server.start()
        yield server
    except BaseException:
        for process in server.processes:
            print(process.output.read_text()[-5000:], file=sys.stderr)
        raise
    finally:
        server.close()
