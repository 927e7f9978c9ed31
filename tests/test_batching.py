"""`compute`: its results, its block shapes, and the overlap of host and device work."""

import threading
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import Jets, features
from jetjax._compile.block_shapes import plan_blocks
from jetjax._runtime import batching
from jetjax.data.blocks import BlockReader
from jetjax.io.output import write_table
from tests.compiling import track_compilations
from tests.toys import PHOTON, concatenate_jets, make_toy_jets, shuffle_constituents

TIMEOUT_SECONDS = 60  # reached only if a test fails


def is_traced(jets):
    return isinstance(jets.p4, jax.core.Tracer)


def make_photon_jets(sizes, padded_length):
    p4 = np.broadcast_to(PHOTON, (len(sizes), padded_length, 4))
    return Jets.from_p4(p4, mask=np.arange(padded_length) < sizes[:, None])


@pytest.fixture
def accelerator_pipeline(monkeypatch):
    """Make `compute` treat the CPU as an accelerator, with windows of 256 jets."""
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("jetjax._runtime.batching._MIN_JETS_TO_PAD_ON_DEVICE", 1)
    monkeypatch.setattr("jetjax._runtime.batching.ACCELERATOR_WINDOW_SIZE", 256)
    monkeypatch.setattr("jetjax._compile.block_shapes.MAX_ACCELERATOR_BLOCK_SIZE", 64)


def test_results_preserve_jet_and_constituent_order():
    small = jax.tree.map(
        lambda x: np.concatenate([x] + [np.zeros_like(x)] * 9, 1), make_toy_jets(2500)
    )
    jets = concatenate_jets(
        small[:1000], shuffle_constituents(make_toy_jets(3, slots=240))[0], small[1000:]
    )
    devices = set()

    def describe_jets(jets):
        if not is_traced(jets):
            devices.update(jets.p4.devices())
        return {"pt": jets.pt, "energy": jets.p4[..., 3], "sign": jnp.where(jets.mask, 1, -1)}

    results = jetjax.compute(describe_jets, jets)
    assert isinstance(results["pt"], np.ndarray)
    assert_allclose(results["pt"], jets.pt, rtol=1e-5)
    assert_array_equal(results["energy"], jets.p4[..., 3])
    assert_array_equal(results["sign"], np.where(jets.mask, 1, -1))
    assert devices == set(jax.devices())


def test_jets_output_preserves_type_and_batch_shape():
    jets = jax.tree.map(
        lambda x: x.reshape(2, 3, *x.shape[1:]), shuffle_constituents(make_toy_jets(6))[0]
    )
    groomed = jetjax.compute(features.soft_drop, jets)
    assert_array_equal(groomed.mask, features.soft_drop(jets).mask)
    assert jetjax.compute(lambda j: j.pt, jets[:0]).shape == (0, 3)


def test_new_lambda_does_not_recompile(toys):
    jetjax.compute(lambda jets: features.nbody_basis(jets, 3), toys)
    with track_compilations() as get_count:
        jetjax.compute(lambda jets: features.nbody_basis(jets, 3), toys[::-1])
        lambda_count = get_count()
        jetjax.compute(jax.jit(lambda jets: jets.pt + 1), toys)
    assert lambda_count == 0 < get_count()


def test_many_jet_sizes_share_few_block_shapes():
    chex.clear_trace_counter()
    sizes = np.random.default_rng(0).integers(1, 250, 4000)
    # Three padded lengths, and one more trace to infer the output shape.
    count_constituents = jax.jit(chex.assert_max_traces(lambda jets: jets.multiplicity, n=4))
    assert_array_equal(jetjax.compute(count_constituents, make_photon_jets(sizes, 250)), sizes)


def test_float64_input_gives_float64_output(x64):
    assert jetjax.compute(lambda j: j.mass, make_toy_jets(3, dtype=float)).dtype == np.float64


def test_worker_threads_use_callers_matmul_precision():
    precisions = set()

    def record_precision(jets):
        precisions.add(jax.config.jax_default_matmul_precision)
        return jets.mask[:, 0]

    with jax.default_matmul_precision("highest"):
        jetjax.compute(record_precision, make_toy_jets(3))
    assert precisions == {"highest"}


