"""The jets that NanoAOD and Delphes files store, read through their links to constituents."""

import json
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, kinematics
from jetjax.io import store
from jetjax.io.events import baskets
from jetjax.io.tables import root
from tests import oracles
from tests.commands import call_cli
from tests.file_writers import write_tree
from tests.toys import make_toy_jets

JETS = make_toy_jets(12)
JETS_PER_EVENT = np.array([2, 0, 3, 1, 4, 2])
EVENT_INDEX = np.repeat(np.arange(6), JETS_PER_EVENT)
EVENT_NUMBERS = np.arange(6, dtype=np.uint64) + 2**63
PFNANO = "root/pfnano_rntuple.root"
RUN = Path(__file__).parent / "fixtures/run_1_efn"


def make_nanoaod(
    candidates="PFCands",
    candidate_index="pFCandsIdx",
    puppi="unapplied",
    unlinked_jets=(),
    truncated_jets=(),
    jet_fields=(),
):
    """Return NanoAOD branches for `JETS`, with the candidates and the links shuffled.

    `unlinked_jets` have no links, and `truncated_jets` lack the link to their softest candidate.
    """
    rng = np.random.default_rng(0)
    jet = np.nonzero(JETS.mask)[0]
    event = EVENT_INDEX[jet]
    p4 = JETS.p4[JETS.mask].astype(float)
    weights = rng.uniform(0.3, 1, len(jet))
    stored_p4 = p4 / weights[:, None] if puppi == "unapplied" else p4
    fields = {x: getattr(kinematics, x)(stored_p4) for x in ("pt", "eta", "phi", "mass")}
    fields["pdgId"] = np.full(len(jet), -211)
    if puppi:
        fields["puppiWeight"] = weights
    candidate_order = np.lexsort((rng.random(len(jet)), event))
    link_order = np.lexsort((rng.random(len(jet)), event))
    is_linked = ~np.isin(jet, unlinked_jets)
    for index in truncated_jets:
        is_linked[np.where(jet == index, kinematics.pt(p4), np.inf).argmin()] = False
    links = {
        "jetIdx": jet - np.searchsorted(EVENT_INDEX, event),
        candidate_index: np.argsort(candidate_order) - np.searchsorted(event, event),
    }

    def group_by_event(columns, rows):
        return ak.unflatten(ak.zip(columns)[rows], np.bincount(event[rows], minlength=6))

    optional = {"nConstituents": JETS.multiplicity.astype("u1"), "mass": JETS.mass / 0.9}
    jets = {
        "pt": JETS.pt / 0.9,
        "rawFactor": np.full(12, 0.1),
        "flavour": np.arange(12, dtype="u1"),
    }
    jets |= {name: optional[name] for name in jet_fields}
    collections = {
        candidates: group_by_event(fields, candidate_order),
        f"FatJet{candidates}": group_by_event(links, link_order[is_linked[link_order]]),
        "FatJet": ak.unflatten(ak.zip(jets), JETS_PER_EVENT),
    }
    return {
        **{f"{name}_{x}": array[x] for name, array in collections.items() for x in array.fields},
        "run": np.full(6, 7, "u4"),
        "luminosityBlock": np.arange(6, dtype="u4"),
        "event": EVENT_NUMBERS,
        "genWeight": -np.arange(6.0),
        "MET": np.ones(6),
    }


