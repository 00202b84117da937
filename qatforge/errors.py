"""The errors that qatforge raises. The edges turn them into exit codes and HTTP statuses."""


class QatforgeError(Exception):
    """An error whose message is written for the user, and is shown with no traceback."""


class InputError(QatforgeError, ValueError):
    """The user's input is at fault. The message names the cause and the cure."""


class VerificationError(QatforgeError):
    """The exported file is not the model that was trained."""


class Interrupted(QatforgeError):
    """The job was asked to stop. Its work folder holds what it needs to go on."""
