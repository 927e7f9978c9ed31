"""`compare`: evaluate several runs on the same jets and write a report."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jetjax._runtime.files import PathLike, check_output_is_new
from jetjax.data.classes import Choice, match_classes
from jetjax.data.columns import Columns, to_numeric_column
from jetjax.errors import InputError
from jetjax.evaluation.auxiliary import compute_auxiliary_metrics
from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.reports.comparison import write_comparison
from jetjax.evaluation.reports.page import REPORT_FILENAME
from jetjax.evaluation.tables import add_matched_weights, compute_evaluation_columns
from jetjax.inputs.labelling import log_signal
from jetjax.inputs.options import LabelOptions
from jetjax.io.loading import Data, ensure_list
from jetjax.runs.run import Run, open_run
from jetjax.runs.run_data import compute_missing_test_columns
from jetjax.taggers import Tagger
from jetjax.tasks import MulticlassClassification, Task
from jetjax.tasks.spectators import add_spectators
from jetjax.workflows.evaluate import load_evaluation_sample, validate_test_split_options

_DEFAULT_MISTAG = 0.05


def compare(
    runs: PathLike | Sequence[PathLike],
    out: PathLike,
    data: Data | None = None,
    *,
    figures: bool = False,
    **options: Any,
) -> Path:
    """Write a self-contained HTML report that compares runs.

    Args:
        runs, data, options: as for `comparison`.
        out: the directory for `report.html`.
        figures: also write each plot as PNG and PDF.

    Returns:
        The path of the report.
    """
    check_output_is_new(Path(out) / REPORT_FILENAME)
    return write_comparison(comparison(runs, data, **options), Path(out), figures)


def comparison(
    runs: PathLike | Sequence[PathLike],
    data: Data | None = None,
    *,
    mistag: float | None = None,
    mass: str | None = None,
    against: str | None = None,
    extrapolate: bool = False,
    signal: Choice = (),
    background: Choice = (),
    label_column: str | None = None,
    weight_column: str | None = None,
    tagger: Tagger | str | Sequence[Tagger | str] = (),
) -> Comparison:
    """Evaluate runs on the same jets.

    Args:
        runs: one or more run directories, with the same classes or target.
        data: the jets to evaluate on, excluding any that a run was trained on. The default is the
            test split, which must be identical in all runs.
        mistag: the mistag rate of the working point. The default is the loosest working point of
            any run, or else 0.05.
        mass: "jet_mass", "sd_mass" or another column. The default is a mass in which a run is flat
            or decorrelated, or else "jet_mass".
        against: of more than two classes, the background for the rejections.
        extrapolate, signal, background, label_column, weight_column: as for `evaluate`. The columns
            default to the first run's.
        tagger: with `data`, the `Tagger` or "MODULE:NAME" of each custom tagger, in any order.

    Returns:
        A `Comparison`, which the functions in `jetjax.plots` draw.
    """
    named_runs = _name_runs([runs] if isinstance(runs, str | os.PathLike) else runs, tagger)
    opened = list(named_runs.values())
    options = LabelOptions(label_column, weight_column, signal, background)
    task = _get_shared_task(opened, against, ignore_names=options.selects_signal)
    if mistag is None:
        rates = [point.mistag for run in opened for point in getattr(run.task, "points", ())]
        mistag = max(rates, default=_DEFAULT_MISTAG)
    if not 0 < mistag < 1:
        raise InputError(f"`mistag` must be between 0 and 1 (0.05 is 5%), got {mistag}")
    mass = mass or _infer_mass_column(opened)
    if data is None:
        validate_test_split_options(task, options)
        tables = _align_test_tables(named_runs, task, mass)
        log_signal(task)
        note = ", the runs' shared test jets"
        auxiliary = {name: run.metrics.get("auxiliary", {}) for name, run in named_runs.items()}
        source = opened[0].provenance.data
        return Comparison(named_runs, task, tables, source, note, mistag, mass, auxiliary)
    sample, unseen = load_evaluation_sample(opened, data, options, extrapolate)
    sample = add_spectators(sample[unseen], [mass])
    note = "" if unseen.all() else f", without {(~unseen).sum():,} that were used in training"
    tables = {
        name: add_matched_weights(task, compute_evaluation_columns(run.tagger, sample))
        for name, run in named_runs.items()
    }
    auxiliary = {
        name: compute_auxiliary_metrics(run.tagger, sample).get("auxiliary", {})
        for name, run in named_runs.items()
    }
    return Comparison(named_runs, task, tables, sample.name, note, mistag, mass, auxiliary)


def _infer_mass_column(runs: Iterable[Run]) -> str:
    for run in runs:
        decorrelated = getattr(run.record.training, "decorrelate", None)
        for column in (*getattr(run.task, "flat_in", ()), decorrelated):
            if column and re.search("mass|msoftdrop", column):
                return column
    return "jet_mass"


def _name_runs(paths: Sequence[PathLike], taggers: Any) -> dict[str, Run]:
    """Open the runs, and key each by the shortest path suffix that distinguishes them."""
    runs = [_open_with_matching_tagger(path, ensure_list(taggers or ())) for path in paths]
    if not runs:
        raise InputError("`runs` is empty; pass at least one run")
    path_parts = [run.folder.resolve().parts for run in runs]
    for depth in range(1, max(map(len, path_parts)) + 1):
        names = ["/".join(parts[-depth:]) for parts in path_parts]
        if len(set(names)) == len(set(path_parts)):
            break
    return dict(zip(names, runs, strict=True))


def _open_with_matching_tagger(path: PathLike, taggers: list[Tagger | str]) -> Run:
    """Open a run. A custom one gets the first of `taggers` that reproduces its probe jets."""
    run = open_run(path)
    if run.record.tagger or run.definition or not taggers:
        return run
    for tagger in taggers[:-1]:
        candidate = open_run(path, tagger)
        with suppress(InputError):
            if candidate.tagger:
                return candidate
    return open_run(path, taggers[-1])


def _get_shared_task(runs: list[Run], against: str | None, ignore_names: bool) -> Task:
    """Return the first run's task, if all runs share it. Over two classes may be in any order."""
    first = runs[0]
    for run in runs:
        is_reordered = len(run.classes) > 2 and sorted(run.classes) == sorted(first.classes)
        is_binary_pair = ignore_names and len(run.classes) == len(first.classes) == 2
        if not (is_reordered or is_binary_pair or run.task.match_previous_task(first.task)):
            raise InputError(
                f"{run.folder}: has the task {_describe_task(run.task)}, but {first.folder} has "
                f"{_describe_task(first.task)}"
            )
    if against is None:
        return first.task
    if not isinstance(first.task, MulticlassClassification):
        raise InputError(f"`against` requires more than 2 classes, got {len(first.classes)}")
    return first.task.select_background(against)


