"""Stores and runs written by earlier releases. Every release must open them: never regenerate them.

`runs_0.2.0.tar.xz` holds one run of each named tagger, trained by release 0.2.0 on `store_1` for
one epoch. Before testing, each array of over 2,000 weights was replaced by its first 997 values,
tiled, so that it compresses. `runs_0.3.0.tar.xz` holds a run of each net that 0.3.0 added.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax

FIXTURES = Path(__file__).parent / "fixtures"
TAGGERS_OF_0_2_0 = [
    *("nbody", "efp", "tjet", "cnn", "cnn1", "2pcnn", "2pcnn-full", "2pcnn-plus"),
    *("pfn", "efn", "transformer", "particlenet", "part"),
]


@pytest.fixture(scope="module")
def released_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released_runs")
    for path in FIXTURES.glob("runs_*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.mark.parametrize(
    ("tagger_name", "version"),
    [*((x, "0.2.0") for x in TAGGERS_OF_0_2_0), ("lgatr", "0.3.0"), ("part_v3", "0.3.0")],
)
def test_released_run_reproduces_its_stored_logits(released_runs, tagger_name, version):
    run = jetjax.Run(released_runs / tagger_name)
    sample = jetjax.load(FIXTURES / "store_1")
    test_jets = sample[np.isin(sample.fingerprints, run.test_scores["fingerprint"])]
    expected = run.test_scores["logit"]
    assert run.record.tagger == tagger_name.removesuffix("_v3")
    assert run.provenance.versions["jetjax"] == version
    assert expected.std() > 0.01
    # One-pass axes converge to 1e-4, and rounding on another machine may add an iteration.
    tolerance = 4e-3 if tagger_name == "tjet" else 1e-4
    assert_allclose(jetjax.compute(run.tagger.logit, test_jets), expected, rtol=0, atol=tolerance)


def test_repeated_0_2_0_command_keeps_the_training_defaults_of_that_release(released_runs):
    settings = {"epochs": 1, "batch_size": 8, "val_fraction": 0.3, "test_fraction": 0.35}
    run = jetjax.train("pfn", FIXTURES / "store_1", released_runs / "pfn", **settings)
    assert (run.record.training.schedule, run.record.training.learning_rate) == ("constant", 1e-3)
    assert jetjax.named_tagger("pfn").schedule == "cosine"


def test_store_from_0_2_0_keeps_the_signal_that_the_user_stated():
    """It was converted with `signal="qcd", background="top"`."""
    sample = jetjax.load(FIXTURES / "store_2_qcd_signal")
    assert (sample.classes, sample.classes.signal) == (("top", "qcd"), "qcd")
    assert sample.labels.tolist() == [1, 0, 0]


def test_format_3_store_has_its_collections_and_digest():
    sample = jetjax.load(FIXTURES / "store_3")
    vertices = sample.jets.collections["sv"]
    assert sample.fields == ["charge", "vertex", "sv.p4", "sv.dxy", "tracks.p4", "tracks.quality"]
    assert vertices.multiplicity.tolist() == [0, 1, 2, 3]
    assert_allclose(vertices[1].mass, 1.5, rtol=1e-4)
    assert sample.digest() == "3114320bc59ac3d3"


def test_format_1_store_and_run_reproduce_stored_scores():
    sample = jetjax.load(FIXTURES / "store_1")
    run = jetjax.Run(FIXTURES / "run_1")
    assert (len(sample), sample.radius, sample.fields) == (60, 0.8, ["charge", "vertex"])
    assert_allclose(sample.jets.mass, sample.columns()["jet_mass"], rtol=1e-3)
    evaluation = jetjax.evaluate(run, sample)
    assert_array_equal(sample.fingerprints[evaluation.unseen], run.test_scores["fingerprint"])
    # One-pass axes converge to 1e-4, and rounding on another machine may add an iteration.
    assert_allclose(evaluation.scores[evaluation.unseen], run.test_scores["score"], atol=1e-3)
    assert_allclose(evaluation.metrics["auc"], run.metrics["auc"])
    assert len(run.history) == 2
    assert run.record.options["rounded"]  # format 1 did not sum subjet masses exactly
    # `train` would raise if the same data now hashed differently.
    settings = jetjax.read_settings(run.folder / "settings.toml")
    assert jetjax.train(**settings, out=run.folder, rounded=True).metrics == run.metrics


def test_unfinished_format_1_run_resumes(tmp_path):
    shutil.copytree(FIXTURES / "run_1", tmp_path / "run")
    (tmp_path / "run/provenance.json").unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/best")
    # The options of format 1 are given explicitly. A new run would need more jets.
    run = jetjax.train(
        "tjet", FIXTURES / "store_1", tmp_path / "run", epochs=2, rounded=True, match_pt=False
    )
    original = jetjax.Run(FIXTURES / "run_1")
    assert (run.record.format_version, run.history) == (2, original.history)
    assert_allclose(run.test_scores["score"], original.test_scores["score"], atol=1e-3)


def test_format_1_efn_keeps_its_jet_pt_input():
    run = jetjax.Run(FIXTURES / "run_1_efn")
    assert run.record.options == {"jet_pt": True}
    columns = jetjax.predict(run, FIXTURES / "store_1")
    rows = np.isin(jetjax.load(FIXTURES / "store_1").fingerprints, run.test_scores["fingerprint"])
    assert_allclose(columns["logit"][rows], run.test_scores["logit"], atol=1e-5)


def test_format_1_run_can_be_calibrated(toys, tmp_path):
    options = {"mistag": 0.5, "extrapolate": True}
    run = jetjax.calibrate(FIXTURES / "run_1_efn", toys[:200], tmp_path, **options)
    assert run.metrics["extrapolated"] == 0


def test_format_1_run_detects_changed_code_on_its_test_jets():
    unchanged = jetjax.named_tagger("tjet", radius=0.8, rounded=True)
    assert jetjax.load_tagger(FIXTURES / "run_1", unchanged).radius == 0.8
    with pytest.raises(jetjax.InputError, match="trained with other code"):
        jetjax.load_tagger(FIXTURES / "run_1", jetjax.named_tagger("tjet", radius=0.5))


def test_format_2_store_and_run_reproduce_stored_scores():
    sample = jetjax.load(FIXTURES / "store_2")
    run = jetjax.Run(FIXTURES / "run_2")
    assert (sample.classes, sample.detectors) == (("qcd", "w", "top"), ("cms",))
    assert sample.per_jet["event"][0] == 2**63 + 1
    evaluation = jetjax.evaluate(run, sample)
    assert_allclose(evaluation.scores[evaluation.unseen], jetjax.evaluate(run).scores, atol=1e-3)
    settings = jetjax.read_settings(run.folder / "settings.toml")
    assert jetjax.train(**settings, out=run.folder).metrics == run.metrics
