"""`explain`: show which constituents and pairs determine a tagger's score."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from jetjax._runtime.files import PathLike, check_output_is_new
from jetjax._runtime.progress import log
from jetjax.data.classes import match_classes
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum, prefix_errors
from jetjax.evaluation.explanation import Explanation, explain_jets
from jetjax.inputs.labelling import join_labelled, log_signal
from jetjax.inputs.options import NO_COLUMN, LabelOptions, load_inputs
from jetjax.io.loading import Data
from jetjax.runs.run import Run, open_run
from jetjax.taggers import Tagger


def explain(
    run: PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    jets: int = 4000,
    of_class: str | None = None,
    figures: bool = False,
    tagger: Tagger | str | None = None,
) -> Explanation:
    """Compute saliency, and a two-particle network's top pairs, on jets not used in training.

    Args:
        run: a run directory, or the name of a published model.
        data: as for `train`, but labels are optional.
        out: the directory for `report.html`. By default no report is written.
        jets: the maximum number of jets, which are taken at even intervals from `data`.
        of_class: the class to explain, against all others. The default is the signal, or the first
            class that is not the background.
        figures: also write each plot as PNG and PDF.
        tagger: for a run of a custom tagger, that `Tagger` or the "MODULE:NAME" to import.

    Returns:
        An `Explanation`, which the functions in `jetjax.plots` draw.
    """
    from jetjax.evaluation.reports.explanation import (
        write_explanation,  # Matplotlib is slow to import
    )
    from jetjax.evaluation.reports.page import REPORT_FILENAME

    check_minimum("jets", jets, 1)
    if out is not None:
        check_output_is_new(Path(out) / REPORT_FILENAME)
    run = open_run(run, tagger)
    if of_class is None and len(run.classes) > 2:
        of_class = next(name for name in run.classes if name != getattr(run.task, "against", None))
    trained = run.tagger if of_class is None else run.tagger.of_class(of_class)
    sample = _load_binary_sample(run, data, of_class)
    run.provenance.domain.validate_sample(sample, extrapolate=True)
    with prefix_errors(sample.name):
        unseen_rows = np.flatnonzero(~run.seen.contains_jets_or_events(sample))
        unseen_count = len(unseen_rows)
        if not unseen_count:
            raise InputError(f"all {len(sample)} jets were used to train {run.folder}")
        rows = unseen_rows[np.linspace(0, unseen_count - 1, min(jets, unseen_count)).astype(int)]
        log_signal(trained.task)
        log.info("Explaining %d of the %d jets not used in training", len(rows), unseen_count)
        explanation = explain_jets(trained, sample[rows].in_memory())
    if out is not None:
        run_name = run.folder.resolve().name
        write_explanation(run_name, explanation, trained.classes, Path(out), figures)
    return explanation


def _load_binary_sample(run: Run, data: Data, of_class: str | None) -> Sample:
    """Load the jets with label 1 for the explained class, or unlabelled if it cannot be matched."""
    inputs = load_inputs(data, LabelOptions(weight_column=NO_COLUMN).inherit_columns(run))
    if run.classes:
        with suppress(InputError):
            sample = join_labelled(inputs, LabelOptions(label_column=NO_COLUMN), run.classes)
            labels = match_classes(run.classes, sample.classes)[sample.class_numbers]
            is_explained = labels == run.classes.index(of_class or run.classes[1])
            if is_explained.any():
                return sample.replace(labels=is_explained)
    return Sample.concatenate([part.replace(labels=None) for part in inputs])
