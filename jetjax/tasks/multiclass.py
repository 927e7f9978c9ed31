"""Classification into three or more classes."""

from typing import Any, Self

import jax
import msgspec
import numpy as np
import optax
from jax import Array

from jetjax.data.classes import is_background
from jetjax.data.columns import Columns
from jetjax.data.sample import Sample
from jetjax.errors import check_choice
from jetjax.metrics.bootstrap import GroundTruth
from jetjax.metrics.multiclass import MulticlassMetrics, log_softmax
from jetjax.tasks.binary import OneVsRest
from jetjax.tasks.task import Task, TaskOptions


class MulticlassClassification(Task, frozen=True, tag="many classes"):
    """Multiclass classification. The net returns one logit per class, for a softmax.

    Attributes:
        against: the background class, whose rejection is reported for every other class.
    """

    against: str = ""

    @classmethod
    def from_options(cls, options: TaskOptions, sample: Sample, train_rows: np.ndarray) -> Self:
        return cls(sample.classes).select_background(options.against)

    def select_background(self, name: str | None) -> Self:
        """Return a copy whose background class is `name`.

        The default is the first class that is named as a background, or else the first class.
        """
        name = name or next(filter(is_background, self.classes), self.classes[0])
        check_choice("class", name, self.classes)
        return msgspec.structs.replace(self, against=name)

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @property
    def background(self) -> int:
        return self.classes.index(self.against)

    def get_targets(self, sample: Sample) -> np.ndarray:
        return sample.class_numbers.astype(np.int32)

    def loss(self, outputs: Array, targets: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets)

    def predict(self, logits: Array) -> Array:
        return jax.nn.softmax(logits)

    def columns(self, logits: np.ndarray) -> Columns:
        return {
            f"{prefix}_{name}": values[:, label]
            for prefix, values in (("score", np.exp(log_softmax(logits))), ("logit", logits))
            for label, name in enumerate(self.classes)
        }

    def read_logits(self, table: Columns) -> np.ndarray:
        return np.stack([table[f"logit_{name}"] for name in self.classes], axis=1)

    def read_predictions(self, table: Columns) -> np.ndarray:
        return np.stack([table[f"score_{name}"] for name in self.classes], axis=1)

    def evaluate_table(self, table: Columns) -> MulticlassMetrics:
        truth = GroundTruth.from_table(table)
        return MulticlassMetrics(self.read_logits(table), truth, self.classes, self.against)

    def format_summary(self, metrics: dict[str, Any]) -> str:
        accuracy = "accuracy {accuracy:.4f} +- {accuracy_error:.4f}".format(**metrics)
        auc = "AUC {auc:.4f} +- {auc_error:.4f}".format(**metrics)
        return f"{accuracy}, {auc} over {', '.join(self.classes)}"

    def of_class(self, name: str) -> Task:
        check_choice("class", name, self.classes)
        return OneVsRest.from_class(self.classes, name)

    def match_previous_task(self, previous: Task) -> Self | None:
        return self if previous.classes == self.classes else None
