"""Protection against data leakage, and against use outside a tagger's domain of validity."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jetjax
from jetjax import InputError, Sample
from tests.toys import SIMPLE_TAGGER, make_toy_jets, make_toy_sample, stack_mass_and_pt


def scale_momenta(sample, factor):
    return sample.replace(jets=sample.jets.shifted(np.log(factor)))


@pytest.mark.slow
def test_training_events_are_recognized_under_another_detector(generated, tmp_path):
    detected = [
        jetjax.generate(x, 40, tmp_path / x, detector="cms", workers=1)
        for x in ("top_500", "qcd_500")
    ]
    assert not np.isin(*(jetjax.load(x).fingerprints for x in (detected, generated))).any()
    with pytest.raises(InputError, match="from the same events as test jets"):
        jetjax.train(SIMPLE_TAGGER, generated, tmp_path / "a", test=detected, extrapolate=True)
    with pytest.raises(InputError, match=r"different detectors \(cms, none\)"):
        jetjax.train(SIMPLE_TAGGER, [detected[0], generated[1]], tmp_path / "a")
    run = jetjax.train(SIMPLE_TAGGER, generated, tmp_path / "run", test_fraction=0.4)
    with pytest.raises(
        InputError, match="have detector cms, but the run was trained with detector none"
    ):
        jetjax.compare(run, tmp_path, detected)
    unseen = jetjax.evaluate(run, detected, extrapolate=True).unseen
    event_ids = jetjax.load(detected).event_ids
    training_ids = np.setdiff1d(jetjax.load(generated).event_ids, run.test_scores["event_id"])
    assert_array_equal(unseen, ~np.isin(event_ids, training_ids))
    assert (~unseen).sum() > 15


def test_split_with_small_effective_sample_size_is_rejected(simple_run, toys, tmp_path):
    heavy = toys.replace(weights=np.where(np.arange(600) == 123, 1e6, 1))
    with pytest.raises(InputError, match=r"sample size of 1\.0 .* jet 123 has a weight of 1e\+06"):
        jetjax.train(SIMPLE_TAGGER, heavy, tmp_path / "run")
    with pytest.raises(
        InputError, match=r"(validation|test) split contain only [1-4] of the class signal"
    ):
        jetjax.train(
            SIMPLE_TAGGER, toys[(toys.labels == 0) | (np.arange(600) < 40)], tmp_path / "run"
        )
    with pytest.raises(InputError, match="jet 123 has a weight"):
        jetjax.evaluate(simple_run, make_toy_sample(600, seed=1).replace(weights=heavy.weights))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_pt_spectra_are_matched_by_default(tmp_path):
    labels = np.arange(4000) % 2
    sample = Sample(make_toy_jets(4000).shifted(0.35 * labels[:, None]), labels)
    pt_only_tagger = replace(
        SIMPLE_TAGGER, features=lambda x: stack_mass_and_pt(x)[:, [1, 1]], learning_rate=0.01
    )
    default, unmatched, matched = (
        jetjax.train(pt_only_tagger, sample, tmp_path / str(match_pt), match_pt=match_pt)
        for match_pt in (None, False, True)
    )
    assert unmatched.metrics["auc"] > 0.68
    assert default.test_scores["logit"].std() < unmatched.test_scores["logit"].std() / 5
    assert_array_equal(default.test_scores["logit"], matched.test_scores["logit"])
    assert_array_equal(default.test_scores["weight"], 1)
    scores = default.test_scores
    assert_allclose(default.metrics["auc"], roc_auc_score(scores["label"], scores["logit"]))
    assert_allclose(default.metrics["matched"]["auc"], matched.metrics["auc"])
    assert abs(matched.metrics["auc"] - 0.5) < 0.06
    assert "matched" not in unmatched.metrics
    assert "With matched pT spectra" in jetjax.compare([default, unmatched], tmp_path).read_text()
    disjoint = Sample(make_toy_jets(4000).shifted(3.0 * labels[:, None] - 2), labels)
    with pytest.raises(InputError, match=r"hardly overlap; `match_pt=False`"):
        jetjax.train(pt_only_tagger, disjoint, tmp_path / "apart")


def test_equal_pt_spectra_are_not_reweighted(simple_run):
    assert "matched" not in simple_run.metrics


def test_jets_outside_pt_range_are_rejected_or_marked_extrapolated(simple_run, tmp_path, caplog):
    held_out = make_toy_sample(600, seed=1)
    for factor in (8, 1e-3):
        for command in (
            jetjax.predict,
            jetjax.evaluate,
            lambda run, x: jetjax.compare(run, tmp_path, x),
        ):
            with pytest.raises(
                InputError, match=r"over half of the jets lie outside .*extrapolate"
            ):
                command(simple_run, scale_momenta(held_out, factor))
    assert jetjax.predict(simple_run, scale_momenta(held_out, 1e-3), extrapolate=True)[
        "extrapolated"
    ].all()
    low, high = simple_run.tagger.domain.pt
    rescaled = scale_momenta(held_out, 2)
    outside = (rescaled.jets.pt < low) | (rescaled.jets.pt > high)
    assert 10 < outside.sum() < 300
    assert_array_equal(jetjax.predict(simple_run, rescaled)["extrapolated"], outside)
    assert f"{outside.sum()} of 600 jets lie outside" in caplog.text
    assert jetjax.evaluate(simple_run, rescaled).metrics["extrapolated"] == outside.sum()


def test_compute_validates_radius_for_any_function_of_a_tagger(simple_run, toys):
    tagger = simple_run.tagger
    for function in (tagger, tagger.logit, lambda jets: jetjax.saliency(tagger, jets)):
        with pytest.raises(
            InputError, match=re.escape("radius 0.4, but the run was trained with radius 0.8")
        ):
            jetjax.compute(function, toys.replace(radius=0.4))


@pytest.mark.parametrize("name", ["pfn", "efn", "transformer"])
def test_set_network_inputs_depend_on_jet_pt_only_if_requested(name):
    jets = make_toy_jets(4)
    for use_jet_pt in (False, True):
        inputs = jetjax.named_tagger(name, jet_pt=use_jet_pt).features
        change = abs(inputs(jets.shifted(0.4))["particles"] - inputs(jets)["particles"]).max()
        assert (change > 0.3) if use_jet_pt else (change < 1e-2)