def test_output_without_jet_axis_is_rejected():
    with pytest.raises(jetjax.InputError, match="one result per jet"):
        jetjax.compute(lambda jets: jets.pt.sum(), make_toy_jets(3))


def test_large_jet_gets_small_block():
    sizes = np.append(np.full(250, 10), 2000)
    shapes = []

    def count_constituents(jets):
        if not is_traced(jets):
            shapes.append(jets.mask.shape)
        return jets.multiplicity

    assert_array_equal(jetjax.compute(count_constituents, make_photon_jets(sizes, 2000)), sizes)
    assert [shape for shape in shapes if shape[1] > 64] == [(2, 2048)]


def multiply_energy_pairs(jets):
    first, second = np.triu_indices(jets.slots, 1)
    return jets.p4[:, first, 3] * jets.p4[:, second, 3]


LENGTH_DEPENDENT_FUNCTIONS = {
    "appended": lambda x: jnp.concatenate([x.p4[..., 3], x.p4[..., 3].sum(1, keepdims=True)], -1),
    "pairs": multiply_energy_pairs,
    "reversed": lambda x: x.p4[:, ::-1, 3],
    "sorted": lambda x: jnp.sort(x.p4[..., 3]),
    "flattened": lambda x: x.p4.swapaxes(1, 2).reshape(len(x.p4), -1),
    "truncated": lambda x: x.p4[:, :80, 3] + 1,
    "list": lambda x: [x.p4[:, index, 3] for index in range(0, x.slots, 50)],
    # Its values at two padded lengths are closer than any usual tolerance.
    "tiny": lambda x: 1e-12 * x.p4[:, ::-1, 3],
}


@pytest.mark.parametrize("name", LENGTH_DEPENDENT_FUNCTIONS)
def test_length_dependent_output_equals_direct_call(name, monkeypatch):
    sizes = np.random.default_rng(0).integers(1, 140, (200, 1))
    jets = make_toy_jets(200, slots=140).where(np.arange(140) < sizes)
    function = LENGTH_DEPENDENT_FUNCTIONS[name]
    for limit in (2**19, 0):  # as a small input, and as a large one
        monkeypatch.setattr("jetjax._compile.block_shapes._MAX_SMALL_INPUT_SIZE", limit)
        chex.assert_trees_all_close(jetjax.compute(function, jets), function(jets), rtol=1e-6)


def test_constituent_limit_ignores_padding():
    jets = make_toy_jets(20)
    wide = jets.map_constituents(lambda x: np.concatenate([x] + [np.zeros_like(x)] * 208, 1))
    taus = partial(features.nbody_basis, m=3)
    assert_array_equal(jetjax.compute(taus, wide), jetjax.compute(taus, jets))
    scattered = jetjax.Sample(shuffle_constituents(wide)[0])
    assert_allclose(jetjax.compute(taus, scattered), jetjax.compute(taus, jets), atol=1e-5)


def test_function_receives_per_jet_columns(toys):
    columns = {"pile_up": np.arange(600.0), "event": np.arange(600) + 2**40}
    sample = toys.replace(per_jet=columns)[::-1]
    results = jetjax.compute(lambda jets: jets.per_jet["pile_up"] + jets.multiplicity, sample)
    assert_array_equal(results, sample.per_jet["pile_up"] + sample.jets.multiplicity)
    assert sample.jets[3].per_jet == {"pile_up": 596}
    with pytest.raises(jetjax.InputError, match=r"no column 'event'.*pile_up"):
        jetjax.compute(lambda jets: jets.per_jet["event"], sample)


@pytest.mark.parametrize("layout", ["dense", "sparse", "shuffled", "store"])
def test_device_padding_equals_host_padding(layout, accelerator_pipeline, monkeypatch, tmp_path):
    generator = np.random.default_rng(0)
    sizes = generator.integers(0, 8 if layout == "sparse" else 24, (900, 1))
    jets = make_toy_jets(900, slots=24).where(np.arange(24) < sizes)
    sample = jetjax.Sample(jets, per_jet={"index": np.arange(900)})
    if layout == "store":
        monkeypatch.setattr("jetjax.io.store.SHARD_JETS", 200)
        sample = jetjax.load(jetjax.save(sample, tmp_path / "store"))
    elif layout == "dense":
        sample = sample.in_memory()
    elif layout == "shuffled":
        sample = sample.in_memory()[generator.integers(0, 900, 800)]
    chex.assert_trees_all_equal(jetjax.compute(lambda jets: jets, sample), sample.jets)


