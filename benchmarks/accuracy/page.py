"""The tables and the plot of docs/accuracy.md, from the raw results."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy.runs import BERT, OURS, SMOL
from benchmarks.kernels.page import filled, table
from benchmarks.kernels.results import read

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"


def group_runs(predicate):
    """Runs that differ in their seed alone, SmolLM2-135M and the widest scheme first."""
    groups = defaultdict(list)
    for run in read("accuracy")["runs"]:
        if predicate(run):
            groups[run["model"], run["work"], run["who"], run["on"]].append(run)
    by_tool = sorted(groups.values(), key=lambda runs: runs[0]["who"].startswith(OURS))
    return sorted(
        by_tool,
        key=lambda runs: (runs[0]["model"] == SMOL, runs[0]["model"], runs[0]["work"]),
        reverse=True,
    )


def join_figures(runs, key, template):
    return ", ".join(template.format(run[key]) for run in runs)


def format_cost(runs):
    """The time and the peak memory. Runs without the latter are from another machine."""
    if "peak_bytes" not in runs[0]:
        return ["", ""]
    seconds, threads = fmean(run["seconds"] for run in runs), runs[0]["machine"]["threads"]
    time = f"{fmean(run['cpu_seconds'] for run in runs):.0f}"
    if runs[0]["on"] == "cuda":
        time = f"{seconds:.0f} on a GPU"
    elif threads > 1:
        time += f", in {seconds:.0f} on {threads} cores"
    return [time, f"{max(run['peak_bytes'] for run in runs) / 1e9:.2f}"]


def format_tool(runs):
    is_from_release = runs[0]["who"] == OURS and "peak_bytes" not in runs[0]
    return runs[0]["who"] + is_from_release * " 0.1.0"


def build_language_table():
    header = ["model", "scheme", "by", "KL", "KL on code", "CPU seconds", "peak GB"]
    rows = [
        [
            *(runs[0]["model"].partition("/")[2], runs[0]["work"], format_tool(runs)),
            *(join_figures(runs, key, "{:.4f}") for key in ("kl", "code_kl")),
            *format_cost(runs),
        ]
        for runs in group_runs(lambda run: run["model"] != BERT)
    ]
    return table(header, rows)


def build_classifier_table():
    header = ["work", "by", "seeds", "answers changed", "points lost", "times smaller"]
    rows = [
        [
            *(runs[0]["work"], format_tool(runs), join_figures(runs, "seed", "{}")),
            *(join_figures(runs, "flips", "{}"), join_figures(runs, "drop", "{:z.2f}")),
            f"{min(run['smaller'] for run in runs):.1f}",
            *format_cost(runs),
        ]
        for runs in group_runs(lambda run: run["model"] == BERT)
    ]
    return table([*header, "CPU seconds", "peak GB"], rows)


def list_timed_runs():
    groups = group_runs(lambda run: (run["model"], run["on"]) == (SMOL, "cpu"))
    return [runs[0] for runs in groups if runs[0]["work"] == "w4a16" and "peak_bytes" in runs[0]]


def build_stage_table():
    runs = [run for run in read("accuracy")["runs"] if "stage_seconds" in run]
    stages = "load", "prepare", "initialise", "freeze", "export", "verify"
    rows = [
        [run["name"].removesuffix(" seed 0"), *(f"{run['stage_seconds'][s]:.0f}" for s in stages)]
        for run in runs
    ]
    return table(["seconds", *stages], rows)


def text():
    tables = {"language models": build_language_table, "classifier": build_classifier_table}
    return filled(PAGE, tables | {"stages": build_stage_table})


def plot():
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qatforge", "font.size": 9})
    figure, axis = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    for run in list_timed_runs():
        point = run["cpu_seconds"], run["kl"]
        axis.plot(*point, "C0o" if run["who"].startswith(OURS) else "C1s")
        axis.annotate(run["who"], point, (0, 6), textcoords="offset points", ha="center")
    axis.set(xlabel="CPU seconds, whole process", ylabel="KL from the float model")
    axis.set(xlim=(0, 1.1 * axis.get_xlim()[1]), ylim=(0, 1.1 * axis.get_ylim()[1]))
    axis.set_title("SmolLM2-135M-Instruct at W4A16: lower and further left is better")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


def rewrite():
    PAGE.write_text(text())
    plot()
