"""The client, for asyncio: uploads, submission and lists."""

import asyncio
import os
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

from qatforge import resources
from qatforge.client import sources, transfers
from qatforge.client.connection import Connection
from qatforge.client.jobs import AsyncJob, job_route
from qatforge.client.modules import save_module
from qatforge.client.options import make_spec
from qatforge.client.sources import PathLike
from qatforge.client.transfers import Progress
from qatforge.resources import Asset, Page, Status, Usage
from qatforge.spec import JobSpec

if TYPE_CHECKING:
    from torch import nn

    from qatforge.client.modules import ExampleInputs


DEFAULT_URL = "http://127.0.0.1:8000"
PAGE_SIZE = 50
PATIENCE_SECONDS = 120.0


class AsyncClient:
    """A qatforge service. `url` and `key` default to QATFORGE_URL and QATFORGE_KEY.

    A call outlives an outage of up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, *, patience: float = PATIENCE_SECONDS
    ) -> None:
        url = url or os.environ.get("QATFORGE_URL") or DEFAULT_URL
        self._connection = Connection(url, key or os.environ.get("QATFORGE_KEY"), patience)
        self.url = self._connection.url

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def submit(
        self,
        /,
        model: "PathLike | Asset | nn.Module",
        data: PathLike | Asset | None = None,
        eval: PathLike | Asset | None = None,
        *,
        spec: JobSpec | None = None,
        example_inputs: "ExampleInputs | None" = None,
        tokenizer: Any = None,
        priority: int = 0,
        idempotency_key: str | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> AsyncJob:
        """Upload what is local, and queue a job. `options` are fields of `JobSpec`.

        A module goes with `example_inputs`, or, if it is a transformers model, with its
        `tokenizer` or image processor. A repeated `idempotency_key` gives the first job again.
        """
        spec = make_spec({**(spec.model_dump(exclude_unset=True) if spec else {}), **options})
        # Every path is checked before the first upload, which may be long.
        datasets = {
            role: source if isinstance(source, Asset) else sources.find_data(source)
            for role, source in (("data", data), ("eval", eval))
            if source is not None
        }
        for source in datasets.values():
            if isinstance(source, Path):
                await asyncio.to_thread(sources.files_of_data, source)
        body = spec.model_dump(mode="json", exclude_defaults=True) | {"priority": priority}
        found = sources.find_model(model) if isinstance(model, str | os.PathLike) else None
        if isinstance(found, Path):  # the service may know the same files by another name
            body.setdefault("name", sources.name_of(found))
        if isinstance(found, str):
            body["model"] = found
        else:
            if not isinstance(model, Asset):
                model = await self.upload_model(
                    model, example_inputs=example_inputs, tokenizer=tokenizer, progress=progress
                )
            body["model"] = model.id
        for role, source in datasets.items():
            if not isinstance(source, Asset):
                source = await self.upload_dataset(source, progress=progress)
            body[role] = source.id
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        info = await self._connection.ask(
            resources.Job, "POST", "/v1/jobs", json=body, headers=headers
        )
        return AsyncJob(self._connection, info)

    async def upload_model(
        self,
        model: "PathLike | nn.Module",
        *,
        example_inputs: "ExampleInputs | None" = None,
        tokenizer: Any = None,
        progress: Progress | None = None,
    ) -> Asset:
        """Store a model, to name in any number of jobs. Bytes that the service has are not sent."""
        with TemporaryDirectory(prefix="qatforge-") as scratch:
            if isinstance(model, str | os.PathLike):
                path = sources.find_data(model)
            else:
                path = await asyncio.to_thread(
                    save_module, model, example_inputs, tokenizer, Path(scratch)
                )
            files = await asyncio.to_thread(sources.files_of_model, path)
            name = sources.name_of(path)
            return await transfers.upload(self._connection, "model", name, files, progress)

    async def upload_dataset(self, data: PathLike, *, progress: Progress | None = None) -> Asset:
        """Store a file or a folder, to name in any number of jobs."""
        path = sources.find_data(data)
        loose = await asyncio.to_thread(sources.files_of_data, path)
        with TemporaryDirectory(prefix="qatforge-") as scratch:
            files = await asyncio.to_thread(sources.packed, loose, Path(scratch))
            name = sources.name_of(path)
            return await transfers.upload(self._connection, "dataset", name, files, progress)

    async def job(self, id: str) -> AsyncJob:
        info = await self._connection.ask(resources.Job, "GET", job_route(id))
        return AsyncJob(self._connection, info)

    async def jobs(self, status: Status | None = None, limit: int | None = None) -> list[AsyncJob]:
        """Newest first. Their reports lack the layers and the curve until `refresh`."""
        query = {"status": status} if status else {}
        found = await self._list(Page[resources.Job], "/v1/jobs", limit, query)
        return [AsyncJob(self._connection, info) for info in found]

    async def models(self) -> list[Asset]:
        return await self._list(Page[Asset], "/v1/models", None, {})

    async def datasets(self) -> list[Asset]:
        return await self._list(Page[Asset], "/v1/datasets", None, {})

    async def delete(self, asset: Asset) -> None:
        """Free the storage of a model or a dataset."""
        await self._connection.send("DELETE", f"/v1/{asset.kind}s/{asset.id}")

    async def usage(self) -> Usage:
        return await self._connection.ask(Usage, "GET", "/v1/usage")

    async def _list[Item](
        self, page_type: type[Page[Item]], route: str, limit: int | None, query: dict[str, Any]
    ) -> list[Item]:
        items: list[Item] = []
        query = {**query, "limit": PAGE_SIZE}
        while limit is None or len(items) < limit:
            page = await self._connection.ask(page_type, "GET", route, params=query)
            items += page.items
            if page.next is None:
                break
            query["after"] = page.next
        return items[:limit]
