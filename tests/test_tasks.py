"""Multiclass classification, regression, custom losses, batch statistics and fine-tuning."""

import re
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Sample, Tuning, nets
from jetjax.features.clouds import compute_relative_coordinates
from jetjax.taggers import TAGGERS, get_option_names
from jetjax.taggers.model import Model
from jetjax.tasks import MulticlassClassification, Regression
from jetjax.training.dispatch import Dispatcher
from jetjax.training.fine_tuning import build_head_model
from jetjax.training.losses import adapt_custom_loss
from jetjax.training.steps import build_algorithm
from tests.dispatches import iterate_dispatches
from tests.toys import SIMPLE_TAGGER, make_toy_jets, make_toy_sample, stack_mass_and_pt

CLASS_NAMES = ("qcd", "w", "top")


@pytest.fixture(scope="module")
def multiclass_sample():
    labels = np.arange(600) % 3
    return Sample(make_toy_jets(600, prongs=1 + labels), labels, radius=0.8, classes=CLASS_NAMES)


@pytest.fixture(scope="module")
def multiclass_run(multiclass_sample, tmp_path_factory):
    inputs = [
        multiclass_sample[multiclass_sample.labels == n].replace(
            labels=None, classes=[CLASS_NAMES[n]]
        )
        for n in (2, 1, 0)
    ]
    directory = tmp_path_factory.mktemp("three")
    return jetjax.train(
        SIMPLE_TAGGER, inputs, directory / "run", learning_rate=0.05, schedule="cosine"
    )


@pytest.mark.parametrize("name", TAGGERS)
def test_every_tagger_supports_multiclass_and_frozen_regression(name):
    options = {"radius": 0.8} if "radius" in get_option_names(name) else {}
    options |= {"inputs": "kin"} if "inputs" in get_option_names(name) else {}
    definition, jets = jetjax.named_tagger(name, **options), make_toy_jets(5)

    def compute_outputs(task):
        model = Model(replace(definition, tuning=Tuning()), task=task)
        return model(jets) if task.classes else build_head_model(model)(jets)

    shapes = [
        nnx.eval_shape(lambda task=task: compute_outputs(task)).shape
        for task in (MulticlassClassification(CLASS_NAMES), Regression())
    ]
    assert shapes == [(5, 3), (5,)]


def test_multiclass_run_supports_predict_evaluate_and_compare(
    multiclass_run, multiclass_sample, tmp_path
):
    run, metrics = multiclass_run, multiclass_run.metrics
    assert (run.classes, metrics["against"], list(metrics["by_class"])) == (
        CLASS_NAMES[::-1],
        "qcd",
        ["top", "w"],
    )
    assert metrics["accuracy"] > 0.5
    columns = jetjax.predict(run, multiclass_sample)
    scores = np.asarray(run.tagger(multiclass_sample.jets))
    assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)
    assert_allclose(columns["score_w"], scores[:, 1], atol=1e-5)
    assert_array_equal(columns["label"], 2 - multiclass_sample.labels)
    assert_allclose(jetjax.evaluate(run, multiclass_sample).metrics["auc"], metrics["auc"])
    page = jetjax.compare(run, tmp_path, against="w").read_text()
    assert all(x in page for x in ("Rejection of w", "Confusion matrix", "ROC curves"))
    assert all(len(repr(x).splitlines()) < 5 for x in (run, run.tagger, jetjax.evaluate(run)))
    assert "top, w, qcd" in repr(run.tagger)


def test_multiclass_saliency_is_the_gradient_of_one_class(multiclass_run, multiclass_sample):
    tagger, jets = multiclass_run.tagger, multiclass_sample[:4].jets
    with pytest.raises(InputError, match="set `of_class` to one of"):
        jetjax.saliency(tagger, jets)

    def compute_log_odds(log_pt):
        probability = tagger(jets.shifted(log_pt))[:, 1]
        return jnp.log(probability / (1 - probability)).sum()

    expected = jax.jit(jax.grad(compute_log_odds))(jnp.zeros(jets.mask.shape))
    assert_allclose(jetjax.saliency(tagger, jets, "w").log_pt, expected, atol=1e-4)
    explanation = jetjax.explain(multiclass_run, multiclass_sample, of_class="w")
    is_w = np.isin(
        explanation.sample.fingerprints,
        multiclass_sample.fingerprints[multiclass_sample.labels == 1],
    )
    assert_array_equal(explanation.classes["signal"], np.flatnonzero(is_w))
    assert_allclose(explanation.scores, tagger(explanation.sample.jets)[:, 1], atol=1e-5)


