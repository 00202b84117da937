"""The service's own errors."""

from http import HTTPStatus

from qatforge.errors import InputError


class Refusal(InputError):
    """An input error that has an HTTP status of its own. Any other is a 422."""

    def __init__(self, status: HTTPStatus, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Missing(Refusal):
    """Another tenant's thing gets the same answer as one that never was."""

    def __init__(self, kind: str, name: str) -> None:
        super().__init__(HTTPStatus.NOT_FOUND, f"You have no {kind} {name[:80]!r}.")


class BrokenUpload(Refusal):
    def __init__(self) -> None:
        super().__init__(HTTPStatus.REQUEST_TIMEOUT, "The upload broke off. Send it again.")
