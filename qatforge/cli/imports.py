"""Importing libraries, which is most of a short command's time."""

import atexit
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

UNUSED_PACKAGES = ("torchao", "kernels")
"""transformers imports these if they are installed, for features that `admit_model` refuses."""
VISION_PACKAGES = ("torchvision", "scipy")
_MULTIMODAL_KEY = re.compile(rb'"\w*(vision|visual|image|audio|backbone)\w*"\s*:')


@contextmanager
def pause_gc() -> Iterator[None]:
    """What is created inside is hidden from the garbage collector, now and at the exit.

    It would walk torch's and transformers' million objects again and again, and free none.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def hide_unused_packages(model: Path) -> Iterator[None]:
    """Inside, the optional packages that `model` does not need look uninstalled.

    transformers remembers that, so its core must be imported inside. It does nothing in a process
    that has imported transformers already.
    """
    names = [*UNUSED_PACKAGES, *(VISION_PACKAGES if _is_text_model(model) else ())]
    names = [name for name in names if not {name, "transformers"} & sys.modules.keys()]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]  # None blocks an import
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


@contextmanager
def import_job_libraries(model: Path) -> Iterator[None]:
    """Wrap the imports of a job on `model`, and import transformers' core after them."""
    with pause_gc(), hide_unused_packages(model):
        yield
        if (model / "config.json").exists():
            import_module("transformers.modeling_utils")


@contextmanager
def skip_teardown() -> Iterator[None]:
    """If the block succeeds, the process later exits with status 0 without destroying its modules.

    The exit handlers of libraries that are imported inside still run, as they are registered later.
    """

    def exit_immediately() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    atexit.register(exit_immediately)
    try:
        yield
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):  # click always raises this
            atexit.unregister(exit_immediately)
        raise


def _is_text_model(model: Path) -> bool:
    if not (model / "tokenizer_config.json").exists() or any(model.glob("*processor_config.json")):
        return False
    with suppress(OSError):
        return not _MULTIMODAL_KEY.search((model / "config.json").read_bytes())
    return False
