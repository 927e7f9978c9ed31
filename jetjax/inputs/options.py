"""Load the inputs of a command, and apply the user's label, weight and signal options to each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jetjax._runtime.progress import log
from jetjax._runtime.urls import format_source
from jetjax.data import classes as class_names
from jetjax.data.classes import Choice
from jetjax.data.columns import LABEL_NAME_PATTERN, WEIGHT_NAME_PATTERN, format_names
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io import labels
from jetjax.io.jet_files import check_classes, choose_classes
from jetjax.io.loading import Data, build_read_options, ensure_list, load_sources
from jetjax.runs.run import Run

NO_COLUMN = "none"  # as a column name: ignore columns that look like labels or weights


class LabelOptions(NamedTuple):
    """The options that determine each jet's class and weight. See `jetjax.train`."""

    label_column: str | None = None
    weight_column: str | None = None
    signal: Choice = ()
    background: Choice = ()

    @property
    def selects_signal(self) -> bool:
        return bool(
            class_names.parse_class_names(self.signal)
            or class_names.parse_class_names(self.background)
        )

    def inherit_columns(self, run: Run) -> Self:
        """Default both columns to those that `run` was trained with."""
        settings = run.record.training
        if settings is None:
            return self
        return self._replace(
            label_column=self.label_column or settings.label_column,
            weight_column=self.weight_column or settings.weight_column,
        )


def load_inputs(data: Data, options: LabelOptions, radius: float | None = None) -> list[Sample]:
    """Return one sample per input. A label or weight column applies to the inputs that have it."""
    selection: dict[str, Any] = {"signal": options.signal, "background": options.background}
    # A dataset config may state a signal or background too, which only the reader can override.
    selects_in_reader = options.label_column is None and any(
        map(_is_dataset_config, ensure_list(data))
    )
    samples = load_sources(
        data, build_read_options(radius=radius, **(selection if selects_in_reader else {}))
    )
    samples = _apply_column(samples, "label", options.label_column)
    samples = _apply_column(samples, "weight", options.weight_column)
    if options.label_column is not None:
        numeric = labels.merge_numeric_classes([x.classes for x in samples if x.labels is not None])
        samples = [labels.apply_numeric_classes(sample, numeric) for sample in samples]
    if selects_in_reader or not options.selects_signal:
        return samples

    validate_unused_labels(samples, options)
    samples = [
        sample if sample.classes else sample.replace(classes=[name])
        for sample, name in zip(samples, get_input_names(samples), strict=True)
    ]
    read_options = build_read_options(**selection)
    check_classes(samples, read_options)
    selected = [choose_classes(sample, read_options) for sample in samples]
    log_excluded_jets(sum(map(len, samples)) - sum(map(len, selected)))
    return selected


def load_run_inputs(run: Run, data: Data, options: LabelOptions) -> list[Sample]:
    """Load the inputs for evaluating or calibrating `run`, whose columns are the defaults."""
    inherited = options.inherit_columns(run)
    samples = load_inputs(data, inherited)
    validate_columns_exist(samples, options)
    validate_unused_weights(samples, inherited, getattr(run.task, "target", None))
    return samples


def get_input_names(samples: Sequence[Sample]) -> list[str]:
    """Return the file stem of each input, or its directory's name if the stems are all equal."""
    paths = [Path(sample.name) for sample in samples]
    stems = [path.stem for path in paths]
    if len(stems) > 1 and len(set(stems)) == 1:
        return [path.parent.name or path.stem for path in paths]
    return stems


def log_excluded_jets(jet_count: int) -> None:
    if jet_count:
        log.warning("Excluding %d jets of other classes", jet_count)


