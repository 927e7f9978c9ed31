"""Signatures: a few floats per jet that identify it within float32 rounding.

A fingerprint hashes the bits of the momenta, so it changes when a jet is converted to other
coordinates or units and back. A signature is a continuous function of the three-momenta instead.
"""

from collections.abc import Iterator

import numpy as np

from jetjax.data.hashing import splitmix64

SIGNATURE_SIZE = 6

# A float32 round trip through (pT, eta, phi) changes a component by less than 1e-6.
TOLERANCE = 5e-6


def compute_signatures(p4: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Compute the signature of each jet. It is invariant under permutation of the constituents.

    With w = sqrt(pT), the components are the constituent count, ln sum(pT), ln sum(w), and the
    w-weighted means of cos(phi), sin(phi) and cos(theta). Weighting by pT would give the same
    means to all jets that are centered on their axis. The energy is not used, because files of
    (pT, eta, phi) omit the masses.

    Args:
        p4: the constituents of all jets, concatenated; shape (constituent_count, 4), in GeV.
        sizes: the constituent count of each jet, shape (jet_count,).

    Returns:
        A float32 array of shape (jet_count, SIGNATURE_SIZE), which is NaN for an empty jet.
    """
    px, py, pz = np.ascontiguousarray(p4[:, :3].T, np.float64)
    pt_squared = px**2 + py**2 + np.finfo(np.float64).tiny
    pt = np.sqrt(pt_squared)
    weights = np.sqrt(pt)
    terms = pt, weights, px / weights, py / weights, weights * pz / np.sqrt(pt_squared + pz**2)
    is_nonempty = sizes > 0
    starts = (np.cumsum(sizes) - sizes)[is_nonempty]
    pt_sum, weight_sum, *direction = (np.add.reduceat(term, starts) for term in terms)
    components = [sizes[is_nonempty], np.log(pt_sum), np.log(weight_sum), *direction / weight_sum]
    signatures = np.full((len(sizes), SIGNATURE_SIZE), np.nan, np.float32)
    signatures[is_nonempty] = np.transpose(components)
    return signatures


def hash_signatures(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one int64 key per jet for each of `SIGNATURE_SIZE` diagonally shifted grids.

    A key hashes the grid cell of the signature, and is 0 for a NaN signature. The cell boundaries
    of successive grids are `TOLERANCE` apart, so each of the five continuous components separates
    two signatures within `TOLERANCE` in at most one of the six grids. Such signatures therefore
    share a key in at least one grid, and a neighbor search reduces to sorting integers.
    """
    is_defined = ~np.isnan(signatures[:, 0])
    steps = [
        np.floor(component[is_defined].astype(np.float64) / TOLERANCE).astype(np.int64)
        for component in signatures.T
    ]
    for shift in range(SIGNATURE_SIZE):
        hashes = np.zeros(len(steps[0]), np.uint64)
        for step in steps:
            hashes = splitmix64(hashes ^ ((step + shift) // SIGNATURE_SIZE).view(np.uint64))
        keys = np.zeros(len(signatures), np.int64)
        keys[is_defined] = hashes.view(np.int64)
        yield keys