def test_regression_with_per_jet_input_is_robust_to_outliers(toys, tmp_path):
    pile_up = np.random.default_rng(0).uniform(0, 0.5, 600).astype(np.float32)
    target = toys.jets.mass + 40 - 60 * pile_up
    columns = {"pile_up": pile_up, "true_mass": np.where(np.arange(600) % 50, target, 1e5)}
    sample = toys.replace(labels=None, per_jet=columns)
    tagger = replace(
        SIMPLE_TAGGER, features=lambda x: stack_mass_and_pt(x).at[:, 1].set(x.per_jet["pile_up"])
    )
    settings = {"epochs": 12, "learning_rate": 0.05, "schedule": "cosine", "target": "true_mass"}
    run = jetjax.train(tagger, sample, tmp_path / "run", **settings)
    assert run.metrics["resolution"] < run.metrics["baseline"]["jet_mass"]["resolution"] / 3
    assert run.history[-1].validation_resolution < run.history[0].validation_resolution / 3
    assert_allclose(run.metrics["response"], 1, atol=0.02)
    predicted = jetjax.compute(jetjax.load_tagger(tmp_path / "run", tagger), sample)
    assert_array_equal(jetjax.predict(run, sample)["prediction"], predicted)
    assert np.median(abs(predicted - target)) < 2
    assert "Response and resolution" in jetjax.compare(run, tmp_path).read_text()
    for name, message in (("true_pt", "no column 'true_pt'"), ("bad", "jet 3: bad is not finite")):
        bad = sample.replace(per_jet={"bad": np.where(np.arange(600) == 3, np.nan, target)})
        with pytest.raises(InputError, match=message):
            jetjax.train(SIMPLE_TAGGER, bad, tmp_path / "bad", target=name)


class SetNet(nnx.Module):
    def __init__(self, rngs, use_batch_norm):
        self.first, self.head = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.norm = (
            nnx.BatchNorm(4, momentum=0.5, use_fast_variance=False, rngs=rngs)
            if use_batch_norm
            else None
        )
        self.dropout = nets.Dropout(0 if use_batch_norm else 0.3, rngs=rngs)

    def __call__(self, inputs):
        x, mask = self.first(inputs["values"]), inputs["mask"][..., None]
        x = self.norm(x, mask=mask) if self.norm else x
        return self.head(self.dropout(jnp.where(mask, nnx.tanh(x), 0).sum(axis=1)))


def build_set_tagger(use_batch_norm, tuning):
    def compute_features(jets):
        return {"values": compute_relative_coordinates(jets), "mask": jets.mask}

    return jetjax.Tagger(compute_features, lambda rngs: SetNet(rngs, use_batch_norm), tuning=tuning)


def compute_coupled_loss(outputs, labels, columns):
    """Return the cross-entropy plus the squared covariance of the logit with a column."""
    logit, weights = outputs[:, 1] - outputs[:, 0], columns["weight"] / columns["weight"].sum()
    covariance = weights @ ((logit - weights @ logit) * columns["mass"])
    return weights @ optax.sigmoid_binary_cross_entropy(logit, labels) + covariance**2


with jax.enable_x64():
    JETS = make_toy_jets(11, slots=60, dtype=float)
    SAMPLE = Sample(
        JETS, np.arange(11) % 2, np.linspace(0.5, 2, 11), per_jet={"mass": JETS.mass / 50}
    )


def run_train_step(tagger, loss, device_count=2):
    """Return the weights after one step on 11 jets, with batch_size=15."""
    algorithm = build_algorithm(Model(tagger), optax.sgd(1.0), 15, loss and adapt_custom_loss(loss))
    ((batches, step_count),) = iterate_dispatches(SAMPLE, 15, device_count=device_count)
    dispatcher = Dispatcher(algorithm, jax.devices()[:device_count])
    return jax.device_get(dispatcher.train(algorithm.init(), batches, step_count)[0].weights)


def test_coupled_loss_and_batch_statistics_match_flax_without_padding(x64):
    tagger = build_set_tagger(use_batch_norm=True, tuning=Tuning(2, crop=True))
    model = Model(tagger)

    def compute_loss(model):
        columns = SAMPLE.per_jet | {"weight": SAMPLE.weights}
        return compute_coupled_loss(model(JETS), SAMPLE.labels, columns)

    gradients = nnx.jit(nnx.grad(compute_loss))(model)
    expected = jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), gradients)
    actual = run_train_step(tagger, compute_coupled_loss)
    chex.assert_trees_all_close(actual.params, expected, atol=1e-5)
    chex.assert_trees_all_close(actual.buffers, nnx.state(model, nnx.BatchStat), atol=1e-6)
    assert abs(model.net.norm.mean[...]).max() > 1e-3


