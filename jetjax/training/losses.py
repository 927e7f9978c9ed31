"""The loss of a batch: the task's or a custom one, with an optional decorrelation penalty."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jetjax.data.columns import PerJet, select_jax_columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.losses import distance_correlation
from jetjax.tasks import Task
from jetjax.tasks.auxiliary import AuxiliaryTarget, read_jet_labels, sum_auxiliary_losses
from jetjax.training.batches import Batch

Loss = Callable[..., Array]  # `(outputs, targets)` or `(outputs, targets, columns)`


class Labels(NamedTuple):
    """The `labels` of a training batch: the task's targets, and what else the loss reads."""

    targets: Any
    columns: PerJet
    auxiliary: dict[str, Any]


class BatchLoss(NamedTuple):
    """A loss in the form that the training step calls.

    Attributes:
        compute: maps the outputs and the batch to the weighted loss, summed over the real jets.
        is_separable: whether it is a sum of per-jet terms, which shards can compute separately.
        reads_columns: whether it needs `Labels.columns`.
    """

    compute: Callable[[Any, Batch], Array]
    is_separable: bool
    reads_columns: bool = False
    auxiliary_targets: tuple[AuxiliaryTarget, ...] = ()

    def build_labels(self, task: Task, sample: Sample) -> Labels:
        """Return the labels of every jet of `sample`."""
        columns = select_jax_columns(sample.columns()) if self.reads_columns else PerJet()
        auxiliary = read_jet_labels(self.auxiliary_targets, sample)
        return Labels(task.get_targets(sample), columns, auxiliary)


def get_task_loss(task: Task) -> BatchLoss:
    """Return the loss that `task` defines."""
    return BatchLoss(partial(_sum_weighted_loss, task.loss), is_separable=True)


def adapt_custom_loss(loss: Loss) -> BatchLoss:
    """Adapt the `loss` argument of `train`, which may couple the jets of a batch."""
    if not _takes_columns(loss):
        return BatchLoss(partial(_sum_weighted_loss, loss), is_separable=False)

    def compute_loss(outputs: Array, batch: Batch) -> Array:
        targets, columns, _ = batch.labels
        values = loss(outputs, targets, PerJet(columns, weight=batch.weights))
        return _sum_weighted(values, batch) if values.shape else values * batch.is_real.sum()

    return BatchLoss(compute_loss, is_separable=False, reads_columns=True)


def add_decorrelation_penalty(
    loss: BatchLoss, background: int, column: str, strength: float
) -> BatchLoss:
    """Add `strength` times the DisCo penalty (arXiv:2001.05310) on `column` to `loss`.

    The penalty is the distance correlation of `column` with the score of each class against the
    class `background`, over the background jets.
    """

    def compute_loss(outputs: Array, batch: Batch) -> Array:
        log_odds = outputs[:, None]
        if outputs.ndim > 1:
            log_odds = jnp.delete(outputs - outputs[:, background, None], background, axis=1)
        weights = jnp.where(batch.labels.targets == background, batch.weights, 0)
        spectator = batch.labels.columns[column].astype(weights.dtype)
        correlate = jax.vmap(partial(distance_correlation, subtract_bias=True), (1, None, None))
        penalty = correlate(jax.nn.sigmoid(log_odds), spectator, weights).mean()
        return loss.compute(outputs, batch) + strength * penalty * batch.is_real.sum()

    return BatchLoss(compute_loss, is_separable=False, reads_columns=True)


def add_auxiliary_losses(loss: BatchLoss, targets: tuple[AuxiliaryTarget, ...]) -> BatchLoss:
    """Add the loss of each of `targets` to `loss`, which receives only the main outputs."""

    def compute_loss(outputs: Any, batch: Batch) -> Array:
        values = sum_auxiliary_losses(targets, outputs.auxiliary, batch.labels.auxiliary)
        return loss.compute(outputs.main, batch) + _sum_weighted(values, batch)

    return loss._replace(compute=compute_loss, auxiliary_targets=targets) if targets else loss


def _takes_columns(loss: Loss) -> bool:
    """Return whether `loss` has a third argument that is named `columns` or has no default."""
    try:
        third = list(inspect.signature(loss).parameters.values())[2]
    except IndexError, TypeError, ValueError:
        return False
    is_positional = third.kind in (third.POSITIONAL_ONLY, third.POSITIONAL_OR_KEYWORD)
    return is_positional and (third.name == "columns" or third.default is third.empty)


def _sum_weighted_loss(loss: Loss, outputs: Array, batch: Batch) -> Array:
    return _sum_weighted(loss(outputs, batch.labels.targets), batch)


def _sum_weighted(values: Array, batch: Batch) -> Array:
    if values.shape != batch.weights.shape:
        raise InputError(
            f"`loss` must return one value per jet, so that jets can be weighted, but it returned "
            f"shape {values.shape} for {len(batch.weights)} jets; omit the mean"
        )
    return (values * batch.weights).sum()