def _describe_task(task: Task) -> str:
    if task.classes:
        return f"classes=({', '.join(task.classes)})"
    return f"target={getattr(task, 'target', '')}"


def _align_test_tables(runs: dict[str, Run], task: Task, mass: str) -> dict[str, Columns]:
    """Return each run's test scores in a common row order, with the column `mass`."""
    key_columns = ["fingerprint", "weight", "event_id"]
    if task.classes:
        key_columns.append("label")

    def sort_table(run: Run, extra_columns: Columns) -> Columns:
        table = run.test_scores | extra_columns
        if len(task.classes) > 2:
            table["label"] = match_classes(task.classes, run.classes)[table["label"]]
        order = np.lexsort([table[key] for key in key_columns])
        return {key: values[order] for key, values in table.items()}

    tables = {name: sort_table(run, {}) for name, run in runs.items()}
    first = next(iter(runs))
    for name, table in tables.items():
        if not all(np.array_equal(table[key], tables[first][key]) for key in key_columns):
            raise InputError(
                f"{runs[name].folder}: has different test jets from {runs[first].folder}; train "
                "both on the same data with the same split seed, or pass `data`"
            )
    for run in sorted(runs.values(), key=lambda run: mass not in run.test_scores):
        extra_columns = compute_missing_test_columns(run, [mass])
        if extra_columns is not None:
            sorted_masses = sort_table(run, extra_columns)[mass]
            masses = to_numeric_column(mass, sorted_masses, len(sorted_masses))
            return {name: table | {mass: masses} for name, table in tables.items()}
    raise InputError(f"the runs' test scores have no column {mass!r}; pass `data`")
