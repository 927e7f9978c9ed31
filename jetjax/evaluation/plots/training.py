"""Plots of the training history and the average jet images that a run stores."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from jetjax.evaluation.comparison import Comparison
from jetjax.evaluation.plots.canvas import add_legend, label_color_scale, prepare_axes, resolve_name
from jetjax.runs.record import find_best_epoch


def learning_curve(comparison: Comparison, run: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot one run's training and validation loss per epoch. The training loss includes dropout.

    Args:
        comparison: the result of `jetjax.comparison`.
        run: the name of a trained run; the first by default.
        ax: the axes to draw on; pyplot's current axes by default.

    Returns:
        The axes.
    """
    histories = {name: x.history for name, x in comparison.runs.items() if x.history}
    run = resolve_name(run, histories, "trained run")
    history = histories[run]
    epochs = [x.epoch for x in history]
    best = find_best_epoch(history)
    ax = prepare_axes(ax, comparison, run)
    handles = {
        "Training": ax.plot(epochs, [x.train_loss for x in history], ".--"),
        "Validation": ax.plot(epochs, [x.validation_loss for x in history], ".-"),
        "Best epoch": ax.plot(best.epoch, best.validation_loss, "ko", fillstyle="none"),
    }
    ax.set(xlabel="Epoch", ylabel="Loss")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    add_legend(ax, {name: line for name, (line,) in handles.items()})
    return ax


def average_image(
    comparison: Comparison,
    run: str | None = None,
    of_class: str | None = None,
    ax: Axes | None = None,
    *,
    key: bool = True,
) -> Axes:
    """Plot an image tagger's average input for one class (arXiv:1807.04769, figure 1).

    All images of a comparison have the same color scale.

    Args:
        comparison: the result of `jetjax.comparison`.
        run: the name of an image tagger's run; the first by default.
        of_class: the class name; the signal by default.
        ax: the axes to draw on; pyplot's current axes by default.
        key: whether to draw a colorbar.

    Returns:
        The axes.
    """
    images = get_average_images(comparison)
    run = resolve_name(run, images, "image tagger")
    of_class = resolve_name(of_class, images[run], "class")
    vmax = max(1e-9, *(x.max() for by_class in images.values() for x in by_class.values()))
    ax = prepare_axes(ax, comparison, run, of_class)
    radius = comparison.runs[run].record.radius or 1
    image = images[run][of_class].T.clip(vmax / 1e4)
    norm = LogNorm(vmax / 1e4, vmax)
    mappable = ax.imshow(
        image, norm=norm, origin="lower", extent=(-radius, radius, -radius, radius)
    )
    ax.set(xlabel=r"$\eta$", ylabel=r"$\phi$")
    return label_color_scale(ax, mappable, r"Mean $p_T$ fraction", key)


def get_average_images(comparison: Comparison) -> dict[str, dict[str, np.ndarray]]:
    """Return the stored average images by run and by class, with the signal class first."""
    return {
        name: dict(zip(run.classes[::-1], run.average_images[::-1], strict=True))
        for name, run in comparison.runs.items()
        if run.average_images is not None
    }
