"""Inclusive jets, trimming and filtering, against FastJet."""

import fastjet
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, features
from jetjax.io.jet_files import open_source
from jetjax.io.sources import ReadOptions
from jetjax.simulation import pythia
from jetjax.simulation.recipe import load_recipe
from tests import oracles
from tests.compiling import jit_optimized
from tests.toys import make_toy_jets

FILES = [
    "hepmc/g4pythia.hepmc",
    "hepmc/rivet_testApi.hepmc",
    "hepmc/sk_example_HS.hepmc.zst",
    "hepmc/mg5_pythia8_ttbar_last_event.hepmc",
    "hepmc/sherpa_13TeV_146weights.hepmc",
    "root/delphes_ttbar.root",
]


def pad_events(event_momenta):
    p4 = np.zeros((len(event_momenta), max(map(len, event_momenta)), 4))
    for row, particles in enumerate(event_momenta):
        p4[row, : len(particles)] = particles
    return Jets.unchecked(p4)


def read_real_events(shared):
    event_momenta = []
    for name in FILES:
        with open_source(shared / name, ReadOptions()) as source:
            for particles in (read().particles for read in source.batches):
                event_momenta += [
                    particles.p4[particles.event == x] for x in np.unique(particles.event)
                ]
    return pad_events(event_momenta)


def generate_events():
    particles = next(pythia.generate_events(load_recipe("top").pythia, 1, 12)).particles
    return pad_events([particles.p4[particles.event == x] for x in np.unique(particles.event)])


def make_toy_events():
    jets = oracles.get_unpadded_momenta(make_toy_jets(60, dtype=float))
    return pad_events([np.concatenate(jets[10 * n : 10 * n + 2 * n or 1]) for n in range(6)])


def get_constituent_indices(jet):
    return sorted(x.user_index() for x in jet.constituents())


def assert_jets_match_fastjet(events, algorithm, radius, pt_min, max_jets, transform=jit_optimized):
    find_jets = transform(lambda x: features.inclusive_jets(x, radius, algorithm, pt_min, max_jets))
    actual, jet_count = jax.tree.map(np.asarray, find_jets(events)), 0
    sort_jets = fastjet.sorted_by_E if oracles.is_ee_algorithm(algorithm) else fastjet.sorted_by_pt
    for row, p4 in enumerate(oracles.get_unpadded_momenta(events)):
        sequence = oracles.cluster_one_jet(p4, algorithm, radius)
        expected = [get_constituent_indices(x) for x in sort_jets(sequence.inclusive_jets(pt_min))]
        actual_indices = [np.flatnonzero(x[events.mask[row]]).tolist() for x in actual.mask[row]]
        assert actual_indices == expected + [[]] * (max_jets - len(expected))
        assert actual.per_jet["jets_found"][row, 0] == len(expected)
        jet_count += len(expected)
    return jet_count


def test_inclusive_jets_of_real_events_match_fastjet(shared, x64):
    assert assert_jets_match_fastjet(read_real_events(shared), "antikt", 0.4, 5.0, 40) > 400


@pytest.mark.parametrize("algorithm", ["antikt", "kt", "ca"])
def test_inclusive_jets_of_generated_events_match_fastjet(x64, algorithm):
    assert assert_jets_match_fastjet(generate_events(), algorithm, 0.4, 5.0, 60) > 60


@pytest.mark.parametrize("algorithm", ["antikt", 0.5, -2])
def test_generalised_kt_matches_fastjet(x64, algorithm):
    assert assert_jets_match_fastjet(make_toy_events(), algorithm, 0.15, 0.0, 100) > 50


def test_exceeding_max_jets_raises_or_gives_nan_under_jit():
    events = Jets.from_ptetaphim([[50.0, 90.0, 30.0], [50.0, 90.0, 5.0]], [0.0, 1.0, 2.0], 0.0)
    with pytest.raises(InputError, match="has 3 jets above `pt_min`, but `max_jets` is 2"):
        features.inclusive_jets(events, max_jets=2)
    actual = jax.jit(lambda x: features.inclusive_jets(x, max_jets=2))(events)
    assert_allclose(actual.pt, [[np.nan] * 2, [90, 50]])
    actual = features.inclusive_jets(events, max_jets=2, drop_softer=True)
    assert_allclose(actual.pt, [[90, 50]] * 2)
    assert_array_equal(actual.per_jet["jets_found"][:, 0], [3, 2])


def test_score_gradient_propagates_through_jet_finding(x64, simple_run):
    events = make_toy_events()[2:4]
    step = np.random.default_rng(0).normal(size=events.mask.shape)

    @jax.jit
    def compute_score(size):
        shifted_events = events.shifted(size * step, size * step)
        return simple_run.tagger.logit(
            features.inclusive_jets(shifted_events, 0.8, max_jets=12)[:, 0]
        ).sum()

    derivative = jax.grad(compute_score)(0.0)
    assert_allclose(derivative, (compute_score(1e-7) - compute_score(-1e-7)) / 2e-7, rtol=1e-4)
    assert abs(derivative) > 0.01


@pytest.mark.parametrize(
    ("groom", "algorithm", "radius", "selector"),
    [
        (features.trim, "kt", 0.1, lambda: fastjet.SelectorPtFractionMin(0.05)),
        (features.filter, "ca", 0.1, lambda: fastjet.SelectorNHardest(3)),
    ],
)
def test_groomers_match_fastjet(x64, groom, algorithm, radius, selector):
    jets = make_toy_jets(200, slots=60, dtype=float)
    groomed_mask = np.asarray(jit_optimized(groom)(jets, radius).mask)
    fastjet_filter = fastjet.Filter(
        fastjet.JetDefinition(oracles.ALGORITHMS[algorithm], radius), selector()
    )
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        sequence = oracles.cluster_one_jet(p4, "antikt")
        assert np.flatnonzero(groomed_mask[row]).tolist() == get_constituent_indices(
            fastjet_filter(sequence.inclusive_jets()[0])
        )
    assert 0.3 < groomed_mask.sum() / jets.mask.sum() < 0.98


def test_onepass_wta_axes_match_fjcontrib(x64):
    jets = make_toy_jets(100, dtype=float)
    actual = features.nsubjettiness(jets, 3, axes="onepass_wta") * jets.pt
    assert_allclose(
        actual, oracles.compute_njettiness(jets, [3], 1.0, "OnePass_WTA_KT_Axes")[:, 0], rtol=1e-6
    )


def test_feature_sets_write_the_values_of_the_features(toys, tmp_path):
    sets = ["trim", "filter:n=1", "subjets:max_jets=2", "efps:degree=2", "eec:bins=4", "e3c:bins=2"]
    table, jets = (
        pq.read_table(jetjax.write_features(toys[:8], sets, tmp_path / "a.pq")),
        toys[:8].jets,
    )
    assert_allclose(table["trimmed_mass"], features.trim(jets).mass, rtol=1e-4)
    assert (table["filtered_nparticles"].to_numpy() <= jets.multiplicity).all()
    assert (table["subjet1_pt"].to_numpy() > table["subjet2_pt"].to_numpy()).all()
    assert_allclose(table["efp_2_1_0"], 2 * features.energy_correlation(jets, 2), rtol=1e-4)
    assert np.shape(table["eec"].to_pylist()) == (8, 4)
