"""Further collections of a jet, from construction to stores and `compute`."""

import json
import pickle
from dataclasses import replace

import awkward as ak
import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, Sample, features
from jetjax.data.blocks import Padder, round_collection_slots
from jetjax.data.columns import PerJet
from tests.test_batching import accelerator_pipeline  # noqa: F401
from tests.toy_collections import make_collection, make_jets_with_collections
from tests.toys import make_toy_jets, shuffle_constituents


def sum_dxy(jets):
    return jets.collections["sv"].extras["dxy"].sum(axis=-1)


def list_entries(jets):
    """Return the jets as Python lists, which do not depend on the padding."""
    return jets.to_awkward().tolist()


def test_collections_follow_indexing_and_ignore_constituent_masks():
    jets = make_jets_with_collections(12)
    assert jets.fields[2:] == ["sv.p4", "sv.dxy", "tracks.p4", "tracks.charge", "tracks.quality"]
    assert_array_equal(sum_dxy(jets[[7, 2]]), sum_dxy(jets)[[7, 2]])
    masked = jets.where(np.arange(jets.slots) < 3).map_constituents(lambda x: x[:, :5])
    chex.assert_trees_all_equal(masked.collections, jets.collections)
    with pytest.raises(InputError, match="no collection 'muons'; they have sv, tracks"):
        jets.collections["muons"]


@pytest.mark.parametrize(
    ("collections", "message"),
    [
        ({"sv": make_collection([1, 2, 3])}, r"batch shape \(2,\), not \(3,\)"),
        ({"sv": np.zeros((2, 3, 4))}, "must be Jets, not ndarray"),
        ({"s.v": make_collection([1, 2])}, "must be an identifier"),
        ({"hits": make_collection([1, 2])}, "the extra 'hits' is named like"),
        ({"sv": make_jets_with_collections(2)}, "cannot have collections"),
    ],
)
def test_invalid_collection_is_rejected(collections, message):
    p4 = make_toy_jets(2).p4
    with pytest.raises(InputError, match=message):
        Jets.from_p4(p4, extras={"hits": p4[..., 0]}, collections=collections)


def test_non_finite_entry_is_located():
    vertices = make_collection([1, 2])
    vertices.p4[1, 1, 2] = np.nan
    jets = Jets.from_p4(make_toy_jets(2).p4, collections={"sv": vertices})
    with pytest.raises(InputError, match="jet 1, collection 'sv', constituent 1: p4 is not finite"):
        Sample(jets)


def test_only_shift_of_whole_jet_moves_collections():
    jets = make_jets_with_collections(6)
    factors = np.linspace(1, 2, 6)
    shifted = jets.shifted(log_pt=np.log(factors)[:, None], phi=np.full(jets.mask.shape, 0.3))
    expected = jets.collections["sv"].p4 * factors[:, None, None]
    assert_allclose(shifted.collections["sv"].p4, expected, rtol=1e-5)


def test_gradient_reaches_collection_entries():
    jets = make_jets_with_collections(6)
    p4 = jets.collections["sv"].p4

    def sum_energy(p4):
        vertices = Jets.from_p4(p4)
        return Jets.from_p4(jets.p4, collections={"sv": vertices}).collections["sv"].total_p4[:, 3]

    gradient = jax.jit(jax.grad(lambda p4: sum_energy(p4).sum()))(p4)
    assert_array_equal(gradient, jets.collections["sv"].mask[..., None] * np.eye(4)[3])


@pytest.mark.parametrize("index", [slice(None), 3])
def test_awkward_round_trip(index):
    jets = make_jets_with_collections(9)[index]
    array = jets.to_awkward()
    assert array.fields == ["constituents", "sv", "tracks"]
    assert_array_equal(ak.num(array.sv, axis=-1), jets.collections["sv"].multiplicity)
    assert list_entries(Jets.from_awkward(array)) == array.tolist()
    separate = Jets.from_awkward(array.constituents, collections={"sv": array.sv})
    assert_allclose(sum_dxy(separate), sum_dxy(jets), rtol=1e-6)


def test_collections_change_digest_but_not_fingerprints_or_ids():
    jets = make_jets_with_collections(20)
    sample, plain = Sample(jets), Sample(replace(jets, collections={}))
    assert_array_equal(sample.fingerprints, plain.fingerprints)
    assert_array_equal(sample.event_ids, plain.event_ids)
    assert sample.only(plain.fields).digest() == plain.digest()

    def compute_digest(vertices, name="sv"):
        return Sample(replace(jets, collections={name: vertices})).digest()

    vertices = jets.collections["sv"]
    assert compute_digest(shuffle_constituents(vertices)[0]) == compute_digest(vertices)
    variants = vertices, vertices[::-1], replace(vertices, extras={"dxy": vertices.p4[..., 0]})
    digests = {plain.digest(), compute_digest(vertices, "pv"), *map(compute_digest, variants)}
    assert len(digests) == 5


