"""The base class of all metrics, which estimates uncertainties by a bootstrap over events."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jetjax.data.columns import Columns
from jetjax.data.deduplication import merge_event_ids

REPLICA_COUNT = 200


def effective_sample_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size, (sum w)^2 / sum w^2, or 0 if all weights are 0."""
    return float(weights.sum() ** 2 / ((weights**2).sum() or 1))


def estimate_min_fraction_error(sample_size: float) -> float:
    """Return the uncertainty of a fraction that is observed to be 0 or 1, under a flat prior."""
    return 1 / (sample_size + 2)


class GroundTruth(NamedTuple):
    """The labels (or regression targets), weights and event ids of the evaluated jets."""

    labels: np.ndarray
    weights: np.ndarray
    event_ids: np.ndarray

    @classmethod
    def from_table(cls, table: Columns, label_column: str = "label") -> Self:
        """Read a table of scores. Events that share a jet or pile-up are resampled together."""
        event_ids = merge_event_ids(table["event_id"], table["fingerprint"], columns=table)
        return cls(table[label_column], table["weight"], event_ids)

    def select_rows(self, rows: np.ndarray) -> GroundTruth:
        return GroundTruth(*(values[rows] for values in self))

    def resample_weights(self) -> Iterator[np.ndarray]:
        """Yield each bootstrap replica's weights. The fixed seed pairs them between taggers."""
        unique_ids, event_index = np.unique(self.event_ids, return_inverse=True)
        generator = np.random.default_rng(0)
        for _ in range(REPLICA_COUNT):
            # Exponential counts (the Bayesian bootstrap) never leave a small class empty.
            yield self.weights * generator.standard_exponential(len(unique_ids))[event_index]

    def compute_class_size(self, label: int) -> float:
        """Return the effective sample size of the class `label`."""
        return effective_sample_size(self.weights[self.labels == label])


class BootstrapMetrics:
    """The metrics of one tagger on one set of jets. A subclass implements `compute_values`.

    Attributes:
        TITLES: the column heading of each metric that reports show.
        truth: the ground truth of the jets.
        point_estimates: the value of each metric, under the nominal weights.
    """

    TITLES: ClassVar[dict[str, str]]

    def __init__(self, truth: GroundTruth) -> None:
        self.truth = truth
        self.point_estimates = self.compute_values(truth.weights)

    @cached_property
    def _replicas(self) -> np.ndarray:
        replicas = map(self.compute_values, self.truth.resample_weights())
        return np.array([list(replica.values()) for replica in replicas])

    def compute_values(self, weights: np.ndarray) -> dict[str, float]:
        """Return the value of each metric under `weights`, which has shape (jet_count,)."""
        raise NotImplementedError

    def estimate_min_error(self, metric: str) -> float:
        """Return the lower bound on the uncertainty that the effective sample size implies.

        A bootstrap only reweights the observed jets. If one weight dominates, or no jet is
        misclassified, all replicas agree, however small the sample is.
        """
        return 0.0

    def metrics(self) -> dict[str, Any]:
        """Return the count of `jets`, and each metric as `NAME` and `NAME_error`."""
        metrics: dict[str, Any] = {"jets": len(self.truth.weights)}
        return metrics | self._attach_errors(list(self.point_estimates.values()), self._replicas)

    def compute_difference(self, other: Self) -> dict[str, float]:
        """Return the differences from `other` on the same jets, with paired bootstrap errors."""
        differences = np.subtract(
            list(self.point_estimates.values()), list(other.point_estimates.values())
        )
        return self._attach_errors(differences.tolist(), self._replicas - other._replicas)

    def _attach_errors(self, values: list[float], replicas: np.ndarray) -> dict[str, float]:
        errors = replicas.std(axis=0, ddof=1).tolist()
        metrics = {}
        for name, value, error in zip(self.point_estimates, values, errors, strict=True):
            metrics[name] = float(value)
            metrics[f"{name}_error"] = max(error, self.estimate_min_error(name))
        return metrics
