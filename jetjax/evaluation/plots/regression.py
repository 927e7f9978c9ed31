"""Plots of regression performance."""

import numpy as np
from matplotlib.axes import Axes

from jetjax.errors import check_choice
from jetjax.evaluation.binned_metrics import compute_binned_regression_metrics
from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.plots.canvas import (
    add_legend,
    draw_bins,
    escape_mathtext,
    get_axis_label,
    get_series_style,
    prepare_axes,
)
from jetjax.metrics.regression import RegressionMetrics


def agreement(
    comparison: Comparison,
    figure: str = "resolution",
    against: str = "jet_pt",
    ax: Axes | None = None,
) -> Axes:
    """Plot one regression metric of each run, in bins of a column.

    Args:
        comparison: the result of `jetjax.comparison`.
        figure: the metric: "response", "resolution", "bias" or "spread".
        against: the per-jet column to bin in.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    ax = prepare_axes(ax, comparison)
    series = {}
    for name, result in _get_results_with_baseline(comparison).items():
        check_choice("figure", figure, result.point_estimates)
        bins = [
            x
            for x in compute_binned_regression_metrics(result, comparison.jets[against])
            if figure in x
        ]
        keys = "low", "high", figure, f"{figure}_error"
        series[name] = [np.array([x[key] for x in bins]) for key in keys]
    draw_bins(ax, series)
    ax.axhline(1 if figure == "response" else 0, color="0.6", linewidth=0.6)
    ax.set(xlabel=get_axis_label(against), ylabel=figure.title())
    return ax


def misses(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Plot each run's residuals, prediction - target. The outer bins include the overflow.

    Args:
        comparison: the result of `jetjax.comparison`.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    ax = prepare_axes(ax, comparison)
    results = _get_results_with_baseline(comparison)
    handles = {}
    x_max = (
        max(
            4 * x.point_estimates["spread"] + abs(x.point_estimates["bias"])
            for x in results.values()
        )
        or 1
    )
    for index, (name, result) in enumerate(results.items()):
        targets, weights, _ = result.truth
        residuals = np.clip(result.predictions - targets, -x_max, x_max)
        histogram = np.histogram(residuals, 41, (-x_max, x_max), weights=weights / weights.sum())
        options = {key: x for key, x in get_series_style(index).items() if key != "marker"}
        handles[name] = ax.stairs(*histogram, **options)
    target = escape_mathtext(getattr(comparison.task, "target", ""))
    ax.set(xlabel=f"Residual (prediction - {target})", ylabel="Fraction of jets")
    add_legend(ax, handles)
    return ax


def _get_results_with_baseline(comparison: Comparison) -> dict[str, RegressionMetrics]:
    return comparison.taggers | next(iter(comparison.taggers.values())).baseline
