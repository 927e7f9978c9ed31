"""Tasks, which define what a tagger learns. No other package distinguishes between them."""

from typing import get_args

import numpy as np

from jetjax.data.sample import Sample
from jetjax.tasks.binary import BinaryClassification
from jetjax.tasks.calibrated import CalibratedClassification
from jetjax.tasks.multiclass import MulticlassClassification
from jetjax.tasks.regression import Regression
from jetjax.tasks.task import Task, TaskOptions

AnyTask = Regression | BinaryClassification | MulticlassClassification | CalibratedClassification


def select_task(options: TaskOptions, sample: Sample, train_rows: np.ndarray) -> AnyTask:
    """Return the first task of `AnyTask` that `options` select, fitted to `train_rows`."""
    tasks = (kind.from_options(options, sample, train_rows) for kind in get_args(AnyTask))
    return next(filter(None, tasks))


__all__ = [
    "AnyTask",
    "BinaryClassification",
    "CalibratedClassification",
    "MulticlassClassification",
    "Regression",
    "Task",
    "TaskOptions",
    "select_task",
]