@pytest.fixture
def write_nanoaod(tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.io.events.event_trees.EVENTS_PER_CHUNK", 2)
    monkeypatch.setattr("jetjax.io.events.nanoaod.cpu_count", lambda: 2)

    def write_branches(branches, **options):
        return write_tree(tmp_path / "a[1].root", branches, "Events", 2, **options)

    return write_branches


@pytest.fixture(scope="module")
def pfnano_branches(shared):
    """The jets, links and candidates of a real PFNano file, which has no FatJet_nConstituents."""
    names = ["FatJet_pt", "FatJet_phi", "FatJet_mass", "FatJet_rawFactor", "luminosityBlock"]
    names += ["FatJetPFCands_*", "JetPFCands_pFCandsIdx", "PFCands_*"]
    events = uproot.open(shared / PFNANO)["Events"].arrays(filter_name=names)
    return {name: events[name] for name in events.fields}


@pytest.mark.parametrize(
    ("branches", "is_rntuple"),
    [
        (make_nanoaod(), False),
        (make_nanoaod(jet_fields=["mass"]), True),
        (make_nanoaod(puppi="applied"), False),
        (make_nanoaod("PFCand", "pfCandIdx", puppi=None, jet_fields=["nConstituents"]), False),
    ],
)
def test_linked_jets_are_default_and_puppi_is_applied_once(write_nanoaod, branches, is_rntuple):
    sample = jetjax.load(write_nanoaod(branches, is_rntuple=is_rntuple))
    assert_allclose(sample.jets.total_p4, JETS.total_p4, rtol=1e-5, atol=1e-3)
    assert (sample.radius, set(sample.jets.charge[sample.jets.mask])) == (0.8, {-1})
    assert_array_equal(sample.weights, -EVENT_INDEX)
    expected = {
        "event": EVENT_NUMBERS[EVENT_INDEX],
        "lumi": EVENT_INDEX.astype("u4"),
        "run": np.full(12, 7, "u4"),
        "FatJet_flavour": np.arange(12, dtype="u1"),
    }
    for name, values in expected.items():
        assert_array_equal(sample.per_jet[name], values, strict=True)


def test_reclustered_jets_have_exact_uint64_event_numbers(write_nanoaod, tmp_path):
    path = write_nanoaod(make_nanoaod())
    sample = jetjax.load(jetjax.convert(path, tmp_path / "store", particles="PFCands", workers=1))
    assert_array_equal(sample.per_jet["event"], EVENT_NUMBERS[sample.per_jet["lumi"]], strict=True)
    assert len(set(sample.event_ids)) == np.count_nonzero(JETS_PER_EVENT)


def test_stored_jets_above_lhc_energy_load_as_gev(write_nanoaod):
    branches = make_nanoaod(jet_fields=["nConstituents"])
    branches |= {x: 100 * branches[x] for x in ("PFCands_pt", "PFCands_mass", "FatJet_pt")}
    assert_allclose(jetjax.load(write_nanoaod(branches)).jets.pt, 100 * JETS.pt, rtol=1e-5)


def test_unlinked_and_cut_jets_are_counted(write_nanoaod, tmp_path, capsys):
    path = write_nanoaod(make_nanoaod(unlinked_jets=[1, 5]))
    out = tmp_path / "store"
    options = ["--jets", "FatJet", "--pt-min", 400, "--keep", "MET", "--keep", "*flav*"]
    status, _, stderr = call_cli(capsys, "convert", path, *options, "--out", out)
    rows = np.setdiff1d(np.flatnonzero(JETS.pt > 400), [1, 5])
    assert status == 0
    assert 0 < len(rows) < 10
    assert ", 2 jets " in " ".join(stderr.split())
    sample, counts = jetjax.load(out), store.read_manifest(out).counts
    assert counts == {"events": 6, "jets": len(rows), "unstored": 2, "pt_min": 10 - len(rows)}
    assert_array_equal(sample.per_jet["FatJet_flavour"], rows)
    jet_index = rows - np.searchsorted(EVENT_INDEX, EVENT_INDEX[rows])
    assert_array_equal(sample.per_jet["jet_index"], jet_index)
    assert {"MET", "FatJet_pt"} & sample.per_jet.keys() == {"MET"}
    assert sample.origin["read"] == {
        "layout": "NanoAOD",
        "collection": "FatJet from PFCands, with PUPPI weights applied",
        "weight": "genWeight",
        "unit": "GeV",
    }


def test_jets_with_fewer_links_than_nconstituents_are_skipped_and_counted(write_nanoaod, tmp_path):
    branches = make_nanoaod(truncated_jets=[0, 4, 11], jet_fields=["nConstituents"])
    out = jetjax.convert(write_nanoaod(branches), tmp_path / "store")
    expected = np.delete(JETS.total_p4, [0, 4, 11], axis=0)
    assert_allclose(jetjax.load(out).jets.total_p4, expected, rtol=1e-5, atol=1e-3)
    assert store.read_manifest(out).counts["unstored"] == 3


def test_uint8_nconstituents_wraps_at_256(write_nanoaod):
    fields = {"pt": np.ones(300), "eta": np.linspace(0, 0.3, 300), "phi": np.zeros(300)}
    fields |= {"mass": np.zeros(300), "pdgId": np.full(300, 22)}
    branches = {f"PFCand_{name}": values[None].tolist() for name, values in fields.items()}
    branches |= {
        "FatJetPFCand_jetIdx": [[0] * 300 + [1] * 100],
        "FatJetPFCand_pfCandIdx": [[*range(300), *range(100)]],
        "FatJet_pt": [[300.0, 300.0]],
        "FatJet_nConstituents": ak.values_astype([[300 - 256] * 2], np.uint8),
        "luminosityBlock": [1],
    }
    assert jetjax.load(write_nanoaod(branches)).sizes.tolist() == [300]


@pytest.mark.parametrize(
    ("removed_branch", "message"),
    [
        (None, "24 of 24 FatJet jets are incomplete: .*differs from FatJet_nConstituents"),
        ("FatJet_nConstituents", "24 of 24 FatJet jets are incomplete: .*do not sum"),
    ],
)
def test_fatjets_of_ak4_only_file_are_rejected(
    pfnano_branches, write_nanoaod, tmp_path, removed_branch, message
):
    branches = dict(pfnano_branches)
    links = branches["FatJetPFCands_pFCandsIdx"], branches["JetPFCands_pFCandsIdx"]
    is_stored = ak.Array([np.isin(ak8, ak4).tolist() for ak8, ak4 in zip(*links, strict=True)])
    branches["FatJet_nConstituents"] = ak.run_lengths(branches["FatJetPFCands_jetIdx"])
    branches.pop(removed_branch, None)
    branches |= {x: branches[x][is_stored] for x in branches if x.startswith("FatJetPFCands_")}
    with pytest.raises(InputError, match=message):
        jetjax.convert(write_nanoaod(branches), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_reclustering_candidates_of_stored_jets_is_limited_to_their_radius(
    write_nanoaod, tmp_path, capsys
):
    """As in an AK4JetsOnly file, each candidate is in a `Jet`, and each `FatJet` is truncated."""
    branches = make_nanoaod(jet_fields=["nConstituents"])
    branches |= {name.removeprefix("Fat"): values for name, values in branches.items()}
    branches["FatJet_nConstituents"] = branches["FatJet_nConstituents"] + 1
    path = write_nanoaod(branches)
    with pytest.raises(InputError, match=r"radius 0\.4, so jets of radius 0\.8 would be truncated"):
        jetjax.convert(path, tmp_path / "store", particles="PFCands")
    options = ["--particles", "PFCands", "--radius", 0.4, "--workers", 1]
    status, _, stderr = call_cli(capsys, "convert", path, *options, "--out", tmp_path / "store")
    assert status == 0
    assert "only the particles of stored jets" in " ".join(stderr.split())


@pytest.mark.parametrize("particles", ["PFCands", "GenCands"])
def test_complete_pfnano_events_recluster_with_any_radius(shared, tmp_path, particles):
    out = jetjax.convert(
        shared / PFNANO, tmp_path / "store", particles=particles, radius=1.5, workers=1
    )
    assert store.read_manifest(out).counts["events"] == 10


def test_truncated_jets_do_not_affect_puppi_decision(write_nanoaod):
    """The unweighted sums of the truncated jets equal their raw pT, and they are the majority."""
    fields = {"pt": [100.0] * 3, "eta": [0.0] * 3, "phi": [0.0] * 3, "mass": [0.0] * 3}
    fields |= {"pdgId": [22] * 3, "puppiWeight": [0.99] * 3}
    event = {f"PFCands_{name}": values for name, values in fields.items()}
    event |= {
        "FatJetPFCands_jetIdx": [0, 1, 2],
        "FatJetPFCands_pFCandsIdx": [0, 1, 2],
        "FatJet_rawFactor": [0.0] * 3,
        "luminosityBlock": 1,
    }
    truncated = event | {"FatJet_pt": [100.0, 100.0, 99.0], "FatJet_nConstituents": [2, 2, 1]}
    complete = event | {"FatJet_pt": [99.0] * 3, "FatJet_nConstituents": [1] * 3}
    events = [truncated, truncated, complete, complete]
    sample = jetjax.load(write_nanoaod({name: [x[name] for x in events] for name in complete}))
    assert_allclose(sample.jets.pt, [99] * 8, rtol=1e-6)


def test_pfnano_d0_has_delphes_sign(shared, pfnano_branches):
    """A track from a decay along the jet axis has d0val = L sin(phi - jet phi), with L > 0."""
    sample = jetjax.load(shared / PFNANO)
    jets = sample.jets
    delta_phi = (kinematics.phi(jets.p4) - jets.phi[:, None])[jets.mask]
    d0, d0_error = jets.extras["d0val"][jets.mask], jets.extras["d0err"][jets.mask]
    is_displaced = abs(d0) > 3 * d0_error
    # CMSSW signs this 3D impact parameter by L, independently of the convention of `dxy()`.
    lifetime_sign = np.sign(ak.ravel(pfnano_branches["FatJetPFCands_btagSip3dVal"]).to_numpy())
    assert is_displaced.sum() == 80
    assert (np.sign(d0 * np.sin(delta_phi)) == lifetime_sign)[is_displaced].mean() > 0.9
    links = pfnano_branches["FatJetPFCands_pFCandsIdx"]
    dxy, dz = (ak.ravel(pfnano_branches[f"PFCands_{x}"][links]).to_numpy() for x in ("d0", "dz"))
    assert_allclose(d0[is_displaced], -10 * dxy[is_displaced])
    assert_allclose(jets.extras["dzval"][jets.mask][is_displaced], 10 * dz[is_displaced])
    assert sample.origin["read"]["d0val"] == "-PFCands_d0"


def test_generator_jets_are_linked_by_genjetidx(write_nanoaod):
    branches = make_nanoaod("GenPartCand", "genPartCandIdx", puppi=None, jet_fields=["mass"])
    del branches["FatJet_rawFactor"]
    branches = {
        name.replace("FatJet", "GenJetAK8").replace("_jetIdx", "_genJetIdx"): values
        for name, values in branches.items()
    }
    sample = jetjax.load(write_nanoaod(branches), jets="GenJetAK8")
    assert_allclose(sample.jets.total_p4, JETS.total_p4, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({}, {"jets": "Jet"}, "available: FatJet"),
        ({}, {"radius": 0.4}, "have radius 0.8, not 0.4.*particles='PFCands'"),
        ({}, {"weight": "PFCands_pt"}, "has no weight 'PFCands_pt'.*genWeight"),
        ({}, {"keep": "Muon_*"}, "no column.* 'Muon_"),
        ({"FatJetPFCands_pFCandsIdx": 99}, {}, "entry 0: FatJetPFCands has an index out of range"),
        ({"PFCands_eta": np.nan}, {}, r"event \d+ \(at entry 0\), jet 0, .*not finite"),
    ],
)
def test_invalid_option_or_branch_raises(write_nanoaod, tmp_path, offsets, options, message):
    branches = make_nanoaod()
    path = write_nanoaod(branches | {name: branches[name] + x for name, x in offsets.items()})
    with pytest.raises(InputError, match=message):
        jetjax.convert(path, tmp_path / "store", **options)
    assert list(tmp_path.iterdir()) == [path]


def assert_baskets_match_uproot(path, ranges):
    with root.open_tree(path) as tree:
        plain_branches = list(filter(baskets.is_plain, tree.branches))
        assert plain_branches == [x for x in tree.branches if x.classname == "TBranch"] != []
        for branch in plain_branches:
            for rows in ranges:
                expected = ak.ravel(branch.array(None, rows.start, rows.stop)).to_numpy()
                assert_array_equal(baskets.read_values(branch, rows), expected, strict=True)


@pytest.mark.parametrize("codec", [None, uproot.ZLIB, uproot.LZMA, uproot.ZSTD, uproot.LZ4])
def test_basket_reader_matches_uproot(tmp_path, codec):
    rng = np.random.default_rng(0)
    lists = ak.unflatten(rng.integers(-3, 3, 6000), np.tile([0, 50, 10], 100))
    columns = {x: ak.values_astype(lists, x) for x in ("bool", "int8", "uint16", "float32")}
    columns |= {"event": np.arange(300, dtype=np.uint64) + 2**63}
    path = write_tree(tmp_path / "a.root", columns, rows=100, compression=codec and codec(1))
    assert_baskets_match_uproot(path, [range(300), range(100, 200), range(130, 207)])


def test_basket_reader_matches_uproot_on_files_written_by_root(shared):
    assert_baskets_match_uproot(shared / "root/JetClassII_example.root", [range(3, 90)])
    with root.open_tree(shared / "root/nanoAOD_2015_CMS_Open_Data_ttbar.root") as tree:
        assert not baskets.is_plain(tree["Jet_pt"])  # its last basket is embedded in the tree


@pytest.mark.slow
def test_pfnano_features_match_cms_columns_and_predict_matches_compute(shared, tmp_path, capsys):
    events = uproot.open(shared / PFNANO)["Events"].arrays(
        filter_name=["FatJet_*", "run", "luminosityBlock", "event"]
    )
    commands = {
        "cms.root": ["features", shared / PFNANO, "--set", "cms"],
        "score.root": ["predict", RUN, shared / PFNANO, "--extrapolate"],
    }
    for out, arguments in commands.items():
        status, _, stderr = call_cli(capsys, *arguments, "--out", tmp_path / out)
        assert status == 0, stderr
        table = uproot.open(tmp_path / out)["jets"].arrays(library="np")
        for column, branch in {"run": "run", "lumi": "luminosityBlock", "event": "event"}.items():
            expected = np.repeat(events[branch].to_numpy(), ak.num(events.FatJet_pt))
            assert_array_equal(table[column], expected, strict=True)
    scores = jetjax.compute(jetjax.load_tagger(RUN), jetjax.load(shared / PFNANO))
    assert_allclose(table["score"], scores, rtol=1e-5)
    file = uproot.open(tmp_path / "cms.root")
    assert json.loads(file["jetjax"])["features"][0]["set"] == "cms"
    actual = file["jets"].arrays(library="np")
    cms = {x.removeprefix("FatJet_"): ak.ravel(events[x]).to_numpy() for x in events.fields}
    jets = jetjax.load(shared / PFNANO).jets
    taus = oracles.compute_njettiness(
        jets, [1, 2], 1.0, "OnePass_KT_Axes", "NormalizedMeasure", 0.8
    )
    assert_allclose(actual["tau21"], taus[:, 1] / taus[:, 0], atol=1e-4)
    # In one jet the file's rounding decides a near-tie: fjcontrib also differs from CMS by 0.0101.
    assert np.sort(abs(actual["tau21"] - cms["tau2"] / cms["tau1"]))[-2] < 0.002
    for name in ("n2b1", "n3b1"):
        assert np.median(abs(actual[name] / cms[name] - 1)) < 0.005
        assert_array_equal(actual[name] == -1, cms[name] == -1)


@pytest.mark.parametrize(
    ("name", "collection", "jet_count", "pt_column", "rtol"),
    [
        (PFNANO, "FatJet", 24, "FatJet_pt", 0.005),
        (PFNANO, "Jet", 64, "Jet_pt", 0.005),
        (PFNANO, "GenJetAK8", 24, "GenJetAK8_pt", 0.005),
        (PFNANO, "GenJet", 44, "GenJet_pt", 0.005),
        ("layouts/pfnano10.root", "FatJet", 24, "FatJet_pt", 0.005),
        ("root/delphes_ttbar.root", "GenJet", 21, "GenJet_PT", 1e-5),
        ("root/delphes_pileup.root", "JetPUPPIAK8", 21, "JetPUPPIAK8_PT", 1e-4),
    ],
)
def test_constituents_sum_to_stored_raw_pt(shared, name, collection, jet_count, pt_column, rtol):
    sample = jetjax.load(shared / name, jets=collection)
    raw_pt = sample.per_jet[pt_column] * (1 - sample.per_jet.get(f"{collection}_rawFactor", 0))
    assert len(sample) >= jet_count
    assert_allclose(sample.jets.pt, raw_pt, rtol=rtol)


def test_delphes_references_resolve_across_collections(shared):
    """The stored pT includes an energy correction, so this compares counts and directions."""
    sample = jetjax.load(shared / "root/delphes_ttbar.root", jets="Jet")
    stored = sample.per_jet
    assert_array_equal(sample.sizes, stored["Jet_NCharged"] + stored["Jet_NNeutrals"])
    assert_allclose(sample.jets.eta, stored["Jet_Eta"], atol=1e-5)
    with pytest.raises(InputError, match="the constituents of none of its 96 Jet jets"):
        jetjax.load(shared / "users/delphes_cms_pileup.root", jets="Jet", weight=144)
