"""Durham and generalised e+e- kT, and the merging scales, against FastJet."""

import fastjet
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, features
from jetjax._kernels.blocks import CPU_BLOCK_SIZE
from tests import oracles
from tests.commands import call_cli
from tests.file_writers import format_hepmc3_event
from tests.test_inclusive import assert_jets_match_fastjet, get_constituent_indices
from tests.toys import make_toy_jets


def make_ee_events(mass=0.14):
    """Return events whose total momentum is at rest, with one photon along each beam."""
    generator = np.random.default_rng(0)
    momenta = generator.normal(size=(40, 30, 3)) * generator.lognormal(0, 1, (40, 30, 1))
    momenta[:, :2, :2], momenta[:, :2, 2] = 0, abs(momenta[:, :2, 2]) * [1, -1]
    momenta *= (np.arange(30) < generator.integers(8, 31, (40, 1)))[..., None]
    momenta[:, 2] -= momenta.sum(axis=1)
    energy = np.sqrt((momenta**2).sum(axis=-1) + mass**2 * (np.arange(30) > 1))
    return Jets.from_p4(np.dstack([momenta, energy]), keep_beam_particles=True)


def get_momenta(jets):
    return [(x.px(), x.py(), x.pz(), x.e()) for x in jets]


@pytest.mark.parametrize("algorithm", ["durham", ("ee", 0.5), "ee_antikt"], ids=str)
def test_exclusive_jets_match_fastjet(x64, algorithm):
    events = make_ee_events()
    subjets = jax.device_get(features.exclusive_subjets(events, 4, algorithm))
    for row, p4 in enumerate(oracles.get_unpadded_momenta(events)):
        sequence = oracles.cluster_one_jet(p4, algorithm, 4.0)
        expected = fastjet.sorted_by_E(sequence.exclusive_jets(4))
        assert_allclose(subjets.p4[row], get_momenta(expected), atol=1e-12)
        members = [np.flatnonzero(subjets.membership[row] == x).tolist() for x in range(4)]
        assert members == list(map(get_constituent_indices, expected))


def test_winner_takes_all_matches_fastjet_for_massless_particles(x64):
    events = make_ee_events(mass=0)
    subjets = np.asarray(features.exclusive_subjets(events, 3, "durham", "wta").p4)
    scales = np.asarray(features.merging_scales(events, 3, "durham", "wta"))
    for row, p4 in enumerate(oracles.get_unpadded_momenta(events)):
        sequence = oracles.cluster_one_jet(p4, "durham", scheme=fastjet.WTA_modp_scheme)
        expected = fastjet.sorted_by_E(sequence.exclusive_jets(3))
        assert_allclose(subjets[row], get_momenta(expected), atol=1e-10)
        assert_allclose(scales[row], [sequence.exclusive_dmerge(k) for k in (1, 2, 3)], rtol=1e-9)


@pytest.mark.parametrize(
    ("algorithm", "radius"),
    [("ee_antikt", 0.7), ("ee_ca", 1.0), ("ee_kt", 2.0), (("ee", -0.5), 4.0), ("antikt", 1.0)],
    ids=str,
)
def test_inclusive_jets_match_fastjet_with_particles_along_the_beam(x64, algorithm, radius):
    pt_min = 0.1 if algorithm == "antikt" else 0.0  # the order of jets of zero pT is a tie
    arguments = make_ee_events(), algorithm, radius, pt_min, 30
    assert assert_jets_match_fastjet(*arguments, transform=lambda function: function) >= 40


def test_durham_scales_match_fastjet(x64):
    events = make_ee_events()
    tree = features.cluster(events, "durham")
    scales = np.asarray(features.merging_scales(events, 32, "durham", normalize=True, tree=tree))
    for row, p4 in enumerate(oracles.get_unpadded_momenta(events)):
        sequence = oracles.cluster_one_jet(p4, "durham")
        assert_allclose(scales[row], [sequence.exclusive_ymerge(k) for k in range(1, 33)], 1e-9)
        distances = np.asarray(tree.distance[row])[np.argsort(tree.rank[row])][1 - len(p4) :]
        assert_allclose(distances, list(map(sequence.exclusive_dmerge, range(1, len(p4)))), 1e-9)


