"""Writes a frozen model for a runtime, reads it back, and proves it there.

A target is a row in `qatforge.schemes.targets` and a folder here, with the modules `files` and
`runtime` that `registry` describes.
"""

from qatforge.qat.targets.exporting import check_exportable, export
from qatforge.qat.targets.loading import load
from qatforge.qat.targets.verification import Verified, verify

__all__ = ["Verified", "check_exportable", "export", "load", "verify"]
