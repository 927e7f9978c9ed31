"""Reproduce the results of the two-particle correlation network (arXiv:1911.02020)."""

from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import jetjax
from jetjax import kinematics
from study import PAIRS_PAPER, Study, draw_roc

TAGGERS = ("2pcnn", "2pcnn-full", "tjet")
HIGGS_TASK = "Higgs vs quark"
# The paper's table 1: the accuracy and AUC of each of `TAGGERS`.
PUBLISHED_METRICS = {
    "top vs quark": ((0.900, 0.962), (0.929, 0.978), (0.900, 0.963)),
    "W vs quark": ((0.881, 0.945), (0.881, 0.946), (0.880, 0.945)),
    "Higgs vs quark": ((0.873, 0.939), (0.959, 0.993), (0.866, 0.934)),
    "quark vs gluon": ((0.738, 0.810), (0.748, 0.823), (0.732, 0.802)),
    "W+ vs W-": ((0.505, 0.502), (0.757, 0.839), (0.502, 0.502)),
}
# (a, b) of the resolution hypot(a, b / pT[GeV]) in mm, as in the CMS barrel (arXiv:1405.6569).
D0_RESOLUTION = (0.02, 0.09)
DZ_RESOLUTION = (0.04, 0.11)


def select_tasks(study, tasks):
    return [HIGGS_TASK] if study.is_smoke else tasks


def train_and_record(study, task, tagger):
    run = study.train_tagger(task, tagger)
    accuracy, auc = PUBLISHED_METRICS[task][TAGGERS.index(tagger)]
    row = study.summarize_run(
        task,
        run,
        paper=PAIRS_PAPER,
        published_auc=auc,
        published_accuracy=accuracy,
        indicative=task == "quark vs gluon",  # the paper gives no pT range for this task
        live_filters=run.metrics.get("live_filters"),
    )
    study.write_rows("papers", [row])
    return run


def reproduce_table_1(study):
    for task in select_tasks(study, PUBLISHED_METRICS):
        for tagger in TAGGERS:
            train_and_record(study, task, tagger)


def smear_vertices(sample, seed):
    """Replace each track's vertex with its smeared point of closest approach to the beam."""
    jets = sample.jets
    rng = np.random.default_rng(seed)
    vx, vy, vz = np.moveaxis(jets.vertex, -1, 0)
    phi = kinematics.phi(jets.p4)
    pt = np.maximum(kinematics.pt(jets.p4), 0.1)
    d0 = vx * np.sin(phi) - vy * np.cos(phi)
    dz = vz - (vx * np.cos(phi) + vy * np.sin(phi)) * jets.p4[..., 2] / pt
    d0 = rng.normal(d0, np.hypot(D0_RESOLUTION[0], D0_RESOLUTION[1] / pt))
    dz = rng.normal(dz, np.hypot(DZ_RESOLUTION[0], DZ_RESOLUTION[1] / pt))
    vertex = np.stack([d0 * np.sin(phi), -d0 * np.cos(phi), dz], axis=-1, dtype=np.float32)
    vertex *= (jets.charge != 0)[..., None]
    return sample.replace(jets=replace(jets, vertex=vertex)).in_memory()


def train_with_smeared_vertices(study):
    splits = {
        name: smear_vertices(sample, seed)
        for seed, (name, sample) in enumerate(study.load_splits(HIGGS_TASK).items())
    }
    run = study.train_tagger(HIGGS_TASK, "2pcnn-full", "2pcnn-full, smeared", **splits)
    row = study.summarize_run(HIGGS_TASK, run, paper=PAIRS_PAPER, published_auc=None)
    study.write_rows("papers", [row])
    return run


def reproduce_figure_2(study):
    figure, panels = plt.subplots(1, 2, figsize=(10, 4))
    for axes, task in zip(panels, select_tasks(study, [HIGGS_TASK, "top vs quark"]), strict=False):
        for tagger, linestyle in zip(TAGGERS, ("-", "--", ":"), strict=True):
            draw_roc(axes, train_and_record(study, task, tagger), linestyle=linestyle)
        if task == HIGGS_TASK:
            draw_roc(axes, train_with_smeared_vertices(study), linestyle="-.")
        axes.set(title=task, ylim=(1, 1e4))
        axes.legend()
    study.save_figure(figure, "pairs_paper_roc")


def reproduce_figures_3_and_4(study):
    (task,) = select_tasks(study, ["W vs quark"])
    run = train_and_record(study, task, "2pcnn")
    figure_names = {
        "top_pair_of_each_live_filter": "top_pairs",
        "all_pairs_and_top_pairs": "pair_spectra",
    }
    write_report = partial(jetjax.explain, run, study.load_splits(task)["test"], figures=True)
    study.copy_report_figures("pairs", figure_names, write_report)


PARTS = {
    "table_1": reproduce_table_1,
    "figure_2": reproduce_figure_2,
    "figures_3_and_4": reproduce_figures_3_and_4,
}

if __name__ == "__main__":
    study, selected_parts = Study.from_command_line(__doc__, PARTS)
    for part in selected_parts:
        PARTS[part](study)
