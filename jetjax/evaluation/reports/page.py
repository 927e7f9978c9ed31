"""Figure layout, and rendering of a report to HTML, PNG and PDF."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jetjax._runtime.files import create_atomically
from jetjax.evaluation.plots.canvas import escape_mathtext
from jetjax.evaluation.rounding import format_with_error

REPORT_FILENAME = "report.html"

Panel = tuple[str, Callable[..., Axes]]  # a title, and a plot function that takes only `ax`


class FigureSection(NamedTuple):
    title: str
    figure: Figure
    caption: str


def make_figure(plot: Callable[..., Axes]) -> Figure:
    figure = Figure((7, 4.8), layout="constrained")
    plot(ax=figure.subplots())
    return figure


def make_grid_figure(
    panels: Sequence[Panel | None],
    caption: str,
    column_count: int | None = None,
    panel_size: tuple[float, float] = (3.9, 3.3),
) -> Figure:
    """Draw `panels` in a grid, with one caption. A panel that is None leaves its cell empty."""
    column_count = column_count or (2 if len(panels) == 4 else min(3, len(panels)))
    row_count = -(-len(panels) // column_count)
    figure = Figure(
        (panel_size[0] * column_count + 0.8, panel_size[1] * row_count + 0.5), layout="constrained"
    )
    for position, panel in enumerate(panels, start=1):
        if panel:
            title, plot = panel
            axes = plot(ax=figure.add_subplot(row_count, column_count, position))
            axes.set_title("", loc="left")
            axes.set_title(escape_mathtext(title))
    figure.suptitle(caption, x=0.01, ha="left", fontsize="small")
    legends = [legend for axes in figure.axes if (legend := axes.get_legend())]
    distinct_labels = {tuple(x.get_text() for x in legend.get_texts()) for legend in legends}
    if len(distinct_labels) == 1 and len(legends) >= column_count:
        # Of identical legends, show only the one at the top right.
        for legend in legends[: column_count - 1] + legends[column_count:]:
            legend.remove()
    return figure


def add_shared_colorbar(figure: Figure) -> Figure:
    """Add one colorbar for all panels, which must have the same color scale."""
    (mappable,) = figure.axes[0].images or figure.axes[0].collections
    figure.colorbar(mappable, ax=figure.axes, label=mappable.get_label(), shrink=0.7)
    return figure


def write_page(
    template: str,
    sections: list[FigureSection],
    output_directory: Path,
    with_figures: bool,
    **values: Any,
) -> Path:
    """Write the report atomically and return its path. `with_figures` adds PNG and PDF files."""
    pngs = {x.title: _render_figure(x.figure, "png") for x in sections}
    encoded = {title: base64.b64encode(png).decode() for title, png in pngs.items()}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    context = {"sections": sections, "encoded": encoded, "with_error": format_with_error}
    files = {REPORT_FILENAME: environment.get_template(template).render(values | context).encode()}
    if with_figures:
        for title, figure, _ in sections:
            name = "_".join(re.findall(r"[a-z]+", title.lower()))
            files |= {f"{name}.png": pngs[title], f"{name}.pdf": _render_figure(figure, "pdf")}
    with ExitStack() as stack:  # unwinds in reverse, so the report is renamed last
        for name, content in files.items():
            stack.enter_context(create_atomically(output_directory / name)).write_bytes(content)
    return output_directory / REPORT_FILENAME


def _render_figure(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=130)
    figure.set_layout_engine("none")  # reuse the slow constrained layout for the next format
    return buffer.getvalue()
