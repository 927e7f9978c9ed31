"""jetjax within coffea and dask-awkward. `make test-coffea` runs this in their environment."""

import os
import runpy
from contextlib import chdir
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, compute, features
from tests.file_writers import write_tree
from tests.test_manual import ROOT, read_code_blocks
from tests.test_stored_jets import JETS, JETS_PER_EVENT, RUN, make_nanoaod
from tests.toys import make_toy_sample

nanoevents = pytest.importorskip("coffea.nanoevents", reason="run `make test-coffea`")
dak = pytest.importorskip("dask_awkward", reason="run `make test-coffea`")
pytestmark = pytest.mark.filterwarnings("ignore:Missing cross-reference:RuntimeWarning")

HAS_TEST_DATA = Path(os.environ.get("JETJAX_TEST_DATA", "missing")).is_dir()
LINK_BRANCHES = {"FatJetPFCands_jetIdx", "FatJetPFCands_pFCandsIdx", "FatJet_nConstituents"}
MASS_BRANCHES = LINK_BRANCHES | {
    f"PFCands_{x}" for x in ("pt", "eta", "phi", "mass", "puppiWeight")
}


def get_mass(jets):
    return jets.mass


def open_events(path, schema=None, **options):
    schema = schema or nanoevents.PFNanoAODSchema
    factory = nanoevents.NanoEventsFactory.from_root(
        {str(path): "Events"}, schemaclass=schema, **options
    )
    return factory.events()


def assert_nested_close(actual, expected):
    assert ak.to_list(ak.is_none(actual, axis=-1)) == ak.to_list(ak.is_none(expected, axis=-1))
    assert_allclose(*(ak.flatten(x, axis=None).to_numpy() for x in (actual, expected)), rtol=1e-4)


def sum_mass(candidates, weights):
    """The mass of each list of candidates, in float64 and without jetjax."""
    pt, eta, phi, mass = (
        ak.values_astype(candidates[x], float) for x in ("pt", "eta", "phi", "mass")
    )
    px, py, pz = pt * np.cos(phi), pt * np.sin(phi), pt * np.sinh(eta)
    energy = np.sqrt(pt**2 + pz**2 + np.maximum(mass, 0) ** 2)
    px, py, pz, energy = (ak.sum(x * weights, axis=-1) for x in (px, py, pz, energy))
    return np.sqrt(energy**2 - px**2 - py**2 - pz**2)


@pytest.fixture(scope="module")
def path(shared):
    return shared / "layouts/pfnano10.root"


@pytest.fixture
def events(path):
    return open_events(path)


@pytest.fixture(scope="module")
def expected_mass(path):
    candidates = open_events(path).FatJet.constituents.pf
    return sum_mass(candidates, candidates.puppiWeight)


@pytest.fixture(scope="module")
def collections(shared):
    """The collections of a PFNano file with AK4 jets, generator jets and vertices."""
    tree = uproot.open(shared / "root/pfnano_rntuple.root")["Events"]
    jet_names = ("FatJet", "Jet", "GenJetAK8")
    patterns = [f"{x}_{y}" for x in jet_names for y in ("pt", "eta", "phi", "mass", "rawFactor")]
    patterns += ["Jet_nConstituents", "JetPFCands_*Idx", "FatJetPFCands_*", "GenFatJetCands_*"]
    patterns += ["PFCands_*", "GenCands_*", "FatJetSVs_*", "SV_*"]
    grouped = {}
    for branch in filter(lambda x: any(fnmatchcase(x, y) for y in patterns), tree.keys()):
        name, field = branch.split("_", 1)
        grouped.setdefault(name, {})[field] = tree[branch].array()
    headers = {x: tree[x].array() for x in ("run", "luminosityBlock", "event", "PV_npvs")}
    return {name: ak.zip(fields) for name, fields in grouped.items()} | headers


@pytest.fixture(scope="module")
def full_path(collections, tmp_path_factory):
    branches = {name: x for name, x in collections.items() if name != "PV_npvs"}
    branches["Pileup_nPU"] = collections["PV_npvs"]
    return write_tree(tmp_path_factory.mktemp("pfnano") / "full.root", branches, "Events")


