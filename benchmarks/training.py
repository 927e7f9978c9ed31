"""Data loading, training on large inputs, and the cost of gradients."""

import tempfile
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pyarrow.parquet as pq

import jetjax
from benchmarks.harness import (
    WORK_DIRECTORY,
    build_untrained_tagger,
    load_top_jets,
    make_row,
    make_synthetic_sample,
    register_case,
    time_best,
    time_interleaved,
    time_once,
)
from jetjax.data.columns import PerJet
from jetjax.diagnostics.check_cases import build_default_tagger
from jetjax.taggers import TAGGERS
from jetjax.taggers.model import Model
from jetjax.training.batches import BatchLoader
from jetjax.training.dispatch import Dispatcher
from jetjax.training.losses import Labels
from jetjax.training.steps import build_algorithm


def make_step_function(name, sample, batch_size, bfloat16=False, **options):
    """Return a function that trains on `sample` in one call to one device, from host arrays.

    The batches are bucketed as in `train`. A dense net gets random precomputed features.
    """
    tagger, features = build_default_tagger(name, **options), None
    model = Model(tagger)
    if isinstance(model.net, jetjax.nets.DenseNet):
        shape = len(sample), model.net.layers[0].in_features
        features = np.random.default_rng(0).random(shape, np.float32)
    loader = BatchLoader(
        sample,
        batch_size,
        labels=Labels(np.arange(len(sample), dtype=np.int32) % 2, PerJet(), {}),
        features=features,
        device_count=1,
        steps_per_dispatch=len(sample) // batch_size,
    )
    ((batches, step_count),) = loader.iterate(seed=0)
    algorithm = build_algorithm(model, tagger.optimizer(1e-3), batch_size, bfloat16=bfloat16)
    dispatcher = Dispatcher(algorithm, jax.devices()[:1])
    state = dispatcher.replicate_state(algorithm.init())
    return partial(dispatcher.train, state, batches, step_count)


@register_case("feeding")
def time_data_loading():
    """Time reading, shuffling and padding an epoch for `pfn`, against only reading the store."""
    store, rows = WORK_DIRECTORY / "to_feed", np.arange(200_000)
    if not store.exists():
        jetjax.save(load_top_jets(len(rows)), store)
    sample, batch_size = jetjax.load(store), build_default_tagger("pfn").batch_size
    seconds, peer_seconds = time_interleaved(
        lambda: sum(1 for _ in jetjax.iterate_batches(sample, batch_size, fields=["p4"])),
        partial(pq.read_table, store),
    )
    yield make_row(
        "feeding from a store", seconds, "pyarrow, only reading it", peer_seconds, count=len(rows)
    )


@register_case("lgatr_scoring")
def time_lgatr_scoring():
    """The package is compiled for one batch at the mean length, which understates its time."""
    sample, tagger = load_top_jets(4096), build_untrained_tagger("lgatr")
    score_sample = partial(jetjax.compute, tagger, sample)
    cold = time_once(score_sample)
    import torch

    from benchmarks import torch_training

    length, batch_size = round(sample.sizes.mean()), 64
    batch = sample[sample.sizes <= length][:batch_size].padded(length)
    inputs = torch_training.compute_inputs("lgatr", batch, length)
    inputs = torch_training.convert_to_tensors(inputs)
    net = torch.compile(torch_training.build_net("lgatr").eval(), dynamic=False)
    with torch.no_grad():
        seconds, peer_seconds = time_interleaved(
            score_sample, lambda: [net(*inputs) for _ in range(len(sample) // batch_size)], rounds=2
        )
    work = "lgatr, scoring"
    yield make_row(work, seconds, "compiled lgatr", peer_seconds, count=len(sample), cold=cold)


@register_case("large_pair_batch")
def time_large_pair_batch():
    seconds = time_best(make_step_function("2pcnn", make_synthetic_sample(80, 300), 80))
    yield make_row("2pcnn step, 300 constituents", seconds, count=80)


@register_case("gradient", *TAGGERS, is_slow=True)
def time_input_gradient(name):
    tagger, sample = build_untrained_tagger(name), load_top_jets(400)
    jets = jax.device_put(sample[sample.sizes <= 96][:176].padded(96))

    def sum_logits(p4, jets):
        return tagger.logit(replace(jets, p4=p4)).sum()

    value_seconds, gradient_seconds = (
        time_best(partial(jax.jit(x), jets.p4, jets), 10)
        for x in (sum_logits, jax.value_and_grad(sum_logits))
    )
    yield make_row(
        f"{name}, value and gradient",
        gradient_seconds,
        "the value alone",
        value_seconds,
        count=len(jets),
    )


@register_case(
    "large_store", "nbody 200000", "nbody 2000000", "2pcnn 200000", "2pcnn 2000000", is_slow=True
)
def time_training_on_large_store(tagger_and_count):
    name, count = tagger_and_count.split()
    store = WORK_DIRECTORY / f"repeated_{count}"
    if not store.exists():
        rows = np.arange(int(count))
        jetjax.save(
            make_synthetic_sample(len(rows), 16).replace(labels=rows % 2, event_ids=rows), store
        )
    with tempfile.TemporaryDirectory() as directory:
        seconds = time_once(lambda: jetjax.train(name, store, directory, epochs=1).metrics)
    yield make_row(
        f"train {name}, one epoch on a store of {int(count):,} jets of 16",
        seconds,
        count=int(count),
    )
