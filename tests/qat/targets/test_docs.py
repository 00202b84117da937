"""The matrix in docs/targets.md is made from the table of targets."""

from dataclasses import replace
from pathlib import Path

from qatforge.kernels.integer_linear import fits_int8
from qatforge.schemes import TARGETS, resolve_scheme

OTHERS = ("w3a16", "w4a4", "w2a4")


def cell(target, name):
    if target.schemes is not None and name not in target.schemes:
        return ""
    if target.schemes is not None:
        return "smaller only" if name in target.only_smaller else "yes"
    scheme = resolve_scheme(name)
    weight = replace(scheme.weight.format, axis=0)  # as the plan sets it for a linear layer
    on_integers = scheme.activation and fits_int8(scheme.activation.format, weight)
    return "yes" if on_integers else "smaller only"


def matrix():
    names = {name for target in TARGETS.values() for name in target.schemes or OTHERS}
    rows = [["scheme", *(f"`{name}`" for name in TARGETS)], ["---"] * (len(TARGETS) + 1)]
    for name in sorted(names, reverse=True):
        rows.append([f"`{name}`", *(cell(target, name) for target in TARGETS.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_the_matrix_is_current():
    page = (Path(__file__).parents[3] / "docs/targets.md").read_text(encoding="utf-8")
    assert f"\n\n{matrix()}\n\n" in page, f"Put this in docs/targets.md:\n{matrix()}"
