"""Detector simulation, truth columns, decay containment, and Les Houches input."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, kinematics
from jetjax.data.particles import Events, Particles, get_charges
from jetjax.io import store
from jetjax.simulation import impact_parameters, particle_flow, pythia
from jetjax.simulation.recipe import load_recipe
from jetjax.simulation.reconstruction import reconstruct_jets
from jetjax.simulation.selection import Selection
from jetjax.simulation.visibility import is_visible
from tests import oracles

LOOSE_SELECTION = Selection(radius=0.8, pt_min=20)
FAST_SETTINGS = ("PartonLevel:MPI = off", "PartonLevel:FSR = off", "HadronLevel:all = off")
INVISIBLE_IDS = [18, 39, 51, 52, 57, 999999, 1000012, 1000022, 1000039, 4900021, 4900101, 4900111]
INVISIBLE_IDS += [4900211, 4900213, 5000039, 5000521, 5100022, 9000006, 9100022, 9900012]
VISIBLE_EXOTIC_IDS = [0, 17, 1000021, 1000024, 1000612, 1000993, 1093214, 2000015]
VISIBLE_EXOTIC_IDS += [4110010, 9000111, 10000150, 1000000010, 1000010020, 1000822080]


@pytest.fixture(scope="module")
def top_events():
    return next(pythia.generate_events(load_recipe("jetclass_tbqq").pythia, 1, 40))


def make_events(p4, pdg_id, vertex=None):
    """Return one event per row of `p4`, which has shape (event_count, particle_count, 4)."""
    event = np.repeat(np.arange(len(p4)), p4.shape[1])
    pdg_ids = np.resize(pdg_id, len(event))
    particles = Particles(event, p4.reshape(-1, 4), pdg_ids, get_charges(pdg_ids), vertex)
    return Events(np.arange(len(p4)), np.ones(len(p4)), particles)


def test_true_columns_match_hardest_generator_jet_within_radius(top_events):
    sample, _ = reconstruct_jets(top_events, LOOSE_SELECTION, "cms", 0)
    visible = top_events.particles[~np.isin(abs(top_events.particles.pdg_id), (12, 14, 16))]
    actual = np.transpose([sample.per_jet["true_pt"], sample.per_jet["true_mass"]])
    for row in range(0, len(sample), 7):
        event_p4 = visible.p4[top_events.ids[visible.event] == sample.event_ids[row]]
        sequence = oracles.cluster_one_jet(event_p4, "antikt", 0.8)
        _, y, phi = oracles.compute_pt_y_phi(sample.jets.p4[row].astype(float).sum(axis=0))
        nearby_jets = [
            (x.pt(), x.m())
            for x in sequence.inclusive_jets()
            if np.hypot(x.rap() - y, oracles.wrap_angle(x.phi() - phi)) < 0.8
        ]
        assert_allclose(actual[row], max(nearby_jets), rtol=1e-6, atol=1e-4)
    assert not reconstruct_jets(top_events, LOOSE_SELECTION, "none", 0)[0].per_jet


def test_true_columns_are_zero_without_generator_jet_within_radius():
    # With a vertex at z = 2 m, the photon's calorimeter cell is far from its momentum direction.
    p4 = kinematics.p4_from_ptetaphim(np.full((1, 1), 100.0), 0.0, np.zeros((1, 1)), 0.0)
    sample, _ = reconstruct_jets(
        make_events(p4, 22, np.array([[0, 0, 2000.0]])), LOOSE_SELECTION, "cms", 0
    )
    assert [x.tolist() for x in sample.per_jet.values()] == [[0], [0]]


def test_is_visible_classifies_standard_and_exotic_ids():
    assert not is_visible(
        np.array([12, -14, 16, *INVISIBLE_IDS, *np.negative(INVISIBLE_IDS)])
    ).any()
    standard_model_ids = [1, 5, 11, -13, 21, 22, 111, 130, -211, 2101, 2112, 3122]
    assert is_visible(np.array(standard_model_ids + VISIBLE_EXOTIC_IDS)).all()


@pytest.mark.parametrize("detector", ["none", "cms"])
def test_invisible_particles_are_removed_and_counted(detector):
    pdg_ids = np.transpose([[22] * (len(INVISIBLE_IDS) + 2), [1000993, 12, *INVISIBLE_IDS]])
    pt = np.full(pdg_ids.shape, 200.0)
    p4 = kinematics.p4_from_ptetaphim(pt, 0.3 + 0 * pt, pt * 0 + [0.5, 3], 0.0)
    sample, counts = reconstruct_jets(make_events(p4, pdg_ids), LOOSE_SELECTION, detector, 0)
    assert sample.event_ids.tolist() == [0, *range(len(pdg_ids))]
    assert counts["invisible"] == len(INVISIBLE_IDS)


def test_neutralino_in_hepmc_is_not_clustered(shared, tmp_path):
    out = jetjax.convert(shared / "users/neutralino.hepmc", tmp_path / "out", workers=1)
    assert_allclose(jetjax.load(out).jets.pt, [np.hypot(140, 10)])
    assert store.read_manifest(out).counts["invisible"] == 1


def test_cms_tracks_changes_only_vertices_and_extras(top_events):
    plain, measured = (
        reconstruct_jets(top_events, LOOSE_SELECTION, x, 3)[0].flat()[0]
        for x in ("cms", "cms-tracks")
    )
    for name in ("p4", "charge", "pdg_id"):
        assert_array_equal(getattr(measured, name), getattr(plain, name))
    assert sorted(measured.extras) == ["d0err", "d0val", "dzerr", "dzval", "true_displacement"]
    for name in ("d0err", "d0val", "dzerr", "dzval"):
        assert_array_equal(measured.extras[name] != 0, measured.charge != 0)
    distances = np.linalg.norm(plain.vertex, axis=1) * (plain.charge != 0)
    assert_allclose(measured.extras["true_displacement"], distances, rtol=1e-5)
    (x, y, z), (px, py, *_) = measured.vertex.T, measured.p4.T
    assert_allclose((x * py - y * px) / np.hypot(px, py), measured.extras["d0val"], rtol=1e-5)
    assert_allclose(np.hypot(x, y), abs(measured.extras["d0val"]), rtol=1e-5)
    assert_array_equal(z, measured.extras["dzval"])


@pytest.mark.parametrize("pdg_id", [13, -13])
def test_impact_parameter_pulls_are_standard_normal(pdg_id):
    pt, eta, phi = 2.0, 0.4, 2.0
    start = np.array([-30.0, 40.0, 7.0])
    event_count = 4000
    p4 = np.tile(kinematics.p4_from_ptetaphim(pt, eta, phi, 0.1), (event_count, 1, 1))
    events = make_events(p4, pdg_id, np.tile(start, (event_count, 1)))
    actual = particle_flow.simulate_detector(events, 0, with_impact_parameters=True).extras
    # Integrate the helix backward. In a field along z, a positive particle turns clockwise.
    length = np.arange(0, -100, -1e-3)
    azimuth = phi + np.sign(pdg_id) * length * 0.299792458e-3 * 3.8 / pt
    x, y = start[:2, None] - 1e-3 * np.cumsum([np.cos(azimuth), np.sin(azimuth)], axis=1)
    perigee = np.hypot(x, y).argmin()
    d0 = x[perigee] * np.sin(azimuth[perigee]) - y[perigee] * np.cos(azimuth[perigee])
    dz = start[2] + length[perigee] * np.sinh(eta)
    pulls = (actual["d0val"] - d0) / actual["d0err"], (actual["dzval"] - dz) / actual["dzerr"]
    assert_allclose(np.mean(pulls, axis=1), 0, atol=0.07)
    assert_allclose(np.cov(pulls), np.eye(2), atol=0.08)


def test_impact_parameter_errors_match_jetclass_card(shared):
    card = (shared / "weaver/jetclass_delphes_card.tcl").read_text()
    pattern = r"\( abs\(eta\) > ([\d.]+) .* \* \( pt > ([\d.]+) .*\) \* (\d\.\d{4})\b"
    eta, pt, errors = (
        np.array(re.findall(pattern, card), float).reshape(2, -1, 3).transpose(2, 0, 1)
    )
    actual = impact_parameters.smear_impact_parameters(
        0, 0, pt[0] * 1.001, -eta[0] - 0.01, np.zeros(2)
    )
    assert errors.shape == (2, 102)
    assert_allclose([actual.d0err, actual.dzerr], errors)


@pytest.mark.parametrize(
    ("name", "product_count"), [("tbqq", 3), ("tbl", 2), ("h4q", 4), ("hqql", 3)]
)
def test_decay_p4_holds_visible_decay_products(name, product_count):
    recipe = load_recipe(f"jetclass_{name}")
    truth = next(pythia.generate_events(recipe.pythia + FAST_SETTINGS, 1, 20)).truth
    parents = truth[np.isin(truth.pdg_id, recipe.jets.match)]
    assert len(parents) >= 20
    assert (parents.extras["decay_p4"].any(axis=-1).sum(axis=-1) == product_count).all()
    if name == "h4q":
        assert_allclose(parents.extras["decay_p4"].sum(axis=1), parents.p4, atol=1e-6)
    if name == "hqql":
        assert {11, -11, 13, -13} <= set(truth.pdg_id)


def test_whole_decay_selects_jets_that_contain_every_quark(top_events):
    cuts = load_recipe("jetclass_tbqq").jets.changed(pt_min=300)
    matched, _ = reconstruct_jets(top_events, cuts.changed(whole_decay=False), "none", 0)
    contained, counts = reconstruct_jets(top_events, cuts, "none", 0)
    quarks = top_events.truth[abs(top_events.truth.pdg_id) <= 5]
    _, y, phi = oracles.compute_pt_y_phi(quarks.p4)
    jets = matched.jets
    angles = np.hypot(y - jets.rapidity[:, None], oracles.wrap_angle(phi - jets.phi[:, None]))
    inside = (angles < 0.8) & (top_events.ids[quarks.event] == matched.event_ids[:, None])
    is_from_top = (quarks.pdg_id > 0) == np.isin(abs(quarks.pdg_id), (2, 4, 5))
    contains_top = (inside & is_from_top).sum(axis=1) == 3
    contains_antitop = (inside & ~is_from_top).sum(axis=1) == 3
    assert_array_equal(
        contained.fingerprints, matched.fingerprints[contains_top | contains_antitop]
    )
    assert 0 < counts["whole_decay"] == len(matched) - len(contained) < len(contained)
    with pytest.raises(InputError, match="`whole_decay` requires events"):
        reconstruct_jets(
            replace(top_events, truth=replace(top_events.truth, extras={})), cuts, "none", 0
        )


@pytest.mark.parametrize("name", ["idwtup1", "idwtup3"])
def test_lhe_weights_are_preserved_for_any_idwtup(shared, tmp_path, name):
    out = jetjax.generate(None, None, tmp_path / "a", lhe=shared / f"users/{name}.lhe", workers=1)
    sample = jetjax.load(out)
    _, first = np.unique(sample.event_ids, return_index=True)
    assert_allclose(sample.weights[first], [0.1, 0.5, 2, 4] * 5)


def test_shower_error_quotes_pythia_message(shared, tmp_path, capfd):
    with pytest.raises(InputError, match=r"sherpa_eejjj\.lhe: .*incorrect colour assignment"):
        jetjax.generate(
            None, None, tmp_path / "a", lhe=shared / "users/sherpa_eejjj.lhe", workers=1
        )
    assert not capfd.readouterr().out


def test_shower_raises_above_max_failed_fraction(shared):
    text = (shared / "users/idwtup3.lhe").read_text().replace(" 1 2 502 0 ", " 1 2 0 0 ", 5)
    with pytest.raises(InputError, match=r"failed to shower \d+ of 20 events: .*colour"):
        list(pythia.shower_events(FAST_SETTINGS, 0, text, 20))


@pytest.mark.parametrize("line", ["POWHEG:veto = 1", "jetmatching:merge on", "POWHEG:nFinal = 3"])
def test_setting_that_requires_hook_raises(line):
    with pytest.raises(InputError, match="has no effect without a hook"):
        pythia.configure_pythia(["POWHEG:veto = 0", "JetMatching:merge = off", line])