def run_manual_page(path, directory, replacements):
    """Run the page's examples on the file `path`, the first as a script; return their globals."""
    source, *other_sources = read_code_blocks(ROOT / "docs/coffea.md", "python")
    for original, replacement in replacements.items():
        source = source.replace(original, replacement)
    (directory / "pfnano.root").symlink_to(path)
    (directory / "analysis.py").write_text(source)
    with chdir(directory):
        namespace = runpy.run_path("analysis.py", run_name="__main__")
        exec("".join(other_sources), namespace)
    masses, scale = namespace["masses"], 1 + namespace["jets"].uncertainty
    for name, factor in {"up_by_scaling": scale, "up_by_gradient": 1 + np.log(scale)}.items():
        # Rounding the scaled momenta to float32 changes m^2 by about epsilon E^2.
        error = abs(masses[name] ** 2 - (factor * masses["nominal"]) ** 2)
        assert ak.all(error < 2 * np.finfo(np.float32).eps * namespace["jets"].energy ** 2)
    return namespace


def write_toy_file(path):
    """Write `JETS` with the branches that coffea requires."""
    branches, grouped = make_nanoaod(jet_fields=["mass", "nConstituents"]), {}
    branches |= {
        f"FatJet_{x}": ak.unflatten(getattr(JETS, x), JETS_PER_EVENT) for x in ("eta", "phi")
    }
    branches["PFCands_charge"] = np.sign(branches["PFCands_pdgId"])
    for branch in [name for name in branches if "_" in name]:
        name, field = branch.split("_")
        grouped.setdefault(name, {})[field] = branches.pop(branch)
    return write_tree(path, branches | {name: ak.zip(x) for name, x in grouped.items()}, "Events")


@pytest.mark.slow
@pytest.mark.skipif(HAS_TEST_DATA, reason="the page is run on a real file instead")
def test_manual_runs_on_toy_file(tmp_path):
    path = write_toy_file(tmp_path / "toy.root")
    replacements = {'"particlenet-full").of_class("Tbqq")': f"{str(RUN)!r})", "> 200": "> 0"}
    output = run_manual_page(path, tmp_path, replacements)["output"]
    expected = jetjax.predict(RUN, path, extrapolate=True)["score"]
    assert_allclose(output["score"], expected, rtol=1e-4)


def test_working_points_of_nanoevents_match_predict(tmp_path):
    path = write_toy_file(tmp_path / "toy.root")
    options = {"mistag": 0.5, "of_class": "top", "extrapolate": True}
    sample = make_toy_sample(200).replace(classes=("qcd", "top"))
    run = jetjax.calibrate(RUN.with_name("run_2"), sample, tmp_path / "run", **options)
    jets, expected = open_events(path).FatJet, jetjax.predict(run, path, extrapolate=True)
    actual = run.tagger.apply_working_points(jets)
    assert 0 < expected["pass_0.5"].sum() < len(JETS)
    assert_array_equal(ak.flatten(actual["pass_0.5"]).to_numpy(), expected["pass_0.5"])
    assert_array_equal(expected["logit"] > run.tagger.working_points[0.5], expected["pass_0.5"])


@pytest.mark.slow
def test_manual_processor_matches_cms_and_predict(shared, path, tmp_path, monkeypatch):
    monkeypatch.setenv("JETJAX_MODELS", str(shared / "weaver"))
    namespace = run_manual_page(path, tmp_path, {})
    stored = ak.flatten(open_events(path).FatJet)
    errors = abs(
        np.array(namespace["output"]["tau21"]) - (stored["tau2"] / stored["tau1"]).to_numpy()
    )
    assert (len(errors), (errors < 0.002).sum()) == (24, 23)
    expected = jetjax.predict("particlenet-full", path, extrapolate=True)["score_Tbqq"]
    assert_allclose(namespace["output"]["score"], expected, rtol=1e-4)


