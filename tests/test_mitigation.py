"""SoftKiller, charged-hadron subtraction and PUPPI, as features and before jet finding."""

import math
import os
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jetjax
from jetjax import InputError, Jets, features, kinematics
from jetjax._compile import target_platform
from jetjax.data.particles import Events, Particles
from jetjax.io import store
from jetjax.simulation.mitigation import mitigate_pileup, parse_mitigation
from tests import contract, pileup_peers
from tests.toys import corrupt_padding, make_toy_jets, shuffle_constituents

PRIMARY_Z = 30.0
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
needs_delphes = pytest.mark.skipif(
    not (os.environ.get("DELPHES_DIR") or shutil.which("DelphesHepMC2")), reason="needs Delphes"
)


def make_events(sizes, eta_max=4.0, mass=0.0, seed=0):
    """Return padded float64 events: two hard jets on uniform pile-up, with the truth flag."""
    rng = np.random.default_rng(seed)
    shape = len(sizes), max(sizes)
    index = np.arange(shape[1])
    is_pileup = np.broadcast_to(index >= 40, shape)
    pt = np.where(is_pileup, 0.3 + rng.exponential(0.7, shape), rng.lognormal(1.5, 1, shape))
    eta = np.where(is_pileup, rng.uniform(-eta_max, eta_max, shape), rng.normal(0.3, 0.4, shape))
    jet_phi = np.pi * (index % 2) + rng.normal(0, 0.4, shape)
    phi = np.where(is_pileup, rng.uniform(-np.pi, np.pi, shape), jet_phi)
    vertex = np.zeros((*shape, 3))
    offsets = rng.choice([-1, 1], shape) * rng.uniform(2, 100, shape)
    vertex[..., 2] = PRIMARY_Z + is_pileup * offsets
    p4 = kinematics.p4_from_ptetaphim(pt, eta, phi, np.float64(mass))
    return Jets.from_p4(
        p4,
        mask=index < np.array(sizes)[:, None],
        charge=rng.integers(-1, 2, shape) * (abs(eta) < 2.5).astype(float),
        vertex=vertex,
        extras={"is_pileup": is_pileup},
    )


def flatten_events(events):
    event = np.nonzero(events.mask)[0]
    flat = events.map_constituents(lambda x: x[events.mask])
    return Particles(event, flat.p4, np.full(len(event), 22), flat.charge, flat.vertex, flat.extras)


