"""The output columns and metrics of a tagger's auxiliary targets."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jetjax._runtime.batching import compute
from jetjax._runtime.progress import log
from jetjax.data.blocks import get_bucket_size
from jetjax.data.columns import Columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.metrics.bootstrap import BootstrapMetrics, GroundTruth
from jetjax.metrics.multiclass import MulticlassMetrics
from jetjax.taggers.trained import TrainedTagger
from jetjax.tasks import BinaryClassification, Regression
from jetjax.tasks.auxiliary import AuxiliaryTarget, MissingColumnError
from jetjax.tasks.task import MIN_EFFECTIVE_SAMPLE_SIZE

_MAX_EVALUATED_CONSTITUENTS = 500_000  # bounds the time of the bootstrap
_SLICE_SIZE = 20_000  # jets that are padded at once


def compute_auxiliary_outputs(
    tagger: TrainedTagger, sample: Sample, per_constituent: bool
) -> dict[str, np.ndarray]:
    """Return the head outputs of the per-jet or else the per-constituent targets, by name.

    The latter are aligned with `sample.jets`, and NaN in its padding.
    """
    names = [x.name for x in tagger.auxiliary_targets if x.is_per_constituent == per_constituent]
    if not names:
        return {}
    function = tagger.get_auxiliary_function(per_constituent)
    if not per_constituent:
        outputs = compute(function, sample, description="Scoring the auxiliary targets")
        for name, values in outputs.items():
            if len(rows := np.nonzero(~np.isfinite(values))[0]):
                raise InputError(f"{sample.name}: jet {rows[0]}: the output {name} is not finite")
        return outputs
    # Given the whole sample, `compute` would pad every jet to the longest.
    outputs = {}
    for start in range(0, len(sample) or 1, _SLICE_SIZE):
        sizes, size_indices = np.unique(sample.sizes[start:][:_SLICE_SIZE], return_inverse=True)
        lengths = np.array([get_bucket_size(size) for size in sizes], int)[size_indices]
        for length in np.unique(lengths).tolist() or [get_bucket_size(0)]:
            rows = start + np.flatnonzero(lengths == length)
            jets = sample[rows].padded(length)
            for name, values in compute(function, jets).items():
                if name not in outputs:
                    shape = len(sample), sample.slots, *values.shape[2:]
                    outputs[name] = np.full(shape, np.nan, np.float32)
                values[~jets.mask] = np.nan
                outputs[name][rows, :length] = values[:, : sample.slots]
    return outputs


def compute_auxiliary_columns(
    tagger: TrainedTagger, sample: Sample, per_constituent: bool = False
) -> Columns:
    """Return the output columns of the per-jet or else the per-constituent targets."""
    outputs = compute_auxiliary_outputs(tagger, sample, per_constituent)
    return {
        name: np.array(values)
        for target in tagger.auxiliary_targets
        if target.name in outputs
        for name, values in target.compute_columns(outputs[target.name]).items()
    }


def read_constituent_mask(sample: Sample) -> np.ndarray:
    """Return `sample.jets.mask`, without padding all momenta at once."""
    parts = sample.only(()).iterate_slices(_SLICE_SIZE)
    return np.concatenate([part.padded(sample.slots).mask for part in parts])


def compute_auxiliary_metrics(tagger: TrainedTagger, sample: Sample) -> dict[str, Any]:
    """Return the metrics of each target that `sample` has, under "auxiliary"; or nothing."""
    if not tagger.auxiliary_targets:
        return {}
    stride = -(-int(sample.sizes.sum()) // _MAX_EVALUATED_CONSTITUENTS) or 1
    samples = {False: sample, True: sample[::stride]}
    outputs: dict[str, Any] = {}
    for per_constituent, part in samples.items():
        outputs |= compute_auxiliary_outputs(tagger, part, per_constituent)
    metrics = {}
    for target in tagger.auxiliary_targets:
        try:
            part = samples[target.is_per_constituent]
            metrics[target.name] = _evaluate_target(target, outputs[target.name], part)
        except MissingColumnError as error:
            log.warning("Omitting metrics: %s", error)
    return {"auxiliary": metrics}


def _evaluate_target(
    target: AuxiliaryTarget, outputs: np.ndarray, sample: Sample
) -> dict[str, Any]:
    true_values = target.read_values(sample)
    labels, jet_rows = target.encode_values(true_values), np.arange(len(sample))
    if target.is_per_constituent:
        mask = read_constituent_mask(sample)
        outputs, jet_rows = outputs[mask], np.nonzero(mask)[0]
    is_valid = ~np.isnan(labels) & ~np.isnan(outputs.reshape(len(labels), -1)[:, 0])
    labels, outputs, jet_rows = labels[is_valid], outputs[is_valid], jet_rows[is_valid]
    counts = {"jets": len(np.unique(jet_rows)), "values": len(labels)}
    counts["missing"] = len(is_valid) - len(labels)
    columns = sample.columns() | {"fingerprint": sample.fingerprints}
    baselines = [] if target.is_per_constituent else [x for x in columns if x.startswith("jet_")]
    table = {x: columns[x][jet_rows] for x in ("weight", "event_id", "fingerprint", *baselines)}
    weights = table["weight"]
    if len(labels) < MIN_EFFECTIVE_SAMPLE_SIZE or weights.sum() <= 0:
        return counts
    losses = {
        key: float(
            np.asarray(target.compute_losses(jnp.asarray(values), labels)) @ weights / weights.sum()
        )
        for key, values in (
            ("loss", outputs),
            (
                "constant_loss",
                np.broadcast_to(_fit_constant(target, labels, weights), outputs.shape),
            ),
        )
    }
    return (
        _compute_task_metrics(
            target, outputs, labels if target.categories else true_values[is_valid], table
        )
        | counts
        | losses
    )


def _fit_constant(target: AuxiliaryTarget, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the output that ignores the jet: the median, or the logits of the frequencies."""
    if not target.categories:
        order = np.argsort(labels)
        return labels[order[np.argmax(weights[order].cumsum() >= weights.sum() / 2)]]
    frequencies = np.bincount(labels.astype(int), weights, len(target.categories)) / weights.sum()
    logits = np.log(np.maximum(frequencies, 1e-12)).astype(np.float32)
    return logits[1] - logits[0] if len(logits) == 2 else logits


