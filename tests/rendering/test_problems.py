import pytest
from pydantic import ValidationError

from qatforge.rendering.problems import explain
from qatforge.resources import JobRequest


def test_one_value_where_json_needs_a_list():
    with pytest.raises(ValidationError) as caught:
        JobRequest.model_validate({"model": "owner/name", "skip": "head"})
    assert explain(caught.value.errors()) == "skip cannot be 'head'. Give a list."
