"""The settings, callbacks, augmentation, precision and resumption of `train`."""

import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from tensorboardX import SummaryWriter

import jetjax
from jetjax import InputError
from jetjax._compile import target_platform
from jetjax.runs.checkpoints import load_checkpoint, save_checkpoint
from jetjax.settings import SETTINGS
from jetjax.taggers.model import Model
from jetjax.training.dispatch import Dispatcher
from jetjax.training.steps import build_algorithm
from jetjax.workflows.train import _has_bfloat16_gpu, _resolve_settings
from tests.commands import call_cli
from tests.dispatches import iterate_dispatches
from tests.test_manual import ROOT, read_code_blocks
from tests.toys import SIMPLE_TAGGER

KEYWORDS_OF_0_2_0 = """
    val test target init freeze decorrelate decorrelate_strength epochs batch_size patience
    learning_rate schedule warmup weight_decay bfloat16 seed split_seed val_fraction test_fraction
    match_pt extrapolate radius signal background classes against label_column weight_column
""".split()  # noqa: SIM905


class StopTrainingError(Exception):
    pass


def stop_training(metrics):
    raise StopTrainingError


def test_every_setting_is_a_documented_keyword_flag_and_key(capsys, tmp_path):
    assert SETTINGS.keys() >= set(KEYWORDS_OF_0_2_0)
    _, help_text, _ = call_cli(capsys, "train", "--help")
    for name in SETTINGS:
        assert name in inspect.signature(jetjax.train).parameters
        assert f"    {name}: " in jetjax.train.__doc__
        assert f"--{name.replace('_', '-')} " in help_text
    path = tmp_path / "settings.toml"
    path.write_text('signal = ["a", 1]\nbackground = "bc"\nwarmup = 1\nbfloat16 = false\n')
    expected = {"signal": ["a", 1], "background": "bc", "warmup": 1.0, "bfloat16": False}
    assert jetjax.read_settings(path) == expected


def test_callbacks_history_and_tensorboard_receive_each_epochs_metrics(toys, tmp_path, monkeypatch):
    received, scalars = [], {}
    monkeypatch.setattr(
        SummaryWriter, "add_scalar", lambda _, tag, x, epoch: scalars.update({(tag, epoch): x})
    )
    settings = {"epochs": 2, "schedule": "cosine", "warmup": 0, "learning_rate": 0.05}
    run = jetjax.train(
        SIMPLE_TAGGER, toys, tmp_path, callbacks=[received.append], match_pt=False, **settings
    )
    assert received == [epoch.to_metrics() for epoch in jetjax.Run(tmp_path).history]
    validation = jetjax.split_sample(toys).validation
    expected_auc = roc_auc_score(validation.labels, run.tagger.logit(validation.jets))
    best = min(received, key=lambda metrics: metrics["validation_loss"])
    assert_allclose(best["validation_auc"], expected_auc)
    # An epoch has 7 steps.
    expected_rates = 0.05 * (1 + np.cos(np.pi * np.array([6, 13]) / 14)) / 2
    assert_allclose([metrics["learning_rate"] for metrics in received], expected_rates, 1e-4)
    assert best["jets_per_second"] > run.provenance.jets["train"] / best["seconds"]
    for name in ("validation_auc", "learning_rate", "jets_per_second"):
        assert scalars[name, 2] == received[1][name]
    with pytest.raises(InputError, match="`callbacks` must be a list"):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path, callbacks=print)


def test_weights_and_biases_example_logs_each_epoch_to_a_stand_in(toys, tmp_path, monkeypatch):
    logged = []

    class StandInRun:
        def __enter__(self):
            return self

        def __exit__(self, *_):
            logged.append("finished")

        def log(self, data, step=None):
            logged.append((step, data["validation_auc"]))

    train = jetjax.train
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda project: StandInRun()))
    monkeypatch.setattr(
        jetjax, "train", lambda *_, out, **options: train(SIMPLE_TAGGER, toys, tmp_path, **options)
    )
    (code,) = read_code_blocks(ROOT / "docs/training.md", "py")
    exec(code, {})
    history = jetjax.Run(tmp_path).history
    assert logged == [*((x.epoch, x.validation_auc) for x in history), "finished"]


def shift_pt(jets, key):
    return jets.shifted(jax.random.normal(key, jets.mask.shape))


def run_steps(sample, device_count, platform="cpu", step_count=None, **options):
    """Return the state and the loss after one dispatch of three steps."""
    algorithm = build_algorithm(Model(SIMPLE_TAGGER), optax.adam(0.01), 7, **options)
    ((batches, count),) = iterate_dispatches(sample[:20], 7, 3, device_count=device_count)
    train = Dispatcher(algorithm, jax.devices()[:device_count]).train
    with target_platform(platform):
        return jax.device_get(train(algorithm.init(), batches, step_count or count))


