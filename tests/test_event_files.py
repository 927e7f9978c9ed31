"""Conversion of HepMC, Delphes and NanoAOD events to jets."""

import bz2
import gzip
import lzma
import re

import awkward as ak
import numpy as np
import pyhepmc
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError
from jetjax.io import store
from jetjax.io.events import hepmc

CUTS = {"radius": 0.4, "pt_min": 10, "eta_max": 2.5, "workers": 1}
HEPMC2, HEPMC3 = "hepmc/rivet_testApi.hepmc", "hepmc/hepmc3tests_ReaderFactory5.hepmc"


@pytest.fixture
def convert(tmp_path):
    """A function that converts files, or bytes saved as `name`, and loads the store."""

    def convert_and_load(source, name="events.hepmc", **options):
        if isinstance(source, bytes):
            (tmp_path / name).write_bytes(source)
            source = tmp_path / name
        out = tmp_path / f"store{len(list(tmp_path.glob('store*')))}"
        return jetjax.load(jetjax.convert(source, out, **CUTS | options))

    return convert_and_load


@pytest.mark.parametrize(
    ("name", "jet_count", "max_pt", "total_pt"),
    [
        ("hepmc/g4pythia.hepmc", 21, 45.695, 441.49),
        ("hepmc/hepmc3tests_inputIO6.hepmc", 2, 12.947, 24.41),
        ("hepmc/sherpa_13TeV_146weights.hepmc", 24, 696.176, 2020.72),
        (HEPMC2, 27, 104.116, 1070.28),
        (HEPMC3, 27, 104.116, 1070.28),
        ("hepmc/mg5_pythia8_ttbar_last_event.hepmc", 6, 73.481, 320.70),
        ("hepmc/sk_example_HS.hepmc.zst", 43, 162.064, 1122.65),
        ("root/delphes_ttbar.root", 70, 250.127, 3663.84),
    ],
)
def test_jets_match_independent_parser(shared, convert, name, jet_count, max_pt, total_pt):
    pt = convert(shared / name).jets.pt
    assert len(pt) == jet_count
    assert_allclose([pt.max(), pt.sum()], [max_pt, total_pt], atol=6e-3)


@pytest.mark.parametrize(
    ("name", "tree", "branch"),
    [
        ("delphes_pileup", "Delphes", "ParticleFlowCandidate/ParticleFlowCandidate.PT"),
        ("pfnano_rntuple", "Events", "PFCands_pt"),
    ],
)
def test_every_candidate_is_clustered(shared, convert, name, tree, branch):
    particles = re.match("[A-Za-z]+", branch)[0]
    jets = convert(shared / f"root/{name}.root", particles=particles, pt_min=0, eta_max=None).jets
    expected = ak.ravel(uproot.open(shared / f"root/{name}.root")[tree][branch].array())
    assert_allclose(
        np.sort(jetjax.kinematics.pt(jets.p4[jets.mask])),
        np.sort(expected[expected > 0]),
        rtol=1e-5,
    )
    assert jets.extras["d0val"][jets.charge != 0].any()
    assert not jets.extras["d0val"][jets.charge == 0].any()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hepmc/hepmc2tests_various.hepmc", r"various\.hepmc: event \d+ .*malformed"),
        ("root/nanoAOD_2015_CMS_Open_Data_ttbar.root", "has no jet constituents"),
        ("lhe/madgraph5-3.5.8-pp_to_jj.lhe.gz", "generate --lhe"),
        ("README.md", "is not HepMC2"),
        ("missing*.hepmc", "no file matches"),
    ],
)
def test_unsupported_file_raises_and_writes_nothing(shared, convert, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        convert(shared / name)
    assert not list(tmp_path.iterdir())


def test_events_without_jets_give_empty_store(shared, convert, tmp_path, caplog):
    empty = convert(shared / "hepmc/LHCb_MinBias_HepMC.txt.gz")
    assert "is empty, because no jet passed the cut `pt_min`: 27 events read" in caplog.text
    assert (jetjax.info(empty)["jets"], empty.radius) == (0, 0.4)
    assert len(ak.from_parquet(jetjax.write_features(empty, "charge", tmp_path / "a.pq"))) == 0
    assert len(jetjax.load([empty, convert(shared / HEPMC2)])) == 27


def rewrite_hepmc(source, path, version, momentum_unit, length_unit):
    with pyhepmc.open(source) as events, pyhepmc.open(path, "w", format=version) as file:
        for event in events:
            event.set_units(momentum_unit, length_unit)
            file.write(event)
    return path


def test_jets_are_independent_of_hepmc_version_and_units(shared, convert, tmp_path):
    source, units = shared / "hepmc/mg5_pythia8_ttbar_last_event.hepmc", pyhepmc.Units
    expected = convert(source)
    assert expected.jets.vertex.any()
    for version, *file_units in (("hepmc3", units.GEV, units.MM), ("hepmc2", units.MEV, units.CM)):
        actual = convert(rewrite_hepmc(source, tmp_path / version, version, *file_units))
        assert_array_equal(actual.event_ids, expected.event_ids)
        for name in ("p4", "vertex"):
            values = (np.sort(getattr(x.jets, name), axis=1) for x in (actual, expected))
            assert_allclose(*values, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "sk_example_HS.hepmc.zst",
        "sherpa_13TeV_146weights.hepmc",
        "LHCb_MinBias_HepMC.txt.gz",
        "hepmc3tests_inputIO6.hepmc",
    ],
)
def test_particles_match_pyhepmc(shared, name):
    parsed = hepmc.read_block(next(hepmc.iterate_blocks(shared / "hepmc" / name)), truth=True)
    with pyhepmc.open(shared / "hepmc" / name) as file:
        for row, event in zip(range(4), file, strict=False):
            scale = 1e-3 if event.momentum_unit == pyhepmc.Units.MEV else 1
            final_state = [x for x in event.particles if x.status == 1]
            expected = [
                [x.pid, *(scale * np.array(x.momentum)), *list(x.production_vertex.position)[:3]]
                for x in final_state
            ]
            actual = parsed.particles[parsed.particles.event == row]
            assert_allclose(
                sorted(np.column_stack([actual.pdg_id, actual.p4, actual.vertex]).tolist()),
                sorted(expected),
            )
            last_pions = [
                x
                for x in event.particles
                if x.pid == 111 and 111 not in [y.pid for y in x.children]
            ]
            assert (parsed.truth.pdg_id[parsed.truth.event == row] == 111).sum() == len(last_pions)


