"""`load_events`, Herwig's partons, JETSCAPE's holes, and the reasons for an empty store."""

import re

import awkward as ak
import numpy as np
import pyhepmc
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, kinematics, load_events
from jetjax.io import store
from tests.commands import call_cli
from tests.file_writers import format_hepmc3_event, write_arrays
from tests.http_server import serve_directory
from tests.table_data import LABELS, LISTS, PADDED, PT

EFLOW_BRANCHES = ["EFlowTrack.PT", "EFlowPhoton.ET", "EFlowNeutralHadron.ET"]


def sum_particle_pt(sample):
    return kinematics.pt(sample.jets.p4).sum(axis=1)


@pytest.mark.parametrize(
    "name", ["sherpa_13TeV_146weights.hepmc", "rivet_testApi.hepmc", "LHCb_MinBias_HepMC.txt.gz"]
)
def test_hepmc_events_match_pyhepmc(shared, name):
    sample = load_events(shared / "hepmc" / name)
    with pyhepmc.open(shared / "hepmc" / name) as file:
        events = list(file)
    assert len(sample) == len(events)
    for row, event in enumerate(events):
        event.set_units(pyhepmc.Units.GEV, pyhepmc.Units.MM)
        expected = [(x.pid, x.momentum.e) for x in event.particles if x.status == 1]
        mask = sample.jets.mask[row]
        actual = zip(sample.jets.pdg_id[row][mask], sample.jets.p4[row, mask, 3], strict=True)
        assert_allclose(sorted(actual), sorted(expected), rtol=1e-6)
        assert sample.per_jet["event"][row] == event.event_number
        weights = list(event.weights) or [1]
        assert sample.weights[row] == (event.weight("Weight") if len(weights) > 99 else weights[0])


@pytest.mark.parametrize(
    ("name", "tree", "branches", "particles"),
    [
        ("root/delphes_ttbar.root", "Delphes", EFLOW_BRANCHES, None),
        ("layouts/pfnano10.root", "Events", ["PFCands_pt"], "PFCands"),
        ("root/pfnano_rntuple.root", "Events", ["PFCands_pt"], "PFCands"),
    ],
)
def test_root_events_match_uproot_and_convert(shared, tmp_path, name, tree, branches, particles):
    sample = load_events(shared / name, pt_min=0.3 if particles else 0)
    file_tree = uproot.open(shared / name)[tree]
    arrays = [file_tree[branch].array() for branch in branches]
    expected = sum(ak.sum(x[x >= 0.3] if particles else x, axis=1) for x in arrays)
    assert_allclose(sum_particle_pt(sample), expected, rtol=1e-5)
    jets = jetjax.load(
        jetjax.convert(shared / name, tmp_path / "a", particles=particles, workers=1)
    )
    weights = dict(zip(sample.event_ids, sample.weights, strict=True))
    assert_array_equal([weights[x] for x in jets.event_ids], jets.weights)
    assert sample.detectors == ("external",)


def test_table_rows_load_as_events_with_labels_and_weights(tmp_path):
    arrays = LISTS | {"y": LABELS, "w": -np.arange(12.0), "number": np.arange(12) + 100}
    path = write_arrays(tmp_path / "events.parquet", arrays)
    columns = {x: x for x in PADDED} | {"label": "y", "weight": "w", "event_id": "number"}
    sample = load_events(path, columns=columns)
    assert_allclose(sum_particle_pt(sample), PT.sum(axis=1), rtol=1e-5)
    assert_array_equal(sample.labels, LABELS)
    assert_array_equal(sample.weights, arrays["w"])
    assert_array_equal(sample.event_ids, arrays["number"])
    assert sample.jets.pdg_id is None


def test_cuts_select_particles_and_empty_events_keep_their_rows(tmp_path):
    first = format_hepmc3_event([(211, 5, 0, 0, 1), (12, 0, 7, 0, 1), (22, 2, 0, 50, 1)])
    (tmp_path / "a.hepmc").write_bytes(first + format_hepmc3_event([(14, 1, 0, 0, 1)]))
    for cuts, expected in (
        ({}, [14, 1]),
        ({"visible_only": True}, [7, 0]),
        ({"pt_min": 3}, [12, 0]),
        ({"eta_max": 2.5}, [12, 1]),
    ):
        assert_allclose(sum_particle_pt(load_events(tmp_path / "a.hepmc", **cuts)), expected)
    with serve_directory(tmp_path) as server:
        assert load_events(f"{server.url}/a.hepmc").per_jet["entry"].tolist() == [0, 1]


def test_event_above_particle_limit_raises(tmp_path):
    large_event = format_hepmc3_event([(22, 0.1, 0, 0, 1)] * 16384 + [(211, 9, 0, 0, 1)])
    (tmp_path / "a.hepmc").write_bytes(format_hepmc3_event([(211, 5, 0, 0, 1)]) + large_event)
    with pytest.raises(
        InputError, match=r"a\.hepmc: .*entry 1 has 16385 particles.* 16384.*`pt_min`"
    ):
        load_events(tmp_path / "a.hepmc")
    assert load_events(tmp_path / "a.hepmc", pt_min=1).sizes.tolist() == [1, 1]


def test_file_of_jets_is_rejected(toy_file):
    with pytest.raises(InputError, match=r"is read as jets, not as events; use `jetjax\.load`"):
        load_events(toy_file)


@pytest.mark.parametrize(
    "name", ["layouts/herwig_status11.hepmc", "hepmc/hepmc3tests_inputIO6.hepmc"]
)
def test_matching_herwig_partons_reports_their_status(shared, tmp_path, capsys, name):
    options = ("--match", 21, "--pt-min", 5, "--workers", 1, "--out", tmp_path / "a")
    errors = call_cli(capsys, "convert", shared / name, *options)[2]
    assert "is empty, because no parton has status 3 or 23" in errors
    assert "no parton has status 3 or 23" in call_cli(capsys, "info", tmp_path / "a")[2]


def test_holes_are_counted(shared, tmp_path, capsys, caplog):
    source = shared / "layouts/holes.hepmc"
    command = ("convert", source, "--radius", 0.4, "--workers", 1, "--out", tmp_path / "a")
    assert "24 holes (status -1)" in call_cli(capsys, *command)[2]
    assert store.read_manifest(tmp_path / "a").counts["holes"] == 24
    assert_allclose(jetjax.load(tmp_path / "a").jets.pt.sum(), 399.62, atol=0.01)
    assert load_events(source).sizes.sum() == 40
    assert "omitting 24 holes" in caplog.text


@pytest.mark.parametrize(
    ("cuts", "reason"),
    [
        ({"match": 21}, "no event has a truth particle with a signed PDG id"),
        ({"match": 2}, "no jet passed the cut `match`"),
        ({"match": 21, "pt_min": 90}, "no jet passed the cut `pt_min`"),
        ({"pt_max": 30}, "no jet passed the cut `pt_max`"),
    ],
)
def test_empty_store_gives_reason_when_written_and_loaded(tmp_path, caplog, cuts, reason):
    particles = [(211, 50, 0, 0, 1), (211, 0, 3, 0, 1), (21, 50, 0, 0, 12), (2, -50, 0, 0, 23)]
    (tmp_path / "a.hepmc").write_bytes(format_hepmc3_event(particles))
    assert not len(
        jetjax.load(jetjax.convert(tmp_path / "a.hepmc", tmp_path / "a", workers=1, **cuts))
    )
    assert len(re.findall(f"is empty, because {reason}", caplog.text)) == 2
