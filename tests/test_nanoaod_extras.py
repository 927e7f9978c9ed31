"""NanoAOD's per-candidate branches as extras, and PFNano's secondary vertices as a collection."""

import awkward as ak
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, kinematics
from tests.commands import call_cli
from tests.file_writers import write_tree
from tests.test_stored_jets import JETS, PFNANO, make_nanoaod


@pytest.fixture(scope="module")
def branches(shared):
    patterns = ["FatJet_pt", "FatJet_eta", "FatJet_phi", "FatJet_mass", "FatJet_rawFactor", "SV_*"]
    patterns += ["FatJetPFCands_*", "FatJetSVs_*", "PFCands_*", "luminosityBlock"]
    events = uproot.open(shared / PFNANO)["Events"].arrays(filter_name=patterns)
    return {name: events[name] for name in events.fields}


def flatten(array):
    return ak.ravel(array).to_numpy()


def load_vertices(branches, tmp_path):
    return jetjax.load(write_tree(tmp_path / "skim.root", branches, "Events")).flat("sv")


def test_store_has_kept_candidate_branches_and_all_vertices(shared, branches, tmp_path, capsys):
    options = ["--keep", "PFCands_trkQuality", "--keep", "FatJetPFCands_btagSip3d*"]
    status, _, stderr = call_cli(
        capsys, "convert", shared / PFNANO, *options, "--out", tmp_path / "a"
    )
    assert status == 0, stderr
    sample = jetjax.load(tmp_path / "a")
    extras = sample.flat()[0].extras
    links = branches["FatJetPFCands_pFCandsIdx"]
    expected_quality = flatten(branches["PFCands_trkQuality"][links])
    assert_array_equal(extras["PFCands_trkQuality"], expected_quality, strict=True)
    for name in ("FatJetPFCands_btagSip3dVal", "FatJetPFCands_btagSip3dSig"):
        assert_array_equal(extras[name], flatten(branches[name]))

    vertices, counts = sample.flat("sv")
    per_event = zip(branches["FatJetSVs_jetIdx"], branches["FatJet_pt"], strict=True)
    expected_counts = [np.bincount(x.to_numpy(), minlength=len(pt)) for x, pt in per_event]
    assert_array_equal(counts, np.concatenate(expected_counts))
    assert_allclose(kinematics.pt(vertices.p4), flatten(branches["FatJetSVs_pt"]), rtol=1e-6)
    for name in ("ntracks", "dxysig"):
        assert_array_equal(vertices.extras[name], flatten(branches[f"FatJetSVs_{name}"]))
    index = branches["FatJetSVs_sVIdx"]
    assert (ak.count(index), ak.sum(index < 0)) == (44, 12)
    expected_eta = flatten(branches["SV_eta"][index[index >= 0]])
    assert_allclose(kinematics.eta(vertices.p4)[flatten(index >= 0)], expected_eta, atol=1e-6)


def test_vertex_directions_without_sv_collection_match_stored_ones(branches, tmp_path):
    skim = {name: x for name, x in branches.items() if not name.startswith("SV_")}
    index = branches["FatJetSVs_sVIdx"]
    p4 = load_vertices(skim, tmp_path)[0].p4[flatten(index >= 0)]
    for name, tolerance in {"eta": 0.01, "phi": 0.001}.items():
        expected = flatten(branches[f"SV_{name}"][index[index >= 0]])
        assert_allclose(getattr(kinematics, name)(p4), expected, atol=tolerance)


def test_link_table_of_indices_gives_stored_vertices_and_counts_others(branches, tmp_path, caplog):
    skim = {x: branches[x] for x in branches if not x.startswith("FatJetSVs_") or "Idx" in x}
    vertices, counts = load_vertices(skim, tmp_path)
    index = branches["FatJetSVs_sVIdx"]
    assert counts.sum() == 32
    assert_array_equal(vertices.extras["dlen"], flatten(branches["SV_dlen"][index[index >= 0]]))
    assert "Omitting 12 vertices" in caplog.text
    with pytest.raises(InputError, match="FatJetSVs has an index out of range for SV"):
        load_vertices(skim | {"FatJetSVs_sVIdx": index + 1}, tmp_path)


@pytest.mark.parametrize("options", [{}, {"particles": "PFCands", "workers": 1}])
def test_kept_branch_follows_shuffled_candidates(tmp_path, options):
    branches = make_nanoaod(puppi=None)
    branches["PFCands_code"] = ak.values_astype(10 * branches["PFCands_pt"], np.int16)
    path = write_tree(tmp_path / "a.root", branches, "Events")
    store = jetjax.convert(path, tmp_path / "store", keep="PFCands_code", **options)
    constituents, _ = jetjax.load(store).flat()
    assert len(constituents.p4) > JETS.multiplicity.sum() / 2
    assert constituents.extras["PFCands_code"].dtype.kind == "i"
    expected = 10 * kinematics.pt(constituents.p4) - 0.5
    assert_allclose(constituents.extras["PFCands_code"], expected, atol=0.51)
    assert "PFCands_code" not in jetjax.load(path).fields
