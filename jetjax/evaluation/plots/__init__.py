"""The plotting functions, which `jetjax.plots` exports."""
