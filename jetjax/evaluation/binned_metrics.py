"""Metrics in bins of a per-jet variable."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jetjax.metrics.binary import BinaryMetrics
from jetjax.metrics.regression import RegressionMetrics

_JETS_PER_BIN = 1000
_JETS_PER_REGRESSION_BIN = 200
_MAX_BINS = 8
_TAIL_FRACTION = 0.02


class BinnedRejection(NamedTuple):
    """The rejection at 50% signal efficiency in each bin that contains both classes."""

    low: np.ndarray
    high: np.ndarray
    rejection: np.ndarray
    error: np.ndarray
    is_lower_limit: np.ndarray


def iterate_bins(
    values: np.ndarray, jets_per_bin: int = _JETS_PER_BIN, min_bins: int = 2
) -> Iterator[tuple[float, float, np.ndarray]]:
    """Yield the lower edge, upper edge and row mask of each quantile bin of `values`.

    The outer edges exclude the tails, for plotting, but the outer bins contain them.
    """
    bin_count = int(np.clip(len(values) // jets_per_bin, min_bins, _MAX_BINS))
    levels = np.linspace(0, 1, bin_count + 1).clip(_TAIL_FRACTION, 1 - _TAIL_FRACTION)
    edges = np.quantile(values, levels).tolist()
    bin_index = np.searchsorted(edges[1:-1], values, "right")
    for index in range(bin_count):
        yield edges[index], edges[index + 1], bin_index == index


def compute_binned_regression_metrics(
    regression: RegressionMetrics, values: np.ndarray
) -> list[dict[str, Any]]:
    """Return the regression metrics in each bin of `values`, with its edges `low` and `high`."""
    bins = []
    for low, high, rows in iterate_bins(values, _JETS_PER_REGRESSION_BIN):
        truth = regression.truth.select_rows(rows)
        if truth.weights.sum() > 0:
            metrics = RegressionMetrics(regression.predictions[rows], truth).metrics()
            bins.append(metrics | {"low": low, "high": high})
    return bins


def compute_binned_rejection(classifier: BinaryMetrics, values: np.ndarray) -> BinnedRejection:
    """Return the background rejection in bins of `values`, which has shape (jet_count,)."""
    keys = "rejection_50", "rejection_50_error", "rejection_50_is_lower_limit"
    bins = []
    for low, high, rows in iterate_bins(values):
        truth = classifier.truth.select_rows(rows)
        if (np.bincount(truth.labels, truth.weights, 2) > 0).all():
            metrics = BinaryMetrics(classifier.logits[rows], truth).metrics()
            bins.append([low, high, *(metrics[key] for key in keys)])
    lows, highs, rejections, errors, is_limit = np.reshape(bins, (-1, 5)).T
    return BinnedRejection(lows, highs, rejections, errors, is_limit > 0)
