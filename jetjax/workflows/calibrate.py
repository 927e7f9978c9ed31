"""`calibrate`: write a run with working points."""

from collections.abc import Sequence
from pathlib import Path

import jax
import msgspec
import numpy as np

from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.data.classes import (
    UNNAMED,
    Choice,
    Names,
    is_background,
    match_classes,
    parse_class_names,
)
from jetjax.data.columns import Columns, format_names, rename_reserved_columns
from jetjax.data.deduplication import JetIndex
from jetjax.data.hashing import compute_digest
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_choice, prefix_errors
from jetjax.evaluation.tables import compute_finite_logits, compute_metrics
from jetjax.inputs.labelling import get_run_labels, log_signal
from jetjax.inputs.options import (
    LabelOptions,
    load_run_inputs,
    log_excluded_jets,
    validate_unused_labels,
)
from jetjax.io.loading import Data
from jetjax.metrics.bootstrap import effective_sample_size
from jetjax.runs import writing
from jetjax.runs.record import FORMAT_VERSION
from jetjax.runs.run import Run, open_run
from jetjax.runs.run_data import compute_missing_test_columns
from jetjax.taggers import Tagger
from jetjax.taggers.trained import TrainedTagger
from jetjax.tasks import BinaryClassification, CalibratedClassification, MulticlassClassification
from jetjax.tasks.calibrated import WorkingPoint
from jetjax.tasks.quantile_splines import SPLINE_DEGREE, QuantileData, find_threshold
from jetjax.tasks.spectators import add_spectators

_MIN_JETS_PER_PARAMETER = 10  # the effective sample size required on each side of a cut
_FOLD_COUNT = 4


def calibrate(
    run: PathLike,
    data: Data,
    out: PathLike,
    *,
    mistag: float | Sequence[float] = 0.05,
    flat_in: Choice = (),
    of_class: str | None = None,
    extrapolate: bool = False,
    signal: Choice = (),
    background: Choice = (),
    label_column: str | None = None,
    weight_column: str | None = None,
    tagger: Tagger | str | None = None,
) -> Run:
    """Write a run with one working point per mistag rate. `predict` adds a column for each.

    Args:
        run: a classification run, or the name of a published model.
        data: background jets or labelled jets. Every unlabelled input is background. Jets that
            were used in training are excluded.
        out: the directory of the new run.
        mistag: the fractions of the background's weight that pass the cuts.
        flat_in: one or two of "jet_mass", "sd_mass", "jet_pt" and the jets' other columns. The
            logit is shifted smoothly, so that each mistag rate is independent of them.
        of_class: the signal, for a run of more than two classes. The new run discriminates it from
            the run's background.
        extrapolate: as for `predict`.
        signal, background: the classes of `data`, if their names do not match the run's.
        label_column, weight_column: as for `train`. They default to the run's.
        tagger: for a run of a custom tagger, that `Tagger` or the "MODULE:NAME" to import.

    Returns:
        The calibrated run.
    """
    run, out = open_run(run, tagger), Path(out)
    columns = tuple(dict.fromkeys(parse_class_names(flat_in)))
    rates = sorted(set(np.ravel(mistag).tolist()), reverse=True)
    if not rates or not all(0 < rate < 1 for rate in rates):
        raise InputError(f"`mistag` must be between 0 and 1 (0.05 is 5%), got {mistag}")
    if len(columns) > 2:
        raise InputError(f"`flat_in` takes one or two columns, got {len(columns)}")
    task = _build_uncalibrated_task(run, of_class)
    options = LabelOptions(label_column, weight_column, signal, background)
    inputs = _load_background(run, task.classes[0], data, options)
    loaded, input_indices = _join_unseen_jets(run, inputs, extrapolate)
    _validate_sample_size(loaded, rates, len(columns))

    sample = add_spectators(loaded, columns)
    uncalibrated = TrainedTagger(run.tagger.model, run.tagger.domain, task)
    variables = np.transpose([sample.columns()[name] for name in columns]).astype(float)
    logits = compute_finite_logits(uncalibrated, sample)
    for index, part in enumerate(inputs):
        if part.labels is None and run.has_test_jets:
            _validate_not_signal(run, task, logits[input_indices == index], part.name)
    background_points = QuantileData(logits, variables, sample.weights)
    with prefix_errors(sample.name):
        points = tuple(_compute_working_point(background_points, rate) for rate in rates)
        for index, name in enumerate(columns):
            if np.ptp(variables[:, index]) == 0:
                raise InputError(f"`flat_in`: {name} is {variables[0, index]:g} for every jet")
    stored = tuple(name for name in columns if name in loaded.per_jet)
    task = msgspec.structs.replace(task, points=points, flat_in=columns, stored=stored)
    if columns:
        task = task.fit_splines(background_points)
    log_signal(task)

    record = msgspec.structs.replace(
        run.record,
        format_version=FORMAT_VERSION,
        task=task,
        calibrated=compute_digest(run.hash_weights().encode(), sample.digest().encode()),
    )
    if not writing.has_finished_run(out, record):
        calibrated = TrainedTagger(uncalibrated.model, uncalibrated.domain, task)
        table = _recompute_test_scores(run, task, sample, background_points)
        with writing.open_run_writer(out, record) as writer:
            writer.write_history(run.history)
            if table is not None:
                names = (x for x in run.metrics if x.endswith("filters") or x == "auxiliary")
                unchanged = {name: run.metrics[name] for name in names}
                writer.write_test_results(table, compute_metrics(task, table) | unchanged, None)
            writer.write_probe(calibrated, loaded)
            jet_counts = run.provenance.jets | {"calibration": len(sample)}
            seen = run.seen.merge_with(JetIndex.from_sample(sample)) if columns else run.seen
            writer.finish_run(calibrated, run.provenance.data, jet_counts, seen)
    return Run(out, run.definition)


