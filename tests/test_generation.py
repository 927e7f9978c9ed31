"""`generate`: recipes, reproducibility, Les Houches input, and agreement with Delphes."""

import gzip
import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, features
from jetjax.io import store
from jetjax.simulation import particle_flow, pythia, recipe

# Pythia is fast without multiparton interactions and hadronization.
FAST_RECIPE = """
label = "dijet"
pythia = [
    "HardQCD:all = on",
    "PhaseSpace:pTHatMin = 300",
    "PartonLevel:MPI = off",
    "HadronLevel:all = off",
]
[jets]
radius = 0.6
pt_min = 200
"""


@pytest.fixture
def fast_recipe(tmp_path):
    (tmp_path / "fast.toml").write_text(FAST_RECIPE)
    return tmp_path / "fast.toml"


def test_generated_jets_pass_recipe_cuts(generated):
    top, qcd = (jetjax.load(x) for x in generated)
    for sample in (top, qcd):
        assert (len(sample), sample.radius) == (150, 1.5)
        assert 500 <= sample.jets.pt.min() < sample.jets.pt.max() <= 550
        assert abs(sample.jets.eta).max() < 1
        assert len(set(sample.event_ids)) == 150
        assert not np.isin(abs(sample.jets.pdg_id), (12, 14, 16)).any()
    assert 165 < np.median(top.jets.mass) < 230
    assert np.median(qcd.jets.mass) < 160


@pytest.mark.parametrize("name", recipe.list_recipes())
def test_pythia_accepts_every_builtin_recipe(name):
    assert pythia.configure_pythia(recipe.load_recipe(name).pythia).settings.hasHardProc()


@pytest.mark.slow
def test_jets_depend_on_seed_but_not_on_workers_or_jet_count(fast_recipe, tmp_path):
    from distributed import LocalCluster

    def generate_digest(name, jets=600, **options):
        return jetjax.load(jetjax.generate(fast_recipe, jets, tmp_path / name, **options))[
            :550
        ].digest()

    expected = generate_digest("one", workers=1)
    assert generate_digest("two", workers=2) == expected
    assert generate_digest("more", jets=700, workers=1) == expected
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        assert generate_digest("dask", scheduler=cluster.scheduler_address) == expected
    assert generate_digest("other", workers=1, seed=1) != expected
    with pytest.raises(InputError, match=r"seed\b.*0.*1"):
        generate_digest("one", seed=1)


@pytest.mark.parametrize(
    "text",
    [FAST_RECIPE.replace("\n", x) for x in ("\r\n", "\r")]
    + ["\ufeff" + FAST_RECIPE, FAST_RECIPE.replace("= on", "=\xa0on")],
)
def test_recipe_ignores_line_endings_bom_and_no_break_spaces(fast_recipe, tmp_path, text):
    (tmp_path / "other.toml").write_bytes(text.encode())
    assert recipe.load_recipe(tmp_path / "other.toml") == recipe.load_recipe(fast_recipe)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pt_min", "ptmin", "unknown field `ptmin`"),
        ("HardQCD:all", "HardQDC:all", "does not recognize"),
        ("all = on", "all = onn", "must be on or off"),
        ("= 300", "= 300,5", "parses the setting"),
        ('"HardQCD:all = on",', "", "no hard process is enabled"),
        ("radius = 0.6", "radius = -1", "radius"),
    ],
)
def test_invalid_recipe_raises_and_writes_nothing(fast_recipe, tmp_path, old, new, message):
    fast_recipe.write_text(FAST_RECIPE.replace(old, new))
    with pytest.raises(InputError, match=rf"fast\.toml: .*{message}"):
        jetjax.generate(fast_recipe, 5, tmp_path / "out", workers=1)
    assert list(tmp_path.iterdir()) == [fast_recipe]


