import re
from pathlib import Path

import serving
import tiny

MANUAL = Path(__file__).parents[2] / "docs" / "sdk.md"


def test_the_manuals_examples_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QATFORGE_URL", server.url)
    serving.model_folder(tmp_path / "bert")
    tiny.reviews(tmp_path / "train.csv")
    tiny.arrays(tmp_path / "images.npz", labels=False)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)), names)
    assert names["job"].status == "succeeded" and list(names["sizes"]) == ["w8a8", "w4a8"]
    assert (tmp_path / "out/report.json").exists() and (tmp_path / "async-out/report.json").exists()
