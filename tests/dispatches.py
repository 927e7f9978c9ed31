"""Batches in the form that `Dispatcher.train` takes."""

import jax
import numpy as np

from jetjax.training.batches import BatchLoader
from jetjax.training.losses import Labels


def iterate_dispatches(sample, batch_size, steps_per_dispatch=1, features=None, device_count=None):
    """Yield the stacked batches and the step count of each dispatch of one epoch."""
    loader = BatchLoader(
        sample,
        batch_size,
        labels=Labels(sample.labels.astype(np.int32), sample.per_jet, {}),
        features=features,
        device_count=device_count or jax.device_count(),
        steps_per_dispatch=steps_per_dispatch,
    )
    return loader.iterate(seed=0)