def test_lhe_events_are_showered_with_their_weights(shared, fast_recipe, tmp_path):
    source = shared / "lhe/powheg-box-v2-trijet.lhe"
    (tmp_path / "crlf.lhe").write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    plain, crlf = (
        jetjax.generate(fast_recipe, None, tmp_path / x.stem, lhe=x, pt_min=5, workers=1)
        for x in (source, tmp_path / "crlf.lhe")
    )
    assert store.read_manifest(plain).counts["events"] == 100
    sample = jetjax.load(plain)
    assert sample.digest() == jetjax.load(crlf).digest()
    assert 15 <= len(set(sample.event_ids[sample.weights < 0])) <= 22
    assert np.median(sample.jets.pt) < 50  # so the recipe's hard process is disabled


def test_compressed_lhe_loads_and_truncated_lhe_raises(shared, fast_recipe, tmp_path):
    source = shared / "lhe/madgraph5-3.5.8-pp_to_jj.lhe.gz"
    out = jetjax.generate(fast_recipe, 30, tmp_path / "a", lhe=source, pt_min=20, workers=1)
    assert len(jetjax.load(out)) == 30
    text = gzip.decompress(source.read_bytes())
    third_event = text.index(b"<event>", text.index(b"</event>", text.index(b"</event>") + 1))
    for end, message in (
        (third_event + 200, "event 3: is truncated"),
        (third_event, "truncated after event 2"),
    ):
        (tmp_path / "truncated.lhe").write_bytes(text[:end])
        with pytest.raises(InputError, match=message):
            jetjax.generate(None, None, tmp_path / "b", lhe=tmp_path / "truncated.lhe", workers=1)


@jax.jit
def compute_observables(jets):
    track_count = (jets.charge != 0).sum(axis=-1)
    tau = features.nbody_basis(jets, 4)
    ratios = (jetjax.kinematics.safe_divide(tau[:, a], tau[:, b]) for a, b in ((4, 1), (6, 4)))
    return track_count, jets.multiplicity - track_count, jets.pt, jets.mass, *ratios


def assert_similar_distributions(actual, reference):
    actual, reference = (
        np.array(jetjax.compute(compute_observables, jetjax.load(x))) for x in (actual, reference)
    )
    assert_allclose(actual[:2].mean(axis=1), reference[:2].mean(axis=1), rtol=0.05)
    assert_allclose(np.median(actual[2:], axis=1), np.median(reference[2:], axis=1), rtol=0.03)


@pytest.mark.release
def test_cms_detector_matches_stored_delphes_sample(shared, tmp_path):
    actual = jetjax.generate("top", 1500, tmp_path / "top", detector="cms", workers=1)
    assert_similar_distributions(actual, shared / "jets/delphes_top.npz")
    jets = jetjax.load(actual)[:200].jets
    assert set(np.unique(abs(jets.pdg_id[jets.mask]))) == {11, 13, 22, 130, 211}
    assert (np.linalg.norm(jets.vertex, axis=-1) > 1).any(axis=1).mean() > 0.7  # b decays


@pytest.mark.skipif(
    not (os.environ.get("DELPHES_DIR") or shutil.which("DelphesHepMC2")), reason="needs Delphes"
)
def test_cms_detector_matches_delphes_on_same_events(tmp_path):
    assert_similar_distributions(
        *(
            jetjax.generate("light_quark", 1000, tmp_path / x, detector=x)
            for x in ("cms", "delphes")
        )
    )


def test_missing_delphes_error_gives_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("DELPHES_DIR", str(tmp_path))
    with pytest.raises(InputError, match="conda install -c conda-forge delphes"):
        jetjax.generate("w", 5, tmp_path / "out", detector="delphes")


def test_candidates_depend_on_seed_but_not_on_batch():
    events = next(pythia.generate_events(recipe.load_recipe("w").pythia, 1, 3))
    particles = events.particles[events.particles.event == 2]
    single_event = replace(
        events, ids=events.ids[2:], particles=replace(particles, event=0 * particles.event)
    )
    batched = particle_flow.simulate_detector(events, seed=5)
    assert_array_equal(
        batched.p4[batched.event == 2], particle_flow.simulate_detector(single_event, seed=5).p4
    )
    assert batched.p4.sum() != particle_flow.simulate_detector(events, seed=6).p4.sum()
