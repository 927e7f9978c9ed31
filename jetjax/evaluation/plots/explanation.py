"""Plots of a tagger's saliency and of its pair filters."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm

from jetjax.errors import InputError, check_choice
from jetjax.evaluation.explanation import Explanation
from jetjax.evaluation.pair_analysis import PAIR_KINDS, PairAnalysis
from jetjax.evaluation.plots.canvas import add_legend, label_color_scale, prepare_axes, resolve_name

QUARTILES = (0.25, 0.5, 0.75)

_PAIR_KIND_COLORS = ("#3f90da", "#ffa90e", "#b9bcc4")
_GRADIENT_LABELS = {"log_pt": r"d logit / d ln $p_T$", "angle": r"|d logit / d$(y, \phi)$|"}
_CONSTITUENT_LABELS = {"z": r"$p_T$ fraction $z$", "delta_r": r"$\Delta R$ from the jet axis"}
_PAIR_LABELS = {"delta_r": r"$\Delta R$", "asymmetry": r"$p_T$ asymmetry"}


def saliency(
    explanation: Explanation,
    of_class: str | None = None,
    quantile: float = 0.5,
    ax: Axes | None = None,
    *,
    key: bool = True,
) -> Axes:
    """Plot one jet's constituents, colored by d logit / d ln pT, with marker area linear in pT.

    The jets at the score quartiles of all classes have the same color scale.

    Args:
        explanation: the result of `jetjax.explain`.
        of_class: "signal" or "background", or "all" for unlabelled jets; the first by default.
        quantile: selects the jet at this quantile of the class's scores.
        ax: the axes to draw on; pyplot's current axes by default.
        key: whether to draw a colorbar.

    Returns:
        The axes.
    """
    of_class = resolve_name(of_class, explanation.classes, "class")
    jet = _find_jet_at_quantile(explanation, of_class, quantile)
    gradients = np.asarray(explanation.saliency.log_pt)
    quartile_jets = [
        _find_jet_at_quantile(explanation, name, x)
        for name in explanation.classes
        for x in QUARTILES
    ]
    norm = CenteredNorm(halfrange=abs(gradients[[jet, *quartile_jets]]).max() or 1)
    z, x, y = explanation.particles[jet].T
    order = np.argsort(z)[(z <= 0).sum() :]  # skip padding, and draw the hardest last
    ax = _format_jet_axes(prepare_axes(ax, explanation, of_class), explanation, jet)
    options: dict = {"cmap": "RdBu_r", "norm": norm, "edgecolors": "0.3", "linewidths": 0.4}
    points = ax.scatter(
        x[order], y[order], _get_marker_areas(z[order]), gradients[jet, order], alpha=0.9, **options
    )
    return label_color_scale(ax, points, _GRADIENT_LABELS["log_pt"], key)


def mean_saliency(
    explanation: Explanation, slope: str = "log_pt", against: str = "z", ax: Axes | None = None
) -> Axes:
    """Plot each class's mean logit gradient, in bins of a constituent variable.

    Args:
        explanation: the result of `jetjax.explain`.
        slope: the gradient with respect to "log_pt", or its norm with respect to "angle".
        against: "z", the pT fraction, or "delta_r", the distance from the jet axis.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    check_choice("slope", slope, _GRADIENT_LABELS)
    check_choice("quantity", against, _CONSTITUENT_LABELS)
    ax = prepare_axes(ax, explanation)
    profiles = getattr(explanation, f"by_{against}")
    handles = {
        name: ax.stairs(getattr(x, slope), x.edges, baseline=None) for name, x in profiles.items()
    }
    ax.axhline(0, color="0.6", linewidth=0.6)
    ax.set(xlabel=_CONSTITUENT_LABELS[against], ylabel=f"Mean {_GRADIENT_LABELS[slope]}")
    ax.set_xscale("log" if against == "z" else "linear")
    add_legend(ax, handles)
    return ax


