"""The job spec's fields, as the command line and the dashboard's form ask for them."""

from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from qatforge.schemes import TARGETS
from qatforge.spec import JobSpec

SECTIONS = {
    "Result": "name scheme target",
    "Budgets": "max_drop max_size time_budget",
    "Data": "task text_column label_column max_length",
    "Layers and methods": "group_size skip rules weight_method activation_method graph "
    "record_outputs paddle",
    "Training": "steps batch_size lr optimizer lora_rank seed",
    "Devices and memory": "device devices parallel precision micro_batch_size recompute "
    "deterministic",
}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclass(frozen=True)
class Field:
    name: str
    section: str
    type: str
    """The JSON type of the value, or of each item if there are `many`."""
    many: bool
    choices: tuple[str, ...]
    default: Any
    help: str


@cache
def spec_fields() -> list[Field]:
    """In the order of SECTIONS. They come from the annotations, as a schema would slow help."""
    places = {name: title for title, names in SECTIONS.items() for name in names.split()}
    return [
        _field(name, places.get(name, "Other"))
        for name in places | dict.fromkeys(JobSpec.model_fields)
    ]


def _field(name: str, section: str) -> Field:
    info = JobSpec.model_fields[name]
    kind: Any = info.annotation
    many = get_origin(kind) is tuple
    while get_origin(kind) in (Annotated, Union, UnionType, tuple):
        kind = get_args(kind)[0]
    choices = tuple(TARGETS) if name == "target" else get_args(kind)
    if get_origin(kind) is Literal or name in ("max_size", "time_budget"):  # typed with a unit
        kind = str
    json_type = _TYPES.get(kind, "object")
    return Field(name, section, json_type, many, choices, info.default, info.description or "")
