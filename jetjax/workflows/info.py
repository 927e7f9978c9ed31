"""`info`: summary statistics of a sample."""

from typing import Any

import numpy as np

from jetjax.io.loading import Data, load

_STATISTICS: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}


def info(data: Data) -> dict[str, Any]:
    """Summarize a sample.

    Args:
        data: anything that `load` accepts.

    Returns:
        A JSON-serializable dict with the numbers of jets, of events and of jets per class; the
        signal, if there are two classes; the minimum, median, mean and maximum of the multiplicity,
        pT, eta and mass (in GeV); the names of the fields and columns; and the sample's origin.
    """
    sample = load(data)
    columns = sample.columns()
    counts = np.bincount(sample.class_numbers, minlength=len(sample.classes)).tolist()
    class_counts = dict(zip(sample.classes, counts, strict=False))
    if len(counts) > 2:
        class_counts = {name: count for name, count in class_counts.items() if count}
    return {
        "jets": len(sample),
        "events": len(np.unique(sample.event_ids)),
        "radius": sample.radius,
        "detectors": list(sample.detectors),
        "labels": class_counts or None,
        **({"signal": sample.classes.signal} if len(sample.classes) == 2 else {}),
        "weights": {
            "sum": float(sample.weights.sum()),
            "negative": int((sample.weights < 0).sum()),
        },
        "constituents": _summarize_column(columns["jet_nparticles"]),
        "pt": _summarize_column(columns["jet_pt"]),
        "eta": _summarize_column(columns["jet_eta"]),
        "mass": _summarize_column(columns["jet_mass"]),
        "fields": ["p4", *sample.fields],
        "columns": list(sample.per_jet),
        "origin": sample.origin,
    }


def _summarize_column(values: np.ndarray) -> dict[str, float]:
    if not len(values):
        return {}
    return {name: round(statistic(values).item(), 3) for name, statistic in _STATISTICS.items()}
