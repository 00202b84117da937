"""Writes the two tables of docs/scale.md: `python -m benchmarks.scale.page`."""

import re
from pathlib import Path

from benchmarks.kernels import results
from benchmarks.scale import sizing

PAGE = Path(__file__).parents[2] / "docs/scale.md"


def measured_rows():
    yield "job", "estimated", "measured", "in the stage", "error"
    for name, job in results.read("memory")["jobs"].items():
        stage, peak = max(job["peaks"].items(), key=lambda item: item[1])
        sizes = (f"{count / 1e9:.2f} GB" for count in (job["estimate"], peak))
        yield name, *sizes, stage, f"{job['estimate'] / peak - 1:+.0%}"


def with_tables(page):
    for head, *rows in (sizing.all_rows(), measured_rows()):
        lines = [f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *rows)]
        page, count = re.subn(rf"{re.escape(lines[0])}(\|.*\n)*", "".join(lines), page)
        assert count == 1, f"The page has no table that begins {lines[0]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
