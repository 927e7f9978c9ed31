"""Binary classification of signal against background, with one logit per jet."""

from typing import Any, Self

import jax
import numpy as np
import optax
from jax import Array

from jetjax.data.classes import UNNAMED, Names, have_same_sides
from jetjax.data.columns import Columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_choice
from jetjax.metrics.binary import BinaryMetrics, logits_to_probabilities
from jetjax.metrics.bootstrap import GroundTruth
from jetjax.tasks.task import Task, TaskOptions


class BinaryClassification(Task, frozen=True, tag="two classes"):
    """Binary classification. The net returns one logit, or two with the signal's second."""

    classes: Names = UNNAMED

    @classmethod
    def from_options(
        cls, options: TaskOptions, sample: Sample, train_rows: np.ndarray
    ) -> Self | None:
        if len(sample.classes) != 2:
            return None
        if options.against not in (None, sample.classes[0]):
            raise InputError(
                f"`against` is {options.against!r}, but the background of these two classes is "
                f"{sample.classes[0]}"
            )
        return cls(sample.classes)

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return 2, 1

    def get_targets(self, sample: Sample) -> np.ndarray:
        return sample.class_numbers.astype(np.int32)

    def loss(self, outputs: Array, targets: Array) -> Array:
        return optax.sigmoid_binary_cross_entropy(self.logit(outputs), targets)

    def logit(self, outputs: Array) -> Array:
        return outputs if outputs.ndim == 1 else outputs[:, 1] - outputs[:, 0]

    def predict(self, logits: Array) -> Array:
        return jax.nn.sigmoid(logits)

    def columns(self, logits: np.ndarray) -> Columns:
        return {"score": logits_to_probabilities(logits), "logit": logits}

    def read_logits(self, table: Columns) -> np.ndarray:
        return table["logit"]

    def read_predictions(self, table: Columns) -> np.ndarray:
        return table["score"]

    def evaluate_table(self, table: Columns) -> BinaryMetrics:
        return BinaryMetrics(self.read_logits(table), GroundTruth.from_table(table))

    def format_summary(self, metrics: dict[str, Any]) -> str:
        return "AUC {auc:.4f} +- {auc_error:.4f}".format(**metrics)

    def of_class(self, name: str) -> Task:
        check_choice("class", name, self.classes)
        return self if name == self.classes[1] else OneVsRest.from_class(self.classes, name)

    def match_previous_task(self, previous: Task) -> Self | None:
        is_binary = isinstance(previous, BinaryClassification)
        return self if is_binary and have_same_sides(previous.classes, self.classes) else None


class OneVsRest(BinaryClassification, frozen=True, tag="one class"):
    """The log odds of the net output with index `label` against all other outputs."""

    label: int = 0

    @classmethod
    def from_class(cls, classes: Names, name: str) -> Self:
        return cls((f"not {name}", name), classes.index(name))

    def logit(self, outputs: Array) -> Array:
        if outputs.ndim == 1:
            return outputs if self.label else -outputs
        other_outputs = jax.numpy.delete(outputs, self.label, axis=1)
        return outputs[:, self.label] - jax.nn.logsumexp(other_outputs, axis=1)
