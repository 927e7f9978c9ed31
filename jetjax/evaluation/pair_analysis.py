"""Statistics of the constituent pairs that the filters of a two-particle network select."""

from math import ceil
from typing import NamedTuple

import jax
import numpy as np

from jetjax import features
from jetjax._compile import CachedJit
from jetjax._runtime.batching import compute
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.taggers.trained import TrainedTagger

PAIR_KINDS = ("groomed-groomed", "groomed-dropped", "dropped-dropped")

_BIN_COUNT = 50
_MAX_JETS_FOR_FILTER_COUNT = 2000


class PairSpectrum(NamedTuple):
    """Histograms of shape (len(PAIR_KINDS), bin_count), each normalized to a total of 1."""

    edges: np.ndarray
    all_pairs: np.ndarray
    top_pairs: np.ndarray  # weighted by the filters' outputs


class PairAnalysis(NamedTuple):
    """Statistics of the energy-flow filters of a two-particle network.

    Attributes:
        outputs: the top k outputs of each filter, shape (jet_count, k, filter_count).
        indices: the indices of the two constituents of each output, along a last axis.
        groomed: whether each constituent passes soft drop with z_cut = 0.2 and beta = 0.
        delta_r, asymmetry: the spectra of these pair observables, by class.
    """

    outputs: np.ndarray
    indices: np.ndarray
    groomed: np.ndarray
    delta_r: dict[str, PairSpectrum]
    asymmetry: dict[str, PairSpectrum]

    @property
    def alive(self) -> np.ndarray:
        """Whether each filter has any positive output."""
        return self.outputs.max(axis=(0, 1)) > 0


def count_live_filters(tagger: TrainedTagger, sample: Sample) -> dict[str, int]:
    """Count all `filters`, and the `live_filters` with a positive output; {} for other nets."""
    if not hasattr(tagger.net, "top_pairs"):
        return {}

    @CachedJit
    def compute_max_outputs(jets: Jets) -> list[jax.Array]:
        _, top_pairs = _find_top_pairs(tagger, jets)
        return [group.outputs[:, 0] for group in top_pairs.values()]

    subsample = sample[:: ceil(len(sample) / _MAX_JETS_FOR_FILTER_COUNT)]
    outputs = np.concatenate(compute(compute_max_outputs, subsample), axis=1)
    return {"live_filters": int((outputs > 0).any(axis=0).sum()), "filters": outputs.shape[1]}


def _find_top_pairs(tagger: TrainedTagger, jets: Jets) -> tuple[dict, dict]:
    """Return the net's inputs, and the top pairs of each group of filters."""
    inputs = tagger.features(jets)
    return inputs, tagger.net.top_pairs(inputs)  # type: ignore[attr-defined]


def analyze_pairs(
    tagger: TrainedTagger,
    sample: Sample,
    particles: np.ndarray,
    classes: dict[str, np.ndarray],
    radius: float,
) -> PairAnalysis:
    """Compute the `PairAnalysis`. `particles` and `classes` are as in `Explanation`."""

    @CachedJit
    def select_pairs(jets: Jets) -> tuple[jax.Array, ...]:
        inputs, top_pairs = _find_top_pairs(tagger, jets)
        outputs, pair_slots = top_pairs["flow"]
        indices = jax.vmap(lambda row, slots: row[slots])(inputs["flow"].indices, pair_slots)
        groomed = features.soft_drop(jets, 0.2, 0.0).mask
        return outputs, jax.numpy.where(pair_slots < 0, -1, indices), groomed

    outputs, indices, groomed = compute(select_pairs, sample, description="Finding the top pairs")
    observables = features.pair_delta_r, features.pair_asymmetry
    all_edges = np.linspace(0, 2 * radius, _BIN_COUNT + 1), np.linspace(0, 1, _BIN_COUNT + 1)

    def histogram_pairs(jet: int, pairs: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
        """Return one flattened (kind, bin) histogram per observable."""
        values = particles[jet][pairs].reshape(-1, 6)
        kinds = (~groomed[jet][pairs]).sum(axis=-1).ravel()
        weights = np.broadcast_to(weights * sample.weights[jet], pairs.shape[:-1]).ravel()
        histograms = []
        for observable, edges in zip(observables, all_edges, strict=True):
            scaled = observable(values) * (_BIN_COUNT / edges[-1])
            bin_index = kinds * _BIN_COUNT + np.minimum(scaled, _BIN_COUNT - 1).astype(int)
            histograms.append(np.bincount(bin_index, weights, len(PAIR_KINDS) * _BIN_COUNT))
        return np.array(histograms)

    def histogram_jet(jet: int) -> np.ndarray:
        """Stack the histograms of all pairs and of the top pairs along axis 1."""
        constituents = np.flatnonzero(particles[jet, :, 0] > 0)
        all_pairs = constituents[np.stack(np.triu_indices(len(constituents), 1), axis=-1)]
        top_histograms = histogram_pairs(jet, indices[jet], outputs[jet])
        return np.stack([histogram_pairs(jet, all_pairs, 1.0), top_histograms], axis=1)

    delta_r, asymmetry = {}, {}
    for name, rows in classes.items():
        counts = np.sum([histogram_jet(jet) for jet in rows], axis=0)
        totals = counts.sum(axis=-1, keepdims=True)
        counts = counts / np.where(totals > 0, totals, 1)
        counts = counts.reshape(len(observables), 2, len(PAIR_KINDS), _BIN_COUNT)
        delta_r[name] = PairSpectrum(all_edges[0], *counts[0])
        asymmetry[name] = PairSpectrum(all_edges[1], *counts[1])
    return PairAnalysis(outputs, indices, groomed, delta_r, asymmetry)
