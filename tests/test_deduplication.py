"""The definitions of the same jet and the same event, and the splits that depend on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, Sample
from jetjax.data.deduplication import JetIndex, merge_event_ids
from jetjax.data.signatures import SIGNATURE_SIZE, TOLERANCE, hash_signatures
from jetjax.settings import Settings
from jetjax.training.splits import split_samples
from tests.toys import make_toy_jets, make_toy_sample, shuffle_constituents

SETTINGS = Settings(1, 1, 1, 0.1, 0, 0, 0.1, 0.2, None)


def get_split_indices(sample):
    splits = split_samples(sample, None, None, SETTINGS, JetIndex())[1]
    return np.argmax([np.isin(np.arange(len(sample)), rows) for rows in splits], axis=0)


def split_with_test_sample(data, test):
    return split_samples(data, None, test, SETTINGS, JetIndex())[1]


def convert_to_pt_eta_phi(sample):
    """Rebuild a sample from float32 (pT, eta, phi), without masses, ids or constituent order."""
    px, py, pz, _ = np.moveaxis(sample.jets.p4, -1, 0)
    pt = np.hypot(px, py)
    jets = Jets.from_ptetaphim(pt, np.arcsinh(pz / np.where(pt > 0, pt, 1)), np.arctan2(py, px))
    return Sample(shuffle_constituents(jets)[0], sample.labels, radius=sample.radius)


def test_duplicate_jets_share_a_split_despite_different_event_ids():
    jets = shuffle_constituents(make_toy_jets(400)[np.tile(np.arange(400), 5)])[0]
    split = get_split_indices(Sample(jets, event_ids=np.arange(2000))).reshape(5, 400)
    assert (split == split[0]).all()
    assert_allclose(np.bincount(split[0]) / 400, [0.7, 0.1, 0.2], atol=0.06)
    # Events 7 and 9 share a jet, as do 9 and 3; the jets of events 5 and 6 are empty.
    merged = merge_event_ids(np.array([7, 7, 9, 9, 3, 5, 6]), np.array([1, 2, 2, 4, 4, 0, 0]))
    assert merged.tolist() == [3, 3, 3, 3, 3, 5, 6]


@pytest.mark.parametrize("event_ids", [None, np.arange(300)])
def test_empty_jets_are_not_duplicates(event_ids):
    empty = Sample(make_toy_jets(300).where(np.zeros((300, 24), bool)), event_ids=event_ids)
    assert set(get_split_indices(empty)) == {0, 1, 2}
    assert not JetIndex.from_sample(empty[:100]).contains_jets_or_events(empty[100:]).any()
    assert not JetIndex.from_sample(empty).contains_jets_or_events(empty).any()


def test_evaluate_excludes_training_jets_converted_to_pt_eta_phi(simple_run, toys):
    converted = convert_to_pt_eta_phi(toys)
    assert not np.isin(converted.fingerprints, toys.fingerprints).any()
    is_test_jet = np.isin(toys.fingerprints, simple_run.test_scores["fingerprint"])
    assert_array_equal(jetjax.evaluate(simple_run, converted).unseen, is_test_jet)


def test_converted_jets_share_a_split_with_their_originals(toys):
    converted = convert_to_pt_eta_phi(toys)
    split = get_split_indices(Sample.concatenate([toys, converted]))
    assert_array_equal(split[:600], split[600:])
    with pytest.raises(InputError, match="50 of the test jets are also"):
        split_with_test_sample(toys, converted[get_split_indices(toys) == 0][:50])


@pytest.mark.parametrize("is_centered", [False, True])
def test_index_matches_every_converted_jet_and_no_other(is_centered):
    jets = make_toy_jets(40_000)
    if is_centered:  # all jets then have the same total three-momentum
        jets = jets.shifted(np.log(500 / jets.pt)[:, None], -jets.eta[:, None], -jets.phi[:, None])
    sample = Sample(jets)
    index = JetIndex.from_sample(sample[:20_000])
    assert_array_equal(
        index.contains_jets_or_events(convert_to_pt_eta_phi(sample)), np.arange(40_000) < 20_000
    )
    assert not index.contains_jets_or_events(Sample(jets[:1000].shifted(phi=1e-3))).any()


def test_signatures_within_tolerance_always_share_a_key():
    rng = np.random.default_rng(0)
    signatures = rng.normal(size=(100_000, SIGNATURE_SIZE))
    offsets = 0.999 * TOLERANCE * rng.choice([-1, 1], signatures.shape)
    offsets[:, 0] = 0  # the constituent count is exact
    keys = [list(hash_signatures(x)) for x in (signatures, signatures + offsets)]
    assert np.equal(*keys).any(axis=0).all()


@pytest.mark.parametrize("first_id", [0, 2**40])
def test_shared_event_ids_are_rejected_at_any_magnitude(toys, first_id):
    sample = toys.replace(event_ids=first_id + np.arange(600) // 2)
    with pytest.raises(InputError, match="from the same events as test jets"):
        split_with_test_sample(sample[::2], sample[1::2])
    assert JetIndex.from_sample(sample[::2]).contains_jets_or_events(sample[1::2]).all()


@pytest.mark.parametrize("first_id", [0, 2**40])
@pytest.mark.parametrize("column", ["run", "lumi"])
def test_equal_event_ids_in_different_runs_are_different_events(toys, first_id, column):
    event_ids = first_id + np.arange(600) % 300
    sample = toys.replace(event_ids=event_ids, per_jet={column: np.arange(600) // 300})
    splits = split_with_test_sample(sample[:300], sample[300:])
    assert (len(splits.train) + len(splits.validation), len(splits.test)) == (300, 300)
    index = JetIndex.from_columns(
        JetIndex().merge_with(JetIndex.from_sample(sample[:300])).to_columns()
    )
    assert not index.contains_jets_or_events(sample[300:]).any()
    assert index.contains_jets_or_events(sample[300:].replace(per_jet={})).all()


def test_rare_event_id_collisions_are_removed_from_training():
    sample = make_toy_sample(20_000)
    event_ids = 2**40 + np.arange(20_000)
    event_ids[-8:] = event_ids[:8]
    sample = sample.replace(event_ids=event_ids)
    train, validation, test = split_with_test_sample(sample[:10_000], sample[10_000:])
    assert_array_equal(np.union1d(train, validation), np.arange(8, 10_000))
    assert len(test) == 10_000


def test_index_of_an_old_run_matches_by_fingerprint_and_event_id(toys):
    sample = toys.replace(event_ids=np.arange(600)[::-1] // 2)
    format_1 = {"fingerprint": sample.fingerprints[:101]}
    format_2 = format_1 | {"event_id": sample.event_ids[:101]}
    for columns, expected_count in ((format_1, 101), (format_2, 102)):
        index = JetIndex.from_columns(columns).merge_with(JetIndex.from_sample(sample[:0]))
        assert_array_equal(index.contains_jets_or_events(sample), np.arange(600) < expected_count)
