"""`predict`: score new jets with a trained tagger."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.data.classes import Names, has_default_names
from jetjax.data.columns import Columns, format_names, rename_reserved_columns
from jetjax.data.sample import Sample
from jetjax.evaluation.auxiliary import compute_auxiliary_columns, read_constituent_mask
from jetjax.evaluation.tables import compute_score_columns
from jetjax.inputs.labelling import get_run_labels, join_with_optional_labels, log_signal
from jetjax.inputs.options import LabelOptions, load_inputs
from jetjax.io.loading import Data
from jetjax.io.output import Column, check_output, write_table
from jetjax.runs.run import open_run
from jetjax.taggers import Tagger


def predict(
    run: PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    extrapolate: bool = False,
    tagger: Tagger | str | None = None,
) -> dict[str, np.ndarray]:
    """Score jets with a run's tagger.

    Args:
        run: a run directory, or the name of a published model.
        data: a `Sample` or a path, or a list of them.
        out: a file to also write the columns to, in the format that its suffix names.
        extrapolate: accept jets that are mostly outside the run's pT range, or that come from
            another detector.
        tagger: for a run of a custom tagger, that `Tagger` or the "MODULE:NAME" to import.

    Returns:
        Columns with one row per jet, in input order: the tagger's, followed by the jets' own.

        The tagger's are `score` and `logit` for two classes, `score_NAME` and `logit_NAME` for
        more, or `prediction` for a regression; and `extrapolated`, which marks jets outside the
        run's pT range or the range of a `flat_in` column. A tagger that uses only the hardest
        constituents adds `constituents_cut`.

        Each auxiliary target adds `prediction_NAME`, and for categories their scores. A column per
        constituent has the shape of the sample's `jets.mask`, and is NaN in the padding.

        `label` and `weight` come from the run's `label_column` and `weight_column` where an input
        has them. `label` indexes the run's classes. It is -1 for a class that the run lacks, and
        `input_label` then gives every jet's class in its input.
    """
    if out is not None:
        check_output(Path(out))
    run = open_run(run, tagger)
    inputs = load_inputs(data, LabelOptions().inherit_columns(run))
    label_columns = _build_label_columns(run.classes, inputs)
    if label_columns:  # reserve the column's position; its values may be -1, unlike a sample's
        inputs = [part.replace(labels=np.zeros(len(part), int)) for part in inputs]
    sample = join_with_optional_labels(inputs)
    run.tagger.domain.validate_sample(sample, extrapolate)
    columns = rename_reserved_columns(
        compute_score_columns(run.tagger, sample), label_columns.keys() - {"label"}
    )
    columns |= label_columns
    if max_constituents := run.record.options.get("particles"):
        cut_counts = np.maximum(sample.sizes - max_constituents, 0)
        columns["constituents_cut"] = cut_counts
        if cut_counts.any():
            message = "%d of %d jets have over %d constituents; the tagger uses only the hardest"
            log.warning(message, np.count_nonzero(cut_counts), len(sample), max_constituents)
    padded_columns = compute_auxiliary_columns(run.tagger, sample, per_constituent=True)
    columns = rename_reserved_columns(columns, padded_columns)
    if out is not None:
        write_table(Path(out), [columns | _convert_to_lists(padded_columns, sample, Path(out))])
    log_signal(run.task)
    return columns | padded_columns


def _convert_to_lists(padded_columns: Columns, sample: Sample, out: Path) -> dict[str, Column]:
    """Return each per-constituent column with its mask, if the format of `out` has lists."""
    if not padded_columns:
        return {}
    if out.suffix.lower() == ".csv":
        message = "CSV cannot hold the per-constituent %s; for those, write Parquet, ROOT or HDF5"
        log.warning(message, format_names(padded_columns))
        return {}
    mask = read_constituent_mask(sample)
    return {name: (values, mask) for name, values in padded_columns.items()}


def _build_label_columns(run_classes: Names, inputs: Sequence[Sample]) -> Columns:
    """Return `label` and possibly `input_label`, or nothing if the inputs are unlabelled."""
    is_single_class = all(part.labels is None for part in inputs) and (
        len({part.classes for part in inputs if part.classes}) <= 1
    )
    if not run_classes or is_single_class:
        return {}
    labels = np.concatenate(get_run_labels(run_classes, inputs))
    columns = {"label": labels.astype(np.int8 if len(run_classes) < 128 else np.int16)}
    if unknown_count := np.count_nonzero(labels < 0):
        message = "%d jets are of none of the run's classes (%s), and have the label -1"
        log.warning(message, unknown_count, format_names(run_classes))
        if all(has_default_names(part.classes) for part in inputs):
            input_labels = [part.class_numbers for part in inputs]
        else:
            input_labels = [np.array(part.classes or [""])[part.class_numbers] for part in inputs]
        columns["input_label"] = np.concatenate(input_labels)
    return columns
