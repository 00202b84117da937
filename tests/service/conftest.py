import os
import secrets
from contextlib import nullcontext

import pytest
import serving

BACK_ENDS = ["sqlite-folder", "postgres-s3"]
SMALL_LIMITS = {
    "max_upload_bytes": 30_000_000,
    "max_stored_bytes": 50_000_000,
    "max_unfinished_jobs": 25,
    "max_open_uploads": 2,
    "max_open_streams": 3,
    "max_attempts": 2,
    "job_memory_bytes": 300_000_000,
}


@pytest.fixture(scope="session", params=BACK_ENDS)
def new_state(request, need):
    """A context manager that gives the settings of an empty database and store."""
    if request.param == "sqlite-folder":
        return lambda: nullcontext({})
    need("QATFORGE_TEST_DATABASE_URL" in os.environ, "needs `.ci/services start`")
    return serving.cluster


@pytest.fixture
def state(new_state):
    with new_state() as settings:
        yield settings


@pytest.fixture(scope="session")
def server(new_state, tmp_path_factory):
    """One worker, shared by all tests. It has secrets, and a public and a private hub model."""
    folder = tmp_path_factory.mktemp("server")
    for cache, name in (("home/public-models", "acme/tiny"), ("hub", "acme/private")):
        serving.cache_model(serving.model_folder(folder / name), name, folder / cache)
    environment = {
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_TOKEN": "hush-1",
        "NVIDIA_API_KEY": "hush-2",
        "SOME_PASSPHRASE": "hush-3",
    }
    with (
        new_state() as state,
        serving.serve(folder, environment=environment, **state, **SMALL_LIMITS) as server,
    ):
        yield server


@pytest.fixture
def new_tenant(server):
    """Each test has tenants of its own, and leaves the worker idle."""
    callers = []

    def create():
        callers.append(server.tenant(f"tenant-{secrets.token_hex(4)}"))
        return callers[-1]

    yield create
    for caller in callers:
        for job in caller.get("/v1/jobs", limit=1000)["items"]:
            if not job["finished"]:
                caller.http.post(f"/v1/jobs/{job['id']}/cancel")


@pytest.fixture
def alice(new_tenant):
    return new_tenant()