@pytest.mark.parametrize("version", [HEPMC2, HEPMC3])
@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("crlf", lambda x: x.replace(b"\n", b"\r\n")),
        ("cr", lambda x: x.replace(b"\n", b"\r")),
        ("bom", lambda x: b"\xef\xbb\xbf" + x),
        ("no footer", lambda x: x[: x.rindex(b"HepMC::")]),
        ("no last newline", bytes.rstrip),
        ("blank lines", lambda x: x.replace(b"\n", b"\n\n")),
        ("trailing spaces", lambda x: x.replace(b"\n", b"  \n")),
        ("a.gz", gzip.compress),
        ("a.bz2", bz2.compress),
        ("a.xz", lzma.compress),
        ("unnamed gzip", gzip.compress),
    ],
)
def test_whitespace_encoding_and_compression_do_not_change_jets(
    shared, convert, version, name, transform
):
    assert (
        convert(transform((shared / version).read_bytes()), name).digest()
        == convert(shared / version).digest()
    )


def test_concatenated_file_in_small_blocks_matches_glob(shared, convert, tmp_path, monkeypatch):
    texts = [(shared / x).read_bytes() for x in (HEPMC2, HEPMC3)]
    for number, text in enumerate(texts):
        (tmp_path / f"part{number}.hepmc").write_bytes(text)
    separate = convert(tmp_path / "part*.hepmc", workers=2)
    monkeypatch.setattr("jetjax.io.events.hepmc._CHARACTERS_PER_BLOCK", 5000)
    monkeypatch.setattr("jetjax.io.text._CHUNK", 700)
    assert len(separate) == 54
    assert convert(b"".join(texts)).digest() == separate.digest()


def make_hepmc3(event_numbers, pt):
    """Return a HepMC3 file in GeV, in which each event has two collimated photons of this pT."""
    particles = f"P 1 0 22 {pt} 0 0 {pt} 0 1\nP 2 0 22 {0.96 * pt} {0.28 * pt} 0 {pt} 0 1\n"
    events = "".join(f"E {number} 0 2\nU GEV MM\n{particles}" for number in event_numbers)
    return f"HepMC::Version 3.02.05\nHepMC::Asciiv3-START_EVENT_LISTING\n{events}".encode()


def test_declared_gev_is_trusted_for_15_tev_jets(convert):
    jets = convert(make_hepmc3([1, 2], 7500)).jets
    assert_allclose(jets.pt, [7500 * np.hypot(1.96, 0.28)] * 2, rtol=1e-6)


def test_hepmc_event_numbers_above_32_bits_are_exact(convert):
    event_numbers = [7, 2**31 + 7, 2**32 + 8, 2**53 + 1]
    assert convert(make_hepmc3(event_numbers, 50)).per_jet["event"].tolist() == event_numbers


