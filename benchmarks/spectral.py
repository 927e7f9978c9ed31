"""The spectral distance, against SPECTER and against POT's exact energy mover's distance."""

from functools import partial

import jax
import numpy as np

from benchmarks import peers
from benchmarks.harness import load_top_jets, make_row, register_case, time_interleaved, time_once
from jetjax import features, kinematics

PAIR_COUNT, MATRIX_SIZE, PEER_PAIR_COUNT = 1000, 150, 128


def convert_to_points(jets):
    """Return (z, rapidity, azimuth from the jet axis) of each constituent."""
    pt = kinematics.pt(jets.p4).astype(float)
    phi = kinematics.delta_phi(kinematics.phi(jets.p4), jets.phi[:, None])
    return np.stack([pt / pt.sum(axis=1)[:, None], kinematics.rapidity(jets.p4), phi], axis=-1)


def make_pot_peer(jets, other_jets):
    import ot
    from scipy.spatial.distance import cdist

    def split_points(jets):
        points = peers.remove_padding(convert_to_points(jets), jets)
        return [(x[:, 0].copy(), x[:, 1:].copy()) for x in points]

    pairs = list(zip(split_points(jets), split_points(other_jets), strict=True))
    solve = partial(ot.emd2, check_marginals=False, center_dual=False)
    return lambda: [solve(z, other_z, cdist(x, y)) for (z, x), (other_z, y) in pairs]


def make_specter_peers(jets, other_jets):
    """Return SPECTER's compiled functions, from constituents and from precomputed spectra.

    The pairs are sorted by size into eight batches, each of which is cropped to its longest jets.
    """
    from pyspecter import SpectralEMD_Helper as specter

    order = np.argsort(np.maximum(jets.multiplicity, other_jets.multiplicity))
    batches = [
        [convert_to_points(x[rows])[:, : x.multiplicity[rows].max()] for x in (jets, other_jets)]
        for rows in np.array_split(order, 8)
    ]
    batches = jax.device_put(batches)
    from_points = jax.jit(jax.vmap(specter.ds2_events1_events2))
    from_spectra = jax.jit(jax.vmap(specter.ds2))
    spectra = jax.tree.map(jax.jit(jax.vmap(specter.compute_spectral_representation)), batches)
    return (
        lambda: np.concatenate([from_points(*x) for x in batches])[np.argsort(order)],
        lambda: [from_spectra(*x) for x in spectra],
    )


@register_case("spectral_emd")
def time_spectral_emd():
    jets = load_top_jets(2 * PAIR_COUNT).in_memory([]).jets
    first, second = jets[:PAIR_COUNT], jets[PAIR_COUNT:]
    peer_jets = first[:PEER_PAIR_COUNT], second[:PEER_PAIR_COUNT]
    run_pot, specter_peers = make_pot_peer(*peer_jets), make_specter_peers(*peer_jets)
    compute_pairs = partial(features.spectral_emd, first, second)
    compute_matrix = partial(
        features.spectral_emd_matrix, first[:MATRIX_SIZE], second[:MATRIX_SIZE]
    )
    cases = {
        "spectral distance of pairs": (compute_pairs, PAIR_COUNT),
        "spectral distance in a matrix": (compute_matrix, MATRIX_SIZE**2),
    }
    for (work, (compute, count)), run_specter in zip(cases.items(), specter_peers, strict=True):
        cold = time_once(compute)
        seconds, *peer_times = time_interleaved(compute, run_specter, run_pot)
        for peer, peer_seconds in zip(("SPECTER", "POT's exact EMD"), peer_times, strict=True):
            peer_seconds *= count / PEER_PAIR_COUNT
            yield make_row(work, seconds, peer, peer_seconds, "pair", count, cold)
    actual = compute_pairs()[:PEER_PAIR_COUNT] ** 2
    assert np.allclose(actual, specter_peers[0](), rtol=0.01), "SPECTER's values differ"
