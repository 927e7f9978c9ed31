"""Performance metrics for weighted jets, in NumPy. Negative weights count with their sign."""

from jetjax.metrics.point_estimates import background_rejection, resolution, response, roc_auc

__all__ = ["background_rejection", "resolution", "response", "roc_auc"]
