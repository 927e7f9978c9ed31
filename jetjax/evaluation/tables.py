"""Tables of a tagger's outputs, with one row per jet, and their metrics."""

from typing import Any

import numpy as np

from jetjax._runtime.batching import compute
from jetjax._runtime.progress import log
from jetjax.data.columns import Columns, rename_reserved_columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.evaluation.auxiliary import compute_auxiliary_columns
from jetjax.metrics.bootstrap import BootstrapMetrics, effective_sample_size
from jetjax.taggers.input_checks import validate_inputs
from jetjax.taggers.trained import TrainedTagger
from jetjax.tasks import Task
from jetjax.tasks.spectra import compute_matched_weights, spectra_differ
from jetjax.tasks.task import MIN_EFFECTIVE_SAMPLE_SIZE

MATCHED_WEIGHT = "matched_weight"


def compute_finite_logits(tagger: TrainedTagger, sample: Sample) -> np.ndarray:
    """Compute the logits of all jets, and raise `InputError` if any is not finite."""
    with prefix_errors(sample.name):
        logits = compute(tagger.logit, sample, description="Scoring")
        invalid_rows = np.nonzero(~np.isfinite(logits))[0]
        if len(invalid_rows):
            raise InputError(f"jet {invalid_rows[0]}: the tagger's output is not finite")
    return logits


def compute_score_columns(tagger: TrainedTagger, sample: Sample) -> Columns:
    """Return the task's output columns, `extrapolated`, and the columns of `sample`.

    `extrapolated` marks jets outside the run's pT range, or the range of a flat calibration, and
    jets with a category that the training jets lacked.
    """
    has_unknown_category = validate_inputs(tagger.features, sample)
    logits = compute_finite_logits(tagger, sample)
    sample_columns = sample.columns()
    is_uncalibrated = tagger.task.find_extrapolated(sample)
    if is_uncalibrated.any():
        message = "%d of %d jets are outside the range of the flat calibration; see `extrapolated`"
        log.warning(message, is_uncalibrated.sum(), len(sample))
    is_extrapolated = tagger.domain.is_outside_pt_range(sample_columns["jet_pt"]) | is_uncalibrated
    is_extrapolated |= has_unknown_category
    output_columns = tagger.task.columns(logits) | compute_auxiliary_columns(tagger, sample)
    output_columns["extrapolated"] = is_extrapolated
    return output_columns | rename_reserved_columns(sample_columns, output_columns)


def compute_evaluation_columns(tagger: TrainedTagger, sample: Sample) -> Columns:
    """Return the score columns and `fingerprint`: the input of `Task.evaluate_table`."""
    table = rename_reserved_columns(
        compute_score_columns(tagger, sample), ["fingerprint", MATCHED_WEIGHT]
    )
    return table | {"fingerprint": sample.fingerprints}


def add_matched_weights(task: Task, table: Columns) -> Columns:
    """Add weights that give all classes one pT spectrum, if the spectra differ significantly."""
    if not task.classes:
        return table
    pt, labels, weights = table["jet_pt"], table["label"], table["weight"]
    if not spectra_differ(pt, labels, weights):
        return table
    return table | {
        MATCHED_WEIGHT: compute_matched_weights(pt, labels, weights, np.arange(len(labels)))
    }


def evaluate_matched(task: Task, table: Columns) -> BootstrapMetrics | None:
    """Evaluate with the pT-matched weights; None if they are absent or a class is too small."""
    weights = table.get(MATCHED_WEIGHT)
    if weights is None:
        return None
    for label in range(len(task.classes)):
        class_weights = weights[table["label"] == label]
        if (
            class_weights.sum() <= 0
            or effective_sample_size(class_weights) < MIN_EFFECTIVE_SAMPLE_SIZE
        ):
            return None
    return task.evaluate_table(table | {"weight": weights})


def compute_metrics(task: Task, table: Columns) -> dict[str, Any]:
    """Return the task's metrics, the count of `extrapolated` jets, and any `matched` metrics."""
    metrics = task.evaluate_table(table).metrics() | {
        "extrapolated": int(table["extrapolated"].sum())
    }
    if matched := evaluate_matched(task, table):
        metrics["matched"] = matched.metrics()
    return metrics
