"""Energy flow polynomials against EnergyFlow, and energy correlators against direct sums."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jetjax import InputError, Jets, features
from tests import oracles
from tests.toys import make_toy_jets

EDGES = np.array([0, 0.01, 0.05, 0.1, 0.3, 2.0])


@pytest.mark.parametrize("degree", [4, 7])
def test_efps_match_energyflow_in_value_and_order(x64, degree):
    reference = np.load(Path(__file__).parent / "fixtures/energyflow.npz")
    assert_allclose(
        features.efps(Jets.from_p4(reference["p4"]), degree, 0.5),
        reference[f"degree_{degree}"],
        rtol=1e-9,
    )
    names = [f"efp_{n}_{d}_{k}" for n, d, k in reference["ndk"] if d <= degree]
    assert features.efp_names(degree, connected=True) == names
    assert len(set(features.efp_names(degree))) == reference[f"degree_{degree}"].shape[1]


def compute_fractions_and_angles(p4):
    pt, y, phi = oracles.compute_pt_y_phi(p4)
    return pt / pt.sum(), np.hypot(y[:, None] - y, oracles.wrap_angle(phi[:, None] - phi))


def test_float32_efps_match_einsum_at_every_multiplicity():
    jets = make_toy_jets(30, slots=90)
    jets = jets.where(np.arange(90) < 3 * np.arange(1, 31)[:, None])
    actual = features.efps(jets, 3, connected=True)
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        z, angles = compute_fractions_and_angles(p4)
        for column, edges in enumerate(list(features.efp_graphs(3).values())[1:], start=1):
            terms = [x for edge in edges for x in (angles, edge)]
            terms += [x for vertex in np.unique(edges).tolist() for x in (z, [vertex])]
            assert_allclose(actual[row, column], np.einsum(*terms, [], optimize=True), rtol=2e-4)


@pytest.mark.parametrize(
    ("slots", "degree", "message"),
    [(2000, 7, "2000 constituents.*degree 7 is 512"), (5, 8, "1 to 7")],
)
def test_efps_raise_above_max_degree_or_padded_length(slots, degree, message):
    with pytest.raises(InputError, match=message):
        features.efps(make_toy_jets(1, slots=slots), degree)


@pytest.mark.parametrize("tracks", [False, True])
def test_energy_correlators_match_direct_sums(x64, tracks):
    jets = make_toy_jets(5, dtype=float)
    pairs, triples = (feature(jets, EDGES, tracks) for feature in (features.eec, features.e3c))
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        z, angles = compute_fractions_and_angles(p4)
        z = z * (jets.charge[row][jets.mask[row]] != 0) if tracks else z
        largest = np.maximum(np.maximum(angles[:, :, None], angles[:, None]), angles[None])
        for actual, distances, weights in (
            (pairs, angles, np.outer(z, z)),
            (triples, largest, np.einsum("i,j,k", z, z, z)),
        ):
            expected = np.histogram(distances, EDGES, weights=weights)[0]
            assert_allclose(actual[row], expected, rtol=1e-9, atol=1e-14)


def test_smoothed_eec_conserves_the_total_and_converges_to_the_exact_one():
    jets, edges = make_toy_jets(5), np.append(EDGES, np.inf)
    exact, narrow, wide = (features.eec(jets, edges, smoothing=x) for x in (0.0, 1e-5, 0.5))
    assert_allclose(exact, features.eec(jets, edges), atol=1e-6)
    assert_allclose(narrow, exact, atol=1e-4)
    assert_allclose(wide.sum(axis=1), 1, rtol=1e-5)
    assert abs(wide - exact).max() > 0.01
    assert np.isnan(jax.jit(features.eec)(jets, edges[::-1])).all()
