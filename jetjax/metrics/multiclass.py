"""Metrics of multiclass classification, as defined for JetClass (arXiv:2202.03772)."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jetjax.metrics.binary import BinaryMetrics
from jetjax.metrics.bootstrap import (
    BootstrapMetrics,
    GroundTruth,
    effective_sample_size,
    estimate_min_fraction_error,
)

EFFICIENCY_PERCENTS = (
    30,
    50,
    99,
    99.5,
)  # signal efficiencies; JetClass uses the last two for leptonic jets


class _ClassRanking(NamedTuple):
    """The jets in ascending order of the probability of one class."""

    ranks: np.ndarray  # dense ranks: tied jets have the same one
    class_rows: np.ndarray

    def compute_aucs(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the AUC of this class against each class."""
        at_rank = np.bincount(self.ranks[self.class_rows], weights[self.class_rows], len(labels))
        above_rank = 1 - (at_rank.cumsum() - at_rank / 2) / at_rank.sum()
        return np.bincount(labels, weights * above_rank[self.ranks]) / np.bincount(labels, weights)


class MulticlassMetrics(BootstrapMetrics):
    """The metrics of a multiclass classifier.

    Args:
        logits: shape (jet_count, class_count).
        truth: the ground truth, whose labels index `classes`.
        classes: the class names.
        background_class: the class whose rejection is computed.
    """

    TITLES: ClassVar = {"accuracy": "Accuracy", "auc": "AUC, one against one"}

    def __init__(
        self,
        logits: np.ndarray,
        truth: GroundTruth,
        classes: tuple[str, ...],
        background_class: str,
    ) -> None:
        self.logits = logits
        self._classes = classes
        self._background_class = background_class
        self._predicted_labels = logits.argmax(axis=1)
        self._rankings = [
            _ClassRanking(
                np.unique(scores, return_inverse=True)[1], np.flatnonzero(truth.labels == label)
            )
            for label, scores in enumerate(log_softmax(logits).T)
        ]
        super().__init__(truth)

    def compute_values(self, weights: np.ndarray) -> dict[str, float]:
        """Return the accuracy, and Hand and Till's AUC: the mean over ordered pairs of classes."""
        labels = self.truth.labels
        aucs = np.array([ranking.compute_aucs(labels, weights) for ranking in self._rankings])
        return {
            "accuracy": weights[self._predicted_labels == labels].sum() / weights.sum(),
            "auc": aucs[~np.eye(len(aucs), dtype=bool)].mean(),
        }

    def estimate_min_error(self, metric: str) -> float:
        if metric == "accuracy":
            return estimate_min_fraction_error(effective_sample_size(self.truth.weights))
        class_count = len(self._classes)  # a class is in 2 / class_count of the pairs
        min_class_size = min(map(self.truth.compute_class_size, range(class_count)))
        return 2 / class_count * estimate_min_fraction_error(min_class_size)

    @cached_property
    def confusion(self) -> np.ndarray:
        """The confusion matrix, with one row per true class. Each row sums to 1."""
        counts = np.zeros((len(self._classes), len(self._classes)))
        np.add.at(counts, (self.truth.labels, self._predicted_labels), self.truth.weights)
        return counts / counts.sum(axis=1, keepdims=True)

    @cached_property
    def by_class(self) -> dict[str, BinaryMetrics]:
        """The metrics of each class against the background, by p / (p + p_background)."""
        background = self._classes.index(self._background_class)
        metrics = {}
        for label, name in enumerate(self._classes):
            if label == background:
                continue
            rows = np.isin(self.truth.labels, (label, background))
            truth = self.truth.select_rows(rows)
            truth = truth._replace(labels=(truth.labels == label).astype(int))
            logits = self.logits[rows, label].astype(float) - self.logits[rows, background]
            metrics[name] = BinaryMetrics(logits, truth, EFFICIENCY_PERCENTS)
        return metrics

    def metrics(self) -> dict[str, Any]:
        return super().metrics() | {
            "classes": list(self._classes),
            "confusion": self.confusion.tolist(),
            "against": self._background_class,
            "by_class": {name: binary.metrics() for name, binary in self.by_class.items()},
        }


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return log probabilities along axis 1 in float64, so that confident scores do not tie."""
    return logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
