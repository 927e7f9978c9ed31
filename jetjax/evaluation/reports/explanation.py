"""The report of `explain`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jetjax import plots
from jetjax.evaluation.explanation import Explanation
from jetjax.evaluation.plots.canvas import format_caption
from jetjax.evaluation.plots.explanation import QUARTILES
from jetjax.evaluation.reports.page import (
    FigureSection,
    add_shared_colorbar,
    make_grid_figure,
    write_page,
)


@plots.style()
def write_explanation(
    name: str,
    explanation: Explanation,
    classes: tuple[str, ...],
    output_directory: Path,
    with_figures: bool,
) -> Path:
    """Write the report on the run `name` in `output_directory`, and return its path."""
    sections = list(_build_saliency_sections(explanation))
    if explanation.pairs:
        sections += _build_pair_sections(explanation)
    values = {"name": name, "explanation": explanation, "classes": classes}
    return write_page("explanation.html", sections, output_directory, with_figures, **values)


def _build_saliency_sections(explanation: Explanation) -> Iterator[FigureSection]:
    jet_panels = [
        (name.title(), partial(plots.saliency, explanation, name, quantile, key=False))
        for name in explanation.classes
        for quantile in QUARTILES
    ]
    yield FigureSection(
        "Saliency on single jets",
        add_shared_colorbar(
            make_grid_figure(jet_panels, format_caption(explanation), len(QUARTILES), (3.4, 3.3))
        ),
        "The jets at the score quartiles of each class. Marker area increases with pT. Raising the "
        "pT of a red constituent raises the signal score, or the regression output.",
    )
    profile_panels = [
        ("", partial(plots.mean_saliency, explanation, slope, against))
        for slope in ("log_pt", "angle")
        for against in ("z", "delta_r")
    ]
    yield FigureSection(
        "Mean saliency",
        make_grid_figure(profile_panels, format_caption(explanation)),
        "Event-weighted mean of the logit's gradient over the constituents in each bin.",
    )


def _build_pair_sections(explanation: Explanation) -> Iterator[FigureSection]:
    jet_panels = [
        (name.title(), partial(plots.top_pairs, explanation, name)) for name in explanation.classes
    ]
    yield FigureSection(
        "Top pair of each live filter",
        make_grid_figure(jet_panels, format_caption(explanation), panel_size=(4.8, 4.8)),
        "The median-score jet of each class. Line width is proportional to the filter's output.",
    )
    spectrum_panels = [
        (
            f"{name.title()}, {subset} pairs",
            partial(plots.pair_spectrum, explanation, name, against, subset == "top"),
        )
        for subset in ("all", "top")
        for against in ("delta_r", "asymmetry")
        for name in explanation.classes
    ]
    yield FigureSection(
        "All pairs and top pairs",
        make_grid_figure(
            spectrum_panels, format_caption(explanation), len(spectrum_panels) // 2, (3.0, 2.8)
        ),
        "Top pairs are weighted by the filters' outputs. Groomed constituents pass soft drop at "
        "z_cut = 0.2 and beta = 0.",
    )
