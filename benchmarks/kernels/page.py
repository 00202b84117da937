"""The tables and plots of docs/performance.md, from the raw results."""

import re
from pathlib import Path

from benchmarks.kernels.results import read

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
LARGE = 64 * 2**20
PEERS = ("torchao", "torchao compiled", "torch.ao")


def table(header, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]
    )


def spread(values, form):
    ends = [form.format(end(values)) for end in (min, max)] if values else [""]
    return " to ".join(dict.fromkeys(ends))


def share_of_copy(row):
    """The least time that the bytes allow, at a copy's bandwidth, over our time."""
    return row["seconds"]["copy"] * row["least_bytes"] / (2 * row["bytes"]) / row["seconds"]["ours"]


def speed_ups(rows):
    ratios = (
        [r["seconds"][p] / r["seconds"]["ours"] for r in rows if p in r["seconds"]] for p in PEERS
    )
    return [spread(each, "{:.2f}x") for each in ratios]


def grouped(rows, key):
    return {name: [row for row in rows if key(row) == name] for name in map(key, rows)}.items()


def gpu_quantizers(odd):
    rows = [
        r for r in read("gpu")["quantizers"] if r["bytes"] >= LARGE and r["shape"][1] % 2 == odd
    ]
    key = (lambda r: f"{r['case']}, {r['dtype']}") if odd else (lambda r: r["case"])
    body = [
        [name, spread(list(map(share_of_copy, each)), "{:.0%}"), *speed_ups(each)]
        for name, each in grouped(rows, key)
    ]
    return table(["format", "of copy bandwidth", *(f"against {peer}" for peer in PEERS)], body)


def host_times():
    rows = [r for r in read("gpu")["quantizers"] if "host_seconds" in r and r["dtype"] == "float32"]
    names = ("ours", "torchao", "torch.ao")
    body = [
        [row["case"], f"{row['seconds']['ours'] * 1e6:.0f}"]
        + [f"{times[name] * 1e6:.0f}" if name in times else "" for name in names]
        for row in rows
        if "torchao" in (times := row["host_seconds"]) or "torch.ao" in times
    ]
    return table(["4 KB, µs", "device, ours", *(f"host, {name}" for name in names)], body)


def cpu_quantizers():
    rows = [r for r in read("cpu_quantizers")["quantizers"] if set(PEERS) & set(r["seconds"])]

    def key(row):
        return f"{row['case']}, {'4 to 32 MB' if row['bytes'] > 2**20 else '4 to 256 KB'}"

    body = [[name, *speed_ups(each)] for name, each in sorted(grouped(rows, key))]
    return table(["fp32", *(f"against {peer}" for peer in PEERS)], body)


def steps_of(*names):
    return [row for name in names for row in read(name)["steps"]]


def describe(row):
    return f"{row['model']}, {row['batch']} x {row['length']}, {row['autocast']}"


def steps(*names):
    body = []
    for row in steps_of(*names):
        for variant, seconds in row["seconds"].items():
            saved = row["saved_bytes"].get(variant)
            ratio = f"{seconds / row['seconds']['float']:.2f}"
            first = describe(row) if variant == "float" else ""
            body.append(
                [first, variant, f"{seconds * 1e3:.1f}", ratio, saved >> 20 if saved else ""]
            )
    return table(["model, batch x length", "step", "ms", "of float", "MiB saved"], body)


def launching():
    ways = ("eager", "CUDA graph", "torch.compile")

    def cell(times, way):
        if way not in times["seconds"]:
            return "not run"
        first = times["first_three_steps_seconds"][way]
        return f"{times['seconds'][way] * 1e3:.1f} ms ({first:.1f} s)"

    body = [[describe(row), *(cell(row["launching"], w) for w in ways)] for row in steps_of("gpu")]
    return table(["a step (and the first three)", *ways], body)


def compiled():
    targets = read("compiled")["targets"]
    launches = {
        name: dict(grouped(rows, lambda r: (r["case"], r["kernel"])))
        for name, rows in targets.items()
    }
    body = []
    for key, rows in launches["sm_90"].items():
        everywhere = [each.get(key, []) for each in launches.values()]
        registers = [spread([row["registers"] for row in each], "{}") for each in everywhere]
        spills = max(row["spilled_bytes"] for each in everywhere for row in each)
        vector = min(row["vector_bits"] for each in everywhere for row in each)
        counts = [row["instructions_per_value"] for row in rows if row["instructions_per_value"]]
        body.append(
            [
                key[0],
                key[1].removesuffix("_kernel"),
                *registers,
                spills,
                vector,
                spread(counts, "{:.0f}"),
            ]
        )
    registers = (f"registers, {name}" for name in targets)
    return table(
        [
            "case",
            "kernel",
            *registers,
            "bytes spilled",
            "widest access, bits",
            "instructions a value, sm_90",
        ],
        body,
    )


def machines():
    gpu, cpu = read("gpu"), read("cpu_encoder")["machine"]
    versions = ("torch", "triton", "torchao", "transformers")
    body = [
        [gpu["machine"]["device"], f"`make gpu-check`: {gpu['tests']['passed']} tests passed and "
         f"{len(gpu['tests']['failed'])} failed, {gpu['seconds']:.0f} s in all",
         *(gpu["machine"][name] for name in versions)],
        [f"{cpu['device']}, one thread", "`make bench`", *(cpu[n] for n in versions)],
    ]  # fmt: skip
    return table(["machine", "command", *versions], body)


TABLES = {
    "machines": machines,
    "gpu steps": lambda: steps("gpu"),
    "cpu steps": lambda: steps("cpu_encoder", "cpu_decoder_and_cnn"),
    "launching": launching,
    "gpu quantizers": lambda: gpu_quantizers(odd=False),
    "odd rows": lambda: gpu_quantizers(odd=True),
    "host times": host_times,
    "cpu quantizers": cpu_quantizers,
    "compiled": compiled,
}


def filled(page, tables):
    """The page, with each marked table as the results give it now."""

    def fill(match):
        return f"<!-- {match[1]} -->\n{tables[match[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.S)


def text():
    return filled(PAGE, TABLES)


def plot(name, cases, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qatforge", "font.size": 9})
    found = read(name)
    rows = [row for row in found["quantizers"] if row["dtype"] == "float32"]
    figure, axes = plt.subplots(1, len(cases), figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, case in zip(axes, cases, strict=True):
        points = sorted((row for row in rows if row["case"] == case), key=lambda row: row["bytes"])
        for colour, peer in enumerate(("ours", *PEERS, "copy")):
            rates = [
                (
                    r["bytes"],
                    (2 * r["bytes"] if peer == "copy" else r["least_bytes"]) / seconds / 1e9,
                )
                for r in points
                if (seconds := r["seconds"].get(peer))
            ]
            if rates:
                style = "k:" if peer == "copy" else f"C{colour}o-"
                axis.loglog(*zip(*rates, strict=True), style, markersize=3, label=peer)
        axis.set(title=case, xlabel="bytes of fp32 input")
        axis.legend(frameon=False)
    axes[0].set_ylabel("least bytes / time, GB/s")
    figure.suptitle(f"Forward and backward on {found['machine']['device']}")
    figure.savefig(path, metadata={"Date": None})


def rewrite():
    PAGE.write_text(text())
    cases = ("int4, groups of 32", "int8 per channel", "uint8 per tensor, tracked")
    for device, name in (("gpu", "gpu"), ("cpu", "cpu_quantizers")):
        plot(name, cases, PAGE.with_name(f"performance-{device}.svg"))
