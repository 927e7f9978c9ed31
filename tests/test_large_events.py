"""Clustering with a spatial index, which the CPU uses for whole events, and the limits on size."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, features, kinematics
from jetjax._compile import target_platform
from tests.test_inclusive import assert_jets_match_fastjet, make_toy_events
from tests.toys import make_toy_jets


def make_events(sizes, length, dtype=float):
    """Return soft particles at every azimuth, with toy jets among them and holes in the mask."""
    generator, shape = np.random.default_rng(0), (len(sizes), length)
    pt, eta = generator.exponential(0.6, shape) + 0.01, generator.uniform(-5, 5, shape)
    phi = generator.uniform(-np.pi, np.pi, shape)
    p4 = kinematics.p4_from_ptetaphim(pt, eta, phi, 0 * pt + 0.14)
    jets = make_toy_jets(8, dtype=float)
    p4[:, : jets.mask.sum()] = jets.p4[jets.mask]
    mask = generator.random(shape).argsort(axis=1) < np.array(sizes)[:, None]
    return Jets.unchecked(p4.astype(dtype), mask=mask)


@pytest.mark.slow
def test_jets_in_16384_particles_match_fastjet(x64):
    events = make_events([16_384, 5000], 16_384)
    assert assert_jets_match_fastjet(events, "antikt", 0.4, 30.0, 300) > 100


@pytest.mark.slow
@pytest.mark.parametrize("algorithms", [(1, 0, -1, 0.5), ("durham", "ee_ca", "ee_antikt")], ids=str)
def test_tiled_clustering_equals_reference(x64, algorithms):
    events = make_events([0, 1, 2, 33, 300], 513)
    for algorithm in algorithms:
        for scheme, radius in (("e", None), ("e", 0.4), ("wta", 2.0)):
            actual = features.cluster(events, algorithm, scheme, radius)
            with target_platform("reference"):
                expected = features.cluster(events, algorithm, scheme, radius)
            assert_array_equal(actual.parent, expected.parent)
            assert_array_equal(np.sort(actual.rank), np.sort(expected.rank))
            assert_allclose(np.sort(actual.distance), np.sort(expected.distance), rtol=1e-8)
            if radius is None:  # with a radius, the beam distances of Cambridge/Aachen all tie
                assert_array_equal(actual.rank, expected.rank)


@pytest.mark.slow
def test_tiled_clustering_completes_the_tree_on_ties_and_non_finite_momenta():
    events = make_events([600] * 5, 600, np.float32)
    events.p4[0, ::3], events.p4[1, ::3], events.p4[2] = np.nan, np.inf, events.p4[2, 0]
    events.p4[3, ::2] = 0, 0, 5, 5
    events.p4[4] *= 1e-18
    for tree in (features.cluster(events, power) for power in (1, -4)):
        assert (np.sort(tree.rank) == np.arange(600)).all()
        parent_rank = np.take_along_axis(np.asarray(tree.rank), np.asarray(tree.parent), axis=1)
        assert ((parent_rank < tree.rank).sum(axis=1) == 599).all()


@pytest.mark.release
def test_reference_initializes_long_events_in_chunks(monkeypatch):
    jets = make_toy_jets(3)
    with target_platform("reference"):
        expected = features.cluster(jets)
        monkeypatch.setattr("jetjax._kernels.clustering.reference._MAX_ANGLES_PER_JET", 7 * 25)
        actual = features.cluster(jets.map_constituents(lambda x: np.insert(x, 24, 0, axis=1)))
    assert_array_equal(actual.parent[:, :24], expected.parent)


@pytest.mark.release
@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_working_memory_is_linear_in_the_particle_count(platform):
    find_jets = partial(features.inclusive_jets, max_jets=200, max_constituents=128)
    with target_platform(platform):
        compiled = jax.jit(find_jets).lower(make_events([1], 16_384, np.float32)).compile()
    memory = compiled.memory_analysis()
    # One full-length array per jet would take 52 MB, and one matrix of angles 1 GB.
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 25e6


def test_max_constituents_compacts_each_jet_with_its_fields(x64):
    events = make_toy_events()
    index = np.broadcast_to(np.arange(events.slots), events.mask.shape)
    events = Jets.unchecked(events.p4, extras={"index": index}, vertex=events.p4[..., :3])
    find_jets = partial(features.inclusive_jets, radius=0.8, max_jets=12)
    expected = jax.device_get(find_jets(events))
    length = int(expected.multiplicity.max())
    actual = jax.device_get(find_jets(events, max_constituents=length))
    assert_array_equal(actual.mask, np.arange(length) < expected.multiplicity[..., None])
    for get_field in (lambda x: x.p4, lambda x: x.vertex, lambda x: x.extras["index"]):
        assert_array_equal(get_field(actual)[actual.mask], get_field(expected)[expected.mask])
    with pytest.raises(InputError, match=f"has {length} constituents, but `max_constituents` is"):
        find_jets(events, max_constituents=length - 1)
    is_nan = np.isnan(jax.jit(partial(find_jets, max_constituents=length - 1))(events).pt[:, 0])
    assert_array_equal(is_nan, expected.multiplicity.max(axis=1) == length)


@pytest.mark.slow
def test_compute_takes_events_at_the_limit():
    events = make_events([16_384], 16_384, np.float32)
    rank = jetjax.compute(lambda x: features.cluster(x, "antikt", radius=0.4).rank, events)
    assert_array_equal(np.sort(rank[0]), np.arange(16_384))


@pytest.mark.parametrize(
    ("feature", "limit"),
    [
        (features.inclusive_jets, 16_384),
        (features.lund_tree, 16_384),
        (features.merging_scales, 16_384),
        (features.spectral_emd_matrix, 4096),
        (features.d2, 4096),
        (features.n3, 4096),
        (features.pairs, 4096),
    ],
)
def test_padded_length_above_the_limit_raises(feature, limit):
    with pytest.raises(InputError, match=f"padded to {limit + 1} constituents.* is {limit};"):
        feature(Jets.unchecked(np.zeros((limit + 1, 4), np.float32)))
