"""Float32 accuracy for small masses, ghosts and jets without pT; and soft drop's threshold."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jetjax import Jets, features, kinematics
from tests import oracles
from tests.compiling import jit_optimized
from tests.toys import make_toy_jets


def make_narrow_jets(count=60, slots=16):
    """Return jets of massless particles, with widths from 0.001 to 0.3 and |eta| up to 6."""
    rng = np.random.default_rng(0)
    eta, phi = rng.normal(size=(2, count, slots)) * np.geomspace(1e-3, 0.3, count)[:, None]
    eta, phi = eta + rng.uniform(-6, 6, (count, 1)), phi + rng.uniform(-3, 3, (count, 1))
    p4 = kinematics.p4_from_ptetaphim(rng.lognormal(3, 1.5, eta.shape), eta, phi, 0.0)
    return Jets.from_p4(p4.astype(np.float32))


def assert_masses_match_float64(actual, jets, members):
    """`members` has shape (jets, groups, slots)."""
    sums = members.astype(float) @ jets.p4.astype(float)
    squared = np.maximum(sums[..., 3] ** 2 - (sums[..., :3] ** 2).sum(axis=-1), 0)
    # Rounding the input to float32 moves a squared mass by 1e-7 E^2.
    tolerance = 1e-6 * squared + 1e-11 * sums[..., 3] ** 2
    assert (abs(np.asarray(actual, float).reshape(squared.shape) ** 2 - squared) <= tolerance).all()
    assert ((squared > 0) & (squared < (7e-4 * sums[..., 3]) ** 2)).mean() > 0.1


def test_numpy_jet_masses_match_float64():
    jets = make_narrow_jets()
    assert (type(jets.mass), jets.mass.dtype) == (np.ndarray, np.float32)
    assert_masses_match_float64(jets.mass, jets, jets.mask[:, None])
    summed_jets = Jets.from_p4(jets.total_p4[:, None])
    assert_masses_match_float64(
        kinematics.mass(jets.total_p4), summed_jets, summed_jets.mask[:, None]
    )


def test_jet_groomed_and_subjet_masses_match_float64():
    def compute_masses(jets):
        groomed, subjets = features.soft_drop(jets), features.exclusive_subjets(jets, 3, "ca")
        masses = jets.mass, groomed.mass, features.subjet_masses(jets, subjets)
        return masses, groomed.mask, subjets.membership

    jets = make_narrow_jets()
    masses, groomed_mask, membership = jax.device_get(jit_optimized(compute_masses)(jets))
    groups = jets.mask[:, None], groomed_mask[:, None], membership[:, None] == np.arange(3)[:, None]
    for actual, members in zip(masses, groups, strict=True):
        assert_masses_match_float64(actual, jets, members)


def test_telescoping_masses_match_float64():
    jets = make_narrow_jets()[:40]  # each lies entirely within the widest subjet of a single axis
    column = features.telescoping_names().index("t1_axis1_r1_mass")
    assert_masses_match_float64(features.telescoping(jets)[:, column], jets, jets.mask[:, None])


def test_gradient_of_a_small_mass_matches_the_analytic_formula():
    jets = make_narrow_jets()
    actual = jax.jit(jax.grad(lambda p4: replace(jets, p4=p4).mass.sum()))(jets.p4)
    total, is_massive = jets.p4.sum(axis=1, dtype=float), jets.mass > 0
    expected = total[is_massive] * [-1, -1, -1, 1] / jets.mass[is_massive, None]
    assert_allclose(actual[is_massive, 5], expected, rtol=1e-5)


def test_soft_drop_default_z_cut_is_one_tenth():
    jets = Jets.from_ptetaphim([[85.0, 15.0], [92.0, 8.0]], [[0.0, 0.4]], 0.0)
    assert features.soft_drop(jets).multiplicity.tolist() == [2, 1]
    assert features.collinear_drop(jets).multiplicity.tolist() == [0, 1]


def test_smooth_soft_drop_is_differentiable_and_converges_to_the_exact_cut(x64):
    jets = make_toy_jets(6, dtype=float)

    @jax.jit
    def apply_groomers(parameters):
        groomed, dropped = (
            groom(jets, *parameters) for groom in (features.soft_drop, features.collinear_drop)
        )
        return groomed.mass.sum(), (groomed.p4, dropped.p4)

    def compute_total_mass(parameters):
        return apply_groomers(parameters)[0]

    parameters = np.array([0.1, 0.5, 0.8, 0.3])
    gradient = jax.jit(jax.grad(compute_total_mass))(parameters)
    differences = [
        (compute_total_mass(parameters + step) - compute_total_mass(parameters - step)) / 2e-6
        for step in 1e-6 * np.eye(4)
    ]
    assert_allclose(gradient, differences, rtol=1e-6)
    assert gradient[0] < -1
    assert_allclose(sum(apply_groomers(parameters)[1]), jets.p4, rtol=1e-12)
    exact = features.soft_drop(jets, *parameters[:3]).p4
    for width in (1e-5, 0):
        assert_array_equal(apply_groomers(np.append(parameters[:3], width))[1][0], exact)


def make_degenerate_jets():
    hard_particles = [(300, 0.1, 0.1), (100, 0.3, -0.1), (50, -0.2, 0.2)]
    with_ghosts = [
        hard_particles[:count] + [(pt, 0.3, 0.3), (2 * pt, -0.5, 0.1)] + [(0, 0, 0)] * (3 - count)
        for pt in (1e-9, 4e-10, 5e-12, 1e-14, 1e-18, 1e-30)
        for count in (1, 3)
    ]
    ghosts = Jets.from_ptetaphim(*np.transpose(with_ghosts, (2, 0, 1))).p4
    back_to_back = np.zeros((3, 5, 4), np.float32)
    back_to_back[:, :2] = [[60, 0, 80, 100], [-60, 0, 80, 100]]
    back_to_back[1, 2:4] = [[0, 3, 4, 5], [0, -3, 4, 5]]
    back_to_back[2, 2] = [1e-9, 0, 0, 1e-9]
    return Jets.from_p4(np.concatenate([ghosts, back_to_back]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature",
    [
        lambda jets: features.nbody_basis(jets, 3),
        features.cloud,
        features.d2,
    ],
    ids=["nbody", "cloud", "d2"],
)
def test_derivatives_are_finite_with_ghosts_and_without_pt(feature):
    jets = make_degenerate_jets()
    compute_gradient = jax.grad(
        lambda p4: jnp.sin(jax.tree.leaves(feature(replace(jets, p4=p4)))[0]).sum()
    )
    direction = np.random.default_rng(0).normal(size=jets.p4.shape).astype(np.float32)
    gradient, hessian = jax.jit(lambda p4: jax.jvp(compute_gradient, (p4,), (direction,)))(jets.p4)
    assert np.isfinite(gradient).all()
    assert np.isfinite(hessian[:-1]).all()  # the last jet's pT is 1e-11 of its particles'


def test_nsubjettiness_of_back_to_back_particles_matches_fjcontrib():
    jets = make_degenerate_jets()[-3:-1]
    expected = oracles.compute_njettiness(jets, [1], 1.0, measure="NormalizedMeasure")[:, 0]
    assert_allclose(features.nsubjettiness(jets, 1, norm="scalar_pt"), expected, rtol=1e-5)
