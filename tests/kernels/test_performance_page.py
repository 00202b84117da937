import subprocess
import sys
from pathlib import Path


def test_the_page_shows_what_the_raw_results_hold():
    code = "from benchmarks.kernels import page; print(page.text(), end='')"
    root = Path(__file__).parents[2]
    generated = subprocess.check_output([sys.executable, "-Xutf8", "-c", code], cwd=root)
    assert generated.decode() == (root / "docs" / "performance.md").read_text("utf-8")
