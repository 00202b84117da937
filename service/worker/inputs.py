"""Turns a stored job into local files and an order for its process."""

import json
from pathlib import Path
from typing import Any

import psutil

from qatforge.intake.hub import fetch_model
from qatforge.service import leases
from qatforge.service.backend import Backend
from qatforge.service.database import Row
from qatforge.service.jobs import INPUTS
from qatforge.service.storage.ledger import entry_point, files_of
from qatforge.service.worker.checkpoints import Checkpoints
from qatforge.service.worker.messages import Order

DEFAULT_MEMORY_SHARE = 0.9


def lay_out(
    backend: Backend, lease: leases.Lease, job: Row, folder: Path, checkpoints: Checkpoints
) -> Order:
    request = json.loads(job.request)
    with backend.database.read() as connection:
        inputs = {role: files_of(connection, lease.job, role) for role in INPUTS}
        checkpoint = files_of(connection, lease.job, "checkpoint")
        leases.require(connection, lease)  # A cancelled job has let go of its files.
    for name in ("out", "tmp"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    checkpoints.restore(checkpoint, folder / "work")

    paths = {}
    for role, named in inputs.items():
        if named:
            backend.ledger.fetch(named, folder / role)
            paths[role] = entry_point(folder / role, named)
    memory = DEFAULT_MEMORY_SHARE * psutil.virtual_memory().total
    return Order(
        spec=_spec(request, job.name),
        model=paths.get("model") or _from_hub(backend, lease, request["model"], job.model_revision),
        data=paths.get("data"),
        eval=paths.get("eval"),
        folder=folder,
        memory_bytes=backend.settings.job_memory_bytes or int(memory),
        seconds=backend.settings.job_seconds,
    )


def _spec(request: dict[str, Any], name: str) -> dict[str, Any]:
    spec = {key: value for key, value in request.items() if key not in (*INPUTS, "priority")}
    spec["name"] = name[:256]
    if spec.get("device"):
        spec["device"] = spec["device"].partition(":")[0]  # The process sees only its own GPU.
    return spec


def _from_hub(backend: Backend, lease: leases.Lease, name: str, revision: str | None) -> Path:
    """A later attempt gets the commit that the first one got, even if the branch has moved."""
    folder = fetch_model(name, revision, public_cache=backend.settings.public_cache(lease.tenant))
    with backend.database.write() as connection:
        leases.update(connection, lease, model_revision=folder.name)
    return folder.absolute()
