"""`train`: splits, weights, schedules, batches and early stopping."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jetjax
from jetjax import InputError, Sample, features
from jetjax.settings import Settings
from jetjax.tasks.spectra import compute_matched_weights
from jetjax.training.dispatch import Dispatcher
from jetjax.training.optimizers import add_schedule_and_weight_decay, create_relative_schedule
from jetjax.training.splits import split_by_event
from tests.toys import SIMPLE_TAGGER, make_toy_jets, stack_mass_and_pt


@pytest.mark.slow
def test_nbody_reaches_expected_auc_on_reference_top_jets(reference, tmp_path):
    run = jetjax.train("nbody", reference, tmp_path / "run")
    assert run.metrics["auc"] >= 0.95
    test_scores = run.test_scores
    assert_allclose(run.metrics["auc"], roc_auc_score(test_scores["label"], test_scores["logit"]))
    evaluation = jetjax.evaluate(tmp_path / "run", reference)
    assert evaluation.unseen.sum() == len(test_scores["label"])
    assert_allclose(evaluation.scores[evaluation.unseen], test_scores["score"], atol=1e-5)
    losses = [epoch.validation_loss for epoch in run.history]
    assert len(losses) == np.argmin(losses) + 1 + 20


def test_run_saves_weights_with_lowest_validation_loss(toys, tmp_path):
    # Gradient descent for two epochs of seven steps, and then gradient ascent.
    optimizer = optax.sgd(lambda step: jnp.where(step < 14, 0.3, -0.3))
    run = jetjax.train(SIMPLE_TAGGER, toys, tmp_path, optimizer=optimizer, epochs=4, match_pt=False)
    losses = [epoch.validation_loss for epoch in run.history]
    assert np.argmin(losses) == 1
    validation = toys[split_by_event(toys.event_ids, 0, 0.1, 0.2).validation]
    logits = np.asarray(jetjax.load_tagger(tmp_path, SIMPLE_TAGGER).logit(validation.jets))
    jet_losses = np.logaddexp(0, (1 - 2 * validation.labels) * logits)
    assert_allclose(
        np.mean([jet_losses[validation.labels == x].mean() for x in (0, 1)]), losses[1], 1e-5
    )


def test_schedule_and_weight_decay_match_optax_adamw():
    settings = Settings(10, 1, 1, 0.1, 0, 0, 0.1, 0.2, None, "cosine", 2.0, 0.3)
    factors = np.array([create_relative_schedule(settings, 5)(step) for step in range(51)])
    assert_allclose(factors[:11], np.arange(1, 12) / 11, rtol=1e-5)
    assert_allclose(factors[10:], (1 + np.cos(np.linspace(0, np.pi, 41))) / 2, atol=1e-6)
    adamw = optax.adamw(
        lambda step: 0.1 * jnp.asarray(factors)[step],
        weight_decay=0.3,
        mask={"w": True, "b": False},
    )

    def run_optimizer(optimizer):
        def apply_step(_, carry):
            updates, state = optimizer.update(jax.tree.map(jnp.cos, carry[0]), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
        return jax.lax.fori_loop(0, 20, apply_step, (params, optimizer.init(params)))[0]

    chex.assert_trees_all_close(
        run_optimizer(add_schedule_and_weight_decay(optax.adam(0.1), settings, 5)),
        run_optimizer(adamw),
        atol=1e-5,
    )


def test_split_depends_only_on_event_id_and_seed():
    events = np.repeat(np.arange(5000), 2)
    splits = split_by_event(events, 0, 0.1, 0.2)
    assert_allclose([len(x) / 1e4 for x in splits], [0.7, 0.1, 0.2], atol=0.02)
    assert sum(len(set(events[x])) for x in splits) == 5000
    assert set(events[::-1][split_by_event(events[::-1], 0, 0.1, 0.2).test]) == set(
        events[splits.test]
    )
    assert np.isin(split_by_event(events, 1, 0.1, 0.2).test, splits.test).mean() < 0.3


def test_train_accepts_custom_tagger_optimizer_and_loss(toys, tmp_path):
    def compute_loss(outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)

    options = {"optimizer": optax.sgd(0.3), "loss": compute_loss}
    run = jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "run", **options)
    assert run.metrics["auc"] > 0.85
    training = toys[split_by_event(toys.event_ids, 0, 0.1, 0.2).train]
    assert_allclose(
        run.tagger.model.scaling[0].mean, stack_mass_and_pt(training.jets).mean(axis=0), rtol=1e-5
    )
    assert_array_equal(
        jetjax.load_tagger(tmp_path / "run", SIMPLE_TAGGER)(toys.jets), run.tagger(toys.jets)
    )
    assert jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "run", **options).metrics == run.metrics
    assert list((tmp_path / "run/tensorboard").iterdir())
    for data, overrides, message in (
        (toys, {"optimizer": optax.sgd(0.2)}, "other code"),
        (toys, {"seed": 1}, "seed = 0, not 1"),
        (toys[1:], {}, "other data"),
    ):
        with pytest.raises(InputError, match=message):
            jetjax.train(SIMPLE_TAGGER, data, tmp_path / "run", **options | overrides)
    with pytest.raises(InputError, match="pass the same Tagger"):
        jetjax.load_tagger(tmp_path / "run")


class LearnedAngularity(nnx.Module):
    def __init__(self):
        self.beta = nnx.Param(jnp.array(1.0))

    def __call__(self, jets):
        return features.angularity(jets, 1.0, self.beta[...])[:, None]


def test_feature_parameters_are_trained_with_net(toys, tmp_path):
    tagger = replace(
        SIMPLE_TAGGER, features=LearnedAngularity(), net=nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    )
    jetjax.train(tagger, toys, tmp_path / "run", learning_rate=0.02)
    assert abs(jetjax.load_tagger(tmp_path / "run", tagger).features.beta[...] - 1) > 0.02
    assert tagger.features.beta[...] == 1


def test_loss_uses_signed_weights_and_counts_each_jet_once(toys, tmp_path):
    weights = np.random.default_rng(0).normal(1, 1, 600)
    sample = toys.replace(weights=weights)[(toys.labels == 0) | (np.arange(600) < 300)]
    run = jetjax.train(
        SIMPLE_TAGGER,
        sample,
        tmp_path / "run",
        optimizer=optax.sgd(0.0),
        epochs=1,
        batch_size=37,
        match_pt=False,
    )
    losses = np.logaddexp(0, (1 - 2 * sample.labels) * np.asarray(run.tagger.logit(sample.jets)))
    splits = split_by_event(sample.event_ids, 0, 0.1, 0.2)
    for rows, actual in zip(
        splits, (run.history[0].train_loss, run.history[0].validation_loss), strict=False
    ):
        by_class = [rows[sample.labels[rows] == label] for label in (0, 1)]
        assert_allclose(
            actual,
            np.mean([np.average(losses[x], weights=sample.weights[x]) for x in by_class]),
            rtol=1e-5,
        )


def test_explicit_validation_and_test_samples_are_preserved(toys, tmp_path):
    run = jetjax.train(
        SIMPLE_TAGGER, toys[:400], tmp_path / "a", val=toys[400:500], test=toys[500:]
    )
    assert run.provenance.jets == {"train": 400, "validation": 100, "test": 100}
    assert_array_equal(run.test_scores["fingerprint"], toys.fingerprints[500:])
    with pytest.raises(InputError, match="of the test jets are also train jets"):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "b", test=toys[500:])


def test_non_finite_loss_stops_training_and_preserves_checkpoint(toys, tmp_path):
    diverging_optimizer = optax.sgd(lambda step: jnp.where(step < 8, 0.01, jnp.inf))
    with pytest.raises(InputError, match=r"loss became nan in epoch 2: .*last good checkpoint"):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "a", optimizer=diverging_optimizer)
    assert [path.name for path in (tmp_path / "a/checkpoints").iterdir()] == ["7"]
    singular = replace(SIMPLE_TAGGER, features=lambda jets: jnp.log(stack_mass_and_pt(jets) - 50))
    with pytest.raises(InputError, match=r"toys: jet \d+: feature \[0\] is not finite"):
        jetjax.train(singular, toys, tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_matched_weights_equalize_pt_spectra():
    labels = np.arange(8000) % 2
    sample = Sample(make_toy_jets(8000).shifted(0.3 * labels[:, None]), labels)
    pt = sample.jets.pt
    weights = compute_matched_weights(pt, labels, sample.weights, np.arange(6000))
    assert roc_auc_score(labels, pt) > 0.65
    assert abs(roc_auc_score(labels[6000:], pt[6000:], sample_weight=weights[6000:]) - 0.5) < 0.03


def test_second_epoch_does_not_retrace(toys, tmp_path):
    def count_traces(epochs):
        calls = []

        def compute_loss(outputs, labels):
            calls.append(None)
            return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)

        jetjax.train(SIMPLE_TAGGER, toys, tmp_path / str(epochs), epochs=epochs, loss=compute_loss)
        return len(calls)

    assert count_traces(1) == count_traces(2)


def record_dispatches(monkeypatch, events):
    """Make `train` take two steps per dispatch, and append to `events` what the host does."""

    class RecordedArray:
        def __init__(self, name, values):
            self.name, self.values = name, values

        def __float__(self):
            return float(np.asarray(self))

        def __array__(self, *_, **__):
            events.append(f"fetch {self.name}")
            return np.asarray(self.values)

    class RecordingDispatcher(Dispatcher):
        def __init__(self, algorithm):
            super().__init__(algorithm)
            train = self.train

            def record_train(state, batches, step_count):
                assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(batches))
                events.append("train")
                state, loss = train(state, batches, step_count)
                return state, RecordedArray("loss", loss)

            self.train = record_train

        def start_poll(self, *flags):
            events.append("poll")
            return RecordedArray("poll", super().start_poll(*flags))

    monkeypatch.setattr("jetjax.training.fitting.Dispatcher", RecordingDispatcher)
    monkeypatch.setattr("jetjax.training.batches._DISPATCH_FEATURES", 128)


def test_host_never_waits_for_the_latest_dispatch_before_sending_the_next(
    toys, tmp_path, monkeypatch
):
    events = []
    record_dispatches(monkeypatch, events)
    jetjax.train(SIMPLE_TAGGER, toys, tmp_path, epochs=1, batch_size=64)
    dispatch = ["poll", "train", "fetch poll"]
    validation = ["poll", "fetch poll"]
    assert events == [*dispatch, *[*dispatch, "fetch loss"] * 3, "fetch loss", *validation]
