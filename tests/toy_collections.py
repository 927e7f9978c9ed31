"""Toy jets with further collections."""

import numpy as np

from jetjax import Jets
from tests.toys import make_toy_jets


def make_collection(counts, slots=5, seed=0):
    """Generate secondary vertices, `counts[i]` of them for jet `i`, with the extra `dxy`."""
    rng = np.random.default_rng(seed)
    shape = (len(counts), slots)
    pt, dxy = rng.lognormal(2, 0.5, (2, *shape)).astype(np.float32)
    eta, phi = rng.normal(0, 0.3, (2, *shape))
    mask = np.arange(slots) < np.asarray(counts)[:, None]
    return Jets.from_ptetaphim(pt, eta, phi, 1.5, mask=mask, extras={"dxy": dxy})


def make_jets_with_collections(count, seed=0):
    """Generate jets with 0 to 5 vertices "sv", and "tracks" that have a charge and a quality."""
    jets, tracks = make_toy_jets(count, seed=seed), make_toy_jets(count, slots=13, seed=seed + 1)
    quality = np.random.default_rng(seed).integers(0, 8, tracks.mask.shape, np.int32)
    collections = {
        "sv": make_collection(np.arange(count) % 6, seed=seed),
        "tracks": Jets.from_p4(tracks.p4, charge=tracks.charge, extras={"quality": quality}),
    }
    return Jets.from_p4(jets.p4, charge=jets.charge, vertex=jets.vertex, collections=collections)
