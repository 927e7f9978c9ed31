"""The promises of `iterate_batches` and `split_sample`, on seeded random samples."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, Sample
from jetjax.data.columns import PerJet
from jetjax.kinematics import p4_from_ptetaphim
from jetjax.taggers.preprocessing import select_used_fields
from jetjax.training import buckets
from jetjax.training.batches import BatchLoader, iterate_batches
from jetjax.training.splits import split_sample


def make_sample(sizes, labels=None):
    rng = np.random.default_rng(len(sizes))
    sizes = np.asarray(sizes)
    pt, (eta, phi) = rng.uniform(1, 9, sizes.sum()), rng.normal(0, 0.2, (2, sizes.sum()))
    constituents = Jets.unchecked(p4_from_ptetaphim(pt, eta, phi, 0 * pt), charge=np.sign(eta))
    rows = np.arange(len(sizes))
    weights = rng.uniform(-0.5, 2, len(sizes))
    return Sample.from_flat(
        constituents, sizes, labels=labels, weights=weights, event_ids=rows, per_jet={"row": rows}
    )


def make_two_classes(jet_count):
    """Return jets sorted by class, with a mean of 30 constituents in class 0 and 60 in class 1."""
    labels = np.arange(jet_count) * 2 // jet_count
    sizes = np.random.default_rng(jet_count).gamma(9, (1 + labels) * 30 / 9).astype(int)
    return make_sample(sizes, labels)


@pytest.fixture
def streamed_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.io.store.CHUNK_JETS", 20)
    monkeypatch.setattr(buckets, "WINDOW_SIZE", 1300)
    return jetjax.load(jetjax.save(make_two_classes(3990), tmp_path / "store"))


def get_shape(batch):
    return jax.tree.structure(batch), tuple(x.shape for x in jax.tree.leaves(batch))


def get_lengths(jets):
    counts, lengths = np.transpose(jets.buckets)
    return np.repeat(lengths, counts)


def assert_valid_epoch(batches, sample):
    rows = np.concatenate([batch.rows[batch.is_real] for batch in batches])
    assert_array_equal(np.sort(rows), np.arange(len(sample)))
    expected_energy = sample.columns()["jet_energy"]
    for batch in batches:
        jets, is_real, rows = batch.jets, batch.is_real, batch.rows[batch.is_real]
        assert (np.sort(jets.mask.sum(-1)) <= get_lengths(jets)).all()
        assert_array_equal(jets.mask.sum(-1)[is_real], sample.sizes[rows])
        assert_allclose(jets.p4[..., 3].sum(-1)[is_real], expected_energy[rows], rtol=1e-5)
        assert_array_equal(jets.per_jet["row"][is_real], rows)
        assert_allclose(batch.weights[is_real], sample.weights[rows], rtol=1e-6)
        assert not any(x[~is_real].any() for x in (batch.weights, jets.mask, jets.p4, jets.charge))
        if sample.labels is None:
            assert batch.labels is None
        else:
            assert_array_equal(batch.labels[is_real], sample.labels[rows])


@pytest.mark.parametrize("seed", range(24))
def test_epoch_has_every_jet_once_in_batches_of_one_shape(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    jet_count, batch_size = (int(np.exp(rng.uniform(0, np.log(x)))) for x in (2000, 300))
    batch_size = max(batch_size, jet_count // 40)
    monkeypatch.setattr(buckets, "WINDOW_SIZE", rng.choice([50, 10**5]))
    sizes = rng.integers(0, rng.choice([5, 60, 128]), jet_count)
    sample = make_sample(sizes, rng.integers(0, 3, jet_count) if seed % 2 else None)
    device_count = [None, 1, 3, 8][seed // 2 % 4]
    epochs = [
        list(iterate_batches(sample, batch_size, seed, epoch=x, device_count=device_count))
        for x in range(2)
    ]
    assert len(epochs[0]) == -(-jet_count // batch_size)
    assert len({get_shape(batch) for epoch in epochs for batch in epoch}) == 1
    assert all(batch.is_real.any() for batch in epochs[0])
    assert_valid_epoch(epochs[0], sample)


def test_batches_depend_on_seed_and_epoch_only():
    sample = make_two_classes(500)

    def get_batch_sets(**options):
        return [frozenset(batch.rows) for batch in iterate_batches(sample, 50, **options)]

    assert get_batch_sets(seed=1) == get_batch_sets(seed=1)
    assert set(get_batch_sets(seed=1)).isdisjoint(get_batch_sets(seed=2))
    assert set(get_batch_sets(seed=1)).isdisjoint(get_batch_sets(seed=1, epoch=1))


def test_batches_sample_lengths_in_proportion_with_little_padding():
    sample = make_two_classes(4000)
    batches = list(iterate_batches(sample, 128))
    for batch in batches:
        sizes = sample.sizes[batch.rows[batch.is_real]]
        for threshold in (25, 40, 55, 80):
            assert abs((sizes > threshold).mean() - (sample.sizes > threshold).mean()) < 2 / 128
    lengths = get_lengths(batches[0].jets)
    assert len(batches[0].jets.buckets) <= 4
    quartiles = np.quantile(sample.sizes, [0.25, 0.5, 0.75, 1])
    assert np.mean(lengths**2) < 0.7 * np.mean(quartiles**2)  # the pairs of four equal buckets


def test_outlier_changes_only_its_own_batch():
    sizes = make_two_classes(1000).sizes.copy()
    expected = next(iterate_batches(make_sample(sizes), 64)).jets.buckets
    sizes[sizes.argmin()] = 3000
    sample = make_sample(sizes)
    dispatches = list(BatchLoader(sample, 64, steps_per_dispatch=4).iterate(0))
    assert_valid_epoch([batch for batch, _ in dispatches], sample)
    (outlier,) = [batch for batch, _ in dispatches if batch.jets.slots > expected[-1][1]]
    assert outlier.rows.shape == (1, 64)
    assert outlier.jets.buckets[-1] == (1, 4096)


def test_streaming_mixes_classes_and_reads_one_window_at_a_time(streamed_sample, monkeypatch):
    read_rows = record_reads(monkeypatch)
    batches = list(iterate_batches(streamed_sample, 128))
    assert len(read_rows) == 3
    assert sum(len(set(streamed_sample.chunks[rows])) for rows in read_rows) <= 200 + 2
    assert all(abs(batch.labels[batch.is_real].mean() - 0.5) < 0.15 for batch in batches)
    assert len({get_shape(batch) for batch in batches}) == 1
    assert_valid_epoch(batches, streamed_sample)


def record_reads(monkeypatch):
    read_rows = []
    read_sample = jetjax.data.blocks.Padder.from_sample

    def record_read(sample, *arguments):
        read_rows.append(sample.per_jet["row"])
        return read_sample(sample, *arguments)

    monkeypatch.setattr("jetjax.data.blocks.Padder.from_sample", record_read)
    return read_rows


@pytest.mark.parametrize(("process_count", "device_count"), [(1, 5), (2, 6), (4, 4), (3, 3)])
def test_processes_read_only_their_shards_of_the_same_batches(
    streamed_sample, monkeypatch, process_count, device_count
):
    expected = np.stack([batch.rows for batch in iterate_batches(streamed_sample, 128)])
    actual = np.full((len(expected), 128 + device_count), -1)
    read_rows = record_reads(monkeypatch)
    monkeypatch.setattr(jax, "process_count", lambda: process_count)
    shapes = set()
    for process_index in range(process_count):
        monkeypatch.setattr(jax, "process_index", lambda index=process_index: index)
        read_rows.clear()
        batches = list(iterate_batches(streamed_sample, 128, device_count=device_count))
        for step, batch in enumerate(batches):
            actual[step, batch.indices] = batch.rows
            assert (np.sort(batch.jets.mask.sum(-1)) <= get_lengths(batch.jets)).all()
            shapes.add(get_shape(batch))
        rows = np.concatenate(read_rows)
        assert set(rows) == {row for batch in batches for row in batch.rows[batch.is_real]}
        if 8 % process_count == 0:  # a chunk at the boundary between two shards is read twice
            assert len(set(streamed_sample.chunks[rows])) <= (200 + 24) / process_count + 1
    assert_array_equal(actual[:, :128], expected)
    assert (actual[:, 128:] == -1).all()
    assert len(shapes) == 1


@pytest.mark.parametrize("start_step", [0, 3, 10, 31, 32])
def test_resumed_and_stacked_steps_equal_single_steps(streamed_sample, start_step):
    expected = [batch.rows.tolist() for batch in iterate_batches(streamed_sample, 128, 5, epoch=2)]
    loader = BatchLoader(streamed_sample, 128, device_count=1, steps_per_dispatch=4)
    actual = []
    for batch, step_count in loader.iterate(5, 2, start_step):
        assert not batch.weights[0, step_count:].any()
        actual += batch.rows[0, :step_count].tolist()
    assert len(loader) == len(expected)
    assert actual == expected[start_step:]


def test_precomputed_features_and_labels_follow_their_rows():
    values = np.arange(100.0)
    loader = BatchLoader(make_two_classes(100), 32, labels={"y": -values}, features=[2 * values])
    for batch, _ in loader.iterate(0):
        assert_array_equal(batch.jets.values[0], 2 * np.maximum(batch.rows, 0))
        assert_array_equal(batch.labels["y"], -np.maximum(batch.rows, 0))


def test_batches_hold_only_the_needed_fields():
    sample = make_two_classes(20)
    assert next(iterate_batches(sample, fields=())).jets.fields == []
    assert select_used_fields(lambda jets: jets.p4.sum(1), sample).fields == []
    assert select_used_fields(lambda jets: jets.charge.sum(1), sample).fields == ["charge"]


def test_collections_follow_their_jets_in_one_shape():
    jets = make_two_classes(50).jets
    tracks = replace(jets.where(jets.charge > 0), per_jet=PerJet())
    sample = Sample(Jets.from_p4(jets.p4, collections={"tracks": tracks}))
    batches = list(iterate_batches(sample, 16, fields=["tracks"]))
    assert len({get_shape(batch) for batch in batches}) == 1
    for batch in batches:
        expected = tracks.mask.sum(-1)[batch.rows] * batch.is_real
        assert_array_equal(batch.jets.collections["tracks"].mask.sum(-1), expected)


def test_split_sample_separates_events_and_duplicate_jets():
    sample = make_sample(np.full(2000, 3))[np.r_[:2000, :200]]
    sample = sample.replace(event_ids=np.arange(2200) // 2)
    splits = split_sample(sample, 0.2, 0.3, seed=1)
    assert_allclose([len(split) / 2200 for split in splits], [0.5, 0.2, 0.3], atol=0.05)
    assert sum(len(set(split.event_ids)) for split in splits) == 1100
    assert sum(len(set(split.per_jet["row"])) for split in splits) == 2000
    reversed_test = split_sample(sample[::-1], 0.2, 0.3, seed=1).test
    assert set(reversed_test.event_ids) == set(splits.test.event_ids)


def test_split_sample_gives_the_signal_label_one():
    sample = make_sample([3, 4] * 50).replace(labels=[0, 1] * 50, classes=("top", "qcd"))
    train = split_sample(sample).train
    assert train.classes == ("qcd", "top")
    assert_array_equal(train.labels, train.sizes == 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sample: iterate_batches(sample, 0), "`batch_size` must be at least 1"),
        (lambda sample: iterate_batches(sample[:0]), "has no jets"),
        (lambda sample: iterate_batches(sample.jets), "must be a Sample, not Jets"),
        (lambda sample: iterate_batches(sample, fields=["vertex"]), "`fields` has 'vertex'"),
        (lambda sample: iterate_batches(sample, device_count=0), "`device_count`"),
        (lambda sample: split_sample(sample, 0.5, 0.5), "sum to under 1"),
    ],
)
def test_invalid_arguments_are_rejected_before_iteration(call, message):
    with pytest.raises(InputError, match=message):
        call(make_two_classes(10))
