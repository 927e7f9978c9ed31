"""The report of `compare`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jetjax import plots
from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.plots.canvas import format_caption
from jetjax.evaluation.plots.training import get_average_images
from jetjax.evaluation.reports.page import (
    FigureSection,
    add_shared_colorbar,
    make_figure,
    make_grid_figure,
    write_page,
)
from jetjax.evaluation.run_settings import find_differing_settings, summarize_seed_groups
from jetjax.evaluation.tables import evaluate_matched
from jetjax.evaluation.working_points import WorkingPointMetrics
from jetjax.metrics.binary import BinaryMetrics
from jetjax.metrics.bootstrap import REPLICA_COUNT
from jetjax.metrics.multiclass import EFFICIENCY_PERCENTS, MulticlassMetrics
from jetjax.metrics.regression import RegressionMetrics


@plots.style()
def write_comparison(comparison: Comparison, output_directory: Path, with_figures: bool) -> Path:
    """Write the report in `output_directory`, and return its path."""
    taggers, task = comparison.taggers, comparison.task
    first, *others = comparison.runs
    matched = {name: evaluate_matched(task, table) for name, table in comparison.tables.items()}
    metrics = {name: tagger.metrics() for name, tagger in taggers.items()}
    counts = np.bincount(comparison.jets["label"]).tolist() if task.classes else []
    cuts = comparison.cuts if isinstance(taggers[first], BinaryMetrics) else {}
    builders = (*_SECTION_BUILDERS.get(type(taggers[first]), ()), _build_training_sections)
    return write_page(
        "comparison.html",
        [section for build_sections in builders for section in build_sections(comparison)],
        output_directory,
        with_figures,
        comparison=comparison,
        counts=dict(zip(task.classes, counts, strict=True)),
        extrapolated_counts={
            name: np.sum(x.get("extrapolated", 0)) for name, x in comparison.tables.items()
        },
        titles={key: x for key, x in taggers[first].TITLES.items() if key in metrics[first]},
        metrics=metrics,
        matched={name: tagger.metrics() for name, tagger in matched.items() if tagger},
        cuts={name: cut.metrics() for name, cut in cuts.items()},
        cut_titles=WorkingPointMetrics.TITLES,
        auxiliary_titles=BinaryMetrics.TITLES | RegressionMetrics.TITLES,
        percents=EFFICIENCY_PERCENTS,
        first=first,
        differences={name: taggers[name].compute_difference(taggers[first]) for name in others},
        groups=summarize_seed_groups(comparison.runs, metrics),
        settings=find_differing_settings(comparison.runs),
        replicas=REPLICA_COUNT,
    )


def _make_panel_per_name(
    plot: Callable[..., Axes],
    comparison: Comparison,
    names: Iterable[str],
    at_working_point: bool = False,
) -> Figure:
    return make_grid_figure(
        [(x, partial(plot, comparison, x)) for x in names],
        format_caption(comparison, at_working_point),
    )


def _build_binary_sections(comparison: Comparison) -> Iterator[FigureSection]:
    yield FigureSection(
        "ROC curves",
        make_figure(partial(plots.roc_curves, comparison)),
        "Background rejection is 1 / background efficiency. Each curve starts at the tightest cut "
        "that a background jet passes. Bands are 68% bootstrap intervals.",
    )
    yield FigureSection(
        "Scores",
        _make_panel_per_name(plots.scores, comparison, comparison.runs),
        "Each distribution is normalized to 1.",
    )
    if len(comparison.runs) > 1:
        yield FigureSection(
            "Correlations",
            _make_correlation_grid(comparison),
            "Joint score distribution of each pair of taggers, with the Pearson correlation r.",
        )
    yield FigureSection(
        "Rejection against jet pT",
        make_figure(partial(plots.rejection, comparison)),
        "The cut is set to 50% signal efficiency in each bin. Arrows mark lower limits.",
    )


def _make_correlation_grid(comparison: Comparison) -> Figure:
    names = list(comparison.runs)
    column_count = len(names) - 1
    panels = [
        ("", partial(plots.correlation, comparison, x, y, key=False)) if column <= row else None
        for row, y in enumerate(names[1:])
        for column, x in enumerate(names[:-1])
    ]
    figure = make_grid_figure(
        panels, format_caption(comparison), column_count, (min(3.2, 11 / column_count),) * 2
    )
    for axes in figure.axes:
        axes.label_outer()
    return add_shared_colorbar(figure)


def _build_working_point_sections(comparison: Comparison) -> Iterator[FigureSection]:
    panels = [
        ("", partial(plot, comparison, column))
        for plot in (plots.efficiency, plots.mistag_rate)
        for column in ("jet_pt", comparison.mass)
    ]
    yield FigureSection(
        "Efficiency and mistag rate",
        make_grid_figure(
            panels, format_caption(comparison, at_working_point=True), panel_size=(4.8, 3.5)
        ),
        "At the working point, in bins with approximately equal numbers of jets of the class. "
        "The outer bins include the overflow.",
    )
    yield FigureSection(
        "Mass sculpting",
        _make_panel_per_name(
            plots.mass_spectrum, comparison, comparison.runs, at_working_point=True
        ),
        "Background mass distribution before and after the cut, each normalized to 1.",
    )
    yield FigureSection(
        "Rejection against sculpting",
        make_figure(partial(plots.sculpting, comparison)),
        "Top left is best. The dotted line is the distance that a random selection of these jets "
        "gives through statistical fluctuations alone.",
    )


def _build_multiclass_sections(comparison: Comparison) -> Iterator[FigureSection]:
    yield FigureSection(
        "Confusion matrix",
        _make_panel_per_name(plots.confusion, comparison, comparison.runs),
        "The predicted class is the one with the highest score. Each row sums to 1.",
    )
    yield FigureSection(
        "ROC curves",
        _make_panel_per_name(
            plots.roc_curves, comparison, next(iter(comparison.taggers.values())).by_class
        ),
        "Each class against the background class, with the discriminant p / (p + p_background).",
    )


def _build_regression_sections(comparison: Comparison) -> Iterator[FigureSection]:
    panels = [
        ("", partial(plots.agreement, comparison, metric, column))
        for metric in list(next(iter(comparison.taggers.values())).point_estimates)[:2]
        for column in (getattr(comparison.task, "target", ""), "jet_pt")
    ]
    yield FigureSection(
        "Response and resolution",
        make_grid_figure(panels, format_caption(comparison), panel_size=(4.4, 3.2)),
        "In bins with approximately equal numbers of jets.",
    )
    yield FigureSection(
        "Residuals",
        make_figure(partial(plots.misses, comparison)),
        "The outer bins include the overflow.",
    )


def _build_training_sections(comparison: Comparison) -> Iterator[FigureSection]:
    if images := get_average_images(comparison):
        by_run = [
            [
                (f"{run}: {name}", partial(plots.average_image, comparison, run, name, key=False))
                for name in classes
            ]
            for run, classes in images.items()
        ]
        panels = [panel for row in zip(*by_run, strict=True) for panel in row]
        yield FigureSection(
            "Average images",
            add_shared_colorbar(
                make_grid_figure(panels, format_caption(comparison), len(images), (3.3, 3.1))
            ),
            "The mean input image of each image tagger, over its test jets.",
        )
    if trained := [name for name, run in comparison.runs.items() if run.history]:
        yield FigureSection(
            "Learning curves",
            _make_panel_per_name(plots.learning_curve, comparison, trained),
            "Dropout is enabled for the training loss, and disabled for the validation loss.",
        )


# By the type of a task's metrics. Any other type gets only the tables and the training sections.
_SECTION_BUILDERS: dict[type, tuple[Callable[[Comparison], Iterator[FigureSection]], ...]] = {
    BinaryMetrics: (_build_binary_sections, _build_working_point_sections),
    MulticlassMetrics: (_build_multiclass_sections,),
    RegressionMetrics: (_build_regression_sections,),
}