def _build_uncalibrated_task(run: Run, signal: str | None) -> CalibratedClassification:
    """Return the binary task of `signal` against the run's background, without working points."""
    trained = run.task
    if isinstance(trained, CalibratedClassification):
        raise InputError(f"{run.folder}: is already calibrated; pass the original run")
    if not isinstance(trained, BinaryClassification | MulticlassClassification):
        raise InputError(f"{run.folder}: is a regression, which has no mistag rate")
    background = run.classes[trained.background]
    signals = [name for name in run.classes if name != background]
    if signal is None and len(signals) > 1:
        raise InputError(
            f"{run.folder}: has several signals; pass one of {', '.join(signals)} as `of_class`"
        )
    signal = signal or signals[0]
    check_choice("signal", signal, signals)
    return CalibratedClassification((background, signal), trained)


def _load_background(run: Run, background: str, data: Data, options: LabelOptions) -> list[Sample]:
    """Return the jets of the run's class `background` from each input that has any."""
    inputs = load_run_inputs(run, data, options)
    run_classes, background_label = run.classes, run.classes.index(background)
    if options.selects_signal:  # every input is now labelled as (background, signal)
        inputs = [part.replace(classes=UNNAMED) for part in inputs]
        run_classes, background_label = UNNAMED, 0
    has_one_name = len({part.classes for part in inputs if part.classes}) == 1

    selected = []
    for part, labels in zip(inputs, get_run_labels(run_classes, inputs), strict=True):
        if _is_implicit_background(part, labels, run_classes, has_one_name):
            as_background = part.replace(classes=UNNAMED[:1])
            validate_unused_labels([as_background], options.inherit_columns(run))
            selected.append(part)
        elif (labels == background_label).any():
            selected.append(part[labels == background_label])
    if not selected:
        present = dict.fromkeys(
            part.classes[label] for part in inputs for label in np.unique(part.class_numbers)
        )
        raise InputError(
            f"{' + '.join(part.name for part in inputs)}: has jets of {format_names(present)}, but "
            f"none of the run's background class {background!r}; pass background jets, or "
            "`background`"
        )
    log_excluded_jets(sum(map(len, inputs)) - sum(map(len, selected)))
    return selected


def _is_implicit_background(
    sample: Sample, run_labels: np.ndarray, run_classes: Names, has_one_name: bool
) -> bool:
    """Return whether an input counts as background although its class is not one of the run's."""
    if len(sample.classes) != 1:
        return not sample.classes
    name = sample.classes[0]
    if name in run_classes:
        return False
    return is_background(name) or (has_one_name and bool((run_labels < 0).all()))


def _join_unseen_jets(
    run: Run, inputs: list[Sample], extrapolate: bool
) -> tuple[Sample, np.ndarray]:
    """Concatenate the jets that training did not use, and return each one's index in `inputs`."""
    if len({part.classes for part in inputs}) > 1:
        inputs = [part.replace(labels=None) for part in inputs]
    sample = Sample.concatenate(inputs)
    run.provenance.domain.validate_sample(sample, extrapolate)
    unseen = ~run.seen.contains_jets_or_events(sample)
    message = "Calibrating on %d background jets, excluding %d that were used in training"
    log.info(message, unseen.sum(), (~unseen).sum())
    input_indices = np.repeat(np.arange(len(inputs)), [len(part) for part in inputs])
    return sample[unseen], input_indices[unseen]


