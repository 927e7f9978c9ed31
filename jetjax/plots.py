"""The plots of the reports, as functions that draw on a Matplotlib `Axes` and return it.

Each takes the result of `jetjax.comparison` or of `jetjax.explain`.
"""

from jetjax.evaluation.plots.canvas import style
from jetjax.evaluation.plots.cuts import efficiency, mass_spectrum, mistag_rate, sculpting
from jetjax.evaluation.plots.explanation import mean_saliency, pair_spectrum, saliency, top_pairs
from jetjax.evaluation.plots.regression import agreement, misses
from jetjax.evaluation.plots.taggers import confusion, correlation, rejection, roc_curves, scores
from jetjax.evaluation.plots.training import average_image, learning_curve

__all__ = [
    "agreement",
    "average_image",
    "confusion",
    "correlation",
    "efficiency",
    "learning_curve",
    "mass_spectrum",
    "mean_saliency",
    "misses",
    "mistag_rate",
    "pair_spectrum",
    "rejection",
    "roc_curves",
    "saliency",
    "scores",
    "sculpting",
    "style",
    "top_pairs",
]
