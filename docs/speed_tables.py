"""The manual's tables and plot of speed, from benchmarks/results.json.

Each `tabulate_*` function yields the header, and then the rows.
"""

import json
from pathlib import Path

from matplotlib.figure import Figure

RESULTS_PATH = Path(__file__).parents[1] / "benchmarks" / "results.json"
HEADLINE_TASKS = (
    "8-body basis",
    "kT clustering",
    "Lund declusterings",
    "D2",
    "EFPs to degree 4",
    "cnn epoch",
    "2pcnn epoch",
    "particlenet epoch",
    "part epoch",
    "lgatr epoch",
)
TARGET_SPEEDUP = 2
# The displayed text for the stored names of tasks and baselines.
LABELS = {
    "a C++ loop on one FastJet clustering": "FastJet in C++",
    "fastjet": "fastjet in Python",
    "fastjet njettiness": "fastjet in Python",
    "feeding from a store": "data loading from a store",
    "pyarrow, only reading it": "pyarrow, reading only",
    "one core": "jetjax on one core",
}


def load_rows(table):
    """Return the results that belong to `table`; None selects those that name no table."""
    selected_rows = []
    for rows in json.loads(RESULTS_PATH.read_text()).values():
        for row in rows:
            if row.get("table", "sizes" if "sizes" in row else None) == table:
                selected_rows.append(row)
    return selected_rows


def load_feature_rows():
    return load_rows("peers")


def load_training_rows():
    return load_rows("epochs")


def format_task(row):
    return LABELS.get(row["work"], row["work"])


def format_baseline(row):
    if row.get("table") == "epochs" and row["peer"].endswith(("weaver", "lgatr")):
        return f"{row['peer']} with length buckets"
    return LABELS.get(row["peer"], row["peer"] or "")


def format_speedup(ratio):
    """Round down, so that a speedup just below the target does not appear to reach it."""
    return str(int(10 * ratio) / 10 if ratio < 10 else int(ratio))


def format_two_digits(value):
    """Round to two significant digits, without an exponent."""
    return f"{float(f'{value:.2g}'):g}"


def format_count(value):
    """Round to two significant digits, with thousands separators."""
    return f"{float(f'{value:.2g}'):,.0f}"


def format_duration(seconds):
    if seconds >= 1:
        return f"{format_two_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{format_two_digits(seconds * 1e3)} ms"
    return f"{format_two_digits(seconds * 1e6)} µs"


def format_memory(row):
    return f"{row['megabytes'] / 1024:.1f} GB"


def format_warm_and_cold(seconds):
    """Format the time of a repeated call, with that of the first call in parentheses."""
    if not seconds:
        return ""
    warm = format_duration(seconds["warm"])
    return f"{warm} ({format_duration(seconds['cold'])})" if seconds["cold"] else warm


def tabulate_speedups(rows):
    yield "Task", "Time per jet", "Baseline", "Speedup"
    for row in rows:
        duration = format_duration(row["seconds"])
        yield format_task(row), duration, format_baseline(row), format_speedup(row["ratio"])


def tabulate_feature_speedups():
    return tabulate_speedups(load_feature_rows())


def tabulate_training_speedups():
    yield "Tagger", "Jets per second", "Baseline", "Speedup", "First epoch", "Peak memory"
    for row in load_training_rows():
        yield (
            f"`{row['work'].removesuffix(' epoch')}`",
            format_count(1 / row["seconds"]),
            format_baseline(row),
            format_speedup(row["ratio"]),
            f"{format_duration(row['cold'])} for {row['jet_count']:,} jets",
            format_memory(row),
        )


def tabulate_headline_speedups():
    rows = load_feature_rows() + load_training_rows()
    return tabulate_speedups(row for row in rows if row["work"] in HEADLINE_TASKS)


def tabulate_first_calls():
    yield "Feature", "Baseline", "Baseline time", "jetjax, empty cache", "jetjax, filled cache"
    for row in load_rows("first"):
        baseline_seconds = row["theirs"]
        cells = (
            f"{format_duration(seconds)} ({format_speedup(baseline_seconds / seconds)})"
            for seconds in (row["first"], row["later"])
        )
        yield format_task(row), format_baseline(row), format_duration(baseline_seconds), *cells


def tabulate_other_tasks():
    yield "Task", "Time", "First call", "Baseline", "Speedup"
    for row in load_rows(None):
        yield (
            format_task(row),
            f"{format_duration(row['seconds'])} per {row['per']}",
            format_duration(row["cold"]) if row["cold"] else "",
            format_baseline(row),
            f"{row['ratio']:g}" if row["ratio"] else "",
        )


def tabulate_input_sizes():
    rows = load_rows("sizes")
    size_titles = (size.replace(" of ", " \N{MULTIPLICATION SIGN} ") for size in rows[0]["sizes"])
    yield "Task", *size_titles, "Peak memory", "Speedups"
    for row in rows:
        durations = map(format_warm_and_cold, row["sizes"].values())
        speedups = ", ".join(map(format_two_digits, row["ratios"]))
        yield format_task(row), *durations, format_memory(row), speedups


def tabulate_onnx_latency():
    yield "Tagger", "Latency", "Speedup over weaver's ParticleNet"
    for row in load_rows("latency"):
        yield f"`{row['work']}`", format_duration(row["seconds"]), format_two_digits(row["ratio"])


def tabulate_peak_memory():
    yield "Task", "Peak memory"
    for row in load_rows("memory"):
        yield format_task(row), format_memory(row)


def plot_speedups(path):
    """Write a plot of the speedup of each feature and training epoch to `path`."""
    figure = Figure((7.5, 6.5), layout="constrained")
    axes = figure.subplots()
    groups = {"features": load_feature_rows(), "training epochs": load_training_rows()}
    for (label, rows), marker in zip(groups.items(), "os", strict=True):
        names = [f"{format_task(row)} ({format_baseline(row)})" for row in rows]
        axes.scatter([row["ratio"] for row in rows], names, marker=marker, label=label, zorder=3)
    axes.axvline(1, color="black", linewidth=1, label="equal speed")
    axes.axvline(TARGET_SPEEDUP, color="black", linewidth=1, linestyle=":", label="target")
    axes.set(xscale="log", xlabel="Speedup over the baseline, on one CPU core")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, map(str, ticks))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


# By the name in a page's `<!-- table: NAME -->` comment.
TABLES = {
    "by_size": tabulate_input_sizes,
    "feature_speedups": tabulate_feature_speedups,
    "first_calls": tabulate_first_calls,
    "headline_speed": tabulate_headline_speedups,
    "latency": tabulate_onnx_latency,
    "other_tasks": tabulate_other_tasks,
    "peak_memory": tabulate_peak_memory,
    "training_speedups": tabulate_training_speedups,
}
