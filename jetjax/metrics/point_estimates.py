"""The metrics of a run as functions of arrays, without the bootstrap."""

import numpy as np
from numpy.typing import ArrayLike

from jetjax.data.columns import to_numeric_column
from jetjax.errors import InputError
from jetjax.metrics.binary import RocCurve, SortedScores
from jetjax.metrics.regression import sort_ratios


def roc_auc(scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the area under the ROC curve.

    Args:
        scores: shape (jet_count,), higher for the signal. Logits and probabilities both work.
        labels: 1 for the signal and 0 for the background, shape (jet_count,).
        weights: event weights, shape (jet_count,); equal by default.

    Returns:
        The probability that a signal jet scores higher than a background jet. A tie counts half.

    >>> roc_auc([0.1, 0.4, 0.3, 0.8], [0, 0, 1, 1])
    0.75
    """
    return _compute_roc(scores, labels, weights).auc()


def background_rejection(
    scores: ArrayLike, labels: ArrayLike, efficiency: float = 0.5, weights: ArrayLike | None = None
) -> float:
    """Compute the inverse of the background efficiency, at a signal efficiency.

    Args:
        scores, labels, weights: as for `roc_auc`.
        efficiency: the signal efficiency, above 0 and at most 1.

    Returns:
        The rejection on the linearly interpolated ROC curve; infinite if no background passes.

    >>> background_rejection([0.1, 0.4, 0.3, 0.8], [0, 0, 1, 1], efficiency=0.75)
    2.0
    """
    if not 0 < efficiency <= 1:
        raise InputError(f"`efficiency` must be above 0 and at most 1, got {efficiency}")
    mistag_rate = _compute_roc(scores, labels, weights).interpolate_background(efficiency)
    return 1 / mistag_rate if mistag_rate > 0 else np.inf


def response(predictions: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the response of a regression.

    Args:
        predictions, targets: shape (jet_count,), in one unit. No target may be negative, and jets
            whose target is 0 are excluded.
        weights: event weights, shape (jet_count,); equal by default.

    Returns:
        The median of prediction / target.

    >>> response([90.0, 110.0, 300.0], [100.0, 100.0, 100.0])
    1.1
    """
    return _summarize_ratios(predictions, targets, weights)[0]


def resolution(
    predictions: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """Compute the relative resolution of a regression.

    Args:
        predictions, targets, weights: as for `response`.

    Returns:
        Half the central 68% interval of prediction / target, divided by the response.
    """
    median, spread = _summarize_ratios(predictions, targets, weights)
    return spread / (abs(median) or 1)


def _compute_roc(scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None) -> RocCurve:
    if np.shape(scores)[1:] == (2,):
        raise InputError("`scores` must have one value per jet; pass scores[:, 1] - scores[:, 0]")
    values, labels, weights = _to_columns(scores=scores, labels=labels, weights=weights)
    if len(invalid_labels := labels[(labels != 0) & (labels != 1)]):
        raise InputError(f"`labels` must be 0 or 1, got {invalid_labels[0]:g}")
    for label in (0, 1):
        _validate_total_weight(weights[labels == label], f"with label {label}")
    return SortedScores(values, labels).compute_roc(weights)


def _summarize_ratios(
    predictions: ArrayLike, targets: ArrayLike, weights: ArrayLike | None
) -> tuple[float, float]:
    values, targets, weights = _to_columns(
        predictions=predictions, targets=targets, weights=weights
    )
    if (targets < 0).any():
        raise InputError(f"`targets` must not be negative, got {targets.min():g}")
    _validate_total_weight(weights[targets > 0], "with a positive target")
    return sort_ratios(values, targets).compute_median_and_spread(weights)


def _to_columns(**arrays: ArrayLike | None) -> list[np.ndarray]:
    """Convert `arrays` to finite float64 vectors as long as the first. None becomes ones."""
    jet_count = len(np.atleast_1d(np.asarray(next(iter(arrays.values())))))
    return [
        np.ones(jet_count)
        if values is None
        else to_numeric_column(f"`{name}`", values, jet_count).astype(float)
        for name, values in arrays.items()
    ]


def _validate_total_weight(weights: np.ndarray, selection: str) -> None:
    if not weights.sum() > 0:
        raise InputError(
            f"the {len(weights)} jets {selection} have a total weight of {weights.sum():g}, "
            "which must be positive"
        )