def compute_reference_weights(event, radius, neutral_pt_min, tracker_eta=2.5):
    """PUPPI by its definition, one particle at a time."""
    px, py, pz, _ = event.p4[event.mask].T
    pt, phi = np.hypot(px, py), np.arctan2(py, px)
    eta = np.arcsinh(pz / pt)
    is_track, is_pileup = event.charge[event.mask] != 0, event.extras["is_pileup"][event.mask]
    is_primary, is_central = is_track & ~is_pileup, abs(eta) <= tracker_eta
    alpha = np.zeros(len(pt))
    for i in range(len(pt)):
        distance = np.hypot(eta - eta[i], np.angle(np.exp(1j * (phi - phi[i]))))
        is_near = (distance >= 0.01) & (distance <= radius) & (is_primary | ~is_central[i])
        alpha[i] = math.log(((pt[is_near] / distance[is_near]) ** 2).sum() or 1)
    weights = is_primary.astype(float)
    for region, is_reference, primary_alpha in (
        (is_central, is_track & is_pileup & (pt >= 0.1), alpha[is_primary & is_central]),
        (~is_central, pt >= 0.5, np.zeros(0)),
    ):
        values = np.sort(alpha[region & is_reference])
        start = max(np.flatnonzero(values == 0), default=0)
        median = values[start:][len(values[start:]) // 2]
        rms = np.sqrt(np.mean([(x - median) ** 2 for x in values if x and x <= median]))
        lower_count = (primary_alpha <= median).sum()
        shift = np.sqrt(stats.chi2.ppf(lower_count / (lower_count + len(values) / 2), 1) * rms)
        pull = np.where(alpha == 0, 0, alpha - median + shift)
        probability = stats.chi2.cdf(pull * abs(pull) / (rms - shift) ** 2, 1)
        passes = (probability > 0.05) & (probability * pt > neutral_pt_min)
        weights += region * ~is_track * passes * probability
    return np.pad(weights, (0, event.slots - len(pt)))


@pytest.mark.slow
@needs_compiler
def test_soft_killer_equals_fjcontrib(x64, tmp_path):
    find_survivors = pileup_peers.build_soft_killer(tmp_path)
    events = make_events([16_384, 3000, 700, 250, 1], mass=0.3)
    for grid in ((0.4, 2.4), (0.55, 4.1), (2.0, 1.0)):
        expected = np.zeros_like(events.mask)
        for event, row in zip(events, expected, strict=True):
            row[event.mask] = find_survivors(event.p4[event.mask], *grid)
        assert 0 < expected[0].mean() < 0.5
        assert_array_equal(features.soft_killer(events, *grid).mask, expected)
        steps = parse_mitigation("soft_killer:grid_size={},max_rapidity={}".format(*grid))
        assert_array_equal(mitigate_pileup(flatten_events(events), steps).p4, events.p4[expected])


def test_soft_killer_removes_the_median_particle_in_float32():
    events = make_events([900] * 20)
    expected = mitigate_pileup(flatten_events(events), parse_mitigation("soft_killer"))
    assert_array_equal(features.soft_killer(events).multiplicity, np.bincount(expected.event))


def test_chs_removes_pileup_tracks_and_keeps_displaced_decays():
    events = make_events([600, 300])
    # A decay in flight, 40 mm along a direction that differs from the track's.
    events.charge[:, 0] = 1
    events.p4[:, 0] = kinematics.p4_from_ptetaphim(*np.float32([2, 0.5, 0, 0]))
    events.vertex[:, 0] += (40, 3, 25)
    expected = events.mask & ~(events.extras["is_pileup"] & (events.charge != 0))
    assert_array_equal(features.charged_hadron_subtraction(events).mask, expected)
    assert_array_equal(features.pileup_tracks(events), events.mask & ~expected)
    assert len(mitigate_pileup(flatten_events(events), parse_mitigation("chs"))) == expected.sum()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_puppi_weights_equal_plain_reference(x64, platform):
    events = make_events([2500, 900], mass=0.14)
    expected = np.stack([compute_reference_weights(event, 0.3, 0.4) for event in events])
    assert ((expected > 0) & (expected < 1)).sum() > 100
    with target_platform(platform):
        actual = jax.jit(lambda x: features.puppi_weights(x, 0.3, 0.4))(events)
    assert_allclose(actual, expected, atol=1e-9)
    steps = parse_mitigation("puppi:radius=0.3,neutral_pt_min=0.4")
    weighted = mitigate_pileup(flatten_events(events), steps)
    assert_allclose(weighted.p4, (events.p4 * expected[..., None])[expected > 0], atol=1e-8)


@pytest.mark.slow
@needs_compiler
@needs_delphes
def test_puppi_weights_equal_those_of_delphes_library(x64, tmp_path):
    event = make_events([2500], eta_max=3.5)[0]
    expected = pileup_peers.call_delphes_puppi(event, tmp_path, radius=0.4, neutral_pt_min=0.5)
    is_central = abs(kinematics.eta(event.p4)) < 2.5
    assert ((expected > 0.05) & (expected < 0.95) & is_central).sum() > 10
    assert_allclose(features.puppi_weights(event, 0.4, 0.5), expected, atol=1e-4)


@pytest.mark.slow
@needs_delphes
def test_puppi_weights_equal_delphes_for_tracks_and_forward_particles(x64, tmp_path):
    particles = flatten_events(make_events([2500, 2500], eta_max=3.5))
    events = Events(np.arange(2), np.ones(2), particles)
    for event in pileup_peers.run_delphes_puppi(events, tmp_path, radius=0.4, neutral_pt_min=0.5):
        flags = event.extras["is_pileup"]
        actual = np.asarray(features.puppi_weights(event, 0.4, 0.5, is_pileup_track=flags))
        is_compared = (event.charge != 0) | (abs(kinematics.eta(event.p4)) > 2.5)
        expected = event.extras["weight"][is_compared]
        assert ((expected > 0.05) & (expected < 0.95)).sum() > 30
        assert_allclose(actual[is_compared], expected, atol=1e-3)


def test_puppi_keeps_the_neutral_particles_of_an_event_without_pileup():
    event = make_events([40])
    assert_array_equal(features.puppi_weights(event), 1)


def compute_smooth_masses(parameters, events):
    scale, max_dz, radius, neutral_pt_min, weight_min, smoothing = parameters
    options = {"radius": radius, "neutral_pt_min": neutral_pt_min, "weight_min": weight_min}
    return jnp.stack(
        [
            features.soft_killer(events, 0.8, scale=scale, smoothing=smoothing).mass,
            features.charged_hadron_subtraction(events, max_dz, smoothing).mass,
            features.puppi(events, smoothing=smoothing, **options).mass,
        ]
    ).sum(axis=1)


@pytest.mark.slow
@pytest.mark.release
def test_parameter_gradients_match_finite_differences(x64):
    events = make_events([500, 400], eta_max=3.0)
    parameters = np.array([1.1, 3.0, 0.4, 0.6, 0.1, 0.2])

    @jax.jit
    def compute_jacobian(parameters):
        return jax.jacrev(lambda x: (compute_smooth_masses(x, events),) * 2, has_aux=True)(
            parameters
        )

    jacobian, _ = compute_jacobian(parameters)
    steps = 1e-6 * np.eye(len(parameters))
    differences = [
        compute_jacobian(parameters + x)[1] - compute_jacobian(parameters - x)[1] for x in steps
    ]
    assert_allclose(jacobian, np.transpose(differences) / 2e-6, rtol=1e-5, atol=1e-5)
    assert (abs(jacobian).max(axis=0) > 0.1).all()
    sharp = (
        features.soft_killer(events, 0.8, scale=1.1),
        features.charged_hadron_subtraction(events, 3.0),
    )
    zero_width_masses = compute_jacobian(parameters * [1, 1, 1, 1, 1, 0])[1]
    assert_allclose(zero_width_masses[:2], [x.mass.sum() for x in sharp])


@pytest.mark.slow
def test_puppi_satisfies_contract_on_events(x64):
    """The contract's own jets have too few pile-up tracks to reach PUPPI's weights."""
    events = make_events([700, 450], eta_max=3.0, mass=0.2)

    def compute_total_mass(shifts, events):
        p4 = jnp.where(events.mask[..., None], events.shifted(*shifts).p4, events.p4)
        return features.puppi(replace(events, p4=p4)).mass.sum()

    compute = jax.jit(jax.value_and_grad(compute_total_mass))
    zeros = np.zeros((3, *events.mask.shape))
    value, gradient = compute(zeros, events)
    assert_array_equal(gradient[:, ~events.mask], 0)
    assert_array_equal(compute(zeros, corrupt_padding(events))[1], gradient)
    for variant in (shuffle_constituents(events)[0], contract.rotate_jets(events, 2.0)):
        assert_allclose(compute(zeros, variant)[0], value, rtol=1e-10)
    step = 1e-7 * np.random.default_rng(0).normal(size=zeros.shape)
    difference = (compute(step, events)[0] - compute(-step, events)[0]) / 2
    assert_allclose((gradient * step).sum(), difference, rtol=1e-4)
    assert_allclose(jax.vmap(features.puppi)(events).mass.sum(), value, rtol=1e-10)


FEATURES = {
    "soft killer": lambda jets: features.soft_killer(jets, 5.0, 5.0, 0.3).mass,
    "chs": lambda jets: features.charged_hadron_subtraction(jets, 0.1, smoothing=0.3).mass,
    "puppi": lambda jets: features.puppi(jets, neutral_pt_min=8.0).mass,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_feature_satisfies_contract(x64, name):
    assert abs(contract.assert_contract(FEATURES[name])).max() > 0


@pytest.mark.parametrize("name", FEATURES)
def test_feature_accepts_any_batch_shape_without_dtype_promotion(name):
    jets = make_toy_jets(6)
    grid = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), jets)
    with jax.numpy_dtype_promotion("strict"):
        for batch in (jets[0], grid, jets[:0]):
            actual = jax.eval_shape(FEATURES[name], batch)
            assert (actual.shape, actual.dtype) == (batch.batch_shape, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: features.soft_killer(make_events([16_385])), "16385 particles.*16384"),
        (lambda x: features.puppi(make_events([16_385])), "16385 particles.*16384"),
        (lambda x: features.soft_killer(x, grid_size=0), "`grid_size=0`"),
        (lambda x: features.soft_killer(x, grid_size=1e-3), "cells"),
        (lambda x: features.puppi(x, radius=-1), "`radius` must be at least 0"),
        (lambda x: features.puppi(x, is_pileup_track=[True]), "shape of the mask"),
        (lambda x: features.pileup_tracks(replace(x, vertex=None)), "vertex"),
        (lambda x: parse_mitigation("pupi"), "choose from none, chs, soft_killer, puppi"),
        (lambda x: parse_mitigation("chs:radius=1"), "choose from max_dz"),
        (lambda x: parse_mitigation("puppi:radius=wide"), "puppi:radius=wide"),
        (lambda x: parse_mitigation("soft_killer:grid_size=-1"), "must be positive"),
        (lambda x: parse_mitigation(["chs", "puppi"]), "must be the first"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call(make_events([50]))


def test_convert_mitigates_before_jet_finding(shared, tmp_path):
    source = shared / "root/delphes_pileup.root"
    options = {"pt_min": 0, "workers": 1}
    out = jetjax.convert(
        source, tmp_path / "a", mitigation=["chs", "soft_killer:grid_size=1"], **options
    )
    events = jetjax.load_events(source).jets
    expected = features.soft_killer(features.charged_hadron_subtraction(events), 1.0)
    assert jetjax.load(out).sizes.sum() == expected.mask.sum()
    removed_count = store.read_manifest(out).counts["mitigated"]
    assert removed_count == events.mask.sum() - expected.mask.sum() > 0
    with pytest.raises(InputError, match="mitigation"):
        jetjax.convert(source, out, **options)


def test_convert_rejects_mitigation_of_jets(toy_file, tmp_path):
    with pytest.raises(InputError, match="takes no `mitigation`"):
        jetjax.convert(toy_file, tmp_path / "a", mitigation="chs")
