"""Fetch a model from the Hugging Face Hub: only the files that a job reads."""

import re
from pathlib import Path

from qatforge.errors import InputError, QatforgeError
from qatforge.intake.archives import ARCHIVE_SUFFIXES
from qatforge.intake.models import ADAPTER, INDEX, PLAIN_FILES, SENTENCE_MODULES, SETTINGS, WEIGHTS
from qatforge.intake.weights import PICKLE_SUFFIXES

_PART = r"[A-Za-z0-9](?:[\w.-]{0,94}\w)?"
_HUB_NAME = re.compile(rf"({_PART}/)?{_PART}(@{_PART})?", re.ASCII)
_FILE_SUFFIXES = (".pt2", ".safetensors", ".onnx", ".gguf", *ARCHIVE_SUFFIXES, *PICKLE_SUFFIXES)
_WANTED = [
    *SETTINGS,
    *PLAIN_FILES,
    *SENTENCE_MODULES,
    ADAPTER,
    INDEX,
    WEIGHTS,
    "model*-of-*.safetensors",
]


def is_hub_name(name: str) -> bool:
    """Whether it reads as `[owner/]name[@revision]`. The disk is not consulted."""
    return bool(_HUB_NAME.fullmatch(name)) and not (
        ".." in name or "--" in name or name.lower().endswith(_FILE_SUFFIXES)
    )


def fetch_model(name: str, commit: str | None = None, *, public_cache: Path | None = None) -> Path:
    """The model's folder in the local cache. The folder's name is the commit.

    With `public_cache`, only what anyone may read: no token is sent, and the usual cache, which
    answers without asking the hub and may hold private models, is not used.
    """
    # The SDK is installed without this library, and needs only `is_hub_name`.
    from huggingface_hub import errors, snapshot_download

    if not is_hub_name(name):
        raise InputError(f"{name!r} is neither a path that exists nor a hub name (owner/name).")
    repository, _, revision = name.partition("@")
    cure = (
        "download it and upload its folder" if public_cache else "set HF_TOKEN where the job runs"
    )
    try:
        found = snapshot_download(
            repository,
            revision=commit or revision or None,
            token=False if public_cache else None,
            cache_dir=public_cache,
            allow_patterns=_WANTED,
        )
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the hub, and {cure}.") from error
    except errors.HFValidationError as error:
        raise InputError(
            f"{name} cannot name a model on the hub. Give it as owner/name."
        ) from error
    except Exception as error:  # A download that breaks raises whatever its transport does.
        if isinstance(error, OSError) and error.strerror:
            raise QatforgeError(
                f"{name} cannot be stored in the hub's cache: {error.strerror}. "
                "Make room there, or set HF_HOME to another folder."
            ) from error
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is not None and response.status_code in (401, 403, 404):
            raise InputError(
                f"{name} is neither a path that exists nor a model on the hub. Check the spelling; "
                f"for a private model, {cure}."
            ) from error
        raise QatforgeError(
            f"{name} is not a local path, and the hub could not be reached. "
            "Try again, or give the model's folder."
        ) from error
    folder = Path(found)
    if not ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
        raise InputError(
            f"{name} has no {WEIGHTS} on the hub, and pickles are not accepted. "
            "Load it yourself, save it with save_pretrained(), and give that folder."
        )
    return folder
