"""The selection of the signal class, and of label, weight and target columns, in every command."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jetjax
from jetjax import InputError
from jetjax.data.classes import infer_signal
from jetjax.inputs.labelling import load_labelled
from tests.commands import call_cli
from tests.toys import SIMPLE_TAGGER, make_toy_sample


@pytest.fixture(scope="module")
def fresh():
    """Jets that no run has seen. Label 1 has three prongs."""
    return make_toy_sample(1200, seed=1)


def select_class(sample, label, name=None):
    return sample[sample.labels == label].replace(labels=None, classes=[name] if name else None)


def save_npz(path, sample, **columns):
    np.savez(path, p4=sample.jets.p4, radius=0.8, **columns)
    return path


def train_simple(data, out, **options):
    return jetjax.train(SIMPLE_TAGGER, data, out, learning_rate=0.05, **options)


def compute_three_prong_auc(run, sample):
    return roc_auc_score(sample.labels, run.tagger(sample.jets))


@pytest.mark.parametrize(
    ("names", "evidence", "expected"),
    [
        (("qcd", "top"), {"stated": "qcd", "label_one": "top", "first_input": "top"}, "qcd"),
        (("QCD", "top"), {"label_one": "QCD", "first_input": "QCD"}, "top"),
        (("0", "1"), {"first_input": "0"}, "1"),
        (("G", "Q"), {"label_one": "Q", "first_input": "G"}, "Q"),
        (("qcd_a", "qcd_b"), {"first_input": "qcd_b"}, "qcd_b"),
        (("higgs", "light"), {}, None),
        (("1", "10"), {}, None),
    ],
)
def test_signal_rule_has_fixed_precedence_and_ignores_order(names, evidence, expected):
    assert infer_signal(names, **evidence) == infer_signal(names[::-1], **evidence) == expected


@pytest.mark.parametrize("is_named", [True, False])
def test_background_input_listed_first_is_not_the_signal(toys, fresh, tmp_path, caplog, is_named):
    caplog.set_level("INFO", "jetjax")
    inputs = [select_class(toys, 0, "qcd"), select_class(toys, 1, "top")]
    if not is_named:
        inputs = [save_npz(tmp_path / f"{part.classes[0]}.npz", part) for part in inputs]
    assert compute_three_prong_auc(train_simple(inputs, tmp_path / "run"), fresh) > 0.85
    assert ("signal: top" if is_named else f"Signal input: {inputs[1]}") in caplog.text


def test_signal_selects_an_unlabelled_input_by_file_stem(toys, fresh, tmp_path):
    names = ("qcd.npz", "top.npz")
    paths = [save_npz(tmp_path / names[label], select_class(toys, label)) for label in (1, 0)]
    run = train_simple(paths, tmp_path / "run", signal="qcd")
    assert compute_three_prong_auc(run, fresh) < 0.15


@pytest.mark.parametrize(("signal", "background"), [("higgs", "light"), (1, 10), (1, -1)])
def test_ambiguous_labels_require_signal(toys, fresh, tmp_path, capsys, signal, background):
    path = save_npz(tmp_path / "jets.npz", toys, label=np.where(toys.labels, signal, background))
    status, _, errors = call_cli(capsys, "train", "nbody", path, "--out", tmp_path / "run")
    assert status == 1
    assert f"--signal {signal}" in errors
    with pytest.raises(InputError, match=f"`signal='{signal}'`"):
        train_simple(pickle.loads(pickle.dumps(jetjax.load(path))), tmp_path / "run")
    run = train_simple(path, tmp_path / "run", signal=signal)
    assert compute_three_prong_auc(run, fresh) > 0.85


def test_order_of_a_globs_files_does_not_select_the_signal(toys, tmp_path):
    for label, name in enumerate(["light", "top"]):
        jetjax.save(select_class(toys, label, name), tmp_path / "stores" / name)
    sample = jetjax.load(tmp_path / "stores" / "*")
    assert (sorted(sample.classes), sample.classes.signal) == (["light", "top"], None)
    assert_array_equal(np.take(sample.classes, sample.labels), np.repeat(["light", "top"], 300))


def test_store_preserves_a_stated_or_ambiguous_signal(toys, tmp_path):
    path = save_npz(tmp_path / "a.npz", toys, label=np.where(toys.labels, "higgs", "light"))
    with pytest.raises(InputError, match="`signal='higgs'`"):
        train_simple(jetjax.convert(path, tmp_path / "ambiguous"), tmp_path / "run")
    path = save_npz(tmp_path / "b.npz", toys, label=np.where(toys.labels, "top", "qcd"))
    store = jetjax.convert(path, tmp_path / "stated", signal="qcd", background="top")
    assert train_simple(store, tmp_path / "run").classes == ("top", "qcd")


def test_signal_applies_to_a_label_column_and_to_selected_classes(toys, tmp_path):
    flavours = np.where(toys.labels, "b", np.where(np.arange(600) % 4, "c", "light"))
    sample = toys.replace(labels=None, per_jet={"flavour": flavours})
    options = {"label_column": "flavour", "classes": "b,light"}
    with pytest.raises(InputError, match="`signal='b'`"):
        train_simple(sample, tmp_path, **options)
    run = train_simple(sample, tmp_path, signal="b", **options)
    assert run.classes == ("light", "b")
    assert_array_equal(run.test_scores["label"], run.test_scores["flavour"] == "b")


def test_init_does_not_override_signal(simple_run, fresh, tmp_path):
    sample = fresh.replace(classes=("qcd", "top"))
    run = train_simple(sample, tmp_path / "a", init=simple_run, signal="qcd", background="top")
    assert run.classes == ("top", "qcd")
    assert compute_three_prong_auc(run, fresh) < 0.15
    options = {"init": simple_run, "signal": "top", "learning_rate": 1e-9, "epochs": 1}
    run = jetjax.train(SIMPLE_TAGGER, sample, tmp_path / "b", **options)
    assert_allclose(run.tagger(fresh.jets), simple_run.tagger(fresh.jets), atol=1e-4)


def test_run_records_that_label_0_is_the_signal(toys, fresh, tmp_path):
    run = train_simple(toys, tmp_path, signal=0)
    assert jetjax.evaluate(run, fresh).metrics["auc"] > 0.85
    assert_array_equal(jetjax.predict(run, fresh)["label"], 1 - fresh.labels)


def test_atlas_label_codes_require_signal(shared, tmp_path):
    path = shared / "layouts/labels_1_10.npz"
    with pytest.raises(InputError, match="`signal='1'` or `signal='10'`"):
        train_simple(path, tmp_path)
    columns = jetjax.predict(train_simple(path, tmp_path, signal=1), path)
    assert_array_equal(columns["label"], np.load(path)["label"] == 1)
    assert np.bincount(columns["label"]).tolist() == [109, 91]


@pytest.mark.slow
def test_weaver_signal_is_the_class_with_label_1(shared, tmp_path, capsys):
    layouts = shared / "layouts"
    options = ("--config", layouts / "qg.yaml", "--radius", 0.4, "--out", tmp_path / "imported")
    status, _, errors = call_cli(
        capsys, "import-weaver", layouts / "qg_pn.pt", "--as-published", *options
    )
    assert status == 0
    assert "signal: Q; background: G" in errors
    path, imported = layouts / "qg300.npz", tmp_path / "imported"
    expected = np.load(layouts / "qg300_weaver_scores.npz")["qg_pn"]
    assert_allclose(jetjax.predict(imported, path)["score"], expected, atol=1e-3)
    run = jetjax.train("particlenet", path, tmp_path / "run", init=imported, freeze=True, epochs=1)
    assert_allclose(run.metrics["auc"], 0.8664, atol=0.005)


def test_calibrate_uses_every_unlabelled_input_as_background(simple_run, fresh, tmp_path):
    background = select_class(fresh, 0)
    order = np.argsort(simple_run.tagger(background.jets))
    parts = {"qcd_a.npz": background[order[300:]], "qcd_b.npz": background[order[:300]]}
    paths = [save_npz(tmp_path / name, part) for name, part in parts.items()]
    run = jetjax.calibrate(simple_run, paths, tmp_path / "run")
    assert run.provenance.jets["calibration"] == 600
    assert_allclose(jetjax.predict(run, paths)["pass_0.05"].mean(), 0.05, atol=0.002)
    signal_path = save_npz(tmp_path / "top.npz", select_class(fresh, 1)[:100])
    with pytest.raises(InputError, match=r"top\.npz: has no labels and so counts as background"):
        jetjax.calibrate(simple_run, [signal_path, *paths], tmp_path / "rejected")


def test_calibrate_selects_named_background_inputs(simple_run, fresh, tmp_path):
    top, background = select_class(fresh, 1, "top"), select_class(fresh, 0)
    for index, (names, options) in enumerate(
        [(("qcd_a", "qcd_b"), {}), (("gluon", "quark"), {"background": "gluon,quark"})]
    ):
        parts = [background[start::2].replace(classes=[names[start]]) for start in (0, 1)]
        run = jetjax.calibrate(simple_run, [*parts, top], tmp_path / str(index), **options)
        assert run.provenance.jets["calibration"] == 600
    with pytest.raises(InputError, match="none of the run's background class 'qcd'"):
        jetjax.calibrate(simple_run, top, tmp_path / "rejected")


def test_predict_writes_the_runs_labels_and_weights(toys, fresh, tmp_path):
    def add_weights(sample):
        return sample.replace(per_jet={"event_weight": np.linspace(1, 2, len(sample))})

    run = train_simple(add_weights(toys), tmp_path, weight_column="event_weight")
    inputs = [add_weights(select_class(fresh, 0, "qcd")), select_class(fresh, 1, "top")]
    columns = jetjax.predict(run, inputs)
    assert_array_equal(columns["label"], np.repeat([0, 1], 600))
    assert_array_equal(columns["weight"], np.append(np.linspace(1, 2, 600), np.ones(600)))


def test_predict_labels_a_class_that_the_run_lacks_as_minus_1(simple_run, fresh):
    names = np.resize(["w", "top", "qcd"], len(fresh))
    columns = jetjax.predict(simple_run, fresh.replace(labels=names))
    assert_array_equal(columns["label"], np.resize([-1, 1, 0], len(fresh)))
    assert_array_equal(columns["input_label"], names)


def test_target_prefers_the_files_column_to_the_computed_one(toys, tmp_path):
    masses = np.asarray(toys.jets.mass) + 1000
    path = save_npz(tmp_path / "jets.npz", toys, jet_mass=masses)
    run = train_simple(path, tmp_path / "run", target="jet_mass")
    assert abs(np.median(jetjax.predict(run, path)["prediction"] - masses)) < 20
    with pytest.raises(InputError, match="no column 'input_jet_mass'"):
        train_simple([path, make_toy_sample(100, seed=2)], tmp_path / "mixed", target="jet_mass")


def test_columns_apply_to_the_inputs_that_have_them(toys):
    weights = np.linspace(1, 2, 300)
    signal, background = select_class(toys, 1), select_class(toys, 0)
    weighted = background.replace(per_jet={"event_weight": weights})
    sample = load_labelled([signal, weighted], weight_column="event_weight")
    assert_array_equal(sample.weights, np.append(np.ones(300), weights))

    inputs = [signal.replace(per_jet={"mc_weight": 3 * weights}), weighted]
    with pytest.raises(InputError, match="`weight_column='event_weight,mc_weight'`"):
        load_labelled(inputs, weight_column="event_weight")
    sample = load_labelled(inputs, weight_column="event_weight,mc_weight")
    assert_array_equal(sample.weights, np.append(3 * weights, weights))
    with pytest.raises(InputError, match="no input has this column"):
        load_labelled(inputs, weight_column="evnt_weight")

    mixed = toys[:100].replace(labels=None, per_jet={"y": toys.labels[:100]})
    sample = load_labelled([mixed, background.replace(name="qcd.npz")], label_column="y")
    assert_array_equal(sample.labels, np.append(toys.labels[:100], np.zeros(300)))


@pytest.mark.slow
def test_calibrate_and_compare_accept_the_flags_that_errors_offer(
    toy_file, fresh, tmp_path, capsys
):
    run = jetjax.train("nbody", toy_file, tmp_path / "run", m=2, epochs=2).folder
    weights = np.exp(-np.asarray(fresh.jets.mass) / 100)
    path = save_npz(tmp_path / "jets.npz", fresh, y=fresh.labels, event_weight=weights)
    flags = ["--weight-column event_weight", "--label-column y"]
    for name, arguments in (("calibrate", [path]), ("compare", ["--data", path])):
        arguments += ["--out", tmp_path / name]
        for flag in flags:
            status, _, errors = call_cli(capsys, name, run, *arguments)
            assert status == 1
            assert f"pass {flag} to use it" in errors
            arguments += flag.split()
        status, _, errors = call_cli(capsys, name, run, *arguments)
        assert status == 0, errors
        assert "signal: label 1; background: label 0" in errors
    jetjax.predict(tmp_path / "calibrate", path, tmp_path / "scores.parquet")
    passes = pq.read_table(tmp_path / "scores.parquet")["pass_0.05"].to_numpy()
    is_background = fresh.labels == 0
    assert_allclose(np.average(passes, weights=weights * is_background), 0.05, atol=0.003)


def test_signal_0_gives_two_classes_for_files_with_different_labels(toys):
    codes = {0: toys[toys.labels == 1], 10: toys[toys.labels == 0]}
    inputs = [part.replace(labels=np.full(300, code)) for code, part in codes.items()]
    sample = load_labelled(inputs, signal=0)
    assert sample.classes == ("not 0", "0")
    assert_array_equal(sample.labels, np.repeat([1, 0], 300))


def test_evaluate_does_not_confuse_sides_with_numeric_labels(toys, fresh, tmp_path):
    run = train_simple(toys, tmp_path, signal=0, background=1)
    expected = 1 - compute_three_prong_auc(run, fresh)
    unlabelled = [select_class(fresh, 0), select_class(fresh, 1)]
    mixed = [fresh[fresh.labels == 0], unlabelled[1].replace(name="bkg.npz")]
    for data, options in ((fresh, {"signal": 0}), (unlabelled, {}), (mixed, {})):
        assert_allclose(jetjax.evaluate(run, data, **options).metrics["auc"], expected, atol=1e-4)


def test_run_with_unnamed_classes_follows_the_stated_signal(toys, fresh, tmp_path):
    """0.2.0 stored such a run for `signal=0`."""
    run = train_simple(toys.replace(labels=1 - toys.labels), tmp_path / "unnamed")
    stated = jetjax.load(fresh, signal=0, background=1)
    assert jetjax.evaluate(run, stated).metrics["auc"] > 0.85


def test_compare_rejects_runs_with_opposite_signals(toys, fresh, tmp_path):
    runs = [train_simple(toys, tmp_path / str(label), signal=label) for label in (1, 0)]
    with pytest.raises(InputError, match="has the task"):
        jetjax.comparison(runs, fresh)


def test_unlabelled_inputs_are_matched_to_the_runs_classes_by_stem(toys, fresh, tmp_path):
    def save_classes(sample, directory):
        directory.mkdir()
        names = enumerate(["light.npz", "higgs.npz"])
        return [save_npz(directory / name, select_class(sample, label)) for label, name in names]

    run = train_simple(save_classes(toys, tmp_path / "train"), tmp_path / "run", signal="higgs")
    metrics = jetjax.evaluate(run, save_classes(fresh, tmp_path / "test")).metrics
    assert_allclose(metrics["auc"], compute_three_prong_auc(run, fresh), atol=1e-4)


def test_label_1_is_not_in_the_complement_of_a_named_signal(toys, fresh, tmp_path):
    named = toys.replace(labels=np.where(toys.labels, "higgs", "light"))
    run = train_simple(named, tmp_path / "run", signal="higgs")
    assert_array_equal(jetjax.predict(run, fresh)["label"], fresh.labels)
    calibrated = jetjax.calibrate(run, fresh, tmp_path / "calibrated")
    assert calibrated.provenance.jets["calibration"] == 600


def test_order_of_more_than_two_inputs_does_not_select_the_signal(toys, tmp_path):
    light = select_class(toys, 0, "light")
    inputs = [light[:150], light[150:], select_class(toys, 1, "top")]
    with pytest.raises(InputError, match="`signal='top'`"):
        train_simple(inputs, tmp_path)


def test_stored_test_scores_reject_another_signal(simple_run):
    assert jetjax.evaluate(simple_run, signal="top").metrics == simple_run.metrics
    with pytest.raises(InputError, match="require `data`"):
        jetjax.evaluate(simple_run, signal="qcd")


def test_label_column_accepts_the_codes_that_a_label_may_have(toys):
    codes = np.where(toys.labels, 1, -1)
    sample = toys.replace(labels=None, per_jet={"y": codes})
    joined = load_labelled([sample[codes == -1], sample[codes == 1]], label_column="y", signal=1)
    assert_array_equal(joined.labels, np.repeat([0, 1], 300))


def test_column_flags_may_name_the_columns_that_the_reader_uses(toys, tmp_path):
    """0.2.0 required these flags for headers in another letter case."""
    weights = np.linspace(1, 2, 600)
    names = ["part_px", "part_py", "part_pz", "part_e"]
    columns = {name: toys.jets.p4[..., index].tolist() for index, name in enumerate(names)}
    path = tmp_path / "jets.parquet"
    pq.write_table(pa.table(columns | {"Label": toys.labels, "Weight": weights}), path)
    sample = load_labelled(path, label_column="Label", weight_column="Weight")
    assert_array_equal(sample.labels, toys.labels)
    assert_array_equal(sample.weights, weights)