def test_accelerator_receives_only_used_inputs(toys, accelerator_pipeline, monkeypatch):
    sample = toys.replace(per_jet={"used": np.arange(600.0), "unused": np.ones(600)})
    expected = sample.jets.charge.sum(axis=1) + np.arange(600)
    transferred, device_put = [], jax.device_put

    def record_transfer(arrays):
        transferred.append(arrays)
        return device_put(arrays)

    monkeypatch.setattr("jax.device_put", record_transfer)
    results = jetjax.compute(lambda jets: jets.charge.sum(axis=1) + jets.per_jet["used"], sample)
    assert_array_equal(results, expected)
    windows = [x for x in transferred if isinstance(x, Jets)]
    assert [(x.charge.ndim, x.vertex.size) for x in windows] == [(1, 0)] * 3
    assert {x[1]["unused"].size for x in transferred if isinstance(x, tuple)} == {0}


def test_transfer_and_dispatch_overlap_first_fetch(toys, accelerator_pipeline, monkeypatch):
    transfers, dispatches = threading.Semaphore(0), threading.Semaphore(0)
    transfer_window, store_output = BlockReader.transfer_window, batching._store_output
    is_first_fetch = threading.Lock()
    first_fetch_done = threading.Event()

    def count_transfer(*arguments):
        loaders = transfer_window(*arguments)
        transfers.release()
        return loaders

    def count_dispatch(jets):
        if not is_traced(jets):
            dispatches.release()
        return jets.multiplicity

    def block_first_fetch(*arguments):
        """Store no output until all three windows and four blocks have reached the device."""
        if is_first_fetch.acquire(blocking=False):
            has_overlap = all(
                x.acquire(timeout=TIMEOUT_SECONDS) for x in [transfers] * 3 + [dispatches] * 4
            )
            first_fetch_done.set()
            assert has_overlap
        first_fetch_done.wait()
        store_output(*arguments)

    monkeypatch.setattr(BlockReader, "transfer_window", count_transfer)
    monkeypatch.setattr(batching, "_store_output", block_first_fetch)
    assert_array_equal(jetjax.compute(count_dispatch, toys), toys.jets.multiplicity)


def test_feature_chunks_are_computed_during_a_write(
    toys, accelerator_pipeline, monkeypatch, tmp_path
):
    computed_chunks = threading.Semaphore(0)

    def count_chunk(function, chunk):
        columns = jetjax.compute(function, chunk)
        computed_chunks.release()
        return columns

    def write_after_all_chunks(path, chunks, metadata):
        first_chunk = next(chunks)
        assert all(computed_chunks.acquire(timeout=TIMEOUT_SECONDS) for _ in range(3))
        write_table(path, [first_chunk, *chunks], metadata)

    monkeypatch.setattr("jetjax.workflows.features._MAX_JETS_PER_CHUNK", 200)
    monkeypatch.setattr("jetjax.workflows.features.compute", count_chunk)
    monkeypatch.setattr("jetjax.workflows.features.write_table", write_after_all_chunks)
    table = pq.read_table(jetjax.write_features(toys, "charge", tmp_path / "charge.parquet"))
    assert_array_equal(table["event_id"], toys.event_ids)
    assert_allclose(table["charge_kappa1"], features.jet_charge(toys.jets, 1.0), atol=1e-5)


def test_accelerator_block_size_follows_size_distribution(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    sizes = np.repeat([0, 1, 2], [190_000, 9_900, 100])
    sample = jetjax.Sample(make_photon_jets(np.array([40, 100, 200]), 200))[sizes]
    plan = plan_blocks(lambda jets: jets.pt, sample)
    assert plan.shapes == {40: (32_768, 64), 100: (8192, 128), 200: (128, 256)}