def top_pairs(
    explanation: Explanation, of_class: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each active filter's top pair in the median-score jet (arXiv:1911.02020, figure 3).

    Args:
        explanation: the result of `jetjax.explain`.
        of_class: "signal" or "background", or "all" for unlabelled jets; the first by default.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    of_class = resolve_name(of_class, explanation.classes, "class")
    pairs = _get_pair_analysis(explanation)
    jet = _find_jet_at_quantile(explanation, of_class, 0.5)
    ax = _format_jet_axes(prepare_axes(ax, explanation, of_class), explanation, jet)
    z, x, y = explanation.particles[jet].T
    outputs = pairs.outputs[jet, 0]
    lines = explanation.particles[jet][pairs.indices[jet, 0][outputs > 0]][..., 1:]
    widths = 4 * outputs[outputs > 0] / outputs.max(initial=1e-9)
    ax.add_collection(LineCollection(list(lines), linewidths=widths, color="black", alpha=0.35))
    groups = {"Constituent": ("o", z > 0)}
    charge = explanation.sample[jet].padded(len(z)).charge
    if charge is not None:
        signs = {"Positive": ("P", 1), "Negative": ("o", -1), "Neutral": ("s", 0)}
        groups = {
            label: (marker, (np.sign(charge[0]) == sign) & (z > 0))
            for label, (marker, sign) in signs.items()
        }
    for label, (marker, rows) in groups.items():
        ax.scatter(
            x[rows],
            y[rows],
            _get_marker_areas(z[rows]),
            marker=marker,
            alpha=0.7,
            label=label,
            zorder=3,
        )
    for handle in ax.legend(loc="upper right").legend_handles:
        handle.set_sizes([30])  # type: ignore[union-attr]
    return ax


def pair_spectrum(
    explanation: Explanation,
    of_class: str | None = None,
    against: str = "delta_r",
    top: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot a distribution over constituent pairs (arXiv:1911.02020, figure 4).

    Args:
        explanation: the result of `jetjax.explain`.
        of_class: "signal" or "background", or "all" for unlabelled jets; the first by default.
        against: the pair variable: "delta_r" or "asymmetry".
        top: whether to use only the filters' top pairs, or all pairs.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    check_choice("quantity", against, _PAIR_LABELS)
    of_class = resolve_name(of_class, explanation.classes, "class")
    edges, all_fractions, top_fractions = getattr(_get_pair_analysis(explanation), against)[
        of_class
    ]
    fractions = top_fractions if top else all_fractions
    stacked = fractions.cumsum(0)
    ax = prepare_axes(ax, explanation, of_class, "top pairs" if top else "all pairs")
    for upper, fraction, kind, color in zip(
        stacked, fractions, PAIR_KINDS, _PAIR_KIND_COLORS, strict=True
    ):
        ax.stairs(upper, edges, baseline=upper - fraction, fill=True, color=color, label=kind)
    ax.stairs(stacked[-1], edges, color="black", linewidth=0.8)
    ax.set(xlabel=_PAIR_LABELS[against], ylabel="Fraction of pairs", xlim=edges[[0, -1]])
    ax.legend(fontsize="small")
    return ax


def _get_pair_analysis(explanation: Explanation) -> PairAnalysis:
    if explanation.pairs is None:
        raise InputError("`explanation.pairs` is None: this tagger has no pair filters")
    return explanation.pairs


def _find_jet_at_quantile(explanation: Explanation, name: str, quantile: float) -> int:
    rows = explanation.classes[name]
    rank = min(int(quantile * len(rows)), len(rows) - 1)
    return int(rows[np.argsort(explanation.logits[rows])[rank]])


def _get_marker_areas(z: np.ndarray) -> np.ndarray:
    return 6 + 1200 * z


def _format_jet_axes(ax: Axes, explanation: Explanation, jet: int) -> Axes:
    half_width = 1.05 * max(0.4, abs(explanation.particles[jet, :, 1:]).max())
    ax.text(0.05, 0.92, f"Score {explanation.scores[jet]:.3g}", transform=ax.transAxes)
    ax.set(xlabel=r"$\Delta\eta$", ylabel=r"$\Delta\phi$", aspect="equal")
    ax.set(xlim=(-half_width, half_width), ylim=(-half_width, half_width))
    return ax
