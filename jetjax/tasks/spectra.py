"""Reweighting of all classes to one pT spectrum, so that a tagger cannot classify by pT."""

import numpy as np

from jetjax.metrics.bootstrap import effective_sample_size

_MAX_BINS = 50
_JETS_PER_BIN = 200
_KOLMOGOROV_CRITICAL_VALUE = 1.63  # at a significance level of 1%


def spectra_differ(
    pt: np.ndarray, labels: np.ndarray, weights: np.ndarray, min_distance: float = 0.0
) -> bool:
    """Test whether the pT spectrum of any class differs from that of the other classes.

    This is the Kolmogorov-Smirnov test, with effective sample sizes.

    Args:
        pt, labels, weights: shape (jet_count,).
        by: the Kolmogorov-Smirnov distance that a significant difference must also exceed.
    """
    order = np.argsort(pt, kind="stable")
    pt, labels, weights = pt[order], labels[order], weights[order]
    is_tie_end = np.append(pt[1:] != pt[:-1], True)
    for label in np.unique(labels):
        groups = [weights * (labels == label), weights * (labels != label)]
        if min(group.sum() for group in groups) <= 0:
            return True
        class_cdf, rest_cdf = (group.cumsum()[is_tie_end] / group.sum() for group in groups)
        scale = sum(1 / effective_sample_size(group) for group in groups) ** 0.5
        if abs(class_cdf - rest_cdf).max() > max(_KOLMOGOROV_CRITICAL_VALUE * scale, min_distance):
            return True
    return False


def compute_matched_weights(
    pt: np.ndarray, labels: np.ndarray, weights: np.ndarray, fit_rows: np.ndarray
) -> np.ndarray:
    """Reweight every class to the harmonic mean of the classes' pT spectra.

    The harmonic mean is concentrated where the spectra overlap, so no jet gets a large weight. It
    is 0 where a class has no jets.

    Args:
        pt, labels, weights: shape (jet_count,).
        fit_rows: the indices of the jets from which the spectra are estimated.

    Returns:
        The new weight of every jet, shape (jet_count,).
    """
    bin_count = int(np.clip(len(fit_rows) // _JETS_PER_BIN, 2, _MAX_BINS))
    labels = labels.astype(int)
    bin_index = np.searchsorted(np.quantile(pt[fit_rows], np.arange(1, bin_count) / bin_count), pt)
    spectra = np.zeros((labels.max() + 1, bin_count))
    np.add.at(spectra, (labels[fit_rows], bin_index[fit_rows]), weights[fit_rows])
    spectra /= spectra.sum(axis=1, keepdims=True)
    has_all_classes = (spectra > 0).all(axis=0)
    inverse = 1 / np.where(has_all_classes, spectra, 1)
    return weights * (has_all_classes * inverse / inverse.mean(axis=0))[labels, bin_index]
