import subprocess
import sys
from pathlib import Path


def test_the_page_shows_what_the_raw_results_hold():
    code = "from benchmarks.accuracy import page; print(page.text(), end='')"
    root = Path(__file__).parents[1]
    generated = subprocess.check_output([sys.executable, "-Xutf8", "-c", code], cwd=root)
    assert generated.decode() == (root / "docs" / "accuracy.md").read_text("utf-8")
