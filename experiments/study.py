"""Shared code of the experiments: scales, samples, training runs and result files."""

import argparse
import json
import logging
import shutil
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from filelock import FileLock

import jetjax

IMAGES_PAPER = "1807.04769"
PAIRS_PAPER = "1911.02020"

# Jets per class in the training, validation and test splits. A store is generated 500 jets at a
# time, so multiples of 500 leave the jets of one event in one split.
SPLIT_SIZES = {
    "smoke": {IMAGES_PAPER: (60, 20, 20), PAIRS_PAPER: (60, 20, 20)},
    "workstation": {IMAGES_PAPER: (21_000, 3000, 6000), PAIRS_PAPER: (40_000, 20_000, 20_000)},
    "paper": {IMAGES_PAPER: (850_000, 50_000, 100_000), PAIRS_PAPER: (40_000, 20_000, 20_000)},
}
# Sizes at which ParT and ParticleNet train on a CPU in minutes.
REDUCED_OPTIONS = {
    "part": {
        "version": 3,
        "widths": [32, 128, 32],
        "pair_widths": [16, 16],
        "heads": 4,
        "layers": 3,
        "readouts": 1,
    },
    "particlenet": {"convolutions": [[32] * 3, [64] * 3], "neighbours": 7, "hidden": [128]},
}
# Overrides of each tagger's default settings, by scale. The workstation's suit two CPU cores.
SETTINGS = {
    "workstation": {
        "nbody": {"patience": 10},
        "tjet": {"patience": 5},
        "cnn": {"epochs": 3},
        "cnn1": {"epochs": 2},
        "2pcnn": {"epochs": 7, "patience": 3},
        "2pcnn-full": {"epochs": 7, "patience": 3},
        "2pcnn-plus": {"epochs": 7, "patience": 3},
    },
    "paper": {"cnn": {"patience": 50}, "cnn1": {"patience": 50}},
}
# Each task's paper, signal recipe and background recipe.
TASKS = {
    "top 350-400 GeV": (IMAGES_PAPER, "top_350", "qcd_350"),
    "top 500-550 GeV": (IMAGES_PAPER, "top_500", "qcd_500"),
    "top 1300-1400 GeV": (IMAGES_PAPER, "top_1300", "qcd_1300"),
    "W vs quark": (PAIRS_PAPER, "w", "light_quark"),
    "Higgs vs quark": (PAIRS_PAPER, "higgs", "light_quark"),
    "top vs quark": (PAIRS_PAPER, "top", "light_quark"),
    "W+ vs W-": (PAIRS_PAPER, "w_plus", "w_minus"),
    "quark vs gluon": (PAIRS_PAPER, "quark", "gluon"),
}
SPLIT_NAMES = ("data", "val", "test")  # the parameters of `jetjax.train`


