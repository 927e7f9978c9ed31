"""Style, captions, legends and series markers that all plots share."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import matplotlib.style
import mplhep
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from jetjax.errors import check_choice
from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.explanation import Explanation

_SIZE_PARAMS = {
    "font.size": 11,
    "axes.labelsize": 11,
    "axes.titlesize": 11,
    "axes.linewidth": 1,
    "legend.fontsize": 10,
    "xtick.labelsize": 10,
    "ytick.labelsize": 10,
    **{f"{axis}tick.major.size": 6 for axis in "xy"},
    **{f"{axis}tick.minor.size": 3 for axis in "xy"},
}
_COLORS = matplotlib.color_sequences["petroff10"]  # safe for color vision deficiency
_LINE_STYLES = ("-", "--", "-.", ":")
_MARKERS = "osD^vP*"
_MAX_INSET_LEGEND_ENTRIES = 6  # a longer legend is drawn beside the axes
_AXIS_LABELS = {
    "jet_pt": r"Jet $p_T$ [GeV]",
    "jet_eta": r"Jet $\eta$",
    "jet_mass": "Jet mass [GeV]",
    "sd_mass": "Soft-drop mass [GeV]",
}


@contextmanager
def style() -> Iterator[None]:
    """Apply the reports' Matplotlib style.

    Returns:
        A context manager. Both create and save a figure inside it.
    """
    with matplotlib.style.context([mplhep.style.CMS, _SIZE_PARAMS]):
        yield


def format_caption(result: Comparison | Explanation, at_working_point: bool = False) -> str:
    """Return two lines: the sample's file names, and its jet radius and pT range."""
    if isinstance(result, Comparison):
        name, radius = result.sample, result.radius
        pt = result.jets["jet_pt"]
    else:
        name, radius = result.sample.name, result.sample.radius
        pt = result.sample.columns()["jet_pt"]
    filenames = " + ".join(dict.fromkeys(PurePath(x).name for x in name.split(" + ")))
    filenames = textwrap.fill(filenames, 70, max_lines=1, placeholder=" …")
    parts = [f"$R$ = {radius:g}"] if radius else []
    parts.append(f"$p_T$ {pt.min():.0f} to {pt.max():.0f} GeV")
    if at_working_point and isinstance(result, Comparison):
        parts.append(f"mistag rate {100 * result.mistag:g}%")
    return f"{escape_mathtext(filenames)}\n{', '.join(parts)}"


def prepare_axes(
    ax: Axes | None, result: Comparison | Explanation, *names: str, at_working_point: bool = False
) -> Axes:
    """Return `ax`, or pyplot's current axes, titled with `names` and the caption of `result`."""
    if ax is None:
        import matplotlib.pyplot as plt  # imported late, because the reports do not use pyplot

        ax = plt.gca()
    prefix = "".join(f"{escape_mathtext(name)}; " for name in names)
    ax.set_title(prefix + format_caption(result, at_working_point), loc="left", fontsize="small")
    return ax


def resolve_name(name: str | None, choices: Mapping[str, Any], noun: str = "run") -> str:
    """Validate that `name` is a key of `choices`. None selects the first key."""
    name = next(iter(choices), "") if name is None else name
    check_choice(noun, name, choices)
    return name


def get_series_style(index: int) -> dict[str, Any]:
    """Return a style that is unique among 140 series. Consecutive ones differ in grayscale too."""
    cycles = {"color": _COLORS, "linestyle": _LINE_STYLES, "marker": _MARKERS}
    return {key: values[index % len(values)] for key, values in cycles.items()}


def draw_bins(ax: Axes, series: Mapping[str, Sequence[np.ndarray]], loc: str = "best") -> None:
    """Draw each series of (low edges, high edges, values, errors[, is_lower_limit])."""
    handles = {}
    for index, (name, (low, high, values, errors, *limits)) in enumerate(series.items()):
        # Offset each series within the bin, so that the error bars do not overlap.
        x = low + (high - low) * (0.3 + 0.4 * (index + 1) / (len(series) + 1))
        options = get_series_style(index)
        options |= {"linestyle": "none", "markersize": 4, "elinewidth": 0.8}
        if limits:
            options["lolims"] = limits[0]
        handles[name] = ax.errorbar(x, values, errors, (x - low, high - x), **options)
    add_legend(ax, handles, loc)


def add_legend(ax: Axes, handles: Mapping[str, Any], loc: str = "best") -> None:
    options: dict[str, Any] = {"loc": loc}
    if len(handles) > _MAX_INSET_LEGEND_ENTRIES:
        options = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
    ax.legend(handles.values(), map(escape_mathtext, handles), **options)


def label_color_scale(ax: Axes, mappable: ScalarMappable, label: str, with_colorbar: bool) -> Axes:
    """Store `label` on `mappable`, where a shared colorbar finds it, and optionally draw one."""
    mappable.set_label(label)  # type: ignore[attr-defined]
    if with_colorbar:
        ax.figure.colorbar(mappable, ax=ax, label=label)
    return ax


def get_axis_label(column: str) -> str:
    return _AXIS_LABELS.get(column) or escape_mathtext(column)


def format_class_label(quantity: str, comparison: Comparison, class_index: int) -> str:
    """Return an axis label such as "Signal efficiency (top)". Generic class names are omitted."""
    name = comparison.task.classes[class_index]
    return quantity if name in ("signal", "background") else f"{quantity} ({escape_mathtext(name)})"


def escape_mathtext(text: str) -> str:
    """Escape user-supplied text, so that Matplotlib does not parse it as math."""
    return text.replace("$", r"\$")
