"""Reproduce the comparison of N-subjettiness networks with jet images (arXiv:1807.04769)."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import jetjax
from study import IMAGES_PAPER, TASKS, Study, draw_roc

# The AUCs of the paper's table 2, and the gluon to quark ratios of its table 1.
PUBLISHED_AUCS = {
    "top 350-400 GeV": {"cnn1+mass": 0.9626, "3-body+mass": 0.9503, "5-body+mass": 0.9613},
    "top 500-550 GeV": {"cnn1+mass": 0.9678, "3-body+mass": 0.9535, "5-body+mass": 0.9658},
    "top 1300-1400 GeV": {"cnn1+mass": 0.9698, "3-body+mass": 0.9607, "5-body+mass": 0.9723},
}
PUBLISHED_RATIOS = dict(zip(PUBLISHED_AUCS, (0.178, 0.196, 0.289), strict=True))
CENTRAL_TASK = "top 500-550 GeV"


def get_tasks(study):
    return [CENTRAL_TASK] if study.is_smoke else list(PUBLISHED_AUCS)


def get_m_values(study):
    return [3] if study.is_smoke else list(range(2, 9))


def train_and_record(study, task, net, mass=True, suffix="", **overrides):
    """Train `net`, which is "cnn", "cnn1", or the M of an M-body net, and write its row."""
    if isinstance(net, int):
        tagger, name = "nbody", f"{net}-body"
        overrides["m"] = net
    else:
        tagger = name = net
    name += f"+mass{suffix}" if mass else suffix
    run = study.train_tagger(task, tagger, name, mass=mass, **overrides)
    published_auc = PUBLISHED_AUCS[task].get(name)
    row = study.summarize_run(task, run, paper=IMAGES_PAPER, published_auc=published_auc)
    study.write_rows("scans" if suffix else "papers", [row])
    return run


def reproduce_table_2(study):
    for task in get_tasks(study):
        for net in (3, 5, "cnn1"):
            train_and_record(study, task, net)


def reproduce_table_1(study):
    """Identify gluon jets by a veto: the same seed then gives the same quark jets, and more."""
    jet_count = 50 if study.is_smoke else 3000
    for task in get_tasks(study):
        recipe = TASKS[task][2]
        store = study.get_store_path(f"{recipe}_no_gluons")
        quarks = jetjax.load(jetjax.generate(recipe, jet_count, store, veto=[11, 21]))
        training = study.load_splits(task)["data"]
        background = training[training.labels == 0][:jet_count]
        gluon_count = int((~np.isin(background.fingerprints, quarks.fingerprints)).sum())
        ratio = gluon_count / (jet_count - gluon_count)
        row = {
            "task": task,
            "tagger": "",
            "jets": jet_count,
            "published": PUBLISHED_RATIOS[task],
            "ratio": round(ratio, 4),
            "error": round(np.sqrt(ratio / jet_count) * (1 + ratio), 4),
        }
        study.write_rows("gluon_ratios", [row])


def reproduce_figures(study):
    """Draw the paper's figures 1 and 4 to 9."""
    tasks = get_tasks(study)
    figure, grid = plt.subplots(len(tasks), 2, figsize=(10, 3.6 * len(tasks)), squeeze=False)
    for task, (without_mass, with_mass) in zip(tasks, grid, strict=True):
        if not study.is_smoke:
            draw_panel(study, without_mass, task, mass=False)
        draw_panel(study, with_mass, task, mass=True)
    study.save_figure(figure, "images_paper_roc")


def draw_panel(study, axes, task, mass):
    """Draw the ROC curves of one task, and copy its correlation plot to the results."""
    m_values = get_m_values(study)
    runs = {net: train_and_record(study, task, net, mass) for net in (*m_values, "cnn", "cnn1")}
    for m in m_values:
        draw_roc(axes, runs[m], color=plt.cm.viridis_r((m - 1.5) / 6.5), linewidth=1)
    draw_roc(axes, runs["cnn"], color="crimson", linestyle="--")
    draw_roc(axes, runs["cnn1"], color="black", linestyle=":")
    axes.set(title=f"{task}, {'with' if mass else 'without'} mass", ylim=(1, 3000))
    axes.legend(ncols=2, fontsize=8)

    recipe = TASKS[task][1]
    report_name = f"{recipe}_mass" if mass else recipe
    figure_names = {"correlations": f"correlations_{report_name}"}
    if mass and task == CENTRAL_TASK:
        figure_names["average_images"] = "average_images"
    compared_runs = [runs[net] for net in (3, 8, "cnn", "cnn1") if net in runs]
    write_report = partial(jetjax.compare, compared_runs, figures=True)
    study.copy_report_figures(report_name, figure_names, write_report)


def run_scans(study):
    """Plot the AUC against M for three seeds, and against the number of training jets."""
    figure, (m_axes, size_axes) = plt.subplots(1, 2, figsize=(10, 3.8))
    train_net = partial(train_and_record, study, CENTRAL_TASK)
    m_values = get_m_values(study)
    for seed in range(2 if study.is_smoke else 3):
        suffix = f", seed {seed}" if seed else ""
        runs = [train_net(m, suffix=suffix, seed=seed) for m in m_values]
        m_axes.plot(m_values, [run.metrics["auc"] for run in runs], ".-", label=f"Seed {seed}")
    m_axes.set(xlabel="M", ylabel="AUC", title=f"M-body + mass, {CENTRAL_TASK}")
    m_axes.legend()

    training = study.load_splits(CENTRAL_TASK)["data"]
    nets = [5] if study.is_smoke else [5, "cnn1"]
    strides = [2] if study.is_smoke else [16, 4]
    for net in nets:
        runs = [train_net(net, suffix=f", 1 in {n}", data=training[::n]) for n in strides]
        runs.append(train_net(net))
        jet_counts = [run.provenance.jets["train"] for run in runs]
        aucs = [run.metrics["auc"] for run in runs]
        errors = [run.metrics["auc_error"] for run in runs]
        name = runs[-1].folder.name
        line, *_ = size_axes.errorbar(jet_counts, aucs, errors, fmt=".-", label=name)
        published_auc = PUBLISHED_AUCS[CENTRAL_TASK][name]
        size_axes.plot(1.7e6, published_auc, "*", color=line.get_color(), markersize=10)
    size_axes.legend(title="Stars are published")
    size_axes.set(xlabel="Training jets", ylabel="AUC", xscale="log", title=CENTRAL_TASK)
    study.save_figure(figure, "images_paper_scans")


PARTS = {
    "table_2": reproduce_table_2,
    "table_1": reproduce_table_1,
    "curves": reproduce_figures,
    "scans": run_scans,
}

if __name__ == "__main__":
    study, selected_parts = Study.from_command_line(__doc__, PARTS)
    for part in selected_parts:
        PARTS[part](study)
