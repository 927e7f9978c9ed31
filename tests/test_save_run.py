"""`save_run` writes a model from another training loop as a run that every command takes."""

import numpy as np
import onnxruntime
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import jetjax
from jetjax import InputError
from tests.toys import SIMPLE_TAGGER, make_toy_sample


def train_in_own_loop(tagger, sample, output_directory):
    splits = jetjax.split_sample(sample, val_fraction=0.1, test_fraction=0.2, seed=0)
    model = jetjax.build_model(tagger, class_count=2, seed=0, sample=splits.train)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    @nnx.jit
    def take_step(model, optimizer, batch):
        def compute_loss(model):
            logits = model(batch.jets)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
            return (losses * batch.weights).mean()

        optimizer.update(model, nnx.grad(compute_loss)(model))

    for epoch in range(10):
        for batch in jetjax.iterate_batches(splits.train, batch_size=32, seed=epoch):
            take_step(model, optimizer, batch)
    return model, splits, jetjax.save_run(model, splits, output_directory)


@pytest.mark.slow
@pytest.mark.parametrize("tagger", ["efn", SIMPLE_TAGGER], ids=["named", "custom"])
def test_every_command_takes_a_run_from_an_own_loop(tagger, toys, tmp_path):
    # The signal has label 0, which `split_sample` must reverse.
    sample = toys.replace(labels=1 - toys.labels, classes=("top", "qcd"))
    model, splits, run = train_in_own_loop(tagger, sample, tmp_path / "run")
    model.eval()
    outputs = np.asarray(nnx.jit(lambda model, jets: model(jets))(model, splits.test.jets))
    expected = outputs[:, 1] - outputs[:, 0]
    assert run.classes == ("qcd", "top")
    assert_allclose(run.metrics["auc"], roc_auc_score(splits.test.labels, expected), atol=1e-3)
    assert run.metrics["auc"] > 0.8

    path = tmp_path / "run"
    custom = {} if isinstance(tagger, str) else {"tagger": tagger}
    assert_allclose(jetjax.predict(path, splits.test, **custom)["logit"], expected, atol=1e-4)
    assert jetjax.evaluate(path, sample, **custom).unseen.sum() == len(splits.test)
    fresh = make_toy_sample(200, seed=1).replace(classes=("qcd", "top"))
    calibrated = jetjax.calibrate(path, fresh, tmp_path / "calibrated", mistag=0.3, **custom)
    passes = jetjax.predict(calibrated, fresh)["pass_0.3"]
    assert_allclose(passes[fresh.labels == 0].mean(), 0.3)
    assert "ROC curves" in jetjax.compare([path, calibrated], tmp_path / "report").read_text()
    session = onnxruntime.InferenceSession(jetjax.export(run, tmp_path / "tagger.onnx"))
    jets = splits.test.jets
    inputs = {x.name: np.float32(getattr(jets, x.name)) for x in session.get_inputs()}
    assert_allclose(session.run(["logit"], inputs)[0], expected, atol=1e-3)


def test_save_run_repeats_only_the_same_model_and_leaves_it_unchanged(toys, tmp_path):
    splits = jetjax.split_sample(toys)
    model = jetjax.build_model(SIMPLE_TAGGER)
    model.net.deterministic = False
    run = jetjax.save_run(model, splits, tmp_path)
    assert not model.net.deterministic
    assert jetjax.save_run(model, splits, tmp_path).metrics == run.metrics
    with pytest.raises(InputError, match="holds a run with"):
        jetjax.save_run(jetjax.build_model(SIMPLE_TAGGER, seed=1), splits, tmp_path)


def test_edited_built_in_model_is_saved_as_a_custom_tagger(toys, tmp_path):
    model = jetjax.build_model("efp", degree=1)
    compute_features = model.features
    model.features = lambda jets: 2 * compute_features(jets)
    assert jetjax.save_run(model, jetjax.split_sample(toys), tmp_path).record.tagger is None


def test_save_run_rejects_invalid_arguments_without_writing(toys, tmp_path):
    splits, model = jetjax.split_sample(toys), jetjax.build_model(SIMPLE_TAGGER)
    reversed_splits = tuple(x.replace(classes=("top", "qcd")) for x in splits)
    for arguments, message in (
        ((model.net, splits), "must come from build_model"),
        ((model, toys), "three samples"),
        ((model, splits._replace(test=toys[:50])), "test jets are also in another split"),
        ((model, reversed_splits), r"label 1 \(qcd\) must be the signal"),
        ((model, tuple(x.replace(labels=None) for x in splits)), "two or more classes"),
        ((jetjax.build_model(SIMPLE_TAGGER, class_count=3), splits), "3 outputs, but .* 2 classes"),
    ):
        with pytest.raises(InputError, match=message):
            jetjax.save_run(*arguments, tmp_path / "run")
    assert not (tmp_path / "run").exists()
