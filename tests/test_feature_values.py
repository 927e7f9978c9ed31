"""Images, pairs, grooming and common observables, against FastJet and float64 references."""

from functools import partial
from itertools import combinations

import awkward as ak
import fastjet
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import Jets, features
from jetjax._compile import target_platform
from jetjax._kernels import pair_blocks
from jetjax.features.clouds import compute_track_inputs
from tests import oracles
from tests.toys import make_toy_jets, shuffle_constituents


@pytest.fixture
def float64_jets(tops, x64):
    return Jets.from_p4(np.asarray(tops[:80].jets.p4, float))


def test_images_equal_a_numpy_histogram(float64_jets):
    jets = float64_jets.shifted(
        phi=np.linspace(2.8, 3.5, len(float64_jets))[:, None] - float64_jets.phi[:, None]
    )
    assert (abs(jets.phi) > 3).sum() > 20
    expected = [oracles.compute_image(p4, 37, 0.8) for p4 in oracles.get_unpadded_momenta(jets)]
    assert_allclose(jetjax.compute(lambda j: features.image(j, 37, 0.8), jets), expected, atol=1e-9)


def test_aligned_image_is_invariant_under_rotation_and_reflection(x64):
    pt, x, y = np.random.default_rng(0).normal(0, 0.3, (3, 20, 30))

    def compute_image(x, y):
        return features.image(
            Jets.from_ptetaphim(np.exp(5 * pt), x + 0.4, y + 3), 25, 1.0, align=True
        )

    cos, sin = np.cos(0.7), np.sin(0.7)
    for transformed in ((x * cos - y * sin, x * sin + y * cos), (-x, y), (x, -y)):
        assert_allclose(compute_image(*transformed), compute_image(x, y), atol=1e-9)
    by_eta, by_phi = (compute_image(x, y).sum(axis=(0, axis)) for axis in (2, 1))
    offsets = np.arange(-12, 13)
    assert by_phi @ offsets**2 > by_eta @ offsets**2


def test_channels_and_smoothing_conserve_the_total():
    jets = make_toy_jets(10)
    channels = ("pt", "charged_pt", "neutral_pt", "charged_multiplicity")
    exact, smooth = (
        np.asarray(features.image(jets, 9, 2.0, normalize=False, channels=channels, smoothing=x))
        for x in (0.0, 1.0)
    )
    assert_allclose(exact[..., 0], exact[..., 1] + exact[..., 2], rtol=1e-5)
    assert_array_equal(exact[..., 3].sum(axis=(1, 2)), (jets.charge != 0).sum(axis=1))
    assert_allclose(exact[..., 0].sum(axis=(1, 2)), np.hypot(*jets.p4.T[:2]).sum(axis=0), rtol=1e-5)
    assert_allclose(smooth.sum(axis=(1, 2)), exact.sum(axis=(1, 2)), rtol=1e-5)
    assert (smooth > 0).sum() > (exact > 0).sum()


def test_pairs_enumerates_all_pairs_by_input_index():
    jets, _ = shuffle_constituents(make_toy_jets(3))
    actual = jax.tree.map(np.asarray, features.pairs(jets))
    delta_r, asymmetry = features.pair_delta_r(actual), features.pair_asymmetry(actual)
    for row, mask in enumerate(actual.mask):
        indices = actual.indices[row, mask]
        assert sorted(map(sorted, indices.tolist())) == list(
            map(list, combinations(np.flatnonzero(jets.mask[row]), 2))
        )
        p4 = jets.p4[row, indices].astype(float)
        (pt, _, phi), eta = oracles.compute_pt_y_phi(p4), oracles.compute_eta(p4)
        assert_allclose(
            delta_r[row, mask],
            np.hypot(np.diff(eta), oracles.wrap_angle(np.diff(phi)))[:, 0],
            atol=1e-5,
        )
        assert_allclose(asymmetry[row, mask], (pt[:, 0] - pt[:, 1]) / pt.sum(axis=1), atol=1e-5)
    widest = features.pairs(jets, top_k=300, rank_by=features.pair_delta_r)
    assert_allclose(features.pair_delta_r(widest)[:, :5], -np.sort(-delta_r)[:, :5], atol=1e-6)
    assert_array_equal(widest.mask.sum(axis=1), actual.mask.sum(axis=1))
    products = actual.values[..., 0] * actual.values[..., 3]
    hardest = features.pairs(jets, top_k=5).values
    assert_allclose(hardest[..., 0] * hardest[..., 3], -np.sort(-products)[:, :5], rtol=1e-5)
    tracks = (jets.charge != 0).sum(axis=1)
    assert_array_equal(
        features.pairs(jets, tracks=True).mask.sum(axis=1), tracks * (tracks - 1) // 2
    )


