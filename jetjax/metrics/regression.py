"""Outlier-resistant metrics of regression: response, resolution, bias and spread."""

from typing import Any, ClassVar, Self

import numpy as np

from jetjax.metrics.bootstrap import BootstrapMetrics, GroundTruth, effective_sample_size

SIGMA_QUANTILES = (0.1587, 0.5, 0.8413)  # -1, 0 and +1 standard deviations of a Gaussian


class _SortedValues:
    """Values that are sorted once, to compute their quantiles under many sets of weights."""

    def __init__(self, values: np.ndarray, rows: np.ndarray) -> None:
        order = np.argsort(values, kind="stable")
        self.values = values[order]
        self._rows = rows[order]

    def compute_median_and_spread(self, weights: np.ndarray) -> tuple[float, float]:
        weights = weights[self._rows]
        # The running maximum makes the CDF monotonic under negative weights.
        cdf = np.maximum.accumulate(weights.cumsum() - weights / 2) / weights.sum()
        low, median, high = np.interp(SIGMA_QUANTILES, cdf, self.values).tolist()
        return median, (high - low) / 2


def sort_ratios(predictions: np.ndarray, targets: np.ndarray) -> _SortedValues:
    """Return prediction / target for the positive targets; for none if any target is negative."""
    rows = np.flatnonzero(targets > 0) if targets.min() >= 0 else np.zeros(0, int)
    return _SortedValues(predictions[rows] / targets[rows], rows)


class RegressionMetrics(BootstrapMetrics):
    """The metrics of a regression.

    `bias` and `spread` are the median and half the central 68% interval of prediction - target.
    If no target is negative, `response` is the median of prediction / target over the positive
    targets, and `resolution` is half its central 68% interval, divided by the response.

    Args:
        predictions: shape (jet_count,), in the unit of the targets.
        truth: the ground truth, whose `labels` are the targets.
        baseline: the metrics of reference estimators, by column name.
    """

    TITLES: ClassVar = {x: x.title() for x in ("response", "resolution", "bias", "spread")}

    def __init__(
        self, predictions: np.ndarray, truth: GroundTruth, baseline: dict[str, Self] | None = None
    ) -> None:
        self.predictions = predictions
        self.baseline = baseline or {}
        targets = truth.labels.astype(float)
        self._residuals = _SortedValues(predictions - targets, np.arange(len(targets)))
        self._ratios = sort_ratios(predictions, targets)
        super().__init__(truth)

    def compute_values(self, weights: np.ndarray) -> dict[str, float]:
        bias, spread = self._residuals.compute_median_and_spread(weights)
        if not len(self._ratios.values):
            return {"bias": bias, "spread": spread}
        response, width = self._ratios.compute_median_and_spread(weights)
        resolution = width / (abs(response) or 1)
        return {"response": response, "resolution": resolution, "bias": bias, "spread": spread}

    def estimate_min_error(self, metric: str) -> float:
        values = (self._residuals if metric in ("bias", "spread") else self._ratios).values
        low, _, high = np.quantile(values, SIGMA_QUANTILES).tolist()
        return (high - low) / 2 / effective_sample_size(self.truth.weights)

    def metrics(self) -> dict[str, Any]:
        baseline = {name: estimator.metrics() for name, estimator in self.baseline.items()}
        return super().metrics() | {"baseline": baseline}
