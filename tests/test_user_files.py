"""Regression tests on users' input files. Those for Pythia are in test_simulation.py."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError
from tests.file_writers import format_hepmc3_event


@pytest.fixture
def convert(shared, tmp_path):
    def convert_file(name, **options):
        path = shared / "users" / name
        return jetjax.load(jetjax.convert(path, tmp_path / "store", workers=1, **options))

    return convert_file


@pytest.mark.parametrize(
    "name", ["pad_minus1_mask", "padnan_mask", "atlas_top", "jets_per_event", "records"]
)
def test_dataset_configs_give_same_twenty_jets(shared, convert, name):
    sample = convert(f"{name}.toml")
    wide = jetjax.load(shared / "users/top_wide.parquet")
    assert (len(sample), sample.sizes.sum(), sample.sizes[0]) == (20, 720, 20)
    assert_allclose(sample.jets.p4[..., :3], wide.jets.p4[..., :3], rtol=1e-4, atol=1e-4)
    if name == "atlas_top":  # the other files have no energy column
        assert_allclose(sample.jets.mass[0], 117.8, atol=0.05)
    if name == "jets_per_event":
        assert_array_equal(np.unique(sample.event_ids, return_counts=True)[1], [2] * 10)


def test_top_tagging_layout_is_detected_in_parquet_and_csv(shared, tmp_path):
    frame = pd.read_parquet(shared / "users/top_wide.parquet")
    frame.to_csv(tmp_path / "a.csv")
    for sample in map(jetjax.load, (shared / "users/top_wide.parquet", tmp_path / "a.csv")):
        assert (sample.sizes.sum(), sample.radius) == (720, 0.8)
        assert_allclose(sample.jets.mass[0], 117.8, atol=0.05)
        assert_array_equal(sample.labels, frame.is_signal_new)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pad_minus1.toml", "pT is -1.*`mask`"),
        ("ptetaphiE.npz", r"look like \(pT, eta, phi, E\)"),
        ("jetnet_as_Xy.npz", "is not in the layout of the quark/gluon set"),
        ("records_whole.toml", "fields: constituents.pt, constituents.eta, constituents.phi$"),
        ("delphes_cms_pileup.root", "has no particle-flow candidates.*Particle.*`particles"),
        ("delphes_sherpa_weights.root", "146 weights, and none is marked.*`weight`"),
        ("p8_ee_WW_ecm240_edm4hep.root", "EDM4hep events.*dataset config"),
        ("too_few_weights.hepmc", "has 4 weights, but declares 6"),
        ("no_status_1.hepmc", "no particle has status 1"),
    ],
)
def test_errors_name_cause_and_write_nothing(convert, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        convert(name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "jet_count", "summed_pt"),
    [
        ("lhco_layout.h5", {"radius": 1, "pt_min": 500}, 2, 2397.751),
        ("nano_v15_pfcand.root", {}, 1, 279.714),
        ("plain_named.hepmc.gz", {"radius": 0.4, "pt_min": 0.1}, 14, 8.037),
    ],
)
def test_clustered_jets_match_reference_pt(convert, name, options, jet_count, summed_pt):
    pt = convert(name, **options).jets.pt
    assert len(pt) == jet_count
    assert_allclose(pt.sum(), summed_pt, atol=1e-3)


def test_particles_option_selects_truth_collection(convert):
    sample = convert("delphes_cms_pileup.root", particles="Particle", weight=144)
    assert len(sample) > 0
    assert sample.detectors == ("none",)
    assert sample.origin["read"]["collection"] == "Particle"


def test_delphes_weight_is_selected_by_index(convert):
    sample = convert("delphes_sherpa_weights.root", weight=144)
    assert_allclose(pd.unique(sample.weights)[:2], [254.612, 552.877], atol=1e-3)
    assert sample.origin["read"]["weight"] == "number 144"


def test_madgraph_nominal_weight_is_selected(convert):
    assert set(convert("mg5_py8_nominal_last.hepmc").weights) == {1.0}


def test_edm4hep_is_read_with_dataset_config(shared, convert, tmp_path):
    names = {f"p{x}": f"momentum.{x}" for x in "xyz"} | {"energy": "energy", "charge": "charge"}
    text = "\n".join(f"{field} = 'ReconstructedParticles.{x}'" for field, x in names.items())
    path = shared / "users/p8_ee_WW_ecm240_edm4hep.root"
    (tmp_path / "a.toml").write_text(f"files = '{path}'\n[columns]\n{text}")
    sample = convert(tmp_path / "a.toml", pt_min=0)
    energies = np.bincount(sample.per_jet["entry"], sample.jets.total_p4[:, 3])
    assert 200 < energies.max() < 250  # sqrt(s) is 240 GeV


PARTICLES = [(211, 100, 0, 0, 1), (22, 50, 5, 0, 1)]


@pytest.mark.parametrize(
    ("weights", "requested", "expected"),
    [
        ({"MUR=2": 0.7, "Weight": 3.0}, None, 3.0),
        ({"MUR=2": 0.7, "Weight_MERGING=0.000": 3.0}, None, 3.0),
        ({"a": 0.7, "b": 3.0}, "b", 3.0),
        ({"a": 0.7, "b": 3.0}, 0, 0.7),
        ({"a": 0.7, "b": 3.0}, None, "none is marked as nominal; pass `weight`.* a, b"),
    ],
)
def test_hepmc_weight_is_nominal_or_requested(tmp_path, weights, requested, expected):
    path = tmp_path / "plain.hepmc.gz"
    path.write_bytes(format_hepmc3_event(PARTICLES, weights))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            jetjax.convert(path, tmp_path / "a", workers=1)
        return
    sample = jetjax.load(jetjax.convert(path, tmp_path / "a", weight=requested, workers=1))
    assert (sample.weights.tolist(), sample.per_jet["event"].tolist()) == ([expected], [7])
    assert weights[sample.origin["read"]["weight"]] == expected


@pytest.mark.parametrize(
    ("particles", "message"),
    [
        ([(*x[:4], 2) for x in PARTICLES], "no particle has status 1"),
        ([(211, 3e5, 0, 0, 1), (22, 5e4, 5e3, 0, 1)], "look like MeV"),
    ],
)
def test_invalid_hepmc_final_state_is_rejected(tmp_path, particles, message):
    (tmp_path / "a.hepmc").write_bytes(format_hepmc3_event(particles))
    with pytest.raises(InputError, match=message):
        jetjax.convert(tmp_path / "a.hepmc", tmp_path / "a", workers=1)
