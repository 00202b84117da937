import pytest
import tiny

from qatforge.qat.job import Inputs, run_job
from qatforge.spec import JobSpec


@pytest.mark.parametrize(
    ("model", "data", "metric"),
    [
        (tiny.embedder, lambda folder: tiny.reviews(folder / "a.csv", 24), "cosine"),
        (tiny.vit, lambda folder: tiny.images(folder / "images"), "accuracy"),
        (tiny.llama, lambda folder: None, "perplexity"),
    ],
)
def test_a_job_gets_closer_to_float_than_rounding(tmp_path, model, data, metric):
    inputs = Inputs(model(tmp_path / "model"), data(tmp_path), None)
    spec = JobSpec(scheme="w3a16", target="torch", steps=2, device="cpu")
    report = run_job(spec, inputs, tmp_path / "out", tmp_path / "work", lambda event: None)
    assert (report.metric, report.verification.passed) == (metric, True)
    assert 0 < report.kl.exported < report.kl.rounded
