"""The interface of a task, and the behavior that classification tasks share."""

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from jax import Array

from jetjax.data.classes import Names
from jetjax.data.columns import Columns
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.metrics.bootstrap import BootstrapMetrics, effective_sample_size

MIN_EFFECTIVE_SAMPLE_SIZE = 5  # per class; a smaller sample supports no metric


class TaskOptions(NamedTuple):
    """The arguments of `jetjax.train` that select the task."""

    target: str | None = None
    against: str | None = None


class Task(msgspec.Struct, frozen=True, tag_field="kind"):
    """The targets, loss, loss weights, output columns and metrics of a tagger. A run stores it.

    A net returns *outputs*. `logit` converts them to the values that are stored and
    differentiated, and `predict` converts those to probabilities or predictions.

    Attributes:
        classes: the class names, in label order; empty for a regression.
    """

    classes: Names = ()

    @classmethod
    def from_options(
        cls, options: TaskOptions, sample: Sample, train_rows: np.ndarray
    ) -> Self | None:
        """Return this task fitted to `train_rows`, or None if `options` select another task."""
        raise NotImplementedError

    @property
    def output_sizes(self) -> tuple[int, ...]:
        """The allowed numbers of net outputs per jet."""
        raise NotImplementedError

    @property
    def background(self) -> int:
        """The label of the background class."""
        return 0

    @property
    def training_task(self) -> Task:
        """The task that the net was trained on, before any calibration."""
        return self

    def get_targets(self, sample: Sample) -> np.ndarray:
        """Return the second argument of `loss`, shape (jet_count,)."""
        raise NotImplementedError

    def loss(self, outputs: Array, targets: Array) -> Array:
        """Return the loss of each jet, shape (jet_count,)."""
        raise NotImplementedError

    def logit(self, outputs: Array) -> Array:
        """Convert the net's outputs to logits."""
        return outputs

    def adjust_logits(self, logits: Array, jets: Jets) -> Array:
        """Apply any correction to `logits` that depends on the jets."""
        return logits

    def predict(self, logits: Array) -> Array:
        """Convert logits to probabilities or predictions."""
        return logits

    def find_extrapolated(self, sample: Sample) -> np.ndarray:
        """Return whether each jet is outside the range in which `adjust_logits` was fitted."""
        return np.zeros(len(sample), bool)

    def apply_working_points(self, logits: Any) -> dict[str, Any]:
        """Return whether each jet passes each working point, by column name."""
        return {}

    def columns(self, logits: np.ndarray) -> Columns:
        """Convert logits to the columns of an output table."""
        raise NotImplementedError

    def read_logits(self, table: Columns) -> np.ndarray:
        """Read the logits from a table. This is the inverse of `columns`."""
        raise NotImplementedError

    def read_predictions(self, table: Columns) -> np.ndarray:
        """Read the result of `predict` from a table that includes `columns`."""
        raise NotImplementedError

    def evaluate_table(self, table: Columns) -> BootstrapMetrics:
        """Compute the metrics from a table of `columns`, `Sample.columns` and `fingerprint`."""
        raise NotImplementedError

    def format_summary(self, metrics: dict[str, Any]) -> str:
        """Format the main metrics as one line."""
        raise NotImplementedError

    def of_class(self, name: str) -> Task:
        """Return the one-vs-rest task of the class `name`, for the same net outputs."""
        raise InputError(f"cannot select the class {name!r}: this tagger has no classes")

    def match_previous_task(self, previous: Task) -> Self | None:
        """Return the task that reuses the head trained for `previous`, or None if incompatible."""
        return self if previous == self else None

    def compute_loss_weights(self, sample: Sample) -> np.ndarray:
        """Rescale the weights to a mean of 1 and the same sum in every class."""
        labels = self._get_labels(sample)
        class_sums = np.bincount(labels, sample.weights)
        return sample.weights * (len(sample) / len(class_sums) / class_sums)[labels]

    def validate_sample(
        self, sample: Sample, description: str, rows: np.ndarray | None = None
    ) -> None:
        """Raise `InputError` if the effective sample size of any class is too small.

        Args:
            sample: the jets to validate.
            description: a plural noun phrase for them in the message, such as "the test jets".
            rows: the index of each jet in the user's input, for the message.
        """
        labels = self._get_labels(sample)
        prefix = f"{sample.name}: {description}"
        for label, name in reversed(list(enumerate(self.classes or ["jets"]))):
            class_rows = np.flatnonzero(labels == label)
            weights = sample.weights[class_rows]
            if not len(class_rows):
                raise InputError(f"{prefix} contain no {name}; every class is required")
            if weights.sum() <= 0:
                raise InputError(
                    f"{sample.name}: the {name} weights of {description} sum to "
                    f"{weights.sum():g}; the sum must be positive"
                )
            if len(class_rows) < MIN_EFFECTIVE_SAMPLE_SIZE:
                raise InputError(
                    f"{prefix} contain only {len(class_rows)} of the class {name}; the minimum is "
                    f"{MIN_EFFECTIVE_SAMPLE_SIZE}"
                )
            effective_size = effective_sample_size(weights)
            if effective_size < MIN_EFFECTIVE_SAMPLE_SIZE - 1e-9:
                index = class_rows[abs(weights).argmax()]
                raise InputError(
                    f"{prefix} have an effective sample size of {effective_size:.1f} in the class "
                    f"{name} (minimum {MIN_EFFECTIVE_SAMPLE_SIZE}), because jet "
                    f"{index if rows is None else rows[index]} has a weight of "
                    f"{sample.weights[index]:g} and the median is {np.median(weights):g}"
                )

    def _get_labels(self, sample: Sample) -> np.ndarray:
        return sample.class_numbers if self.classes else np.zeros(len(sample), int)
