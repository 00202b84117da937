"""Number formats, schemes, and what each target can run, as plain data."""

from qatforge.schemes.formats import Format
from qatforge.schemes.methods import METHOD_NAMES, Method, named_method
from qatforge.schemes.presets import Scheme, parse_scheme
from qatforge.schemes.rules import Rule
from qatforge.schemes.targets import TARGETS, Target, choose_target, resolve_scheme

__all__ = [
    "METHOD_NAMES",
    "TARGETS",
    "Format",
    "Method",
    "Rule",
    "Scheme",
    "Target",
    "choose_target",
    "named_method",
    "parse_scheme",
    "resolve_scheme",
]
