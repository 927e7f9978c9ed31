"""`Explanation`: saliency and filter statistics that show which inputs a tagger uses."""

from typing import NamedTuple

import numpy as np

from jetjax._compile import CachedJit
from jetjax._runtime.batching import compute
from jetjax.data.sample import Sample
from jetjax.evaluation.pair_analysis import PairAnalysis, analyze_pairs
from jetjax.evaluation.saliency import Saliency, saliency
from jetjax.features.clouds import compute_relative_coordinates
from jetjax.taggers.trained import TrainedTagger

_PROFILE_BIN_COUNT = 16


class Profile(NamedTuple):
    """The mean saliency of the constituents in bins of one variable; NaN in an empty bin."""

    edges: np.ndarray
    log_pt: np.ndarray  # d logit / d ln pT
    angle: np.ndarray  # the norm of the logit's gradient in rapidity and azimuth


class Explanation(NamedTuple):
    """A tagger's outputs and gradients on a sample.

    The dictionaries have the keys "signal" and "background", or "all" for unlabelled jets.

    Attributes:
        sample: the explained jets.
        classes: the row indices of each class in `sample`.
        logits, scores: the tagger's outputs, shape (jet_count,).
        particles: (z, d_eta, d_phi) of each constituent, shape (jet_count, slots, 3).
        saliency: the gradients of the logit, each of shape (jet_count, slots).
        by_z, by_delta_r: the mean saliency of each class, in bins of the pT fraction and of the
            distance from the jet axis.
        pairs: the statistics of the pair filters, or None for a tagger that has none.
    """

    sample: Sample
    classes: dict[str, np.ndarray]
    logits: np.ndarray
    particles: np.ndarray
    saliency: Saliency
    by_z: dict[str, Profile]
    by_delta_r: dict[str, Profile]
    pairs: PairAnalysis | None
    scores: np.ndarray


def explain_jets(tagger: TrainedTagger, sample: Sample) -> Explanation:
    """Compute the `Explanation` of a tagger with one logit per jet."""
    logits, particles, gradients = compute(
        CachedJit(
            lambda jets: (
                tagger.logit(jets),
                compute_relative_coordinates(jets),
                saliency(tagger, jets),
            )
        ),
        sample,
        description="Computing gradients",
    )
    classes = {"all": np.arange(len(sample))}
    if sample.labels is not None:
        masks = {"signal": sample.labels == 1, "background": sample.labels == 0}
        classes = {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}
    sample = sample.replace(radius=sample.radius or tagger.radius)
    radius = sample.radius or 1.0
    z = particles[..., 0]
    delta_r = np.hypot(particles[..., 1], particles[..., 2])
    weights = sample.weights[:, None] * (z > 0)

    def compute_profiles(variable: np.ndarray, edges: np.ndarray) -> dict[str, Profile]:
        return {
            name: _compute_profile(variable, edges, weights, gradients, rows)
            for name, rows in classes.items()
        }

    by_z = compute_profiles(z, np.geomspace(1e-4, 1, _PROFILE_BIN_COUNT + 1))
    by_delta_r = compute_profiles(delta_r, np.linspace(0, radius, _PROFILE_BIN_COUNT + 1))
    scores = tagger.task.read_predictions(tagger.task.columns(logits))
    has_filters = hasattr(tagger.net, "top_pairs")
    pairs = analyze_pairs(tagger, sample, particles, classes, radius) if has_filters else None
    return Explanation(
        sample, classes, logits, particles, gradients, by_z, by_delta_r, pairs, scores
    )


def _compute_profile(
    variable: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
    gradients: Saliency,
    rows: np.ndarray,
) -> Profile:
    def sum_per_bin(values: np.ndarray) -> np.ndarray:
        return np.histogram(variable[rows], edges, weights=(weights * values)[rows])[0]

    total = sum_per_bin(np.ones(1))
    total[total <= 0] = np.nan
    log_pt = sum_per_bin(np.asarray(gradients.log_pt))
    angle = sum_per_bin(np.hypot(gradients.rapidity, gradients.phi))
    return Profile(edges, log_pt / total, angle / total)