@dataclass(frozen=True)
class Study:
    """The scale and directories of an experiment. Finished steps are skipped, so scripts resume."""

    scale: str
    work_directory: Path
    results_directory: Path

    @classmethod
    def from_command_line(cls, description, parts=()):
        """Return the study, and the names of the `parts` that `--only` selects."""
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--scale", choices=SPLIT_SIZES, default="workstation")
        parser.add_argument(
            "--work", type=Path, help="directory for stores and runs (default: work/SCALE)"
        )
        parser.add_argument("--results", type=Path, help="directory for tables and figures")
        if parts:
            parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
        options = parser.parse_args()
        work_directory = options.work or Path("work", options.scale)
        results_parent = work_directory if options.scale == "smoke" else Path(__file__).parent
        study = cls(options.scale, work_directory, options.results or results_parent / "results")
        study.results_directory.mkdir(parents=True, exist_ok=True)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("jetjax").setLevel(logging.INFO)
        plt.rcParams.update({"figure.constrained_layout.use": True, "font.size": 10})
        return study, getattr(options, "only", ())

    @property
    def is_smoke(self):
        return self.scale == "smoke"

    def get_store_path(self, name):
        return self.work_directory / "data" / name

    def get_runs_directory(self, task):
        return self.work_directory / "runs" / TASKS[task][1]

    def generate_jets(self, task, recipe, name=None, divisor=1, **overrides):
        """Generate one class of `task`, or its first `1 / divisor`. `generate` gets `overrides`."""
        paper = TASKS[task][0]
        jet_count = sum(SPLIT_SIZES[self.scale][paper]) // divisor
        options = {"detector": "cms" if paper == PAIRS_PAPER else "none"} | overrides
        store = self.get_store_path(name or Path(recipe).stem)
        return jetjax.load(jetjax.generate(recipe, jet_count, store, **options))

    @lru_cache(maxsize=1)  # noqa: B019
    def load_splits(self, task, measured_tracks=False):
        """Return the labeled jets of `task` as the arguments `data`, `val` and `test`."""
        recipes = TASKS[task][1:]
        if measured_tracks:
            samples = (
                self.generate_jets(task, x, f"{x}_tracks", detector="cms-tracks") for x in recipes
            )
        else:
            samples = (self.generate_jets(task, x) for x in recipes)
        return self.split_classes(task, *samples)

    def split_classes(self, task, signal, background, divisor=1):
        """Label two samples, and split them at `1 / divisor` of the sizes in `SPLIT_SIZES`."""
        bounds = (np.cumsum([0, *SPLIT_SIZES[self.scale][TASKS[task][0]]]) // divisor).tolist()
        samples = [x.replace(labels=np.full(len(x), x is signal)) for x in (signal, background)]
        splits = {
            name: jetjax.Sample.concatenate([x[bounds[index] : bounds[index + 1]] for x in samples])
            for index, name in enumerate(SPLIT_NAMES)
        }
        if self.scale == "paper":
            return splits
        return {name: sample.in_memory() for name, sample in splits.items()}

    def train_tagger(self, task, tagger, name=None, **overrides):
        """Train `tagger` on `task` with this scale's settings, and return the run."""
        settings = {"epochs": 1} if self.is_smoke else {}
        if isinstance(tagger, str):
            settings |= SETTINGS.get(self.scale, {}).get(tagger, {})
        # The nets of PAIRS_PAPER take the jet pT as an input, and the classes' spectra differ.
        settings |= {"match_pt": TASKS[task][0] == PAIRS_PAPER} | overrides
        if not overrides.keys() >= set(SPLIT_NAMES):
            settings = self.load_splits(task) | settings
        run = jetjax.train(tagger, out=self.get_runs_directory(task) / (name or tagger), **settings)
        print(f"{task}, {run.folder.name}: AUC {run.metrics['auc']:.4f}", flush=True)
        return run

    def summarize_run(self, task, run, **extra_columns):
        """Return the row of `run` in a result file."""
        metric_names = ("auc", "accuracy", "rejection_50", "rejection_70")
        return {
            "task": task,
            "tagger": run.folder.name,
            **select_metrics(run.metrics, metric_names),
            **{f"{split}_jets": count for split, count in run.provenance.jets.items()},
            "parameters": run.provenance.parameters,
            "epochs": len(run.history),
            "last_validation_losses": [round(x.validation_loss, 4) for x in run.history[-3:]],
            "scale": self.scale,
            **extra_columns,
        }

    def write_rows(self, name, rows):
        """Merge `rows` into the result file NAME.json, whose key is the task and the tagger."""
        path = self.results_directory / f"{name}.json"
        with FileLock(self.work_directory / "results.lock"):
            existing_rows = self.read_rows(name) if path.exists() else []
            merged = {(row["task"], row["tagger"]): row for row in existing_rows}
            for row in rows:
                merged.setdefault((row["task"], row["tagger"]), {}).update(row)
            lines = ",\n".join(json.dumps(row) for _, row in sorted(merged.items()))
            temporary_path = path.with_suffix(".new")
            temporary_path.write_text(f"[\n{lines}\n]\n")
            temporary_path.replace(path)

    def read_rows(self, name):
        return json.loads((self.results_directory / f"{name}.json").read_text())

    def save_figure(self, figure, name):
        figure.savefig(self.results_directory / f"{name}.png", dpi=110)
        plt.close(figure)

    def copy_report_figures(self, report_name, figure_names, write_report):
        """Copy figures from a report to the results. Call `write_report` if it does not exist.

        Args:
            figure_names: maps each figure's name in the report to its name in the results.
        """
        report_directory = self.work_directory / "reports" / report_name
        if not (report_directory / "report.html").exists():
            write_report(report_directory)
        for source, target in figure_names.items():
            shutil.copy(
                report_directory / f"{source}.png", self.results_directory / f"{target}.png"
            )


def select_metrics(metrics, names):
    """Return the named metrics and their errors, rounded."""
    keys = (name + suffix for name in names for suffix in ("", "_error"))
    return {key: round(metrics[key], 5) for key in keys}


def subsample_jets(sample, jet_count):
    """Return about `jet_count` evenly spaced jets of `sample`."""
    return sample[:: max(1, len(sample) // jet_count)]


def draw_roc(axes, run, **style):
    efficiency, mistag_rate, _ = jetjax.evaluate(run).roc
    is_finite = mistag_rate > 0
    style = {"label": run.folder.name} | style
    axes.plot(efficiency[is_finite], 1 / mistag_rate[is_finite], **style)
    axes.set(xlabel="Signal efficiency", ylabel="Background rejection", yscale="log", xlim=(0.1, 1))
    axes.grid(alpha=0.3)
