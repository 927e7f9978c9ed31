"""Reload a run's test jets. A run stores only their columns and the paths of its inputs."""

from collections.abc import Iterable

import numpy as np

from jetjax.data.columns import Columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io.loading import load
from jetjax.runs.record import SETTINGS
from jetjax.runs.run import Run
from jetjax.runs.settings_file import read_settings
from jetjax.tasks.spectators import COMPUTED_SPECTATORS, add_spectators


def load_test_source(run: Run) -> Sample | None:
    """Load the inputs that contain the run's test jets, or return None if they are unavailable."""
    try:
        settings = read_settings(run.folder / SETTINGS)
        return load(settings.get("test") or settings["data"])
    except InputError, OSError, KeyError:
        return None


def compute_missing_test_columns(run: Run, names: Iterable[str]) -> Columns | None:
    """Compute the columns in `names` that `run.test_scores` lacks, or return None if impossible."""
    missing = [name for name in names if name not in run.test_scores]
    if not missing:
        return {}
    if not COMPUTED_SPECTATORS.keys() >= set(missing):
        return None
    sample = load_test_source(run)
    if sample is None:
        return None
    test_fingerprints = run.test_scores["fingerprint"]
    order = np.argsort(sample.fingerprints)
    rows = order[np.searchsorted(sample.fingerprints, test_fingerprints, sorter=order) % len(order)]
    if (sample.fingerprints[rows] != test_fingerprints).any():
        return None
    columns = add_spectators(sample[rows], missing).per_jet
    return {name: columns[name] for name in missing}
