"""Per-jet columns and class names."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Sample
from jetjax.inputs.labelling import load_labelled, relabel_for_run
from jetjax.io import store
from tests.toys import SIMPLE_TAGGER, make_toy_sample


def select_class(sample, label, name):
    return sample[sample.labels == label].replace(labels=None, classes=[name])


def get_class_names(sample):
    return np.array(sample.classes)[sample.labels]


def test_per_jet_columns_preserve_dtype_in_stores_and_outputs(simple_run, toys, tmp_path):
    columns = {
        "event": np.arange(600, dtype=np.uint64) + np.uint64(2**63 + 1),
        "passed": toys.labels == 1,
        "source": np.where(toys.labels, "a", "bc"),
        "score": np.linspace(0, 1, 600, dtype=np.float32),
        "jet_pt": np.arange(600, dtype=np.int16),
    }
    stored = jetjax.save(toys.replace(per_jet=columns), tmp_path / "store")
    jetjax.predict(simple_run, stored, tmp_path / "scores.parquet")
    scores = pq.read_table(tmp_path / "scores.parquet")
    for name, values in columns.items():
        actual = scores[f"input_{name}" if name in ("score", "jet_pt") else name].to_numpy()
        assert_array_equal(actual, values)
        assert actual.dtype in (values.dtype, object)
    assert_allclose(scores["jet_pt"], toys.jets.pt, rtol=1e-5)
    signed = toys[:1].replace(per_jet={"event": np.array([5])})
    joined = Sample.concatenate([jetjax.load(stored)[:1], signed])
    assert joined.per_jet["event"].tolist() == [2**63 + 1, 5]


def test_class_names_are_consistent_across_shards(toys, tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.io.store.SHARD_JETS", 100)
    names = np.repeat(["top", "qcd", "w", "top"], 150)
    chunks = (
        toys[start : start + 300].replace(labels=names[start : start + 300]) for start in (0, 300)
    )
    store.write_store(tmp_path / "store", chunks, {}, {}, {})
    assert_array_equal(get_class_names(jetjax.load(tmp_path / "store")), names)


def test_classes_are_matched_by_name_and_not_by_index(simple_run, toys, tmp_path):
    fresh = make_toy_sample(600, seed=1)
    top, qcd = select_class(toys, 1, "top"), select_class(toys, 0, "qcd")
    swapped = [select_class(fresh, 0, "qcd"), select_class(fresh, 1, "top")]
    run = jetjax.train(
        SIMPLE_TAGGER, [top, qcd], tmp_path / "run", test=swapped, learning_rate=0.05
    )
    assert run.classes == ("qcd", "top")
    assert min(run.metrics["auc"], jetjax.evaluate(simple_run, swapped).metrics["auc"]) > 0.85
    assert_array_equal(jetjax.predict(run, swapped)["label"], np.repeat([0, 1], 300))
    other = [select_class(fresh, 1, "w"), swapped[0]]
    with pytest.raises(InputError, match="has jets of w, but the run's classes are qcd, top"):
        jetjax.evaluate(simple_run, other)
    assert jetjax.evaluate(simple_run, other, signal="w").metrics["auc"] > 0.85


@pytest.mark.parametrize(
    ("run_classes", "names", "expected"),
    [
        (("qcd", "top"), ("background", "signal"), [0, 1]),
        (("background", "signal"), ("top", "qcd"), [1, 0]),
        (("background", "top"), ("top", "qcd"), [1, 0]),
        (("QCD", "Tbqq,Tbl"), ("Tbl", "Hbb", "QCD", "Tbqq"), [1, 0, 1]),
        (("not w", "w"), ("w", "top", "qcd"), [1, 0, 0]),
        (("2-3", "0-1"), ("0", "1", "2", "3"), [1, 1, 0, 0]),
        (("qcd", "w", "top"), ("top", "qcd", "w"), [2, 0, 1]),
        (("qcd", "w", "top"), ("0", "1", "2"), [0, 1, 2]),
    ],
)
def test_relabelling_matches_names_groups_and_wildcards(toys, run_classes, names, expected):
    sample = toys[: len(names)].replace(labels=np.arange(len(names)), classes=names)
    assert relabel_for_run(run_classes, sample).labels.tolist() == expected


def test_train_rejects_a_single_class_and_a_duplicate_input(toys, tmp_path):
    stores = [jetjax.save(select_class(toys, n, "top"), tmp_path / str(n)) for n in (0, 1)]
    with pytest.raises(InputError, match="every jet is of the class top"):
        jetjax.train(SIMPLE_TAGGER, stores, tmp_path / "run")
    np.savez(tmp_path / "a", p4=toys.jets.p4)
    with pytest.raises(InputError, match=r"a\.npz: is given 2 times"):
        jetjax.train(SIMPLE_TAGGER, [tmp_path / "a.npz", tmp_path / "0/../a.npz"], tmp_path / "run")


@pytest.mark.parametrize("name", ["y", "is_signal", "truth_label"])
def test_unused_label_column_is_an_error(toys, name):
    mixed = [
        part.replace(labels=None, per_jet={name: part.labels}) for part in (toys[:300], toys[300:])
    ]
    with pytest.raises(InputError, match=f"`label_column='{name}'` to use it"):
        load_labelled(mixed)
    assert_array_equal(load_labelled(mixed, label_column=name).labels, toys.labels)
    assert_array_equal(load_labelled(mixed, label_column="none").labels, np.repeat([1, 0], 300))
    pure = [x[x.per_jet[name] == label] for x, label in zip(mixed, (1, 0), strict=True)]
    assert_array_equal(load_labelled(pure).labels, np.repeat([1, 0], 150))
    with pytest.raises(InputError, match="`label_column="):
        load_labelled(pure[::-1])


def test_unused_weight_column_is_an_error(toys):
    sample = toys.replace(per_jet={"event_weight": np.linspace(1, 2, 600)})
    with pytest.raises(InputError, match="`weight_column='event_weight'` to use it"):
        load_labelled(sample)
    assert load_labelled(sample, weight_column="event_weight").weights[-1] == 2
    assert load_labelled(sample, weight_column="none").weights[-1] == 1
