"""A job's options, checked before anything is uploaded or loaded."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from qatforge.errors import InputError
from qatforge.rendering.fields import spec_fields
from qatforge.rendering.problems import explain
from qatforge.spec import JobSpec


def make_spec(options: Mapping[str, Any], spell: Callable[[str], str] = str) -> JobSpec:
    """None leaves a default, and one item makes a list. `spell` writes a field as it was typed."""
    lists = {field.name for field in spec_fields() if field.many}
    given = {
        name: [value] if name in lists and isinstance(value, str | dict) else value
        for name, value in options.items()
        if value is not None or name not in JobSpec.model_fields
    }
    try:
        return JobSpec.model_validate(given)
    except ValidationError as error:
        raise InputError(explain(error.errors(), JobSpec.model_fields, spell)) from None