@pytest.mark.parametrize("algorithm", ["kt", -0.5])
def test_scales_of_jets_match_fastjet(x64, algorithm):
    jets = make_toy_jets(20, dtype=float)
    scales = np.asarray(features.merging_scales(jets, 5, algorithm))
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        sequence = oracles.cluster_one_jet(p4, algorithm, 999.0)
        assert_allclose(scales[row] / 999**2, list(map(sequence.exclusive_dmerge, range(1, 6))))


def test_loaded_events_keep_particles_along_the_beam(tmp_path):
    particles = [(211, 30, 5, 1, 1), (211, -30, -5, -21, 1), (22, 0, 0, 20, 1)]
    (tmp_path / "a.hepmc").write_bytes(format_hepmc3_event(particles))
    events = jetjax.load_events(tmp_path / "a.hepmc")
    jets = jetjax.compute(lambda x: features.exclusive_subjets(x, 3, "durham").p4, events)
    assert_allclose(jets[0, :, :3], [(-30, -5, -21), (30, 5, 1), (0, 0, 20)])


@pytest.mark.slow
def test_large_sample_is_clustered_in_larger_blocks_with_the_same_result():
    events, block_sizes = jetjax.Sample(make_ee_events()), set()

    def find_members(events):
        block_sizes.add(len(events))
        return features.exclusive_subjets(events, 4, "durham").membership

    rows = np.arange(12_000) % len(events)
    actual = jetjax.compute(find_members, events[rows])
    assert max(block_sizes) > CPU_BLOCK_SIZE
    assert_array_equal(actual, jetjax.compute(find_members, events)[rows])


@pytest.mark.slow
def test_scales_have_finite_gradients_for_events_at_rest():
    events = make_ee_events()

    def sum_scales(p4):
        events = Jets.from_p4(p4, keep_beam_particles=True)
        return features.merging_scales(events, 4, "durham", normalize=True).sum()

    gradient = np.asarray(jax.jit(jax.grad(sum_scales))(events.p4))
    assert np.isfinite(gradient).all()
    assert abs(gradient[:, :2, :2]).max() > 1e-3  # the photons can move away from the beam


@pytest.mark.parametrize("algorithm", ["ee", ("pp", 1), ("ee", 5), ("ee", "1"), ("ee",)], ids=str)
def test_invalid_algorithm_raises(algorithm):
    with pytest.raises(InputError, match="algorithm"):
        features.cluster(make_toy_jets(1), algorithm)


@pytest.mark.slow
def test_command_writes_one_row_per_event_of_visible_particles(tmp_path, capsys):
    visible = [(22, 30, 5, 1, 1), (22, -30, -5, -21, 1), (22, 0, 0, 20, 1), (22, 1, -4, 2, 1)]
    (tmp_path / "a.hepmc").write_bytes(format_hepmc3_event([*visible, (12, -1, 4, -2, 1)]))
    sets = ["exclusive_subjets:algorithm=durham", "merging_scales:algorithm=durham,normalize=true"]
    arguments = "features", tmp_path / "a.hepmc", "--events", "--set", sets[0], "--set", sets[1]
    assert call_cli(capsys, *arguments, "--out", tmp_path / "a.pq")[0] == 0
    (row,) = pq.read_table(tmp_path / "a.pq").to_pylist()
    momenta = np.array(visible, float)[:, 1:4]
    p4 = np.column_stack([momenta, np.linalg.norm(momenta, axis=1)])
    sequence = oracles.cluster_one_jet(p4, "durham")
    energies = [x.e() for x in fastjet.sorted_by_E(sequence.exclusive_jets(2))]
    assert_allclose([row["exclusive1_energy"], row["exclusive2_energy"]], energies, rtol=1e-5)
    expected = list(map(sequence.exclusive_ymerge, (1, 2, 3, 4)))
    assert_allclose([row[x] for x in ("y12", "y23", "y34", "y45")], expected, rtol=1e-4)
