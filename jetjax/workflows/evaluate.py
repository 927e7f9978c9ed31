"""`evaluate`: compute the metrics of a trained tagger."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.data.classes import Choice, group_signal_and_background, have_same_sides
from jetjax.data.columns import Columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.evaluation.auxiliary import compute_auxiliary_metrics, format_auxiliary_summary
from jetjax.evaluation.tables import (
    add_matched_weights,
    compute_evaluation_columns,
    compute_metrics,
)
from jetjax.inputs.labelling import (
    join_labelled,
    join_with_optional_labels,
    log_signal,
    relabel_for_run,
    validate_single_detector,
)
from jetjax.inputs.options import LabelOptions, load_run_inputs
from jetjax.io.loading import Data
from jetjax.metrics.binary import RocCurve
from jetjax.runs.run import Run, open_run
from jetjax.taggers import Tagger
from jetjax.tasks import BinaryClassification, MulticlassClassification, Task


class Evaluation(NamedTuple):
    """The result of evaluating a run on a sample.

    Attributes:
        scores: the tagger's output for each jet, in the sample's order.
        unseen: True where neither the jet nor its event was used for training or validation.
        roc: the ROC curve of the unseen jets. For more than two classes it is a dict of curves by
            class name, and for a regression it is None.
        metrics: the metrics of the unseen jets. "auxiliary" has those of any auxiliary targets.
    """

    scores: np.ndarray
    unseen: np.ndarray
    roc: Any
    metrics: dict[str, Any]

    def __repr__(self) -> str:
        lines = [f"<Evaluation on {self.unseen.sum():,} unseen jets of {len(self.unseen):,}:"]
        for name, value in self.metrics.items():
            error = self.metrics.get(f"{name}_error")
            if error is not None:
                bound = "> " if self.metrics.get(f"{name}_is_lower_limit") else ""
                uncertainty = f" +- {error:.2g}" if error else ""
                lines.append(f" {name} {bound}{value:.4g}{uncertainty}")
        for name, metrics in self.metrics.get("auxiliary", {}).items():
            lines.append(f" {format_auxiliary_summary(name, metrics)}")
        return "\n".join(lines) + ">"


def evaluate(
    run: PathLike,
    data: Data | None = None,
    *,
    extrapolate: bool = False,
    signal: Choice = (),
    background: Choice = (),
    label_column: str | None = None,
    weight_column: str | None = None,
    tagger: Tagger | str | None = None,
) -> Evaluation:
    """Compute a run's scores, ROC curves and metrics.

    Args:
        run: a run directory, or the name of a published model.
        data: jets of the run's classes. The default is the run's test split.
        extrapolate: as for `predict`.
        signal, background: evaluate a binary run on these classes, whatever its own are named.
        label_column, weight_column: as for `train`. They default to the run's.
        tagger: for a run of a custom tagger, that `Tagger` or the "MODULE:NAME" to import.

    Returns:
        Scores for all jets, and ROC curves and metrics for those that training did not use.
    """
    run = open_run(run, tagger)
    options = LabelOptions(label_column, weight_column, signal, background)
    if data is None:
        validate_test_split_options(run.task, options)
        log_signal(run.task)
        table = run.test_scores
        unseen = np.ones(len(table["weight"]), bool)
        roc, metrics = _compute_roc(run.task, table), run.metrics
    else:
        sample, unseen = load_evaluation_sample([run], data, options, extrapolate)
        table = compute_evaluation_columns(run.tagger, sample)
        unseen_table = {name: values[unseen] for name, values in table.items()}
        unseen_table = add_matched_weights(run.task, unseen_table)
        roc, metrics = _compute_roc(run.task, unseen_table), compute_metrics(run.task, unseen_table)
        metrics |= compute_auxiliary_metrics(run.tagger, sample[unseen])
    return Evaluation(run.task.read_predictions(table), unseen, roc, metrics)


def _compute_roc(task: Task, table: Columns) -> RocCurve | dict[str, RocCurve] | None:
    if isinstance(task, MulticlassClassification):
        return {name: pair.roc for name, pair in task.evaluate_table(table).by_class.items()}
    return task.evaluate_table(table).roc if isinstance(task, BinaryClassification) else None


def validate_test_split_options(task: Task, options: LabelOptions) -> None:
    """Raise for an option that would change the labels or weights of stored test scores."""
    if options.selects_signal and not _matches_stated_signal(task, options):
        raise InputError(
            "`signal` and `background` require `data`, unless they name the run's own two classes; "
            f"the run has the classes ({', '.join(task.classes)})"
        )
    for parameter in ("label_column", "weight_column"):
        if getattr(options, parameter) is not None:
            raise InputError(f"`{parameter}` requires `data`")


def _matches_stated_signal(task: Task, options: LabelOptions) -> bool:
    if len(task.classes) != 2:
        return False
    stated, _ = group_signal_and_background(task.classes, options.signal, options.background)
    return have_same_sides(stated, task.classes)


def load_evaluation_sample(
    runs: Sequence[Run], data: Data, options: LabelOptions, extrapolate: bool
) -> tuple[Sample, np.ndarray]:
    """Return the jets, labelled with the first run's classes, and a mask of those no run used."""
    task = runs[0].task
    inputs = load_run_inputs(runs[0], data, options)
    evaluated_classes: tuple[str, ...]
    if task.classes:
        sample = join_labelled(inputs, options.inherit_columns(runs[0]), task.classes)
        if options.selects_signal and len(task.classes) == 2:  # the labels are the stated sides
            sample, evaluated_classes = sample.replace(classes=task.classes), sample.classes
        else:
            sample, evaluated_classes = relabel_for_run(task.classes, sample), task.classes
    else:
        sample, evaluated_classes = join_with_optional_labels(inputs), ()
    validate_single_detector(sample, extrapolate)
    for domain in {run.provenance.domain for run in runs}:
        domain.validate_sample(sample, extrapolate)
    unseen = ~np.any([run.seen.contains_jets_or_events(sample) for run in runs], axis=0)
    description = "these jets" if unseen.all() else "the jets whose events training did not use"
    task.validate_sample(sample[unseen], description, np.flatnonzero(unseen))
    if not unseen.all():
        log.warning("Metrics exclude %d jets that were used in training", (~unseen).sum())
    log_signal(BinaryClassification(evaluated_classes) if len(evaluated_classes) == 2 else task)
    return sample, unseen
