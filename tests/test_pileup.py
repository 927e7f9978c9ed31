"""The overlay of pile-up in `generate`, and the isolation of its pools between splits."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, kinematics
from jetjax.data.deduplication import JetIndex
from jetjax.data.particles import Events, Particles, concatenate_particles
from jetjax.io import store
from jetjax.simulation import delphes, particle_flow, pileup, pythia
from jetjax.simulation.jet_finding import find_jets
from jetjax.simulation.recipe import load_recipe
from jetjax.simulation.visibility import is_visible
from tests.commands import call_cli
from tests.toys import SIMPLE_TAGGER, make_toy_sample

RECIPE = load_recipe("top")
SETTINGS = pileup.build_minimum_bias_settings(RECIPE.pythia)


@pytest.fixture(scope="module")
def hard_events():
    events = next(pythia.generate_events(RECIPE.pythia, 1, 64))
    return replace(events, particles=events.particles[is_visible(events.particles.pdg_id)])


@pytest.fixture(scope="module")
def overlaid(hard_events):
    return pileup.PileupOverlay(SETTINGS, 20, seed=1).add_pileup(hard_events)


def get_pileup(events):
    return events.particles[events.particles.extras["is_pileup"]]


def test_overlay_adds_poisson_counts_of_spread_vertices(hard_events, overlaid):
    hard = overlaid.particles[~overlaid.particles.extras["is_pileup"]]
    assert_array_equal(hard.p4, hard_events.particles.p4)
    counts = overlaid.per_event["pileup_count"]
    assert abs(counts.mean() - 20) < 4 * np.sqrt(20 / len(counts))
    assert 10 < counts.var() < 35
    particles = get_pileup(overlaid)
    prompt = particles[~particles.vertex[:, :2].any(axis=1)]
    vertices = [np.unique(prompt.vertex[prompt.event == x, 2]) for x in range(len(counts))]
    # A diffractive collision may have no prompt particle within the acceptance.
    assert 0.9 * counts.sum() < sum(map(len, vertices)) <= counts.sum()
    assert_allclose(np.mean([z.std(ddof=1) for z in vertices]), 53, rtol=0.1)
    # At 13 TeV, CMS measures 5.5 charged hadrons per unit of eta (arXiv:1507.05915).
    is_central = (particles.charge != 0) & (abs(kinematics.eta(particles.p4)) < 0.5)
    assert 4 < is_central.sum() / counts.sum() < 9


def test_collisions_repeat_only_between_events_of_one_pool(overlaid):
    particles = get_pileup(overlaid)
    pool_ids = overlaid.per_event["pileup_pool"]
    pz = particles.p4[:, 2]  # which a rotation does not change
    first, second = (pz[pool_ids[particles.event] == x] for x in np.unique(pool_ids))
    assert not np.isin(first, second).any()
    assert len(np.unique(first)) < len(first) / 5
    assert len(np.unique(pz[particles.event == 0])) == (particles.event == 0).sum()
    assert len(np.unique(particles.p4[:, 0])) == len(particles)


def test_overlay_is_independent_of_the_batch_size():
    def overlay_batches(*bounds):
        overlay = pileup.PileupOverlay(SETTINGS, 2, seed=1)
        empty = Particles(*np.zeros((4, 0), int), vertex=np.zeros((0, 3)))
        empty = replace(empty, p4=np.zeros((0, 4)))
        batches = (Events(2**32 + np.arange(*x), np.ones(x[1] - x[0]), empty) for x in bounds)
        return concatenate_particles([overlay.add_pileup(x).particles for x in batches]).p4

    assert_array_equal(overlay_batches((0, 40)), overlay_batches((0, 10), (10, 35), (35, 40)))


@pytest.mark.parametrize("cuts", [{}, {"radius": 0.4, "pt_min": 100}])
def test_omitting_distant_pileup_changes_no_jet(overlaid, cuts):
    selection = RECIPE.jets.changed(match=[], **cuts)
    actual, _ = find_jets(overlaid, selection)
    expected, _ = find_jets(replace(overlaid, has_overlay=False), selection)
    assert len(expected) > 64
    assert_array_equal(actual.fingerprints, expected.fingerprints)


@pytest.mark.parametrize("with_impact_parameters", [False, True])
def test_detector_flags_candidates_by_their_source(overlaid, with_impact_parameters):
    candidates = particle_flow.simulate_detector(overlaid, 0, with_impact_parameters)
    flags, is_track = candidates.extras["is_pileup"], candidates.charge != 0
    assert flags.dtype == bool
    is_displaced = abs(candidates.vertex[:, 2]) > 3
    assert (flags == is_displaced)[is_track].mean() > 0.9
    assert flags[~is_track].mean() > 0.7
    assert flags[~is_track & (kinematics.pt(candidates.p4) > 20)].mean() < 0.02


@pytest.mark.slow
@pytest.mark.skipif(
    not (os.environ.get("DELPHES_DIR") or shutil.which("DelphesHepMC2")), reason="needs Delphes"
)
def test_cms_detector_matches_delphes_under_pileup(overlaid):
    def count_candidates(simulate):
        candidates = simulate(overlaid, 0)
        return np.bincount(2 * candidates.extras["is_pileup"] + (candidates.charge != 0))

    actual = count_candidates(particle_flow.simulate_detector)
    assert_allclose(actual, count_candidates(delphes.simulate_detector), rtol=0.1)


@pytest.mark.slow
def test_generate_overlays_the_same_events_and_mitigates(capsys, tops, tmp_path):
    options = "--detector", "cms", "--workers", 1, "--pileup", 50
    arguments = "generate", "top", "--jets", 60, *options, "--out"
    assert call_cli(capsys, *arguments, tmp_path / "raw")[0] == 0
    status, _, stderr = call_cli(capsys, *arguments, tmp_path / "puppi", "--mitigation", "puppi")
    assert (status, "particles removed as pile-up" in stderr) == (0, True)
    raw, mitigated = (jetjax.load(tmp_path / x).columns() for x in ("raw", "puppi"))
    assert np.isin(raw["true_pt"], tops.per_jet["true_pt"]).mean() > 0.85
    assert 45 < raw["pileup_count"].mean() < 55
    assert np.median(raw["jet_mass"] - raw["true_mass"]) > 25
    assert abs(np.median(mitigated["jet_mass"] - mitigated["true_mass"])) < 10
    assert jetjax.load(tmp_path / "raw").jets.extras["is_pileup"].sum() > 30 * 60
    status, _, stderr = call_cli(capsys, *arguments, tmp_path / "puppi")
    assert (status, "holds jets with" in stderr) == (1, True)


def test_origin_without_pileup_has_the_released_keys(generated):
    origin = store.read_manifest(generated[0]).origin
    assert set(origin) == {"label", "recipe", "detector", "seed", "jets"}


def test_lhe_events_get_pileup(shared, tmp_path):
    source = shared / "lhe/powheg-box-v2-trijet.lhe"
    sample = jetjax.load(
        jetjax.generate(None, None, tmp_path / "a", lhe=source, pileup=2, workers=1)
    )
    assert len(np.unique(sample.per_jet["pileup_pool"])) >= 3
    assert sample.jets.extras["is_pileup"].any()


def test_minimum_bias_inherits_only_beams_tune_and_decay_limits():
    inherited = "Beams:eCM 13600", "Tune:pp = 14"
    settings = pileup.build_minimum_bias_settings([*inherited, "Top:all = on", "24:onMode = off"])
    assert settings == (*inherited, *SETTINGS[1:])
    with pytest.raises(InputError, match=r"requires proton beams.*\(11, 2212\)"):
        pileup.build_minimum_bias_settings(["Beams:idA = 11"])


@pytest.mark.parametrize("count", [-1, 301, float("nan")])
def test_pileup_outside_the_limits_raises(count, tmp_path):
    with pytest.raises(InputError, match="`pileup` must be from 0 to 300"):
        jetjax.generate("top", 5, tmp_path / "out", pileup=count)


def make_pooled_sample(count, seed=0):
    event_ids = 2**32 + np.arange(count)
    per_jet = {"pileup_pool": event_ids - event_ids % 32}
    return make_toy_sample(count, seed).replace(event_ids=event_ids, per_jet=per_jet)


@pytest.mark.parametrize("seed", [0, 1])
def test_no_pool_is_in_two_splits(seed):
    pooled = make_pooled_sample(1500)
    # The same hard events without pile-up, which have no pool of their own.
    clean = make_toy_sample(1500, seed=1).replace(event_ids=pooled.event_ids)
    splits = jetjax.split_sample(jetjax.Sample.concatenate([pooled, clean]), seed=seed)
    pools = [np.unique(split.event_ids // 32) for split in splits]
    assert all(map(len, pools))
    assert sum(map(len, pools)) == len(np.unique(np.concatenate(pools)))
    subset_test = jetjax.split_sample(pooled[5::7], seed=seed).test
    assert np.isin(subset_test.event_ids, splits.test.event_ids).all()


@pytest.mark.parametrize("seed", range(4))
def test_every_split_of_a_few_pools_has_every_class(seed):
    sample = make_pooled_sample(256)
    sample = sample.replace(labels=np.arange(256) < 128)
    splits = jetjax.split_sample(sample, 0.02, 0.02, seed)
    assert [set(split.labels) for split in splits] == [{0, 1}] * 3
    assert sum(len(set(split.per_jet["pileup_pool"])) for split in splits) == 8


def test_index_contains_other_events_of_its_pools():
    sample = make_pooled_sample(128)
    index = JetIndex.from_sample(make_toy_sample(10, seed=1))
    index = index.merge_with(JetIndex.from_sample(sample[:40]))
    index = JetIndex.from_columns(index.to_columns())
    assert_array_equal(index.contains_events(sample), np.arange(128) < 64)


@pytest.mark.slow
def test_train_tests_on_other_pools_than_it_trains_on(tmp_path):
    sample = make_pooled_sample(1500)
    run = jetjax.train(SIMPLE_TAGGER, sample, tmp_path / "a", epochs=1)
    assert not np.isin(run.test_scores["pileup_pool"], run.seen.pool_id).any()
    run = jetjax.train(SIMPLE_TAGGER, sample[:1000], tmp_path / "b", test=sample[1000:], epochs=1)
    assert not np.isin(run.test_scores["pileup_pool"], run.seen.pool_id).any()
