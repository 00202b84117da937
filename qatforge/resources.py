"""The bodies of the REST API, shared by the service and the SDK."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from qatforge.errors import InputError
from qatforge.events import Stage
from qatforge.report import Figures, Report
from qatforge.spec import JobSpec

MAX_FILES = 2000
MAX_NAME_BYTES = 255

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Fault = Literal["input", "verification", "service"]
Kind = Literal["model", "dataset"]
FINISHED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")


def check_file_name(name: str) -> str:
    """Accept only a relative path that stays inside whichever folder it is written to."""
    parts = name.split("/")
    if (
        not name.isprintable()
        or len(name) > 1024
        or "\\" in name
        or any(part in ("", ".", "..") or len(part.encode()) > MAX_NAME_BYTES for part in parts)
    ):
        raise InputError(
            f"{name[:80]!r} cannot name a file. Use a relative path with no '..', backslash or "
            f"control character, and at most {MAX_NAME_BYTES} bytes a part."
        )
    return name


FileName = Annotated[str, AfterValidator(check_file_name)]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Label = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=256)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(BaseModel):
    """An error, as in RFC 9457. `detail` names the cause and the cure."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Page[Item](Figures):
    """Newest first."""

    items: list[Item]
    next: str | None = Field(None, description="Pass it as `after` to get the next page.")


class UploadRequest(Request):
    sha256: Sha256
    size: int = Field(ge=0, lt=2**62)


class Upload(BaseModel):
    sha256: str
    size: int
    offset: int = Field(description="The bytes that the service has. Equal to `size` when done.")


class FileRequest(Request):
    name: FileName
    sha256: Sha256


class AssetRequest(Request):
    """A model or a dataset, made of finished uploads."""

    name: Label | None = None
    files: list[FileRequest] = Field(min_length=1, max_length=MAX_FILES)


class File(BaseModel):
    name: str
    size: int
    sha256: str


class Asset(BaseModel):
    """An uploaded model or dataset."""

    id: str
    kind: Kind
    name: str
    size: int
    files: list[File]
    created: datetime


class JobRequest(JobSpec):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a body that is built late.

    model: Label = Field(description="The id of an uploaded model, or a hub name.")
    data: Label | None = Field(None, description="The id of the dataset to train on.")
    eval: Label | None = Field(None, description="The id of the dataset to score on.")
    name: Label | None = None
    priority: int = Field(0, ge=-100, le=100, description="Of your own jobs, the highest is next.")


class Job(Figures):
    id: str
    name: str
    status: Status
    request: dict[str, Any] = Field(description="The fields that were submitted.")
    stage: Stage | None = None
    step: int | None = None
    total: int | None = None
    attempts: int = 0
    error: str | None = None
    fault: Fault | None = Field(None, description="What a failed job is blamed on.")
    report: Report | None = Field(None, description="In a list, without layers and curve.")
    model_revision: str | None = Field(None, description="The commit of a hub model.")
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None


class Usage(BaseModel):
    """What the caller's tenant holds, beside its limits."""

    tenant: str
    stored_bytes: int
    max_stored_bytes: int
    unfinished_jobs: int
    max_unfinished_jobs: int
    max_upload_bytes: int
    workers: int = Field(description="The devices that are taking jobs, for all tenants.")


class Key(BaseModel):
    id: str
    tenant: str
    created: datetime
    revoked: datetime | None = None