def validate_columns_exist(samples: Sequence[Sample], options: LabelOptions) -> None:
    """Raise if `options` names a column that no input has."""
    available = dict.fromkeys(name for sample in samples for name in sample.per_jet)
    for kind, columns in (("label", options.label_column), ("weight", options.weight_column)):
        for name in _parse_columns(columns):
            if not any(_is_specified(sample, kind, name) for sample in samples):
                raise InputError(
                    f"`{kind}_column={name!r}`: no input has this column; the available columns "
                    f"are {format_names(available)}"
                )


def validate_unused_weights(
    samples: Sequence[Sample], options: LabelOptions, target: str | None = None
) -> None:
    """Raise if an input without weights has an unused column that looks like weights."""
    for sample in samples:
        if _is_specified(sample, "weight", options.weight_column) or (sample.weights != 1).any():
            continue
        for name, values in sample.per_jet.items():
            is_candidate = WEIGHT_NAME_PATTERN.fullmatch(name) and values.dtype.kind != "U"
            if is_candidate and name != target and (values != 1).any():
                raise _make_unused_column_error(sample, "weight", name, options.weight_column)


def validate_unused_labels(samples: Sequence[Sample], options: LabelOptions) -> None:
    """Raise if an input that counts as one class has a label-like column that contradicts it."""
    for sample in samples:
        if sample.labels is not None or not len(sample):
            continue
        if _is_specified(sample, "label", options.label_column):
            continue
        opposite_label = {"signal": 0, "background": 1}.get("".join(sample.classes))
        for name, values in sample.per_jet.items():
            is_discrete = values.dtype.kind != "f" or (values % 1 == 0).all()
            if not (LABEL_NAME_PATTERN.fullmatch(name) and is_discrete):
                continue
            if (values != values[0]).any() or values[0].item() == opposite_label:
                raise _make_unused_column_error(sample, "label", name, options.label_column)


def _make_unused_column_error(
    sample: Sample, kind: str, name: str, columns: str | None
) -> InputError:
    prefix = f"{columns}," if columns else ""
    return InputError(
        f"{sample.name}: has no {kind}s, but has a column {name!r}; pass "
        f"`{kind}_column={prefix + name!r}` to use it, or `{kind}_column={prefix + NO_COLUMN!r}` "
        "to ignore it"
    )


def _is_dataset_config(source: object) -> bool:
    return not isinstance(source, Sample) and format_source(str(source)).lower().endswith(".toml")


def _parse_columns(columns: str | None) -> list[str]:
    return [name.strip() for name in columns.split(",")] if columns else []


def _find_column(sample: Sample, kind: str, columns: str | None) -> str | None:
    """Return the first of the comma-separated `columns` that `sample` has.

    A reader has already applied a column that is named `kind`, in any letter case.
    """
    is_applied = sample.labels is not None if kind == "label" else (sample.weights != 1).any()
    for name in _parse_columns(columns):
        if name != NO_COLUMN and (name in sample.per_jet or (is_applied and name.lower() == kind)):
            return name
    return None


def _is_specified(sample: Sample, kind: str, columns: str | None) -> bool:
    return NO_COLUMN in _parse_columns(columns) or _find_column(sample, kind, columns) is not None


def _apply_column(samples: list[Sample], kind: str, columns: str | None) -> list[Sample]:
    """Set the labels or weights, by `kind`, of each sample that has one of `columns`."""
    names = [_find_column(sample, kind, columns) for sample in samples]
    results = []
    for sample, name in zip(samples, names, strict=True):
        if name is None:
            if any(names):
                message = "%s: has no column %s, so its %ss are unchanged"
                log.info(message, sample.name, columns, kind)
        elif name in sample.per_jet:
            with prefix_errors(sample.name):
                sample = _replace_column(sample, kind, sample.per_jet[name])
        results.append(sample)
    return results


def _replace_column(sample: Sample, kind: str, values: np.ndarray) -> Sample:
    if kind == "weight":
        return sample.replace(weights=values)
    classes = labels.infer_classes([values])  # as for a file's own labels, which may be any codes
    return sample.replace(labels=labels.convert_labels(values, classes), classes=classes)
