"""Damaged files and changed code are detected, and no write corrupts a result."""

import gc
import json
import shutil
from collections import namedtuple
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jetjax
from jetjax import InputError, features
from jetjax.runs import checkpoints
from tests.commands import call_cli
from tests.test_old_files import FIXTURES
from tests.toys import SIMPLE_TAGGER, stack_mass_and_pt


def test_run_and_store_paths_may_have_special_characters(toys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = "s3:a[1]/b\\c *?{x}%20#é"
    store = jetjax.save(toys, f"{directory}/store")
    run = jetjax.train(SIMPLE_TAGGER, store, f"{directory}/run")
    reloaded = jetjax.load_tagger(f"{directory}/run", SIMPLE_TAGGER)
    assert_array_equal(jetjax.compute(reloaded, toys), jetjax.compute(run.tagger, toys))
    assert [path.name for path in tmp_path.iterdir()] == ["s3:a[1]"]


def test_run_stays_unfinished_if_weights_read_back_differently(toys, tmp_path, monkeypatch):
    save_checkpoint = checkpoints.save_checkpoint

    def save_zeroed_weights(path, arrays, *arguments, **options):
        if path.name == "best":
            arrays = {name: np.zeros_like(values) for name, values in arrays.items()}
        save_checkpoint(path, arrays, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_checkpoint", save_zeroed_weights)
        with pytest.raises(OSError, match="read back"):
            jetjax.train(SIMPLE_TAGGER, toys, tmp_path)
    with pytest.raises(InputError, match="is unfinished"):
        jetjax.Run(tmp_path)
    assert jetjax.train(SIMPLE_TAGGER, toys, tmp_path).metrics["jets"] > 50


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "removed"])
def test_damage_to_any_run_file_is_detected(simple_run, tmp_path, caplog, damage):
    directory = shutil.copytree(simple_run.folder, tmp_path / "run")

    def read_all_files():
        run = jetjax.Run(directory, SIMPLE_TAGGER)
        return run.metrics, run.test_scores, run.history, run.seen, run.tagger

    patterns = "*.json", "*.parquet", "checkpoints/best/**/*"
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    paths = [path for path in paths if path.is_file() and path.stat().st_size]
    assert len(paths) > 15
    for path in paths:
        content = path.read_bytes()
        first_half = content[: len(content) // 2]
        if damage == "zeroed":
            path.write_bytes(first_half.ljust(len(content), b"\0"))
        elif damage == "truncated":
            path.write_bytes(first_half)
        else:
            path.unlink()
        with pytest.raises(InputError, match=r"damaged|unfinished|not a jetjax run"):
            read_all_files()
        path.write_bytes(content)
    assert not caplog.records


def test_truncated_format_1_checkpoint_gives_one_line_error(capfd, caplog, tmp_path):
    run = shutil.copytree(FIXTURES / "run_1", tmp_path / "run")
    paths = [path for path in (run / "checkpoints/best").rglob("*") if path.is_file()]
    largest = max(paths, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:9000])
    status, _, stderr = call_cli(
        capfd, "predict", run, FIXTURES / "store_1", "--out", tmp_path / "a.csv"
    )
    gc.collect()  # asyncio reports a failed task when it is collected
    assert (status, stderr.count("\n"), caplog.records) == (1, 1, [])
    assert "is missing or damaged" in stderr


def test_replaced_shard_of_equal_length_is_detected(toys, tmp_path):
    store = jetjax.save(toys[:300], tmp_path / "store")
    relabelled = toys[:300].replace(labels=1 - toys.labels[:300])
    for index, replacement in enumerate((toys[300:], relabelled)):
        shutil.copy(jetjax.save(replacement, tmp_path / str(index)) / "jets-00000.parquet", store)
        with pytest.raises(InputError, match=r"00000\.parquet: is damaged or replaced"):
            jetjax.load(store)


def test_output_inside_a_store_is_rejected(simple_run, toys, tmp_path):
    store = jetjax.save(toys, tmp_path / "store")
    for write in (
        lambda: jetjax.write_features(store, "charge", store / "f.parquet"),
        lambda: jetjax.predict(simple_run, store, store / "more/scores.parquet"),
        lambda: jetjax.train(SIMPLE_TAGGER, store, store / "run"),
        lambda: jetjax.save(toys, store / "inner"),
    ):
        with pytest.raises(InputError, match="is inside the store"):
            write()
    assert sorted(path.name for path in store.iterdir()) == ["_store.json", "jets-00000.parquet"]


@pytest.mark.slow
def test_changed_features_or_net_are_rejected_but_equivalent_code_is_accepted(toys, tmp_path):
    def make_tagger(beta):
        return replace(
            SIMPLE_TAGGER,
            features=lambda x: stack_mass_and_pt(x).at[:, 1].set(features.angularity(x, 1.0, beta)),
        )

    run = jetjax.train(make_tagger(1.0), toys, tmp_path)
    with pytest.raises(InputError, match="other code: this tagger gives other features"):
        jetjax.load_tagger(tmp_path, make_tagger(1.02))
    with pytest.raises(InputError, match=r"other code \(features\)"):
        jetjax.train(make_tagger(1.02), toys, tmp_path)
    tanh_tagger = replace(
        make_tagger(1.0),
        net=lambda rngs: jetjax.nets.DenseNet(2, [8], activation=jax.nn.tanh, rngs=rngs),
    )
    with pytest.raises(InputError, match="other scores"):
        jetjax.load_tagger(tmp_path, tanh_tagger)
    # Different code with different rounding, as after an upgrade or on another kind of device.
    equivalent = replace(
        SIMPLE_TAGGER, features=lambda x: make_tagger(1.0).features(x) * 3 / 3.00001
    )
    assert jetjax.train(equivalent, toys, tmp_path).metrics == run.metrics


def test_built_in_tagger_is_verified_on_probe_jets_after_an_upgrade(tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / "run_2", tmp_path / "run")
    provenance = json.loads((run / "provenance.json").read_text())
    provenance["versions"]["jetjax"] = "0.0"
    (run / "provenance.json").write_text(json.dumps(provenance))
    assert jetjax.load_tagger(run).classes == ("qcd", "w", "top")
    monkeypatch.setattr("jetjax.taggers.dense._compute_tjet_inputs", lambda x, **_: x.p4[:, :63, 3])
    with pytest.raises(InputError, match="trained with other code"):
        jetjax.load_tagger(run)


def test_checkpoints_are_restored_by_name_and_shape(tmp_path):
    Pair = namedtuple("Pair", "a b")
    SwappedPair = namedtuple("SwappedPair", "b a")
    manager = checkpoints.Checkpoints(tmp_path)
    manager.save(1, Pair(np.ones(2), np.zeros(2)), None)
    assert manager.restore(SwappedPair(np.ones(2), np.ones(2)))[0].a.tolist() == [1, 1]
    with pytest.raises(InputError, match=r"b is \(2,\) there, but \(3,\)"):
        manager.restore(Pair(np.ones(2), np.ones(3)))