@pytest.mark.parametrize("loss", [None, compute_coupled_loss])
def test_sharded_microbatches_match_full_batch_with_dropout(x64, loss):
    full_batch = run_train_step(build_set_tagger(False, Tuning()), loss, device_count=1)
    microbatched = run_train_step(build_set_tagger(False, Tuning(2, True)), loss)
    chex.assert_trees_all_close(microbatched, full_batch, atol=1e-4)


def test_custom_loss_receives_per_jet_columns(toys, tmp_path):
    def compute_inverted_loss(outputs, labels, columns):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, columns["other"])

    sample = toys.replace(per_jet={"other": 1 - toys.labels})
    assert (
        jetjax.train(
            SIMPLE_TAGGER, sample, tmp_path, loss=compute_inverted_loss, learning_rate=0.05
        ).metrics["auc"]
        < 0.2
    )


def test_init_restores_weights_scaling_and_training_jets(simple_run, toys, tmp_path):
    # These jets would give a different feature scaling, and their classes are in reverse order.
    fresh = make_toy_sample(400, seed=1)
    data = Sample.concatenate([fresh.replace(jets=fresh.jets.shifted(0.2)), toys[:200]])
    data = data.replace(labels=1 - data.labels, classes=("top", "qcd"))
    options = {"init": simple_run, "learning_rate": 1e-9, "epochs": 1, "split_seed": 1}
    run = jetjax.train(SIMPLE_TAGGER, data, tmp_path / "run", **options)
    assert_allclose(run.tagger(toys.jets), simple_run.tagger(toys.jets), atol=1e-4)
    assert not simple_run.has_seen(run.test_scores["fingerprint"]).any()
    assert run.has_seen(toys.fingerprints)[simple_run.has_seen(toys.fingerprints)].all()
    with pytest.raises(InputError, match=r"epochs = 1, not 2; .*init"):
        jetjax.train(SIMPLE_TAGGER, data, tmp_path / "run", **options | {"epochs": 2})
    with pytest.raises(InputError, match="the run in `init` was trained on"):
        jetjax.train(SIMPLE_TAGGER, fresh, tmp_path / "leak", init=simple_run, test=toys)


@pytest.mark.slow
def test_freeze_trains_only_the_head_and_computes_the_backbone_once(
    multiclass_sample, toys, tmp_path
):
    calls = []

    def compute_counted_features(jets):
        jax.debug.callback(lambda: calls.append(None))
        return {"values": compute_relative_coordinates(jets), "mask": jets.mask}

    tagger = replace(
        build_set_tagger(True, Tuning()), features=compute_counted_features, batch_size=64
    )
    first = jetjax.train(tagger, toys, tmp_path / "first", epochs=1)
    counts = []
    for epochs in (1, 3):
        calls.clear()
        run = jetjax.train(
            tagger,
            multiclass_sample,
            tmp_path / str(epochs),
            init=first,
            freeze=True,
            epochs=epochs,
            learning_rate=0.05,
        )
        counts.append(len(calls))
    assert counts[0] == counts[1]
    before, after = (
        x.tagger.model.get_variables() for x in (first, jetjax.Run(run.folder, tagger))
    )
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"net-head-kernel", "net-head-bias"}
    assert after["net-head-bias"].shape == (3,)
    assert run.history[-1].train_loss < run.history[0].train_loss


def test_compare_lists_differing_settings_and_groups_seeds(simple_run, toys, tmp_path):
    sample = toys.replace(classes=("qcd", "top"))
    seeded = jetjax.train(SIMPLE_TAGGER, sample, tmp_path / "seeded", learning_rate=0.05, seed=1)
    decayed = jetjax.train(
        SIMPLE_TAGGER, sample, tmp_path / "decayed", learning_rate=0.05, weight_decay=0.1
    )
    page = jetjax.compare([simple_run, seeded, decayed], tmp_path).read_text()
    settings = page.partition("Settings that differ")[2]
    assert re.findall(r"<tr><td>([\w ]+)</td>", settings) == ["seed", "weight_decay"]
    aucs = [x.metrics["auc"] for x in (simple_run, seeded)]
    assert f"<td>run, seeded</td><td>{np.mean(aucs):.4f} ± {np.std(aucs, ddof=1):.4f}" in page
