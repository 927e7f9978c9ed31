import fastjet
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import Jets, features
from tests import oracles
from tests.compiling import jit_optimized
from tests.toys import make_toy_jets


def assert_subjets_match_fastjet(jets, n, algorithm, scheme="e"):
    subjets = jit_optimized(lambda x: features.exclusive_subjets(x, n, algorithm, scheme))(jets)
    fastjet_scheme = {"e": fastjet.E_scheme, "wta": fastjet.WTA_pt_scheme}[scheme]
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        sequence = oracles.cluster_one_jet(p4, algorithm, scheme=fastjet_scheme)
        for index, jet in enumerate(fastjet.sorted_by_pt(sequence.exclusive_jets(n))):
            members = np.flatnonzero(np.asarray(subjets.membership[row]) == index)
            assert members.tolist() == sorted(x.user_index() for x in jet.constituents())
            assert_allclose(subjets.p4[row, index, :2], [jet.px(), jet.py()], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("algorithm", "scheme"),
    [
        *[("kt", "e"), ("ca", "e"), ("antikt", "e")],
        *[pytest.param(x, "wta", marks=pytest.mark.slow) for x in ("kt", "ca")],
    ],
)
def test_subjets_agree_with_fastjet(tops, x64, algorithm, scheme):
    jets = Jets.from_p4(np.asarray(tops[:100].jets.p4, float))
    assert_subjets_match_fastjet(jets, 5, algorithm, scheme)


def test_jet_of_over_2048_constituents_matches_fastjet(x64):
    jets = make_toy_jets(1, slots=2600, seed=2, dtype=float)
    jets = Jets.from_p4(
        np.concatenate([jets.p4[:, :1300], jets.shifted(0.1, 0.01, 0.02).p4[:, :800]], 1)
    )
    assert jets.multiplicity[0] > 2048
    assert_subjets_match_fastjet(jets, 12, "kt")


def test_ties_go_to_earlier_constituents():
    tree = features.cluster(Jets.from_p4([[10.0, 0, 0, 10]] * 3))
    assert (tree.rank.tolist(), tree.parent.tolist()) == ([0, 2, 1], [0, 0, 0])


def test_equal_pt_particles_give_a_complete_tree():
    eta, phi = np.random.default_rng(0).normal(0, 0.3, (2, 3520, 8))
    jets = Jets.from_ptetaphim(
        np.full(eta.shape, 37.3), eta, phi + np.linspace(-3, 3, 3520)[:, None]
    )
    assert (np.sort(jit_optimized(features.cluster)(jets).rank) == np.arange(8)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "jets",
    ["tops", *(pytest.param(x, marks=pytest.mark.release) for x in ("generated", "reference"))],
)
def test_the_8_body_basis_agrees_with_fjcontrib(request, jets):
    sample = jetjax.load(request.getfixturevalue(jets))
    actual = jit_optimized(lambda jets: features.nbody_basis(jets, 8))(sample.jets)
    taus = np.stack(
        [oracles.compute_njettiness(sample.jets, range(1, 8), x) for x in (0.5, 1, 2)], axis=-1
    )
    expected = np.delete(taus.reshape(-1, 21), 18, axis=1) / sample.jets.pt[:, None]
    assert np.isfinite([actual, expected]).all()
    # In float32, a near-tie swaps two merges in about one jet of 1,000.
    assert np.isclose(actual, expected, rtol=2e-3, atol=0).all(axis=1).mean() >= 0.999


@pytest.mark.parametrize(
    ("axes", "fjcontrib_axes", "beta"),
    [
        ("wta", "WTA_KT_Axes", 1.0),
        ("onepass", "OnePass_KT_Axes", 1.0),
        ("onepass", "OnePass_KT_Axes", 2.0),
    ],
)
def test_axes_and_normalized_measure_match_fjcontrib(tops, axes, fjcontrib_axes, beta):
    jets = tops.jets
    actual = features.nsubjettiness(jets, 3, beta, axes, norm="scalar_pt", r0=0.8)
    expected = oracles.compute_njettiness(jets, [3], beta, fjcontrib_axes, "NormalizedMeasure", 0.8)
    assert_allclose(actual, expected[:, 0], rtol=2e-3, equal_nan=False)


def test_too_few_constituents_give_zero():
    pt = np.tril(np.full((4, 4), 50.0), -1)
    jets = Jets.from_ptetaphim(pt, np.linspace(0, 0.5, 4)[None], 0.0)
    assert_array_equal(features.nsubjettiness(jets, 3), 0)
    assert_array_equal(features.nsubjettiness_ratio(jets, 3), 0)


@pytest.mark.parametrize("option", [{"axes": "KT"}, {"norm": "pt"}, {"n": 0}])
def test_invalid_option_raises(option):
    with pytest.raises(jetjax.InputError):
        features.nsubjettiness(make_toy_jets(1), **{"n": 2} | option)
