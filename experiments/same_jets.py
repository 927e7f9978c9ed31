"""Compare every tagger on the same top and quark jets, at equal training cost."""

import time
from functools import partial
from itertools import accumulate

import matplotlib.pyplot as plt

import jetjax
from study import REDUCED_OPTIONS, Study, draw_roc, subsample_jets

TASK = "top vs quark"
PAPER_TAGGERS = ("nbody", "cnn", "cnn1", "2pcnn", "2pcnn-full", "tjet")
TRACK_TAGGERS = ("2pcnn-full", "transformer+tracks")
MUON_TAGGERS = ("pfn", "efn", "transformer", "lgatr")  # for which recipes.py finds Muon best
# The epochs that take each tagger two to five minutes on one CPU core, compilation included. A
# fraction is one epoch on that part of the jets. The first three taggers stop early instead.
EPOCHS = {
    "nbody": 100,
    "tjet": 100,
    "efp": 1000,
    "lgatr": 1,
    "part": 1 / 3,
    "transformer": 1,
    "pfn": 6,
    "efn": 6,
    "2pcnn": 3,
    "2pcnn-plus": 3,
    "cnn": 2,
    "cnn1": 1 / 4,
    "particlenet": 1,
    "2pcnn-full": 2,
    "transformer+tracks": 1,
}
LONG_EPOCHS = 4


def train_for_epochs(study, name, epochs, group="equal cost"):
    """Train the tagger `name`, with its best recipe."""
    tagger, _, tracks = name.partition("+")
    settings = REDUCED_OPTIONS.get(tagger, {}) | ({"tracks": True} if tracks else {})
    if tagger in ("pfn", "efn", "transformer"):
        settings["jet_pt"] = True
    if tagger in MUON_TAGGERS:
        settings["optimizer"] = "muon"
    if tagger in REDUCED_OPTIONS:
        settings["learning_rate"] = 3e-3
    if not study.is_smoke:
        settings |= reduce_splits(study.load_splits(TASK), max(1, round(1 / epochs)))
        settings["epochs"] = max(1, int(epochs))
    return study.train_tagger(TASK, tagger, f"{group}/{name}", **settings)


def train_small_taggers(study):
    """Train every tagger from scratch, at equal cost."""
    names = ("nbody", "efn") if study.is_smoke else EPOCHS
    return {name: train_for_epochs(study, name, EPOCHS[name]) for name in names}


def train_large_taggers(study):
    """Fine-tune the published ParticleNet, and train two baselines with the papers' settings."""
    if study.is_smoke:
        return {}
    runs = {name: study.train_tagger(TASK, name) for name in ("nbody", "2pcnn-full")}
    runs |= fine_tune_particlenet(study, "particlenet", "kin")
    return runs | fine_tune_particlenet(study, "particlenet+tracks", "full")


GROUPS = {"small": train_small_taggers, "large": train_large_taggers}


def train_default_taggers(study, groups):
    """Return one run per tagger in `groups`: the one named after it, without its variants."""
    runs = {name: run for group in groups for name, run in GROUPS[group](study).items()}
    return {name: run for name, run in runs.items() if name == run.record.tagger}


def reduce_splits(splits, stride):
    """Take every `stride`th training jet, and a tenth of the validation jets."""
    return splits | {"data": splits["data"][::stride], "val": splits["val"][::10]}


def fine_tune_particlenet(study, name, input_set):
    """Train a published ParticleNet's head, and then the whole net for one epoch."""
    if input_set == "full":
        splits = study.load_splits(TASK, measured_tracks=True)
    else:
        splits = study.load_splits(TASK)
    train_particlenet = partial(study.train_tagger, TASK, "particlenet", weight_decay=0.0)
    settings = {"freeze": True, "epochs": 200, "schedule": "constant"}
    head_run = train_particlenet(
        f"{name}, head", init=f"particlenet-{input_set}", **settings, **reduce_splits(splits, 4)
    )
    settings = {"epochs": 1, "learning_rate": 3e-4, "schedule": "cosine"}
    full_run = train_particlenet(name, init=head_run, **settings, **reduce_splits(splits, 2))
    return {f"{name}, head": head_run, name: full_run}