@pytest.mark.parametrize("mode", ["virtual", "eager", "dask"])
def test_jets_links_and_candidates_give_puppi_weighted_mass(path, expected_mass, mode):
    jets = open_events(path, mode=mode).FatJet
    for array in (jets, jets.constituents, jets.constituents.pf):
        actual = compute(get_mass, array)
        actual = actual.compute(scheduler="sync") if mode == "dask" else actual
        assert str(actual.type) == "10 * var * ?float32"
        assert_nested_close(actual, expected_mass)


def test_cms_raw_mass_needs_weights_and_zipped_fields_are_used_as_given(events):
    jets = events.FatJet
    raw_mass = jets.mass * (1 - jets.rawFactor)
    assert ak.max(abs(compute(get_mass, jets) / raw_mass - 1)) < 0.005
    fields = {x: jets.constituents.pf[x] for x in ("pt", "eta", "phi", "mass")}
    unweighted = compute(get_mass, ak.zip(fields))
    expected = [137.060, 163.806, 42.985, 2876.81]
    assert_allclose([*unweighted[0], ak.sum(unweighted)], expected, atol=0.01)


SELECTIONS = {
    "jet cut": lambda jets: jets[jets.pt > 1400],
    "event cut": lambda jets: jets[ak.num(jets) > 2],
    "event mask": lambda jets: jets.mask[ak.num(jets) > 2],
    "sorted": lambda jets: jets[ak.argsort(jets.eta)],
    "reversed": lambda jets: jets[::-1, ::-1],
    "sliced": lambda jets: jets[3:7, 1:],
    "leading": lambda jets: ak.firsts(jets[jets.pt > 1600]),
    "padded": lambda jets: ak.pad_none(jets, 3, clip=True),
    "pairs": lambda jets: ak.combinations(jets, 2)["1"],
    "packed": lambda jets: ak.to_packed(ak.flatten(jets)[[7, 2, 7]]),
    "corrected": lambda jets: ak.with_field(jets, jets.pt * 1.1, "pt")[:, ::-1],
    "no events": lambda jets: jets[:0],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_result_follows_selection(events, expected_mass, name):
    jets = SELECTIONS[name](ak.with_field(events.FatJet, expected_mass, "expected"))
    assert_nested_close(compute(get_mass, jets), jets.expected)
    assert_nested_close(compute(get_mass, jets.constituents.pf), jets.expected)


def test_replacing_collections_of_events_does_not_break_links(path, events, expected_mass):
    events["FatJet"] = ak.to_packed(events.FatJet[:, ::-1])
    events["PFCands"] = events.PFCands[events.PFCands.pt > 5]
    assert_nested_close(compute(get_mass, events[2:].FatJet), expected_mass[2:, ::-1])
    lazy_events = open_events(path, mode="dask")
    lazy_events["FatJet"] = lazy_events.FatJet[:, ::-1]
    with pytest.raises(InputError, match=r"events\.FatJet was replaced"):
        compute(get_mass, lazy_events.FatJet)


def test_jets_with_equal_directions_are_distinguished_or_rejected(collections, tmp_path):
    """The file has the same events twice, with doubled momenta in the second copy."""
    original = {name: x[:2] for name, x in collections.items() if name != "PV_npvs"}
    doubled = dict(original)
    for name in ("FatJet", "PFCands"):
        for field in ("pt", "mass"):
            doubled[name] = ak.with_field(doubled[name], 2 * doubled[name][field], field)
    branches = {name: ak.concatenate([x, doubled[name]]) for name, x in original.items()}
    events = open_events(write_tree(tmp_path / "a.root", branches, "Events"))
    mass = compute(get_mass, events.FatJet)
    assert_nested_close(mass[2:], 2 * mass[:2])
    jets = ak.with_field(events.FatJet, 1.1 * events.FatJet.pt, "pt")
    assert_nested_close(compute(get_mass, jets[[3, 0]]), mass[[3, 0]])
    with pytest.raises(InputError, match="a selection of them is ambiguous"):
        compute(get_mass, ak.with_field(jets, 1.1 * jets.mass, "mass")[[3, 0]])


def test_modified_candidates_are_weighted_exactly_once(events, expected_mass):
    candidates = events.FatJet.constituents.pf

    def scale_momenta(factor):
        scaled = ak.with_field(candidates, candidates.pt * factor, "pt")
        return ak.with_field(scaled, candidates.mass * factor, "mass")

    assert_nested_close(compute(get_mass, scale_momenta(candidates.puppiWeight)), expected_mass)
    assert_nested_close(compute(get_mass, scale_momenta(1.02)), 1.02 * expected_mass)
    with pytest.raises(InputError, match="whether the modified pT"):
        compute(get_mass, scale_momenta(1 + 0.1 * abs(candidates.charge)))
    tracks = candidates[candidates.charge != 0]
    assert_nested_close(compute(get_mass, tracks), sum_mass(tracks, tracks.puppiWeight))
    assert_nested_close(compute(get_mass, events.PFCands[:1]), sum_mass(events.PFCands[:1], 1))


def summarize_inputs(jets):
    vertices = jets.collections["sv"]
    extras = ("d0val", "dzerr", "PFCands_trkQuality", "FatJetPFCands_btagSip3dVal")
    return {name: jets.extras[name].sum(axis=-1) for name in extras} | {
        "mass": jets.mass,
        "charge": jets.charge.sum(axis=-1),
        "sv_mass": vertices.mass,
        "sv_tracks": vertices.extras["ntracks"].sum(axis=-1),
        "columns": jets.per_jet["FatJet_rawFactor"] + jets.per_jet["Pileup_nPU"],
    }


@pytest.mark.parametrize("mode", ["virtual", "dask"])
def test_extras_vertices_and_columns_match_file_reader(full_path, mode):
    keep = ["FatJet_*", "*_trkQuality", "*_btagSip3dVal", "Pileup_nPU"]
    sample = jetjax.load(full_path, keep=keep)
    expected = compute(summarize_inputs, sample[sample.per_jet["FatJet_pt"] > 1400])
    jets = open_events(full_path, mode=mode).FatJet
    actual = compute(summarize_inputs, jets[jets.pt > 1400])
    for name, values in actual.items():
        values = values.compute(scheduler="sync") if mode == "dask" else values
        assert_allclose(ak.flatten(values).to_numpy(), expected[name], rtol=1e-5, atol=1e-5)
        assert ak.flatten(values).to_numpy().dtype == expected[name].dtype


def test_chs_and_generator_jets_have_no_puppi_weights(full_path):
    events = open_events(full_path)
    for name in ("Jet", "GenJetAK8"):
        sample = jetjax.load(full_path, jets=name)
        actual = ak.flatten(compute(lambda j: j.pt, events[name]), axis=None)
        assert_allclose(actual.to_numpy(), sample.jets.pt, rtol=1e-5)
    jets = events.Jet[:, :1]
    assert_nested_close(compute(get_mass, jets.constituents.pf), sum_mass(jets.constituents.pf, 1))


@pytest.mark.parametrize("mode", ["virtual", "dask"])
def test_standard_nanoaod_gives_none_for_unlinked_and_truncated_jets(path, tmp_path, mode):
    """CMSSW's own tables, with weighted momenta: jet 1 of each event has no links."""
    source = open_events(path, mode="eager")
    candidates, links = source.PFCands, source.FatJetPFCands
    fields = {x: candidates[x] for x in ("eta", "phi", "pdgId")}
    fields |= {x: candidates[x] * candidates.puppiWeight for x in ("pt", "mass")}
    is_dropped = (links.jetIdx == 1) | ((ak.local_index(links) == 0) & (np.arange(10) == 4))
    jet_fields = {x: source.FatJet[x] for x in ("pt", "eta", "phi", "mass", "nConstituents")}
    branches = {x: source[x] for x in ("run", "luminosityBlock", "event")} | {
        "PFCand": ak.zip(fields),
        "FatJetPFCand": ak.zip({"jetIdx": links.jetIdx, "pfCandIdx": links.pFCandsIdx})[
            ~is_dropped
        ],
        "GenPartCand": ak.zip(fields),
        "GenJetAK8GenPartCand": ak.zip(
            {"genJetIdx": links.jetIdx, "genPartCandIdx": links.pFCandsIdx}
        ),
        "FatJet": ak.zip(jet_fields),
        "GenJetAK8": ak.zip(jet_fields),
    }
    standard_path = write_tree(tmp_path / "a.root", branches, "Events")
    events = open_events(standard_path, nanoevents.NanoAODSchema, mode=mode)
    actual = [compute(get_mass, events[name]) for name in ("FatJet", "GenJetAK8")]
    actual = [x.compute(scheduler="sync") if mode == "dask" else x for x in actual]
    expected = sum_mass(source.FatJet.constituents.pf, source.FatJet.constituents.pf.puppiWeight)
    index = ak.local_index(expected)
    assert_nested_close(
        actual[0], expected.mask[(index > 1) | ((index == 0) & (np.arange(10) != 4))]
    )
    assert_nested_close(actual[1], expected)


@pytest.mark.parametrize(
    ("function", "further_branches"),
    [
        (lambda j: features.soft_drop(j).mass, set()),
        (lambda j: j.extras["d0val"].sum(axis=-1), {"PFCands_d0", "PFCands_d0Err"}),
    ],
)
def test_only_used_branches_are_read(path, function, further_branches):
    access_log = []
    compute(function, open_events(path, access_log=access_log).FatJet)
    lazy = compute(function, open_events(path, mode="dask").FatJet)
    (lazy_branches,) = dak.necessary_columns(lazy).values()
    for branches in ({x.branch for x in access_log}, lazy_branches):
        actual = {x for x in branches if "PFCands_" in x or x == "FatJet_nConstituents"}
        assert actual == MASS_BRANCHES | further_branches
        assert "FatJet_tau2" not in branches


def test_required_but_unused_field_is_provided(events, expected_mass):
    def get_mass_of_charged_jets(jets):
        jets.require("charge", by="this test")
        return jets.mass

    assert_nested_close(compute(get_mass_of_charged_jets, events.FatJet), expected_mass)


@pytest.mark.slow
def test_pretrained_tagger_takes_impact_parameters_of_candidates(shared, path, monkeypatch):
    monkeypatch.setenv("JETJAX_MODELS", str(shared / "weaver"))
    tagger = jetjax.load_tagger("particlenet-full")
    actual = tagger(open_events(path).FatJet.constituents.pf)
    expected = compute(tagger, jetjax.load(path))
    assert_allclose(ak.flatten(actual).to_numpy(), expected, rtol=1e-4, atol=1e-7)


def test_plain_array_works_in_map_partitions(shared):
    lists = ak.unflatten(
        jetjax.load(shared / "layouts/top40.npz")[:6].jets.to_awkward(), [2, 0, 3, 1]
    )
    lazy = dak.from_awkward(lists, 2)
    expected = ak.Array([[97.760, 174.308], [], [70.699, 44.830, 162.607], [187.130]])
    for actual in (dak.map_partitions(partial(compute, get_mass), lazy), compute(get_mass, lazy)):
        assert_nested_close(actual.compute(scheduler="sync"), expected)


@pytest.mark.parametrize(
    ("select_array", "message"),
    [
        (lambda events: events.SV, "do not link SV to constituents.*FatJet, GenJetAK8, Jet"),
        (lambda events: events.FatJetPFCands, "FatJetPFCands is a link table"),
        (lambda events: events.FatJet[["pt", "eta", "phi", "rawFactor"]], "they are jets"),
        (lambda events: events.PFCands[events.PFCands.pt > 1], "whether PUPPI weights apply"),
        (lambda events: ak.with_field(events.FatJet, 0.5, "eta"), "eta and phi of no FatJet"),
        (lambda events: ak.Array(events.FatJet.layout), "no longer refers"),
    ],
)
def test_array_that_is_not_linked_jets_is_rejected(full_path, select_array, message):
    with pytest.raises(InputError, match=message):
        compute(get_mass, select_array(open_events(full_path)))


def test_from_awkward_rejects_nanoevents(events):
    for array in (events.FatJet, ak.flatten(events.FatJet.constituents.pf)):
        with pytest.raises(InputError, match="is a collection of NanoEvents"):
            Jets.from_awkward(array)