def _compute_task_metrics(
    target: AuxiliaryTarget, outputs: np.ndarray, labels: np.ndarray, table: Columns
) -> dict[str, Any]:
    """Return the task's metrics. `labels` are category indices or unscaled numbers."""
    task = target.task
    if not target.categories:
        # For true_mass, jet_mass is the baseline. The prefix avoids the names in `table`.
        column = f"true_{target.name.removeprefix('true_')}"
        regression = Regression(target=column)
        columns = {column: labels} | regression.columns(
            np.asarray(task.logit(jnp.asarray(outputs)))
        )
        return regression.evaluate_table(table | columns).metrics()
    labels = labels.astype(int)
    present = np.flatnonzero(np.bincount(labels, table["weight"]) > 0)
    if len(present) < 2:
        return {}
    if len(task.classes) == 2:
        return task.evaluate_table(table | {"label": labels} | task.columns(outputs)).metrics()
    # A category that these jets lack has no AUC.
    rows, classes = np.isin(labels, present), tuple(task.classes[index] for index in present)
    truth = GroundTruth.from_table(table | {"label": np.searchsorted(present, labels)})
    metrics = MulticlassMetrics(
        outputs[rows][:, present], truth.select_rows(rows), classes, classes[0]
    )
    return BootstrapMetrics.metrics(metrics) | {
        "classes": list(classes),
        "confusion": metrics.confusion.tolist(),
    }


def format_auxiliary_summary(name: str, metrics: dict[str, Any]) -> str:
    """Format the main metrics of the target `name` as one line."""
    parts = []
    if "auc" in metrics:
        parts.append(BinaryClassification().format_summary(metrics))
    if "bias" in metrics:
        parts.append(Regression(target=name).format_summary(metrics))
    if "loss" in metrics:
        parts.append(
            "loss {loss:.4g}, against {constant_loss:.4g} for a constant".format(**metrics)
        )
    return f"{name}: {'; '.join(parts) or 'too few values for metrics'}"
