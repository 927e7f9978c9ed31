from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest

from jetjax import InputError, Jets, augment, kinematics
from tests.toys import corrupt_padding, make_edge_case_jets, make_toy_jets

KEY = jax.random.key(0)
COMPOSED = augment.compose_augmentations(
    augment.rotate_jets, augment.smear_constituents, partial(augment.drop_constituents, rate=0.3)
)


def compute_minkowski_products(p4):
    return np.einsum("jak,k,jbk->jab", p4, [-1, -1, -1, 1], p4)


def test_rotation_preserves_jet_momentum_and_all_invariants(x64):
    jets = make_toy_jets(20, dtype=float)
    jets = Jets.from_p4(jets.p4, vertex=jets.p4[..., :3] / 100, collections={"copy": jets})
    rotated = jax.jit(augment.rotate_jets)(jets, KEY)
    assert_allclose(rotated.total_p4, jets.total_p4, atol=1e-8)
    assert_allclose(*(compute_minkowski_products(x.p4) for x in (rotated, jets)), atol=1e-6)
    assert_allclose(rotated.collections["copy"].p4, rotated.p4, atol=1e-9)
    assert_allclose(rotated.vertex * 100, rotated.p4[..., :3], atol=0.5)  # masses are 0.3 GeV
    assert abs(rotated.p4 - jets.p4).max() > 10


def test_rotation_angle_is_uniform_in_the_rapidity_azimuth_plane():
    jets = Jets.from_ptetaphim(np.full((2000, 2), 100.0), [2.1, 1.9], 1.0)
    p4 = np.asarray(jax.jit(augment.rotate_jets)(jets, KEY).p4[:, 0], float)
    offsets = kinematics.rapidity(p4) - 2 + 1j * (kinematics.phi(p4) - 1)
    assert_allclose(abs(offsets), 0.1, rtol=0.01)
    assert kstest(np.angle(offsets), "uniform", (-np.pi, 2 * np.pi)).pvalue > 1e-3


def test_smearing_has_the_requested_independent_resolutions():
    jets = make_toy_jets(400)
    smeared = jax.jit(augment.smear_constituents)(jets, KEY, 0.1, 0.02)
    after, before = (np.asarray(x.p4, float)[jets.mask] for x in (smeared, jets))
    pulls = [
        np.log(kinematics.pt(after) / kinematics.pt(before)) / 0.1,
        (kinematics.rapidity(after) - kinematics.rapidity(before)) / 0.02,
        kinematics.delta_phi(kinematics.phi(after), kinematics.phi(before)) / 0.02,
    ]
    assert_allclose(np.cov(pulls), np.eye(3), atol=0.07)


def test_dropout_has_the_requested_rate_and_retains_the_hardest():
    jets = make_toy_jets(400)
    drop = jax.jit(augment.drop_constituents)
    fraction = (drop(jets, KEY, 0.3).mask.sum() - 400) / (jets.mask.sum() - 400)
    assert abs(fraction - 0.7) < 0.02
    assert_allclose(drop(jets, KEY, 1.0).pt, kinematics.pt(jets.p4).max(axis=1), rtol=1e-5)
    with pytest.raises(InputError, match="`rate` must be from 0 to 1"):
        augment.drop_constituents(jets, KEY, 5)


def test_result_depends_on_the_key_but_not_on_padding():
    jets, apply = make_toy_jets(6), jax.jit(COMPOSED)
    expected = apply(jets, KEY)
    longer = jets.map_constituents(lambda x: np.concatenate([x, np.zeros_like(x)], axis=1))
    actual = apply(corrupt_padding(longer), KEY)
    assert_array_equal(actual.mask, np.pad(expected.mask, [(0, 0), (0, 24)]))
    assert_allclose(actual.p4, np.pad(expected.p4, [(0, 0), (0, 24), (0, 0)]), atol=0.02)
    assert (apply(jets, jax.random.key(1)).mask != expected.mask).any()


def test_degenerate_jets_have_finite_values_and_gradients():
    jets = make_edge_case_jets()
    sum_momenta = lambda p4: COMPOSED(replace(jets, p4=p4), KEY).p4.sum()  # noqa: E731
    assert all(np.isfinite(x).all() for x in jax.jit(jax.value_and_grad(sum_momenta))(jets.p4))
    assert jax.eval_shape(COMPOSED, jets[0], KEY).p4.shape == (24, 4)


def test_augment_batch_is_independent_of_sharding():
    def scale_jets(jets, key):
        return jets.shifted(jax.random.normal(key, (len(jets), 1)))

    jets, indices = replace(make_toy_jets(6), buckets=((6, 24),)), np.arange(6)
    apply = jax.jit(partial(augment.augment_batch, scale_jets))
    expected = apply(jets, KEY, indices)
    assert expected.buckets == jets.buckets
    assert len(np.unique(np.round(expected.pt / jets.pt, 3))) == 6
    assert_allclose(apply(jets[1::2], KEY, indices[1::2]).p4, expected.p4[1::2], rtol=1e-6)
    with pytest.raises(InputError, match="`augment` must return Jets"):
        augment.augment_batch(lambda jets, key: jets.p4, jets, KEY, indices)
