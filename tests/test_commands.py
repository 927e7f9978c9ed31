"""The command line: outputs, reports and error messages."""

import json
import re
import shutil
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jetjax
from jetjax.evaluation.explanation import explain_jets
from jetjax.evaluation.rounding import format_with_error
from jetjax.taggers import TAGGERS
from jetjax.taggers.model import Model
from tests.commands import build_command, call_cli, start_process, wait_for_process
from tests.toys import shuffle_constituents


@pytest.fixture(scope="module")
def runs(toy_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    options = {
        "nbody": {"m": 3, "epochs": 5},
        "cnn": {"pixels": 33, "epochs": 1},
        "efn": {"epochs": 1},
    }
    return {
        name: jetjax.train(name, toy_file, directory / name, **options[name]) for name in options
    }


@pytest.fixture
def run_successfully(capsys):
    def run_command(*arguments):
        status, out, errors = call_cli(capsys, *arguments)
        assert status == 0, errors
        return out + errors

    return run_command


@pytest.mark.slow
def test_info_predict_and_features_match_the_python_api(
    run_successfully, runs, toys, toy_file, tmp_path
):
    summary = json.loads(run_successfully("info", toy_file, "--json"))
    assert (summary["jets"], summary["labels"]) == (600, {"signal": 300, "background": 300})
    run_successfully(
        "predict", runs["nbody"].folder, toy_file, "--out", tmp_path / "scores.parquet"
    )
    run_successfully(
        "features", toy_file, "--set", "nbody", "--m", 3, "--out", tmp_path / "taus.parquet"
    )
    scores, taus = (pd.read_parquet(tmp_path / f"{x}.parquet") for x in ("scores", "taus"))
    assert_allclose(scores.score, runs["nbody"].tagger(toys.jets), atol=1e-5)
    assert_array_equal(scores.label, toys.labels)
    assert list(taus)[-5:] == jetjax.features.nbody_names(3)


def test_settings_file_reproduces_the_run(run_successfully, runs, tmp_path):
    settings = runs["nbody"].folder / "settings.toml"
    assert "test AUC" in run_successfully(
        "train", "--config", settings, "--out", tmp_path / "again"
    )
    assert jetjax.Run(tmp_path / "again").metrics == runs["nbody"].metrics
    again = run_successfully(
        "train", "--config", settings, "--option", "m=3", "--out", tmp_path / "again"
    )
    assert "nothing to do" in again


def test_report_is_self_contained_and_escapes_names(run_successfully, runs, tmp_path):
    markup_directory = tmp_path / "<b>$x_$&"
    shutil.copytree(runs["nbody"].folder, markup_directory)
    run_successfully(
        "compare", markup_directory, runs["cnn"].folder, "--out", tmp_path, "--figures"
    )
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;$x_$&amp;" in page
    assert all(x.startswith("data:") for x in re.findall(r'(?:src|href)="([^"]{5})', page))
    assert format_with_error(*(runs["cnn"].metrics[x] for x in ("auc", "auc_error"))) in page
    assert not re.search(r"> ?(inf|nan)\b", page)
    assert {"roc_curves", "correlations", "average_images", "mass_sculpting"} < {
        x.stem for x in tmp_path.glob("*.png") if x.with_suffix(".pdf").read_bytes()[:4] == b"%PDF"
    }


@pytest.mark.slow
def test_compare_requires_data_if_test_splits_differ(runs, toys, tmp_path):
    other = jetjax.train("nbody", toys, tmp_path / "other", m=3, epochs=1, split_seed=1)
    with pytest.raises(jetjax.InputError, match="has different test jets"):
        jetjax.compare([runs["nbody"], other], tmp_path)
    assert (
        "that were used in training"
        in jetjax.compare([runs["nbody"], other], tmp_path, toys).read_text()
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info missing.npz", "missing.npz: no such file"),
        ("info taken", "taken: is not a jetjax store"),
        ("generate top_50 --jets 5 --out out", "top_50: no such recipe"),
        ("generate top_500 --jets 0 --out out", "jets must be at least 1"),
        ("generate top_500 --jets 5 --out taken", "taken: already holds another result"),
        ("generate top_500 --jets 5 --out out --detector atlas", "unknown detector 'atlas'"),
        ("generate top_500 --jets 5 --out out --sed 1", "--sed"),
        ("features {toys} --set taus --out out.csv", "unknown feature set 'taus'"),
        ("train nbdy {toys} --out out", "unknown tagger 'nbdy'"),
        ("train tjet {toys} --m 3 --out out", "tjet has no option 'm'"),
        ("train nbody {toys} --option m=many --out out", "option m cannot be 'many'"),
        ("train nbody {toys} --out taken", "taken: already holds another result"),
        ("train nbody bare.npz --signal 1 --background 7 --out out", "no jet is of class 7"),
        ("train nbody signal.npz --out out", "signal.npz: these jets contain no background"),
        ("train cnn bare.npz --out out", "bare.npz: does not state its jet radius.*--radius"),
        ("train cnn {toys} --radius 1.5 --out out", "have radius 0.8, not 1.5"),
        ("train 2pcnn-full bare.npz --out out", "bare.npz: 2pcnn-full needs .* charge and vertex"),
        ("train nbody {toys} --freeze --out out", "--freeze requires --init"),
        ("train --config typo.toml --out out", "typo.toml: .*unknown field `epoch`"),
        ("predict taken {toys} --out out.csv", "taken: is not a jetjax run"),
        (
            "predict {cnn} wide.npz --out out.csv",
            "radius 1.5, but the run was trained with radius 0.8",
        ),
        ("import-2pcnn bare.npz --out out", "bare.npz: is not an HDF5 file"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    capsys, monkeypatch, runs, toys, toy_file, tmp_path, line, message
):
    monkeypatch.chdir(tmp_path)
    np.savez("bare", p4=toys.jets.p4, label=toys.labels)
    np.savez("signal", p4=toys.jets.p4, label=np.ones(600))
    np.savez("wide", p4=toys.jets.p4, radius=1.5)
    (tmp_path / "typo.toml").write_text("epoch = 3")
    (tmp_path / "taken/mine").mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    status, _, errors = call_cli(
        capsys, *line.format(toys=toy_file, cnn=runs["cnn"].folder).split()
    )
    assert status != 0
    assert re.fullmatch(rf"jetjax: .*{message}.*\n", errors)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_saliency_matches_finite_differences_of_the_logit(
    run_successfully, runs, toy_file, tmp_path
):
    run = runs["efn"]
    explanation = jetjax.explain(run, toy_file)
    assert_array_equal(explanation.sample.fingerprints, run.test_scores["fingerprint"])
    jets = explanation.sample.jets
    step = np.arange(jets.slots) == 3
    with jax.enable_x64():
        jets = replace(jets, p4=jets.p4.astype(float))
        up, down = (np.asarray(run.tagger.logit(jets.shifted(x * step))) for x in (1e-7, -1e-7))
    assert_allclose(explanation.saliency.log_pt[:, 3], (up - down) / 2e-7, atol=1e-4)
    assert explanation.pairs is None
    run_successfully("explain", run.folder, toy_file, "--out", tmp_path)
    assert (tmp_path / "report.html").read_text().count("<img") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal", "letter", "auc"),
    [("w", "w", 0.951), pytest.param("top", "t", 0.955, marks=pytest.mark.release)],
)
def test_imported_2pcnn_reproduces_auc_on_shuffled_constituents(
    run_successfully, shared, tmp_path, signal, letter, auc
):
    run_successfully(
        "import-2pcnn",
        shared / f"2pcnn/wgts_2pcnn_fatjet_{letter}_vs_q.h5",
        "--out",
        tmp_path / "run",
    )
    jets = jetjax.load([shared / f"jets/delphes_{x}.npz" for x in (signal, "quark")]).jets
    scores = jetjax.compute(
        jetjax.load_tagger(tmp_path / "run"), shuffle_constituents(jetjax.Jets.from_p4(jets.p4))[0]
    )
    assert_allclose(roc_auc_score(np.arange(3000) < 1500, scores), auc, atol=1e-3)


@pytest.mark.slow
def test_pair_analysis_finds_the_two_prong_peak():
    tagger = jetjax.TrainedTagger(Model(jetjax.named_tagger("2pcnn")))
    jets = jetjax.Jets.from_ptetaphim([[50.0, 5.0, 100.0]], [[0.0, 0.7, 0.21]], 0.0)
    pairs = explain_jets(tagger, jetjax.Sample(jets)).pairs
    assert pairs.groomed.tolist() == [[True, False, True]]
    edges, all_pairs, top_pairs = pairs.delta_r["all"]
    assert_allclose(all_pairs.sum(axis=1), [1 / 3, 2 / 3, 0])
    assert edges[all_pairs[0].argmax()] < 0.21 < edges[all_pairs[0].argmax() + 1]
    is_prong_pair = (np.sort(pairs.indices, axis=-1) == [0, 2]).all(axis=-1)
    assert_allclose(
        top_pairs[0].sum(), pairs.outputs[is_prong_pair].sum() / pairs.outputs.sum(), rtol=1e-5
    )


def test_train_help_lists_every_tagger(run_successfully):
    listed_names = run_successfully("train", "--help").partition("Taggers:")[2]
    assert "".join(listed_names.split()).split(",") == list(TAGGERS)


def test_repeated_command_uses_the_executable_cache(monkeypatch, toy_file, tmp_path):
    monkeypatch.setenv("JETJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    first, second = (
        wait_for_process(
            start_process(
                *build_command("features", toy_file, "--set", "charge", "--out", tmp_path / out)
            )
        )
        for out in ("first.csv", "second.csv")
    )
    assert "XLA compilation" in first
    assert "XLA compilation" not in second