def _validate_sample_size(sample: Sample, rates: Sequence[float], column_count: int) -> None:
    effective_size = effective_sample_size(sample.weights) if sample.weights.sum() > 0 else 0
    parameter_count = (SPLINE_DEGREE + 1) ** column_count
    for rate in rates:
        required_size = round(_MIN_JETS_PER_PARAMETER * parameter_count / min(rate, 1 - rate))
        if effective_size < required_size:
            kind = "flat mistag rate" if column_count else "mistag rate"
            raise InputError(
                f"{sample.name}: has {effective_size:,.0f} background jets (effective sample size, "
                f"excluding training jets), but a {kind} of {rate:g} takes {required_size:,}"
            )


def _validate_not_signal(
    run: Run, task: CalibratedClassification, logits: np.ndarray, input_name: str
) -> None:
    """Raise if the median logit of an unlabelled input exceeds 90% of the test background."""
    test_logits = task.logit(run.task.read_logits(run.test_scores))
    background_logits = test_logits[run.test_scores["label"] == task.trained.background]
    if len(logits) and np.median(logits) > np.quantile(background_logits, 0.9):
        raise InputError(
            f"{input_name}: has no labels and so counts as background, but its median logit "
            f"{np.median(logits):.3g} is typical of {task.classes[1]}; give the background only"
        )


def _compute_working_point(background: QuantileData, rate: float) -> WorkingPoint:
    logits, _, weights = background
    cut = float(np.float32(find_threshold(logits, weights, rate)))
    actual_rate = weights[logits > cut].sum() / weights.sum()
    tolerance = 0.1 * min(rate, 1 - rate) + abs(weights).max() / weights.sum()
    if abs(actual_rate - rate) > tolerance:
        raise InputError(
            f"`mistag={rate:g}` is unreachable because of tied scores; the cut passes "
            f"{actual_rate:.2g} of the background"
        )
    return WorkingPoint(rate, cut)


def _recompute_test_scores(
    run: Run, task: CalibratedClassification, sample: Sample, background: QuantileData
) -> Columns | None:
    """Return the run's test scores under `task`, or None if a required column is unavailable."""
    if not run.has_test_jets:
        return None
    extra_columns = compute_missing_test_columns(run, task.flat_in)
    if extra_columns is None:
        return None
    labels = match_classes(task.classes, run.classes)[run.test_scores["label"]]
    table = run.test_scores | extra_columns | {"label": labels}
    if "extrapolated" not in table:  # format 1 lacks the column
        table["extrapolated"] = run.provenance.domain.is_outside_pt_range(table["jet_pt"])
    table = {name: values[labels >= 0] for name, values in table.items()}
    outputs = run.task.read_logits(table)
    stale_columns = run.task.columns(outputs)
    table = {name: values for name, values in table.items() if name not in stale_columns}
    logits = np.asarray(task.logit(outputs))
    if task.flat_in:
        variables = np.transpose([table[name] for name in task.flat_in]).astype(np.float32)
        table["extrapolated"] = table["extrapolated"] | task.is_outside_range(variables)
        fingerprints = table["fingerprint"]
        logits = _flatten_out_of_fold(task, logits, variables, fingerprints, sample, background)
    task_columns = task.columns(logits)
    return task_columns | rename_reserved_columns(table, task_columns)


def _flatten_out_of_fold(
    task: CalibratedClassification,
    logits: np.ndarray,
    variables: np.ndarray,
    fingerprints: np.ndarray,
    sample: Sample,
    background: QuantileData,
) -> np.ndarray:
    """Flatten test logits. A jet that is also in `sample` uses a fit that excludes its fold."""
    flat_logits = np.array(jax.jit(task.calibrate_logits)(logits, variables))
    is_calibration_jet = np.isin(fingerprints, sample.fingerprints)
    for fold in np.unique(fingerprints[is_calibration_jet] % _FOLD_COUNT):
        other_folds = background.select_rows(sample.fingerprints % _FOLD_COUNT != fold)
        fold_task = task.fit_splines(other_folds)
        rows = is_calibration_jet & (fingerprints % _FOLD_COUNT == fold)
        flat_logits[rows] = jax.jit(fold_task.calibrate_logits)(logits[rows], variables[rows])
    return flat_logits
