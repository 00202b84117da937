import pytest
import tiny

from qatforge.qat.job import Inputs


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    model = tiny.classifier(folder / "model", num_hidden_layers=1)
    return Inputs(model, tiny.reviews(folder / "train.csv", 120))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model = tiny.llama(folder / "model", num_attention_heads=4, num_key_value_heads=2)
    return Inputs(model, tiny.text(folder / "train.txt"))


@pytest.fixture(scope="session")
def wide(tmp_path_factory, reviews):
    """Its activations take 2 MB for each example, and little time."""
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 8192}
    return Inputs(tiny.classifier(tmp_path_factory.mktemp("wide"), **shape), reviews.data)
