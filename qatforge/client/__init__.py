"""The SDK. It is written once, as `AsyncClient`; `Client` waits for the same calls."""

from qatforge.client.asynchronous import AsyncClient
from qatforge.client.blocking import Client, Job
from qatforge.client.errors import (
    ChecksumError,
    JobCancelled,
    JobFailed,
    JobRefused,
    NotFound,
    Refused,
    ServiceError,
    Unauthorized,
    Unreachable,
)
from qatforge.client.jobs import AsyncJob
from qatforge.client.transfers import Transfer

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "ChecksumError",
    "Client",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobRefused",
    "NotFound",
    "Refused",
    "ServiceError",
    "Transfer",
    "Unauthorized",
    "Unreachable",
]
