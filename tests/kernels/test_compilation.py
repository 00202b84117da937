"""Every kernel compiles for each supported GPU, within its launch limits. No GPU is needed."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks.kernels.compiled import TARGETS, check_launch_limits

ROOT = Path(__file__).parents[2]
# These three take different code paths in the launchers. `.ci/run` compiles for the others too.
FAST_TARGETS = {"gfx942"}  # the quickest to compile for
# Neither is bound by memory bandwidth, so vector loads would not help.
SCALAR_KERNELS = {"update_kernel", "gptq_kernel"}


def get_max_spilled_bytes(row):
    """The largest tiles fill the register file, and some targets spill a few values of them."""
    has_largest_tile = row["case"].endswith("longest row") or row["kernel"] == "gptq_kernel"
    return 128 if has_largest_tile else 0


def find_kernel_names():
    return {
        node.name
        for path in (ROOT / "kernels").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(each).startswith(("triton.jit", "jit")) for each in node.decorator_list)
    }


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[] if name in FAST_TARGETS else pytest.mark.slow)
        for name in TARGETS
    ],
)
def test_kernels_compile_within_launch_limits(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.kernels.compiled", target]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["targets"][target]

    # sm_75 has no integer forward, which alone launches these two.
    unused_kernels = {"matmul_kernel", "sum_kernel"} if target == "sm_75" else set()
    assert {row["kernel"] for row in rows} == find_kernel_names() - unused_kernels
    assert [row for row in rows if row["spilled_bytes"] > get_max_spilled_bytes(row)] == []
    assert {row["kernel"] for row in rows if row["vector_bits"] < 128} <= SCALAR_KERNELS


@pytest.mark.parametrize(("name", "limit"), [("threads", 1024), ("shared_bytes", 65536)])
def test_check_launch_limits_rejects_one_over_the_limit(name, limit):
    row = {"kernel": "range_kernel", "case": "wide", "threads": 1024, "shared_bytes": 65536}
    check_launch_limits("gfx942", [row])
    with pytest.raises(ValueError, match=f"range_kernel .* {name} is {limit + 1}, over gfx942"):
        check_launch_limits("gfx942", [row | {name: limit + 1}])
