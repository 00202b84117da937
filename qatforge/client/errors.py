"""What the SDK raises. Whatever the caller can mend is also an `InputError`."""

from qatforge.errors import InputError, QatforgeError


class ServiceError(QatforgeError):
    """The service did not do what was asked. `status` is its HTTP status, if it answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(ServiceError):
    """The service stayed out of reach, or busy, for as long as the client would wait."""


class ChecksumError(ServiceError):
    """A downloaded file is not the one that the service listed."""


class Refused(ServiceError, InputError):
    """The service refused the request."""


class Unauthorized(Refused):
    """The key is missing, wrong or revoked."""


class NotFound(Refused):
    """This key has no such job, model or dataset."""


class JobFailed(QatforgeError):
    """The job ended with no result."""


class JobRefused(JobFailed, InputError):
    """The job failed because of its model, data or options."""


class JobCancelled(JobFailed):
    """The job was cancelled."""