def test_augmentation_is_independent_of_device_count(toys):
    one_device, two_devices = (run_steps(toys, count, augment=shift_pt) for count in (1, 2))
    chex.assert_trees_all_close(one_device, two_devices, rtol=1e-4, atol=1e-5)
    assert abs(one_device[1] / run_steps(toys, 1)[1] - 1) > 0.01


@pytest.mark.slow
def test_augmentation_applies_to_training_jets_only_and_identifies_the_run(toys, tmp_path):
    tagger = replace(SIMPLE_TAGGER, augment=shift_pt)
    options = {"optimizer": optax.sgd(0.0), "epochs": 2}
    augmented = jetjax.train(tagger, toys, tmp_path / "a", **options).history
    plain = jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "b", **options).history
    assert_allclose(augmented[1].validation_loss, plain[1].validation_loss, rtol=1e-6)
    assert_allclose(plain[0].train_loss, plain[1].train_loss, rtol=1e-6)
    assert abs(augmented[0].train_loss - augmented[1].train_loss) > 1e-4
    assert abs(augmented[0].train_loss - plain[0].train_loss) > 1e-3
    other = replace(tagger, augment=lambda jets, key: jets.shifted(0.1))
    with pytest.raises(InputError, match=r"other code \(augment\)"):
        jetjax.train(other, toys, tmp_path / "a", **options)


@pytest.mark.slow
def test_named_augmentations_apply_to_training_jets_only(toys, tmp_path):
    options = {"optimizer": optax.sgd(0.0), "epochs": 2}
    run = jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "a", augment="smear, drop", **options)
    first, second = run.history
    assert first.validation_loss == second.validation_loss
    assert abs(first.train_loss - second.train_loss) > 1e-4
    assert jetjax.read_settings(run.folder / "settings.toml")["augment"] == "smear, drop"
    with pytest.raises(InputError, match=r"augment.*'flip'"):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "b", augment="rotate,flip")


def test_recipe_applies_unless_it_is_overridden_or_an_optax_optimizer_is_given():
    def resolve_recipe(stated, has_optimizer=False):
        settings = _resolve_settings(stated, jetjax.named_tagger("pfn"), None, has_optimizer)
        return settings.schedule, settings.warmup, settings.weight_decay

    assert resolve_recipe({}) == ("cosine", 1, 0.1)
    assert resolve_recipe({"schedule": "constant", "weight_decay": 0}) == ("constant", 0, 0)
    assert resolve_recipe({}, has_optimizer=True) == ("constant", 0, 0)


def test_fixed_length_loop_of_accelerators_ignores_padding_steps(toys):
    expected = run_steps(toys, 1, "cpu", step_count=2)
    assert expected[0].step == 2
    chex.assert_trees_all_close(run_steps(toys, 1, "cuda", step_count=2), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("capability", "expected"), [("9.0", True), ("12.0", True), ("7.5", False), ("gfx90a", False)]
)
def test_bfloat16_requires_ampere_or_later(monkeypatch, capability, expected):
    assert not _has_bfloat16_gpu()
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=capability)])
    assert _has_bfloat16_gpu() == expected


def test_bfloat16_default_is_recorded_and_survives_resuming_on_a_cpu(toys, tmp_path, monkeypatch):
    tagger = replace(SIMPLE_TAGGER, bfloat16=True)
    with monkeypatch.context() as patch:
        patch.setattr("jetjax.workflows.train._has_bfloat16_gpu", lambda: True)
        with pytest.raises(StopTrainingError):
            jetjax.train(tagger, toys, tmp_path / "gpu", callbacks=[stop_training])
    resumed = jetjax.train(tagger, toys, tmp_path / "gpu")
    on_cpu = jetjax.train(tagger, toys, tmp_path / "cpu")
    assert (resumed.record.training.bfloat16, on_cpu.record.training.bfloat16) == (True, False)
    assert resumed.history[-1].train_loss != on_cpu.history[-1].train_loss
    assert_allclose(resumed.history[-1].train_loss, on_cpu.history[-1].train_loss, rtol=0.02)


def test_checkpoint_of_0_2_0_within_an_epoch_restarts_that_epoch(toys, tmp_path):
    with pytest.raises(StopTrainingError):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path / "old", callbacks=[stop_training])
    path = tmp_path / "old/checkpoints/7"
    arrays, metadata = load_checkpoint(path)
    progress = {"history": metadata["history"], "jets": 128, "summed_loss": 90.0, "seconds": 1.0}
    save_checkpoint(path, arrays, progress)
    resumed, uninterrupted = (
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path / x) for x in ("old", "new")
    )
    assert [x.train_loss for x in resumed.history] == [x.train_loss for x in uninterrupted.history]
