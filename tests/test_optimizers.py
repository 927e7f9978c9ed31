"""The named optimizers, gradient clipping and the schedule "flat-decay"."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jetjax
from jetjax.settings import OPTIMIZER_NAMES, Settings
from jetjax.training.optimizers import (
    add_schedule_and_weight_decay,
    create_named_optimizer,
    create_relative_schedule,
)
from tests.commands import call_cli
from tests.test_training_loop import StopTrainingError, stop_training
from tests.toys import SIMPLE_TAGGER

PARAMS = {"w": np.array([[1.0, 2, -1], [0.5, -2, 3]], "f"), "b": np.array([1.0, -1], "f")}


def make_settings(**values):
    return Settings.from_values(
        {"epochs": 10, "batch_size": 1, "patience": 1, "learning_rate": 0.1} | values
    )


def run_optimizer(optimizer, params):
    def apply_step(index, carry):
        params, state = carry
        gradients = jax.tree.map(lambda x: index * jnp.cos(x), getattr(params, "fast", params))
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(1, 16, apply_step, (params, optimizer.init(params)))[0]


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_named_optimizer_matches_optax_with_its_own_schedule_and_decay(name):
    settings = make_settings(optimizer=name, schedule="cosine", warmup=0, weight_decay=0.3)
    rate, mask = optax.cosine_decay_schedule(0.1, 20), {"w": True, "b": False}
    reference = {
        "adamw": optax.adamw(rate, weight_decay=0.3, mask=mask),
        "lion": optax.lion(rate, weight_decay=0.3, mask=mask),
        "muon": optax.contrib.muon(rate, weight_decay=0.3, consistent_rms=0.2),
        "ranger": optax.chain(
            optax.scale_by_radam(b1=0.95, eps=1e-5),
            optax.add_decayed_weights(0.3, mask),
            optax.scale_by_learning_rate(rate),
        ),
    }[name]
    reference = optax.chain(optax.clip_by_global_norm(1.0), reference)
    if name == "ranger":
        params = optax.LookaheadParams.init_synced(PARAMS)
        expected = run_optimizer(optax.lookahead(reference, 6, 0.5), params).fast
    else:
        expected = run_optimizer(reference, PARAMS)
    optimizer = create_named_optimizer(name, settings.max_gradient_norm, 0.1)
    actual = run_optimizer(add_schedule_and_weight_decay(optimizer, settings, 2), PARAMS)
    for key in PARAMS:
        assert_allclose(actual[key], expected[key], atol=1e-4)


def test_flat_decay_is_constant_for_70_percent_and_ends_at_1_percent():
    schedule = create_relative_schedule(make_settings(schedule="flat-decay", warmup=0), 10)
    assert_allclose(schedule(np.array([0, 70, 85, 100])), [1, 1, 0.1, 0.01], rtol=1e-5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimizer": "sgd"}, "adamw, lion, muon, ranger"),
        ({"max_gradient_norm": 2}, "requires a name in `optimizer`"),
        ({"optimizer": "lion", "max_gradient_norm": -1}, "max_gradient_norm must be finite"),
    ],
)
def test_invalid_optimizer_settings_are_rejected(values, message):
    with pytest.raises(jetjax.InputError, match=message):
        make_settings(**values)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "ranger"])
def test_named_optimizer_learns_and_resumes(toys, tmp_path, name):
    settings = {"optimizer": name, "learning_rate": 0.1, "epochs": 8}
    with pytest.raises(StopTrainingError):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path, callbacks=[stop_training], **settings)
    assert jetjax.train(SIMPLE_TAGGER, toys, tmp_path, **settings).metrics["auc"] > 0.85
    with pytest.raises(jetjax.InputError, match=f"optimizer = '?{name}'?, not '?lion"):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path, **settings | {"optimizer": "lion"})


@pytest.mark.slow
def test_optimizer_flags_are_recorded_in_the_settings_file(toy_file, capsys, tmp_path):
    flags = "--m", "3", "--epochs", "1", "--optimizer", "lion", "--max-gradient-norm", "0"
    assert call_cli(capsys, "train", "nbody", toy_file, *flags, "--out", tmp_path)[0] == 0
    settings = jetjax.read_settings(tmp_path / "settings.toml")
    assert (settings["optimizer"], settings["max_gradient_norm"]) == ("lion", 0)
    assert settings["learning_rate"] == jetjax.named_tagger("nbody").learning_rate / 10
    assert jetjax.train(**settings, out=tmp_path).record.training.optimizer == "lion"
