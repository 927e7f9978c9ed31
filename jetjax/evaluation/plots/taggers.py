"""Plots of classification performance."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from jetjax.evaluation.binned_metrics import compute_binned_rejection
from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.plots.canvas import (
    add_legend,
    draw_bins,
    escape_mathtext,
    format_class_label,
    get_axis_label,
    get_series_style,
    label_color_scale,
    prepare_axes,
    resolve_name,
)
from jetjax.metrics.binary import logits_to_probabilities

_MAX_ANNOTATED_CLASSES = 12  # with more, the numbers do not fit in the confusion matrix's cells
_BAND_EFFICIENCIES = np.linspace(0.02, 1, 99)


def roc_curves(comparison: Comparison, of_class: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot each run's background rejection versus signal efficiency, with a 68% bootstrap band.

    Args:
        comparison: the result of `jetjax.comparison`.
        of_class: for a multiclass task, the class to take as signal; the first by default.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    classes = comparison.task.classes
    if len(classes) == 2:
        signal_index = 1
        results = comparison.taggers
    else:
        of_class = resolve_name(of_class, next(iter(comparison.taggers.values())).by_class, "class")
        signal_index = classes.index(of_class)
        results = {name: x.by_class[of_class] for name, x in comparison.taggers.items()}
    ax = prepare_axes(ax, comparison)
    handles = {}
    max_rejection = 1.0
    for index, (name, tagger) in enumerate(results.items()):
        signal, background = tagger.roc[:2]
        rows = np.flatnonzero(background > 0)
        # Downsample the curve, but not where each passing background jet is a visible step.
        steps = np.concatenate([np.geomspace(1, len(rows), 500), np.linspace(1, len(rows), 500)])
        rows = rows[np.unique(steps.astype(int)) - 1]
        options: dict = get_series_style(index) | {"marker": None}
        (line,) = ax.plot(signal[rows], 1 / background[rows], **options)
        handles[f"{name} (AUC {tagger.roc.auc():.4f})"] = line
        high, low = 1 / np.maximum(tagger.compute_roc_band(_BAND_EFFICIENCIES), 1e-12)
        is_drawn = signal[rows[0]] <= _BAND_EFFICIENCIES
        ax.fill_between(
            _BAND_EFFICIENCIES, low, high, is_drawn, color=options["color"], alpha=0.2, linewidth=0
        )
        max_rejection = max(max_rejection, 1 / background[rows].min())
    ax.set_xlabel(format_class_label("Signal efficiency", comparison, signal_index))
    ax.set_ylabel(
        format_class_label("Background rejection", comparison, comparison.task.background)
    )
    ax.set(xlim=(0, 1), yscale="log", ylim=(1, 2 * max_rejection))
    ax.grid(alpha=0.4)
    add_legend(ax, handles)
    return ax


def rejection(comparison: Comparison, against: str = "jet_pt", ax: Axes | None = None) -> Axes:
    """Plot each run's background rejection at 50% signal efficiency, in bins of a column.

    The 50% cut is set within each bin. An arrow marks a lower limit.

    Args:
        comparison: the result of `jetjax.comparison`.
        against: the per-jet column to bin in.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    ax = prepare_axes(ax, comparison)
    series = {}
    for name, tagger in comparison.taggers.items():
        low, high, value, error, is_limit = compute_binned_rejection(
            tagger, comparison.jets[against]
        )
        error = np.where(is_limit, 0.3 * value, np.minimum(error, 0.9 * value))
        series[name] = low, high, value, error, is_limit
    draw_bins(ax, series, "lower right")
    ax.set(
        xlabel=get_axis_label(against),
        ylabel="Background rejection at 50% efficiency",
        yscale="log",
    )
    ax.set_ylim(bottom=1)
    return ax


def scores(comparison: Comparison, run: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the signal and background score distributions of one binary run.

    Args:
        comparison: the result of `jetjax.comparison`.
        run: the name of a run; the first by default.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    run = resolve_name(run, comparison.runs)
    tagger = comparison.taggers[run]
    labels, weights, _ = tagger.truth
    ax = prepare_axes(ax, comparison, run)
    handles = {}
    for label, name in reversed(list(enumerate(comparison.task.classes))):
        rows = labels == label
        fractions = weights[rows] / weights[rows].sum()
        histogram = np.histogram(
            logits_to_probabilities(tagger.logits[rows]), 25, (0, 1), weights=fractions
        )
        handles[name] = ax.stairs(*histogram, linestyle="-" if label else "--")
    ax.set(xlabel="Tagger score", ylabel="Fraction of jets", xlim=(0, 1), yscale="log")
    add_legend(ax, handles)
    return ax


def correlation(
    comparison: Comparison, run: str, other: str, ax: Axes | None = None, *, key: bool = True
) -> Axes:
    """Plot the joint score distribution of two binary runs, with its Pearson correlation.

    Args:
        comparison: the result of `jetjax.comparison`.
        run: the name of the run on the x axis.
        other: the name of the run on the y axis.
        ax: the axes to draw on; pyplot's current axes by default.
        key: whether to draw a colorbar.

    Returns:
        The axes.
    """
    x, y = (
        logits_to_probabilities(comparison.taggers[resolve_name(name, comparison.runs)].logits)
        for name in (run, other)
    )
    ax = prepare_axes(ax, comparison)
    norm = LogNorm(1, max(2, len(x) / 4))
    *_, mesh = ax.hist2d(x, y, bins=25, range=[(0, 1), (0, 1)], norm=norm, cmap="Blues", cmin=1)
    r = np.corrcoef(x, y)[0, 1] if min(x.std(), y.std()) > 0 else np.nan
    ax.text(0.06, 0.88, f"r = {r:.3f}", bbox={"color": "white", "alpha": 0.7, "pad": 1})
    ax.set(
        xlabel=escape_mathtext(run),
        ylabel=escape_mathtext(other),
        xticks=(0, 0.5, 1),
        yticks=(0, 0.5, 1),
    )
    ax.set_aspect("equal")
    return label_color_scale(ax, mesh, "Number of jets", key)


def confusion(comparison: Comparison, run: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix of one multiclass run. Each row, a true class, sums to 1.

    Args:
        comparison: the result of `jetjax.comparison`.
        run: the name of a run; the first by default.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    run = resolve_name(run, comparison.runs)
    fractions = comparison.taggers[run].confusion
    ax = prepare_axes(ax, comparison, run)
    names = list(map(escape_mathtext, comparison.task.classes))
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="Predicted class", ylabel="True class")
    ax.tick_params(which="both", length=0)
    if len(names) <= _MAX_ANNOTATED_CLASSES:
        ax.set_xticks(range(len(names)), names, rotation=45 if len(names) > 4 else 0)
        ax.set_yticks(range(len(names)), names)
        for (row, column), fraction in np.ndenumerate(fractions):
            options: dict = {"color": "white" if fraction > 0.5 else "black", "ha": "center"}
            ax.text(
                column,
                row,
                f"{fraction:.2f}",
                size=min(10, 64 / len(names)),
                va="center",
                **options,
            )
    return ax
