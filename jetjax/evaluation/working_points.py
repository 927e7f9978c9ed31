"""The metrics of a tagger at one working point: efficiency, mistag rate and mass sculpting."""

from typing import ClassVar, NamedTuple

import numpy as np

from jetjax.evaluation.binned_metrics import iterate_bins
from jetjax.metrics.binary import BinaryMetrics
from jetjax.metrics.bootstrap import (
    BootstrapMetrics,
    effective_sample_size,
    estimate_min_fraction_error,
)
from jetjax.tasks.quantile_splines import find_threshold

_MASS_BIN_COUNT = 25
_QUINTILES = (0.2, 0.4, 0.6, 0.8)
_RANDOM_CUT_COUNT = 20


class BinnedValues(NamedTuple):
    """The lower edge, upper edge, value and uncertainty of each bin."""

    low: np.ndarray
    high: np.ndarray
    value: np.ndarray
    error: np.ndarray


class WorkingPointMetrics(BootstrapMetrics):
    """The metrics of a binary classifier at one working point.

    `spread` is the standard deviation of the mistag rate over the quintiles of the background's
    mass. `distance` is the Jensen-Shannon distance between that mass before and after the cut.

    Args:
        classifier: the logits and the ground truth.
        mass: the mass of each jet, shape (jet_count,), in GeV.
        mistag: the nominal mistag rate.
        threshold: the logit to exceed. By default, `mistag` of this background exceeds it.

    Attributes:
        passes: whether each jet passes the cut.
        edges: the edges of the mass histogram, in GeV.
    """

    TITLES: ClassVar = {
        "efficiency": "Signal efficiency",
        "mistag": "Mistag rate",
        "spread": "Mistag spread over mass",
        "distance": "Sculpting",
    }

    def __init__(
        self,
        classifier: BinaryMetrics,
        mass: np.ndarray,
        mistag: float,
        threshold: float | None = None,
    ) -> None:
        truth = classifier.truth
        self._logits = classifier.logits
        self._mistag = mistag
        self._threshold = threshold
        self._signal_rows = np.flatnonzero(truth.labels == 1)
        rows = np.flatnonzero(truth.labels == 0)
        self._background_rows = rows[np.argsort(-self._logits[rows])]  # once for all replicas
        mass = mass[self._background_rows]
        low, high = min(0.0, mass.min()), np.quantile(mass, 0.999)
        self.edges = np.linspace(low, max(high, low + 1), _MASS_BIN_COUNT + 1)
        self._mass_bin = np.digitize(mass, self.edges[1:-1])
        self._quintile = np.digitize(mass, np.quantile(mass, _QUINTILES))
        self.passes = self._apply_cut(truth.weights)
        super().__init__(truth)

    def compute_values(self, weights: np.ndarray) -> dict[str, float]:
        passed_weights = weights * self._apply_cut(weights)
        before, after = weights[self._background_rows], passed_weights[self._background_rows]
        total, passed = np.bincount(self._quintile, before), np.bincount(self._quintile, after)
        signal_rows = self._signal_rows
        return {
            "efficiency": passed_weights[signal_rows].sum() / weights[signal_rows].sum(),
            "mistag": passed.sum() / total.sum(),
            "spread": (passed[total > 0] / total[total > 0]).std(),
            "distance": self._compute_mass_distance(before, after),
        }

    def estimate_min_error(self, metric: str) -> float:
        label = 1 if metric == "efficiency" else 0
        return estimate_min_fraction_error(self.truth.compute_class_size(label))

    def compute_binned_rates(self, label: int, values: np.ndarray) -> BinnedValues:
        """Return the fraction of the class `label` that passes, in quantile bins of `values`."""
        is_in_class = self.truth.labels == label
        weights, passes = self.truth.weights[is_in_class], self.passes[is_in_class]
        bins = []
        for low, high, rows in iterate_bins(values[is_in_class], min_bins=5):
            total = weights[rows].sum()
            if total > 0:
                rate = weights[rows] @ passes[rows] / total
                error = np.linalg.norm(weights[rows] * (passes[rows] - rate)) / total
                min_error = estimate_min_fraction_error(effective_sample_size(weights[rows]))
                bins.append((low, high, rate, max(error, min_error)))
        return BinnedValues(*np.reshape(bins, (-1, 4)).T)

    def compute_mass_spectrum(self, after: bool) -> BinnedValues:
        """Return the background's normalized mass histogram, with the overflow in the last bin.

        Args:
            after: whether to include only the jets that pass the cut.
        """
        weights = self.truth.weights * self.passes if after else self.truth.weights
        weights = weights[self._background_rows]
        sums = np.bincount(self._mass_bin, weights, _MASS_BIN_COUNT)
        errors = np.sqrt(np.bincount(self._mass_bin, weights**2, _MASS_BIN_COUNT))
        total = sums.sum() or 1
        return BinnedValues(self.edges[:-1], self.edges[1:], sums / total, errors / abs(total))

    def compute_baseline_distance(self) -> float:
        """Return the mean `distance` of random selections with the same mistag rate."""
        weights = self.truth.weights[self._background_rows]
        rng = np.random.default_rng(0)
        selections = (rng.random(len(weights)) < self._mistag for _ in range(_RANDOM_CUT_COUNT))
        distances = [self._compute_mass_distance(weights, weights * x) for x in selections]
        return float(np.mean(distances))

    def _compute_mass_distance(self, before: np.ndarray, after: np.ndarray) -> float:
        histograms = (np.bincount(self._mass_bin, weights) for weights in (before, after))
        return jensen_shannon_distance(*histograms)

    def _apply_cut(self, weights: np.ndarray) -> np.ndarray:
        if self._threshold is not None:
            return self._logits > self._threshold
        rows = self._background_rows
        return self._logits > find_threshold(self._logits[rows], weights[rows], self._mistag)


def jensen_shannon_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the base-2 distance of two histograms, normalized: 0 if equal, 1 if disjoint."""
    distributions = [x / (x.sum() or 1) for x in np.maximum([first, second], 0)]
    mixture = np.mean(distributions, axis=0)
    divergences = [(p[p > 0] * np.log2(p[p > 0] / mixture[p > 0])).sum() for p in distributions]
    return float(np.sqrt(max(sum(divergences) / 2, 0)))