@pytest.mark.parametrize("version", [HEPMC2, HEPMC3])
def test_truncation_at_any_offset_names_the_event(shared, tmp_path, version):
    text = (shared / version).read_bytes()
    third, fourth = [x.end() for x in re.finditer(rb"\n(?=E )", text)][2:4]
    line_ends = [x.end() for x in re.finditer(rb"\n", text) if third < x.end() < fourth]
    for end in [*range(third + 2, fourth, 37), *line_ends, fourth - 1]:
        (tmp_path / "truncated").write_bytes(text[:end])
        with pytest.raises(InputError, match="at position 3"):
            [hepmc.read_block(block) for block in hepmc.iterate_blocks(tmp_path / "truncated")]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            lambda x: re.sub(rb"(\nP 10021 22) \S+", rb"\1 nan", x),
            r"event \d+ .*particle \d+ .*not finite",
        ),
        (lambda x: re.sub(rb"(\nP 10021 22) \S+", rb"\1 1,5", x), "malformed number.*1,5"),
        (lambda x: x.replace(b"U GEV", b"U TEV"), "units"),
        (lambda x: x[: x.index(b"\nE ") + 1], "contains no events"),
        (lambda x: gzip.compress(x)[:3000], "truncated"),
        (lambda x: b"", "is empty"),
    ],
)
def test_corrupt_hepmc_error_names_file_and_cause(shared, convert, transform, message):
    with pytest.raises(InputError, match=rf"events\.hepmc: .*{message}"):
        convert(transform((shared / HEPMC2).read_bytes()))


def test_truncated_root_file_raises(shared, convert):
    with pytest.raises(InputError, match=r"cut\.root: is truncated"):
        convert((shared / "root/delphes_ttbar.root").read_bytes()[:600_000], "cut.root")


def test_weight_defaults_to_nominal_and_is_selectable_by_name(shared, convert):
    path = shared / "hepmc/sherpa_13TeV_146weights.hepmc"
    lines = [x.split() for x in path.read_text().splitlines() if x.startswith("E ")]
    assert set(convert(path).weights) <= {float(line[-2]) for line in lines}
    assert set(convert(path, weight="MEWeight").weights) <= {float(line[-146]) for line in lines}
    with pytest.raises(InputError, match="has no weight 'nope'"):
        convert(path, weight="nope")


@pytest.mark.parametrize(
    "name", ["hepmc/mg5_pythia8_ttbar_last_event.hepmc", "root/delphes_ttbar.root"]
)
def test_match_selects_jets_near_truth_particle(shared, convert, name):
    unmatched, matched = (convert(shared / name, match=x) for x in (None, [5, -5]))
    assert 0 < len(matched) <= 2 * len(set(unmatched.event_ids))
    assert np.isin(matched.fingerprints, unmatched.fingerprints).all()
    displaced = [
        (np.linalg.norm(x.jets.vertex, axis=-1) > 0.3).sum(axis=1).mean()
        for x in (unmatched, matched)
    ]
    assert displaced[1] > 1.3 * displaced[0]


def test_every_jet_is_stored_or_counted(shared, tmp_path):
    def get_counts(name, **cuts):
        out = jetjax.convert(
            shared / "hepmc/g4pythia.hepmc", tmp_path / name, radius=0.4, workers=1, **cuts
        )
        return store.read_manifest(out).counts

    counts = get_counts("cut", pt_min=10, eta_max=2.5, leading=2)
    assert (counts["events"], counts["empty"], counts["jets"] + counts["leading"]) == (10, 3, 21)
    assert (
        sum(counts[x] for x in ("jets", "pt_min", "eta_max", "leading"))
        == get_counts("all", pt_min=0)["jets"]
    )


def test_detector_applies_only_to_generator_particles(shared, convert):
    jets = convert(shared / "hepmc/sk_example_HS.hepmc.zst", detector="cms").jets
    assert set(np.unique(abs(jets.pdg_id[jets.mask]))) <= {11, 13, 22, 130, 211}
    with pytest.raises(InputError, match="contains detector-level particles"):
        convert(shared / "root/delphes_ttbar.root", detector="cms")


def test_dask_conversion_matches_local_conversion(shared, convert):
    from distributed import LocalCluster

    files = [shared / HEPMC3, shared / "hepmc/g4pythia.hepmc"]
    cluster_options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, processes=False, **cluster_options) as cluster:
        actual = convert(files, workers=None, scheduler=cluster.scheduler_address)
    assert actual.digest() == convert(files).digest()
