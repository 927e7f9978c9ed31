"""Auxiliary targets, from their entries in `train` to their columns, metrics and exports."""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow.parquet as pq
import pytest
import uproot
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jetjax
from jetjax import InputError, Jets, Sample, Tagger
from jetjax.taggers import TAGGERS, named_tagger
from jetjax.taggers.auxiliary_models import attach_auxiliary_targets
from jetjax.taggers.model import Model
from jetjax.tasks import BinaryClassification
from jetjax.tasks.auxiliary import sum_auxiliary_losses
from jetjax.tasks.auxiliary_fitting import fit_auxiliary_targets
from tests.commands import call_cli, start_process, wait_for_process
from tests.small_taggers import define_small_tagger

TASK = BinaryClassification()
DISPLACED = "displaced=where(charge != 0, flight > 0, np.nan)"
TARGETS = ["true_mass", DISPLACED]
RUN_TARGETS = [*TARGETS, "flavour:0.1"]
PARTICLE_TAGGERS = ["pfn", "efn", "transformer", "part", "particlenet", "lgatr"]


def make_sample(jet_count, seed=0, max_size=24):
    """Signal jets are wider, and have more displaced tracks. Constituents are not sorted."""
    rng = np.random.default_rng(seed)
    shape, labels = (jet_count, max_size), np.arange(jet_count) % 2
    mask = np.arange(max_size) < rng.integers(4, max_size + 1, (jet_count, 1))
    pt = rng.uniform(0.1, 1, shape) * mask
    pt *= 700 / pt.sum(axis=1, keepdims=True)
    width = (rng.uniform(0.05, 0.2, jet_count) + 0.03 * labels)[:, None]
    flight = rng.uniform(1, 2, shape) * (rng.random(shape) < 0.15 + 0.35 * labels[:, None])
    extras = {"flight": flight, "d0": flight + rng.normal(0, 0.4, shape)}
    jets = Jets.from_ptetaphim(
        pt,
        *(width * rng.normal(size=(2, *shape))),
        charge=rng.integers(-1, 2, shape),
        extras={name: values.astype(np.float32) for name, values in extras.items()},
    )
    true_mass = np.asarray(jets.mass) * rng.normal(1, 0.03, jet_count)
    columns = {
        "true_mass": np.where(rng.random(jet_count) < 0.2, np.nan, true_mass),
        "flavour": rng.choice(["b", "c", "light", ""], jet_count),
        "prongs": rng.integers(1, 4, jet_count),
    }
    return Sample(jets, labels, radius=0.8, per_jet=columns)


def build_model(tagger, entries, sample):
    """Return a model whose auxiliary heads have random output layers."""
    targets = fit_auxiliary_targets(entries, sample, TASK)
    model = Model(attach_auxiliary_targets(tagger, targets, sample, TASK))
    for head in model.auxiliary.heads:
        kernel = head.output.kernel
        kernel[...] = jnp.asarray(np.random.default_rng(0).normal(size=kernel.shape), "f")
    model.eval()
    return model


class DictNet(nnx.Module):
    def __init__(self, rngs):
        self.particle = nnx.Linear(2, 3, rngs=rngs)

    def __call__(self, inputs):
        hidden = self.particle(inputs["values"])
        pooled = (hidden * inputs["mask"][..., None]).sum(axis=1)
        return {"logits": pooled[:, 0], "true_mass": pooled[:, 1], "displaced": hidden[..., 2]}


def compute_dict_inputs(jets):
    return {"values": jnp.stack([jets.extras["d0"], jets.charge], axis=-1), "mask": jets.mask}


DICT_TAGGER = Tagger(compute_dict_inputs, DictNet, learning_rate=0.05, batch_size=64)


@pytest.fixture(scope="module")
def sample():
    return make_sample(1500)


@pytest.fixture(scope="module")
def run(sample, tmp_path_factory):
    directory = tmp_path_factory.mktemp("auxiliary")
    jetjax.save(sample, directory / "jets")
    options = {"extra_inputs": ["d0"], "epochs": 12, "batch_size": 64}
    return jetjax.train(
        "pfn", directory / "jets", directory / "run", auxiliary_targets=RUN_TARGETS, **options
    )


