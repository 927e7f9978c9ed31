"""Compare three W taggers: plain, calibrated to a flat mistag rate, and decorrelated."""

from functools import partial

import numpy as np

import jetjax
from study import Study

TASK = "W vs quark"
MASS_COLUMN = "sd_mass"
MISTAG_RATE = 0.05


def train_variants(study):
    """Return the three runs. The mass is not an input, but the plain tagger learns it."""
    train_nbody = partial(study.train_tagger, TASK, "nbody", m=4, mass=False)
    plain = train_nbody("plain")
    options = {"mistag": MISTAG_RATE, "flat_in": [MASS_COLUMN, "jet_pt"]}
    if study.is_smoke:
        options = {"mistag": 0.5}
    background = generate_calibration_background(study)
    output_directory = study.get_runs_directory(TASK) / "calibrated"
    return {
        "plain": plain,
        "calibrated": jetjax.calibrate(plain, background, output_directory, **options),
        "decorrelated": train_nbody("decorrelated", decorrelate=MASS_COLUMN),
    }


def generate_calibration_background(study):
    jet_count = 100 if study.is_smoke else 40_000
    store = study.get_store_path("light_quark_to_calibrate")
    return jetjax.generate("light_quark", jet_count, store, detector="cms", seed=1)


def compute_quintile_mistag_rates(comparison, name, column):
    """Return the mistag rate of the tagger `name` in each quintile of `column`."""
    is_background = comparison.jets["label"] == 0
    values = comparison.jets[column][is_background]
    weights = comparison.jets["weight"][is_background]
    quintile = np.digitize(values, np.quantile(values, [0.2, 0.4, 0.6, 0.8]))
    passing_weights = weights * comparison.cuts[name].passes[is_background]
    rates = np.bincount(quintile, passing_weights) / np.bincount(quintile, weights)
    return rates.round(4).tolist()


if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    runs = train_variants(study)
    test = study.load_splits(TASK)["test"]
    arguments = {"runs": list(runs.values()), "data": test, "mass": MASS_COLUMN}
    comparison = jetjax.comparison(**arguments)
    for name in runs:
        metrics = comparison.taggers[name].metrics() | comparison.cuts[name].metrics()
        row = {"task": TASK, "tagger": name} | {key: round(x, 5) for key, x in metrics.items()}
        for column in (MASS_COLUMN, "jet_pt"):
            row[f"by_{column}"] = compute_quintile_mistag_rates(comparison, name, column)
        study.write_rows("flat_background", [row])
    figure_names = {
        "mass_sculpting": "flat_background_mass",
        "efficiency_and_mistag_rate": "flat_background_rates",
    }
    study.copy_report_figures(
        "flat_background",
        figure_names,
        lambda directory: jetjax.compare(out=directory, figures=True, **arguments),
    )