def measure_scoring_seconds(tagger, sample):
    """Return the CPU time per jet from four-momenta to scores, excluding compilation."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        jetjax.compute(tagger, sample)
        seconds.append(time.process_time() - start)
    return float(f"{min(seconds) / len(sample):.3g}")


def summarize_with_cost(study, run):
    test_jets = subsample_jets(study.load_splits(TASK)["test"], 2000)
    return study.summarize_run(
        TASK,
        run,
        training_seconds=round(sum(epoch.seconds for epoch in run.history)),
        scoring_seconds=measure_scoring_seconds(run.tagger, test_jets),
    )


def plot_roc_curves(study, runs, figure_name):
    figure, axes = plt.subplots(figsize=(7, 4.6))
    for linestyle in ("--", "-"):
        axes.set_prop_cycle(None)
        for name, run in runs.items():
            if (name in PAPER_TAGGERS) == (linestyle == "--"):
                draw_roc(axes, run, linestyle=linestyle, linewidth=1.3)
    axes.set(title="Top against light-quark jets, after the detector", ylim=(1, 3e4))
    axes.legend(ncols=3, fontsize=9)
    study.save_figure(figure, figure_name)


def plot_rejection_against_time(study):
    figure, axes = plt.subplots(figsize=(7, 4.6))
    for has_tracks, marker in ((False, "o"), (True, "s")):
        rows = study.read_rows("same_jets")
        rows = [row for row in rows if (row["tagger"] in TRACK_TAGGERS) == has_tracks]
        points = [(1e6 * row["scoring_seconds"], row["rejection_50"]) for row in rows]
        errors = [row["rejection_50_error"] for row in rows]
        label = "with charges and vertices" if has_tracks else "kinematics only"
        axes.errorbar(
            [x for x, _ in points], [y for _, y in points], errors, fmt=marker, label=label
        )
        for row, point in zip(rows, points, strict=True):
            axes.annotate(
                row["tagger"], point, (6, 0), textcoords="offset points", va="center", size=8
            )
    axes.set(xscale="log", xlabel="Scoring time per jet on one CPU core (µs)", xmargin=0.15)
    axes.set(yscale="log", ylabel="Background rejection at 50% signal efficiency")
    axes.yaxis.set(major_formatter="{x:.0f}", minor_formatter="{x:.0f}")
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="upper left")
    study.save_figure(figure, "same_jets_cost")


def plot_learning_curves(study, runs):
    figure, axes = plt.subplots(figsize=(7, 3.6))
    for name, run in runs.items():
        seconds = list(accumulate(epoch.seconds for epoch in run.history))
        axes.plot(seconds, [epoch.validation_loss for epoch in run.history], ".-", label=name)
    axes.set(xlabel="Training time on one CPU core (s)", ylabel="Validation loss", xscale="log")
    axes.grid(alpha=0.3)
    axes.legend()
    study.save_figure(figure, "same_jets_learning")


if __name__ == "__main__":
    study, groups = Study.from_command_line(__doc__, ["long", *GROUPS])
    if "long" in groups and not study.is_smoke:
        runs = {"nbody": train_for_epochs(study, "nbody", EPOCHS["nbody"])}
        runs["lgatr"] = train_for_epochs(study, "lgatr", LONG_EPOCHS, "long")
        study.write_rows("long_training", [summarize_with_cost(study, x) for x in runs.values()])
        plot_learning_curves(study, runs)
    if "small" in groups:
        runs = train_small_taggers(study)
        study.write_rows("same_jets", [summarize_with_cost(study, run) for run in runs.values()])
        plot_roc_curves(study, runs, "same_jets_roc")
        plot_rejection_against_time(study)
    if "large" in groups and not study.is_smoke:
        runs = train_large_taggers(study)
        study.write_rows("pretrained", [study.summarize_run(TASK, run) for run in runs.values()])
        plot_roc_curves(study, runs, "pretrained_roc")
