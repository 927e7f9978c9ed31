"""Metrics of binary classification: ROC curve, AUC, accuracy and background rejection.

scikit-learn's AUC rejects negative weights, and would sort the scores again for every replica.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jetjax.metrics.bootstrap import (
    BootstrapMetrics,
    GroundTruth,
    effective_sample_size,
    estimate_min_fraction_error,
)

_POISSON_UPPER_LIMIT = -np.log(0.05)  # on the mean, at 95% confidence, for an observed count of 0


class RocCurve(NamedTuple):
    """The efficiencies of the cuts `logit >= threshold`, from the tightest to the loosest."""

    signal_efficiency: np.ndarray
    background_efficiency: np.ndarray
    threshold: np.ndarray

    def auc(self) -> float:
        """Return the area under the curve."""
        return float(np.trapezoid(self.signal_efficiency, self.background_efficiency))

    def interpolate_background(self, efficiency: float) -> float:
        """Return the background efficiency where the signal's first reaches `efficiency`."""
        index = int(np.argmax(self.signal_efficiency >= efficiency))
        segment = slice(index - 1, index + 1)
        signal, background = self.signal_efficiency[segment], self.background_efficiency[segment]
        return float(np.interp(efficiency, signal, background))


class SortedScores:
    """Scores that are sorted once, to compute their ROC curve under many sets of weights."""

    def __init__(self, scores: np.ndarray, labels: np.ndarray) -> None:
        self._order = np.argsort(-scores, kind="stable")
        scores = scores[self._order]
        self._tie_ends = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        self._thresholds = np.concatenate([[np.inf], scores[self._tie_ends]])
        self._is_signal = labels[self._order] == 1

    def compute_roc(self, weights: np.ndarray) -> RocCurve:
        sorted_weights = weights[self._order]

        def compute_efficiency(is_in_class: np.ndarray) -> np.ndarray:
            cumulative = np.append(0, np.cumsum(sorted_weights * is_in_class)[self._tie_ends])
            return cumulative / cumulative[-1]

        signal = compute_efficiency(self._is_signal)
        return RocCurve(signal, compute_efficiency(~self._is_signal), self._thresholds)


class BinaryMetrics(BootstrapMetrics):
    """The metrics of a binary classifier.

    Args:
        logits: shape (jet_count,).
        truth: the ground truth, in which the label 1 is the signal.
        efficiency_percents: the signal efficiencies at which to compute the rejection.

    Attributes:
        roc: the ROC curve under the nominal weights.
    """

    TITLES: ClassVar = {
        "auc": "AUC",
        "accuracy": "Accuracy",
        "rejection_30": "Rejection at 30%",
        "rejection_50": "Rejection at 50%",
        "rejection_70": "Rejection at 70%",
    }

    def __init__(
        self,
        logits: np.ndarray,
        truth: GroundTruth,
        efficiency_percents: Sequence[float] = (30, 50, 70),
    ) -> None:
        self.logits = logits
        self._percents = efficiency_percents
        self._sorted = SortedScores(logits, truth.labels)
        self._is_correct = (logits > 0) == (truth.labels == 1)
        self.roc = self._sorted.compute_roc(truth.weights)
        super().__init__(truth)

    def compute_values(self, weights: np.ndarray) -> dict[str, float]:
        roc = self._sorted.compute_roc(weights)
        values = {"auc": roc.auc(), "accuracy": (weights * self._is_correct).sum() / weights.sum()}
        # A rejection may be infinite, so the bootstrap uses its inverse.
        for percent in self._percents:
            values[f"background_{percent:g}"] = roc.interpolate_background(percent / 100)
        return values

    def estimate_min_error(self, metric: str) -> float:
        if metric == "accuracy":
            return estimate_min_fraction_error(effective_sample_size(self.truth.weights))
        background_error = estimate_min_fraction_error(self.truth.compute_class_size(0))
        signal_error = estimate_min_fraction_error(self.truth.compute_class_size(1))
        if metric == "auc":
            return max(background_error, signal_error)
        # The signal jets set the threshold, which changes the background efficiency in proportion.
        return max(background_error, 2 * self.point_estimates[metric] * signal_error)

    def metrics(self) -> dict[str, Any]:
        """Return `auc`, `accuracy`, and `rejection_30`, `_50` and `_70`, each with its `_error`.

        If less than half an effective background jet passes a cut, the rejection is a lower limit
        at 95% confidence, `_is_lower_limit` is true, and the error is 0.
        """
        metrics = super().metrics()
        background_size = self.truth.compute_class_size(0)
        for percent in self._percents:
            efficiency = metrics.pop(f"background_{percent:g}")
            error = metrics.pop(f"background_{percent:g}_error")
            name = f"rejection_{percent:g}"
            is_limit = efficiency * background_size < 0.5
            if is_limit:
                metrics[name] = max(1.0, float(background_size / _POISSON_UPPER_LIMIT))
                metrics[f"{name}_error"] = 0.0
            else:
                metrics[name] = 1 / efficiency
                metrics[f"{name}_error"] = error / efficiency**2
            metrics[f"{name}_is_lower_limit"] = is_limit
        return metrics

    def compute_roc_band(self, signal_efficiencies: np.ndarray) -> np.ndarray:
        """Return the central 68% interval of the background efficiency, shape (2, point_count)."""
        curves = (self._sorted.compute_roc(weights) for weights in self.truth.resample_weights())
        replicas = [
            np.interp(signal_efficiencies, np.maximum.accumulate(signal), background)
            for signal, background, _ in curves
        ]
        return np.quantile(replicas, (0.16, 0.84), axis=0)


def logits_to_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid in float64. In float32, every logit above 17 would tie at 1."""
    return np.exp(-np.logaddexp(0, -logits.astype(float)))
