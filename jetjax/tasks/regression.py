"""Regression of a per-jet column under the Huber loss."""

from typing import Any, Self

import numpy as np
import optax
from jax import Array

from jetjax.data.columns import Columns, to_numeric_column
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.metrics.bootstrap import GroundTruth
from jetjax.metrics.regression import SIGMA_QUANTILES, RegressionMetrics
from jetjax.tasks.task import Task, TaskOptions

_HUBER_DELTA = 0.1  # in units of `Regression.scale`; the loss is linear in larger residuals


def fit_standardization(values: np.ndarray) -> tuple[float, float]:
    """Return the median, and half the central 68% interval or else the standard deviation."""
    low, median, high = np.quantile(values, SIGMA_QUANTILES).tolist()
    return median, (high - low) / 2 or float(values.std())


class Regression(Task, frozen=True, tag="regression"):
    """Regression. The net is trained to return (target - centre) / scale.

    Attributes:
        target: the name of the target column.
        centre, scale: its median and half its central 68% interval, on the training split.
    """

    target: str = ""
    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_options(
        cls, options: TaskOptions, sample: Sample, train_rows: np.ndarray
    ) -> Self | None:
        if options.target is None:
            return None
        if options.against is not None:
            raise InputError(f"`against` is {options.against!r}, but a regression has no classes")
        values = cls(target=options.target)._read_target_column(sample)[train_rows]
        median, scale = fit_standardization(values)
        if not scale:
            raise InputError(
                f"{sample.name}: the target {options.target} is {median:g} for every jet"
            )
        return cls(target=options.target, centre=median, scale=scale)

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return (1,)

    def get_targets(self, sample: Sample) -> np.ndarray:
        return ((self._read_target_column(sample) - self.centre) / self.scale).astype(np.float32)

    def validate_sample(
        self, sample: Sample, description: str, rows: np.ndarray | None = None
    ) -> None:
        self._read_target_column(sample)
        super().validate_sample(sample, description, rows)

    def loss(self, outputs: Array, targets: Array) -> Array:
        return optax.huber_loss(outputs, targets, delta=_HUBER_DELTA) / _HUBER_DELTA

    def logit(self, outputs: Array) -> Array:
        return self.centre + self.scale * outputs

    def columns(self, logits: np.ndarray) -> Columns:
        return {"prediction": logits}

    def read_logits(self, table: Columns) -> np.ndarray:
        return table["prediction"]

    def read_predictions(self, table: Columns) -> np.ndarray:
        return table["prediction"]

    def evaluate_table(self, table: Columns) -> RegressionMetrics:
        """Compute the metrics. For a target `true_NAME`, the column `jet_NAME` is the baseline."""
        truth = GroundTruth.from_table(table, self.target)
        baseline_column = self.target.replace("true_", "jet_", 1)
        baseline = {}
        if baseline_column != self.target and baseline_column in table:
            baseline[baseline_column] = RegressionMetrics(table[baseline_column], truth)
        return RegressionMetrics(table["prediction"], truth, baseline)

    def format_summary(self, metrics: dict[str, Any]) -> str:
        names = ("response", "resolution") if "response" in metrics else ("bias", "spread")

        def format_metrics(values: dict[str, Any]) -> str:
            return ", ".join(f"{x} {values[x]:.4g} +- {values[f'{x}_error']:.2g}" for x in names)

        baselines = [f"{name} has {format_metrics(x)}" for name, x in metrics["baseline"].items()]
        return "; ".join([f"{format_metrics(metrics)} for {self.target}", *baselines])

    def match_previous_task(self, previous: Task) -> Self | None:
        if isinstance(previous, type(self)) and previous.target == self.target:
            return previous
        return None

    def _read_target_column(self, sample: Sample) -> np.ndarray:
        with prefix_errors(sample.name):
            return to_numeric_column(
                self.target, sample.columns()[self.target], len(sample)
            ).astype(float)