def test_cloud_alignment_maximises_projected_pt():
    z, x, y = np.asarray(features.cloud(make_toy_jets(30)).values, float).transpose(2, 0, 1)
    directions = np.linspace(0, np.pi, 2000)
    projected = (z[..., None] * abs(np.cos(np.arctan2(y, x)[..., None] - directions))).sum(axis=1)
    assert (projected[:, 0] > projected.max(axis=1) - 1e-6).all()


def test_track_vertices_are_rotated_with_the_jet():
    phi = np.linspace(-3, 3, 7)[:, None]
    # 2 mm along the jet, 0.3 mm perpendicular to it, and -0.5 mm along the beam axis.
    transverse = (2 + 0.3j) * np.exp(1j * phi)
    vertex = np.stack([transverse.real, transverse.imag, 0 * phi - 0.5], axis=-1)
    jets = Jets.from_ptetaphim(100 + 0 * phi, 0.7, phi, charge=1 + 0 * phi, vertex=vertex)
    actual = jax.jit(partial(compute_track_inputs, by="a test"))(jets)[:, 0, 1:]
    assert_allclose(actual, np.tile(np.arcsinh([20, 3, -5]) / 5, (7, 1)), atol=1e-5)


def test_cloud_reproduces_fastjet_constituent_order(float64_jets):
    jets, _ = shuffle_constituents(float64_jets)
    actual = np.asarray(features.cloud(jets, order="fastjet").indices)
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        by_pt = np.argsort(-np.hypot(*p4.T[:2]))
        sequence = oracles.cluster_one_jet(p4[by_pt], "antikt")
        order = [x.user_index() for x in sequence.inclusive_jets()[0].constituents()]
        assert_array_equal(actual[row, : len(p4)], np.flatnonzero(jets.mask[row])[by_pt][order])


@pytest.mark.parametrize(("z_cut", "beta"), [(0.2, 0.0), (0.1, 1.0), (0.05, -0.5)])
def test_soft_drop_agrees_with_fastjet(float64_jets, z_cut, beta):
    reference = oracles.cluster_all_jets(float64_jets, "ca").exclusive_jets_softdrop_grooming(
        1, beta, z_cut, R0=0.8
    )
    groomed = features.soft_drop(float64_jets, z_cut, beta, 0.8)
    assert_array_equal(groomed.multiplicity, ak.num(reference.constituents))
    assert_allclose(groomed.pt, reference.ptsoftdrop, rtol=1e-9)
    assert_array_equal(
        features.collinear_drop(float64_jets, z_cut, beta, 0.8).mask,
        float64_jets.mask & ~groomed.mask,
    )


def test_telescoping_agrees_with_a_float64_reference(float64_jets):
    expected = np.array(
        [oracles.compute_telescoping(p4, 0.8) for p4 in oracles.get_unpadded_momenta(float64_jets)]
    )
    actual = features.telescoping(float64_jets, 0.8)
    assert_allclose(actual[:, :12], expected[:, :12], atol=1e-8)
    assert_allclose(actual[:, 12:], expected[:, 12:], atol=1e-4)


@pytest.mark.parametrize("beta", [1.0, 2.0])
def test_correlators_agree_with_fastjet(float64_jets, beta):
    compute_reference = oracles.cluster_all_jets(
        float64_jets, "ca"
    ).exclusive_jets_energy_correlator
    combined = features.correlators(float64_jets, beta)
    for name in ("c2", "d2", "n2"):
        assert_allclose(getattr(combined, name), compute_reference(1, beta, func=name), rtol=1e-8)
        assert_allclose(
            getattr(features, name)(float64_jets, beta), getattr(combined, name), rtol=1e-10
        )
    for n, angles in ((2, 1), (3, 1), (3, 3)):
        expected = compute_reference(1, beta, npoint=n, angles=angles)
        assert_allclose(
            features.energy_correlation(float64_jets, n, beta, angles), expected, rtol=1e-8
        )