@pytest.mark.parametrize(
    ("entry", "name", "is_per_constituent", "categories", "weight"),
    [
        ("true_mass", "true_mass", False, (), 1),
        ("true_mass:0.25", "true_mass", False, (), 0.25),
        ("prongs", "prongs", False, (1, 2, 3), 1),
        ("prongs:number:2", "prongs", False, (), 2),
        ("flavour", "flavour", False, ("b", "c", "light"), 1),
        ("response=true_mass / jet_mass", "response", False, (), 1),
        ("is_two = prongs == 2", "is_two", False, (0, 1), 1),
        ("any=sum(flight) > 0", "any", False, (0, 1), 1),
        ("charge", "charge", True, (-1, 0, 1), 1),
        ("flight", "flight", True, (), 1),
        (DISPLACED, "displaced", True, (0, 1), 1),
    ],
)
def test_entry_determines_kind(sample, entry, name, is_per_constituent, categories, weight):
    (target,) = fit_auxiliary_targets([entry], sample, TASK)
    actual = target.name, target.is_per_constituent, target.categories, target.weight
    assert actual == (name, is_per_constituent, categories, weight)


@pytest.mark.parametrize(
    ("tagger", "arguments", "message"),
    [
        ("efp", {"auxiliary_targets": ["absent"]}, "reads absent, which these jets lack"),
        ("efp", {"auxiliary_targets": ["flight > 0"]}, "needs a name"),
        ("efp", {"auxiliary_targets": ["true_mass:-1"]}, "positive WEIGHT"),
        ("efp", {"auxiliary_targets": ["true_mass:class"]}, "positive WEIGHT"),
        ("efp", {"auxiliary_targets": ["true_mass:category"]}, "categories must be at most"),
        ("efp", {"auxiliary_targets": ["flavour:number"]}, "holds text"),
        ("efp", {"auxiliary_targets": ["x=prongs > 0"]}, "is always True"),
        ("efp", {"auxiliary_targets": ["x=prongs * np.nan"]}, "is missing"),
        ("efp", {"auxiliary_targets": ["prongs", "prongs"]}, "two outputs would be named"),
        ("efp", {"auxiliary_targets": ["flight"]}, "efp has no per-particle representation"),
        ("pfn", {"auxiliary_targets": [DISPLACED], "extra_inputs": ["2 * flight"]}, "from flight"),
        (DICT_TAGGER, {"auxiliary_targets": ["displaced=d0 > 1"]}, "from d0, which the tagger"),
        (DICT_TAGGER, {"auxiliary_targets": ["prongs"]}, "the dict that the net returns has only"),
    ],
)
def test_invalid_targets_are_rejected(sample, tmp_path, tagger, arguments, message):
    with pytest.raises(InputError, match=message):
        jetjax.train(tagger, sample, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_missing_values_have_no_gradient_and_do_not_reduce_the_loss(sample):
    targets = fit_auxiliary_targets(["true_mass"], sample, TASK)
    labels = targets[0].encode_values(sample.per_jet["true_mass"])
    is_present, outputs = ~np.isnan(labels), np.linspace(-1, 1, len(labels), dtype="f")

    def compute_loss(outputs):
        return sum_auxiliary_losses(targets, {"true_mass": outputs}, {"true_mass": labels}).mean()

    loss, gradient = jax.value_and_grad(compute_loss)(outputs)
    expected = optax.huber_loss(outputs[is_present], labels[is_present], delta=0.1).mean() / 0.1
    assert_allclose(loss, expected, rtol=1e-5)
    assert_array_equal(gradient != 0, is_present)


@pytest.mark.slow
@pytest.mark.parametrize("name", TAGGERS)
def test_every_tagger_has_per_jet_heads(sample, name):
    tagger = define_small_tagger(name)
    jets = sample.jets
    sample = sample.replace(jets=replace(jets, vertex=jets.p4[..., :3] * 0))
    targets = fit_auxiliary_targets(["true_mass", "prongs"], sample, TASK)
    tagger = attach_auxiliary_targets(tagger, targets, sample, TASK)
    outputs = jax.eval_shape(lambda x: Model(tagger)(x, auxiliary=True), sample[:8].padded(64))
    assert {key: x.shape for key, x in outputs.auxiliary.items()} == {
        "true_mass": (8,),
        "prongs": (8, 3),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTICLE_TAGGERS)
def test_constituent_outputs_follow_input_order_in_buckets(sample, name):
    truncates = name in ("part", "particlenet")
    options = {"tracks": False} if name == "transformer" else {}
    tagger = define_small_tagger(name, **({"particles": 20} if truncates else options))
    model = build_model(tagger, ["flight"], sample)
    apply_model = nnx.jit(lambda model, jets: model(jets, auxiliary=True).auxiliary["flight"])
    rows = np.concatenate([np.flatnonzero(sample.sizes == size)[:2] for size in (24, 7, 22, 5)])
    jets = sample[rows].padded(24)
    expected = np.asarray(apply_model(model, jets))
    assert expected[jets.mask & ~np.isnan(expected)].std() > 1e-3

    # Reverse each jet's constituents, and leave its padding last.
    sizes, indices = sample.sizes[rows, None], np.arange(24)
    order = np.arange(len(rows))[:, None], np.where(indices < sizes, sizes - 1 - indices, indices)
    bucketed = replace(jets.map_constituents(lambda x: x[order]), buckets=((4, 8), (4, 24)))
    assert_allclose(apply_model(model, bucketed), expected[order], rtol=1e-3, atol=1e-3)

    pt_rank = (-np.hypot(jets.p4[..., 0], jets.p4[..., 1])).argsort(axis=1).argsort(axis=1)
    assert_array_equal(np.isnan(expected), jets.mask & (pt_rank >= 20) & truncates)


@pytest.mark.slow
def test_custom_features_that_sort_require_constituent_order(sample):
    part = define_small_tagger("part")
    with pytest.raises(InputError, match="constituent_order"):
        build_model(Tagger(part.features, part.net), ["flight"], sample)


@pytest.mark.slow
def test_each_head_beats_a_constant(run):
    fresh = make_sample(1500, seed=1)
    columns, metrics = jetjax.predict(run, fresh), jetjax.evaluate(run, fresh).metrics
    mass, displaced = (metrics["auxiliary"][name] for name in ("true_mass", "displaced"))
    assert metrics["auc"] > 0.8

    true_mass = fresh.per_jet["true_mass"]
    residuals = columns["prediction_true_mass"] - true_mass
    assert np.nanmean(abs(residuals)) < 0.5 * np.nanmean(abs(true_mass - np.nanmedian(true_mass)))
    assert mass["bias"] == pytest.approx(np.nanmedian(residuals), abs=0.05)
    assert mass["missing"] == np.isnan(true_mass).sum()

    jets = fresh.jets
    is_track = jets.charge != 0
    labels, scores = jets.extras["flight"][is_track] > 0, columns["score_displaced"][is_track]
    assert displaced["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)
    assert displaced["auc"] > 0.95
    assert_array_equal(columns["prediction_displaced"][is_track], scores > 0.5)
    assert_array_equal(np.isnan(columns["score_displaced"]), ~jets.mask)
    for head in (mass, displaced, run.metrics["auxiliary"]["displaced"]):
        assert head["loss"] < 0.5 * head["constant_loss"]
    assert metrics["auxiliary"]["flavour"]["classes"] == ["b", "c", "light"]


@pytest.mark.slow
def test_predict_needs_no_targets_and_writes_every_format(run, sample, tmp_path):
    jets = sample[:40].jets
    unlabelled = Sample(Jets.from_p4(jets.p4, extras={"d0": jets.extras["d0"]}), radius=0.8)
    for suffix in ("parquet", "root", "h5", "csv"):
        columns = jetjax.predict(run, unlabelled, tmp_path / f"scores.{suffix}")
    with h5py.File(tmp_path / "scores.h5") as file:
        lists = [file["score_displaced"][:]]
    lists.append(pq.read_table(tmp_path / "scores.parquet")["score_displaced"].to_pylist())
    lists.append(uproot.open(tmp_path / "scores.root")["jets/score_displaced"].array().tolist())
    for actual in lists:
        assert list(map(len, actual)) == unlabelled.sizes.tolist()
        assert_allclose(np.concatenate(actual), columns["score_displaced"][jets.mask])
    header = (tmp_path / "scores.csv").read_text().splitlines()[0]
    assert "prediction_true_mass" in header
    assert "score_flavour_light" in header
    assert "displaced" not in header

    unpickled = pickle.loads(pickle.dumps(run.tagger)).predict_auxiliary(unlabelled.jets)
    for name, values in unpickled.items():
        assert_allclose(values, np.nan_to_num(columns[name]), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.onnx", "model.jax"])
def test_export_has_named_outputs(run, tmp_path, name):
    path = jetjax.export(run, tmp_path / name, slots=48)
    jets = make_sample(5, seed=2)
    inputs = {"p4": jets.jets.p4, "d0": jets.jets.extras["d0"]}
    if name.endswith("onnx"):
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        actual = dict(zip(names, session.run(None, inputs), strict=True))
    else:
        actual = jax.export.deserialize(bytearray(path.read_bytes())).call(*inputs.values())
    expected = jetjax.predict(run, jets, extrapolate=True)
    for key in ("score", "prediction_true_mass", "score_displaced", "score_flavour_b"):
        assert_allclose(actual[key], np.nan_to_num(expected[key]), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_calibration_and_report_retain_the_targets(run, tmp_path):
    fresh = make_sample(400, seed=3)
    calibrated = jetjax.calibrate(run, fresh, tmp_path / "calibrated", mistag=0.3)
    assert calibrated.record.format_version == 3
    assert calibrated.metrics["auxiliary"] == run.metrics["auxiliary"]
    actual, expected = (jetjax.predict(x, fresh)["score_displaced"] for x in (calibrated, run))
    assert_allclose(actual, expected, atol=1e-6)
    report = jetjax.compare([calibrated], out=tmp_path / "report").read_text()
    assert "Auxiliary target displaced of calibrated" in report


@pytest.mark.slow
def test_flags_and_settings_file_repeat_the_run(run, capsys):
    flags = [x for entry in RUN_TARGETS for x in ("--auxiliary-targets", entry)]
    flags += ["--extra-inputs", "d0", "--epochs", "12", "--batch-size", "64", "--out", run.folder]
    status, output, _ = call_cli(capsys, "train", "pfn", run.folder.parent / "jets", *flags)
    assert status == 0
    assert "displaced: AUC" in output
    settings = jetjax.read_settings(run.folder / "settings.toml")
    assert jetjax.train(**settings, out=run.folder).metrics == run.metrics
    with pytest.raises(InputError, match="holds a run with"):
        jetjax.train(**settings | {"auxiliary_targets": ["true_mass:2"]}, out=run.folder)


@pytest.mark.slow
@pytest.mark.parametrize("entries", [["prongs", "true_mass"], [DISPLACED], []])
def test_freeze_trains_only_heads_and_init_reuses_them(run, sample, tmp_path, entries):
    options = {"init": run, "freeze": True, "epochs": 1, "learning_rate": 1e-5}
    tuned = jetjax.train("pfn", sample, tmp_path, auxiliary_targets=entries, **options)
    before, after = run.tagger.model.get_weights(), jetjax.Run(tmp_path).tagger.model.get_weights()
    for key in (key for key in before if key.startswith("net-")):
        assert np.array_equal(before[key], after[key]) != key.startswith("net-head-"), key
    assert any(key.startswith("auxiliary") for key in after) == bool(entries)
    for name, metrics in tuned.metrics.get("auxiliary", {}).items():
        if name != "prongs":
            initial_loss = run.metrics["auxiliary"][name]["loss"]
            assert 1e-6 < abs(metrics["loss"] / initial_loss - 1) < 0.1


def train_dict_net(directory, **options):
    augment = jetjax.augment.drop_constituents
    tagger = replace(DICT_TAGGER, augment=augment, tuning=jetjax.Tuning(slice_jets=8, crop=True))
    sample = make_sample(600, max_size=70)
    return jetjax.train(tagger, sample, directory, auxiliary_targets=TARGETS, epochs=3, **options)


@pytest.mark.release
def test_dict_net_resumes_and_trains_equally_on_three_devices(tmp_path):
    def interrupt(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_dict_net(tmp_path / "resumed", callbacks=[interrupt])
    resumed = train_dict_net(tmp_path / "resumed")
    assert resumed.metrics["auxiliary"]["displaced"]["auc"] > 0.95

    code = f"import {__name__} as x; x.train_dict_net({str(tmp_path / 'sharded')!r})"
    wait_for_process(
        start_process(sys.executable, "-c", code, devices=3, cwd=Path(__file__).parents[1])
    )
    history = json.loads((tmp_path / "sharded/history.json").read_text())
    for key in ("train_loss", "validation_loss"):
        expected = [getattr(epoch, key) for epoch in resumed.history]
        assert_allclose([epoch[key] for epoch in history], expected, rtol=1e-3)


def test_run_has_format_3_only_if_format_2_cannot_describe_it(simple_run):
    record = simple_run.record
    assert record.format_version == 3  # 0.2.0 does not know the setting `augment`
    assert not any("auxiliary" in key for key in simple_run.tagger.model.get_weights())
    for options in ({"extra_inputs": ["d0:number:0:1"]}, {"collections": ["sv"]}):
        assert type(record)(2, "pfn", options, 0.8).format_version == 3
    assert type(record)(2, "pfn", named_tagger("pfn").options, 0.8).format_version == 2
