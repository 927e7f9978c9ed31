"""The mean input image of an image tagger, per class."""

from math import ceil

import numpy as np

from jetjax._runtime.batching import compute, infer_output_shapes
from jetjax.data.sample import Sample
from jetjax.taggers.trained import TrainedTagger

_MAX_JETS_PER_CLASS = 10_000


def compute_average_images(tagger: TrainedTagger, sample: Sample) -> np.ndarray | None:
    """Return the weighted mean images, shape (class_count, pixels, pixels).

    The result is None unless the tagger is a classifier with a single-channel "image" feature.
    """
    shapes = infer_output_shapes(tagger.features, sample, 16, 64)
    has_image = isinstance(shapes, dict) and "image" in shapes and shapes["image"].ndim == 3
    if not (has_image and tagger.classes):
        return None
    means = []
    for label in range(len(tagger.classes)):
        class_sample = sample[sample.labels == label]
        class_sample = class_sample[:: ceil(len(class_sample) / _MAX_JETS_PER_CLASS)]
        images = compute(lambda jets: tagger.features(jets)["image"], class_sample)
        means.append(np.tensordot(class_sample.weights / class_sample.weights.sum(), images, 1))
    return np.stack(means)