def sum_over_tuples(p4, tuple_size, angle_count, beta):
    pt, y, phi = oracles.compute_pt_y_phi(p4)
    angles = np.hypot(y[:, None] - y, oracles.wrap_angle(phi[:, None] - phi)) ** beta
    return sum(
        (pt[list(indices)] / pt.sum()).prod()
        * np.prod(sorted(angles[pair] for pair in combinations(indices, 2))[:angle_count])
        for indices in combinations(range(len(p4)), tuple_size)
    )


@pytest.mark.parametrize("platform", ["cpu", "plain"])
def test_n3_matches_a_direct_sum(platform):
    jets, _ = shuffle_constituents(make_toy_jets(3, slots=21))
    for beta in (1.0, 2.0):
        expected = [
            sum_over_tuples(p4, 4, 2, beta) / sum_over_tuples(p4, 3, 1, beta) ** 2
            for p4 in oracles.get_unpadded_momenta(jets)
        ]
        with target_platform(platform):
            assert_allclose(features.n3(jets, beta), expected, rtol=1e-3)


def test_pairs_do_not_depend_on_the_block_size(monkeypatch):
    jets = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), make_toy_jets(6))
    expected = features.pairs(jets, 4, features.pair_delta_r)
    monkeypatch.setattr(pair_blocks, "_CPU_BLOCK_PAIRS", 2 * jets.slots**2)
    assert_array_equal(features.pairs(jets, 4, features.pair_delta_r).indices, expected.indices)


def test_n2_memory_grows_at_most_linearly_with_padded_length():
    def measure_temp_bytes(padded_length):
        jets = Jets.unchecked(np.ones((4, padded_length, 4)))
        return jax.jit(features.n2).lower(jets).compile().memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(1024) < 10 * measure_temp_bytes(128)


def test_lund_declusterings_agree_with_fastjet(float64_jets):
    reference = oracles.cluster_all_jets(float64_jets, "ca").exclusive_jets_lund_declusterings(1)[
        :, 0
    ]
    delta, kt, _, mask = map(np.asarray, features.lund(float64_jets))
    assert_array_equal(mask.sum(axis=1), ak.num(reference))
    assert_allclose(delta[mask], ak.flatten(reference.Delta), rtol=1e-8)
    assert_allclose(kt[mask], ak.flatten(reference.kt), rtol=1e-8)
    for image, jet in zip(features.lund_image(float64_jets), reference, strict=True):
        x, y = -np.log(jet.Delta.to_numpy()), np.log(jet.kt.to_numpy())
        assert_array_equal(image, np.histogram2d(x, y, 25, [(-1, 7), (-3, 7)])[0])


def test_angularities_and_charge_agree_with_float64_references(x64):
    jets = make_toy_jets(10, dtype=float)
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        (pt, y, phi), (jet_pt, *centre) = (
            oracles.compute_pt_y_phi(p4),
            oracles.compute_pt_y_phi(p4.sum(axis=0)),
        )
        sequence = oracles.cluster_one_jet(p4, "kt", scheme=fastjet.WTA_pt_scheme)
        (winner,) = sequence.exclusive_jets(1)
        for axis, (axis_y, axis_phi) in (("jet", centre), ("wta", (winner.rap(), winner.phi()))):
            angles = np.hypot(y - axis_y, oracles.wrap_angle(phi - axis_phi)) / 0.8
            for kappa, beta in ((1.0, 1.0), (1.0, 2.0), (2.0, 0.0), (0.0, 0.0)):
                expected = ((pt / pt.sum()) ** kappa * angles**beta).sum()
                assert_allclose(
                    features.angularity(jets, kappa, beta, 0.8, axis)[row], expected, rtol=1e-9
                )
        charge = jets.charge[row, jets.mask[row]] @ (pt / jet_pt) ** 0.3
        assert_allclose(features.jet_charge(jets, 0.3)[row], charge, rtol=1e-9)