def test_entries_survive_concatenation_stores_and_pickling(tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.io.store.SHARD_JETS", 10)
    monkeypatch.setattr("jetjax.io.store.CHUNK_JETS", 4)
    first, second = make_jets_with_collections(14), make_jets_with_collections(25, seed=1)
    # The first shard has no vertex at all, and the others have padding between entries.
    first.collections["sv"] = make_collection(np.zeros(14, int), slots=0)
    second.collections["sv"] = shuffle_constituents(second.collections["sv"])[0]
    expected = list_entries(first) + list_entries(second)
    joined = Sample.concatenate([Sample(first), Sample(second)])
    stored = jetjax.load(jetjax.save(joined, tmp_path / "store"))
    rows = np.random.default_rng(0).integers(0, 39, 30)
    for sample in (joined, stored, stored.in_memory(), pickle.loads(pickle.dumps(stored))):
        assert list_entries(sample[rows].jets) == [expected[row] for row in rows]
        assert sample[:0].jets.fields == sample.fields == joined.fields
    assert (stored.digest(), list(stored.per_jet)) == (joined.digest(), [])
    table = ak.from_parquet(tmp_path / "store/*.parquet")
    assert table.sv_dxy.tolist() == [[x["dxy"] for x in jet["sv"]] for jet in expected]


def test_store_is_format_3_only_with_collections(tmp_path):
    sample = Sample(make_jets_with_collections(3))
    for version, fields in ((3, ["sv"]), (2, ["charge"])):
        path = jetjax.save(sample.only(fields), tmp_path / str(version))
        assert json.loads((path / "_store.json").read_text())["format_version"] == version
    with pytest.raises(InputError, match=r"'sv' cannot be stored.*'sv_dxy'"):
        jetjax.save(sample.replace(per_jet={"sv_dxy": np.ones(3)}), tmp_path / "clash")


def test_field_selection_and_concatenation_of_unequal_samples(tmp_path, caplog):
    sample = jetjax.load(jetjax.save(Sample(make_jets_with_collections(5)), tmp_path / "store"))
    selected = sample.in_memory(["sv", "tracks.quality"])
    assert selected.jets.fields == ["sv.p4", "sv.dxy", "tracks.p4", "tracks.quality"]
    joined = Sample.concatenate([sample, sample.only(["tracks.charge"])])
    assert joined.jets.fields == ["tracks.p4", "tracks.charge"]
    assert "Omitting collections that only some samples have: sv" in caplog.text


def test_from_flat_selects_rows_of_collections():
    sample = Sample(make_jets_with_collections(10))
    entries, counts = sample.flat("sv")
    rebuilt = Sample.from_flat(*sample.flat(), [8, 1], collections={"sv": (entries, counts)})
    assert_allclose(sum_dxy(rebuilt.jets), sum_dxy(sample.jets)[[8, 1]], rtol=1e-6)
    with pytest.raises(InputError, match="entry counts that sum to"):
        Sample.from_flat(*sample.flat(), collections={"sv": (entries, counts + 1)})


def test_subsets_of_a_sample_pad_collections_to_one_length():
    sample = round_collection_slots(Sample(make_jets_with_collections(30)))
    assert sample.collection_slots == {"sv": 8, "tracks": 16}
    block = Padder.from_sample(sample[:2], PerJet())(np.array([[0], [1]]), 32)
    assert block.collections["sv"].p4.shape == (2, 1, 8, 4)


@pytest.mark.parametrize("pipeline", ["host", "device"])
def test_compute_pads_long_collections_separately(pipeline, request):
    if pipeline == "device":
        request.getfixturevalue("accelerator_pipeline")
    jets, counts = make_jets_with_collections(600), np.arange(600) % 4
    counts[[5, 400]] = 70, 90
    jets.collections["sv"] = make_collection(counts, slots=100)
    lengths = set()

    def record_lengths(block):
        if not isinstance(block.p4, jax.core.Tracer):
            lengths.add(block.collections["sv"].slots)
        return sum_dxy(block)

    assert_allclose(jetjax.compute(record_lengths, Sample(jets)), sum_dxy(jets), rtol=1e-5)
    assert lengths == {4, 96}
    # An output per entry has the input's padded length.
    chex.assert_trees_all_equal(jetjax.compute(lambda block: block, jets), jets)


def test_accelerator_does_not_receive_unused_collection(accelerator_pipeline, monkeypatch):  # noqa: F811
    sample, transferred, device_put = Sample(make_jets_with_collections(40)), [], jax.device_put
    monkeypatch.setattr("jax.device_put", lambda x: transferred.append(x) or device_put(x))
    counts = jetjax.compute(lambda jets: jets.collections["sv"].multiplicity, sample)
    assert_array_equal(counts, sample.collection_sizes["sv"])
    _, vertices, tracks = (x for x in transferred if isinstance(x, Jets))
    assert (vertices.p4.size > 0, vertices.extras["dxy"].size, tracks.p4.size) == (True, 0, 0)


def test_features_ignore_collections():
    jets = make_jets_with_collections(5)
    groomed = jetjax.compute(features.soft_drop, jets)
    expected = jetjax.compute(features.soft_drop, replace(jets, collections={}))
    assert_array_equal(groomed.mask, expected.mask)
    chex.assert_trees_all_equal(groomed.collections, jets.collections)
