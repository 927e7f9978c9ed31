"""Plots of binary taggers at a comparison's working point."""

from matplotlib.axes import Axes

from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.plots.canvas import (
    add_legend,
    draw_bins,
    format_class_label,
    get_axis_label,
    get_series_style,
    prepare_axes,
    resolve_name,
)


def efficiency(comparison: Comparison, against: str = "jet_pt", ax: Axes | None = None) -> Axes:
    """Plot each run's signal efficiency at the working point, in bins of a column.

    Args:
        comparison: the result of `jetjax.comparison`.
        against: the per-jet column to bin in.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    return _plot_pass_rates(comparison, 1, against, ax, "Signal efficiency")


def mistag_rate(comparison: Comparison, against: str = "jet_pt", ax: Axes | None = None) -> Axes:
    """Plot each run's mistag rate at the working point, in bins of a column.

    Args:
        comparison: the result of `jetjax.comparison`.
        against: the per-jet column to bin in.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    ax = _plot_pass_rates(comparison, 0, against, ax, "Mistag rate")
    ax.axhline(comparison.mistag, color="0.6", linewidth=0.6)
    return ax


def _plot_pass_rates(
    comparison: Comparison, label: int, against: str, ax: Axes | None, quantity: str
) -> Axes:
    ax = prepare_axes(ax, comparison, at_working_point=True)
    values = comparison.jets[against]
    draw_bins(
        ax, {name: cut.compute_binned_rates(label, values) for name, cut in comparison.cuts.items()}
    )
    ax.set(xlabel=get_axis_label(against), ylabel=format_class_label(quantity, comparison, label))
    ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
    return ax


def mass_spectrum(comparison: Comparison, run: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the background mass distribution before and after one run's cut, each normalized to 1.

    Args:
        comparison: the result of `jetjax.comparison`.
        run: the name of a run; the first by default.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    run = resolve_name(run, comparison.runs)
    cut = comparison.cuts[run]
    ax = prepare_axes(ax, comparison, run, at_working_point=True)
    *_, before, before_error = cut.compute_mass_spectrum(False)
    low, high, after, after_error = cut.compute_mass_spectrum(True)
    band = ax.stairs(
        before + before_error, cut.edges, baseline=before - before_error, fill=True, color="0.8"
    )
    line = ax.stairs(before, cut.edges, color="0.4")
    options: dict = {"markersize": 3, "elinewidth": 0.8, "color": get_series_style(0)["color"]}
    points = ax.errorbar((low + high) / 2, after, after_error, fmt="o", **options)
    ax.set(
        xlabel=get_axis_label(comparison.mass),
        ylabel="Fraction of background jets",
        xlim=cut.edges[[0, -1]],
    )
    ax.set_ylim(0, 1.3 * max(before.max(), (after + after_error).max()))
    add_legend(ax, {"Before cut": (band, line), "After cut": points})
    return ax


def sculpting(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Plot each run's background rejection at 50% signal efficiency versus its mass sculpting.

    Sculpting is the Jensen-Shannon distance between the background mass distributions before and
    after the cut: 0 for identical shapes, and 1 for no overlap.

    Args:
        comparison: the result of `jetjax.comparison`.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    ax = prepare_axes(ax, comparison, at_working_point=True)
    handles: dict[str, object] = {}
    for index, (name, cut) in enumerate(comparison.cuts.items()):
        metrics = comparison.taggers[name].metrics() | cut.metrics()
        x, dx = metrics["distance"], metrics["distance_error"]
        y, dy = metrics["rejection_50"], metrics["rejection_50_error"]
        is_limit = metrics["rejection_50_is_lower_limit"]
        options: dict = get_series_style(index) | {
            "linestyle": "none",
            "lolims": is_limit,
            "elinewidth": 0.8,
        }
        handles[name] = ax.errorbar(x, y, 0.3 * y if is_limit else min(dy, 0.9 * y), dx, **options)
    handles["Random selection"] = ax.axvline(
        cut.compute_baseline_distance(), color="0.5", linestyle=":"
    )
    ax.set(
        xlabel="Mass sculpting (Jensen-Shannon distance)",
        ylabel="Background rejection at 50% efficiency",
    )
    ax.set(xlim=(0, 1), yscale="log")
    ax.set_ylim(1, 2 * ax.get_ylim()[1])
    add_legend(ax, handles)
    return ax
