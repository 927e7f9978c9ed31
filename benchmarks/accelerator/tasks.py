"""The tasks of the accelerator benchmark, named PART:CONFIGURATION. Each yields records.

    resident  a feature of jets of 64 constituents that are already on the device
    store     a feature or a tagger's scores, from a store on disk to NumPy arrays
    step      training steps from bucketed jets on the host, or a dense net's cached features
    epoch     the second epoch of `jetjax.train` on a store, validation included
    pytorch   training steps of the same net, eager and compiled, on inputs that are on the device

PyTorch gets one batch of similar jets, at the mean padded length of its length buckets. Its rate
also excludes all data loading, so it is an upper bound on its rate over an epoch.
Both frameworks use TF32, and bfloat16 mixed precision where the configuration says so.
"""

import fcntl
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jetjax
from benchmarks.epochs import BUCKET_COUNT, DENSE_TAGGERS, VARIANTS, WEAVER_TAGGERS
from benchmarks.harness import StopTrainingError, repeat_at_random_azimuths
from benchmarks.training import make_step_function
from jetjax import features
from jetjax.data.synthetic import make_synthetic_jets
from jetjax.diagnostics.check_cases import build_default_tagger, build_random_model
from jetjax.taggers import TAGGERS
from jetjax.taggers.trained import TrainedTagger
from jetjax.training.batches import get_steps_per_dispatch

PADDED_LENGTH = 128
MIN_TIMING_SECONDS = 0.2
FEATURES = {
    "cluster": features.cluster,
    "cluster_antikt": partial(features.cluster, algorithm="antikt"),
    "nbody_basis": partial(features.nbody_basis, m=8),
    "lund": features.lund,
    "soft_drop": lambda jets: features.soft_drop(jets).mass,
    "d2": features.d2,
    "n2": features.n2,
    "efps": features.efps,
    "eec": features.eec,
    "image": partial(features.image, pixels=37, radius=0.8),
    "telescoping": features.telescoping,
    "pairs": partial(features.pairs, top_k=16),
}
LARGE_BATCH_SIZE = 512  # of the published rates for ParT


class Context(NamedTuple):
    """A task's settings. All tasks share `directory`, and time inside `pause_others()`."""

    directory: Path
    data_paths: list[Path]
    is_smoke_test: bool
    compiles_pytorch: bool
    pause_others: Callable

    def select_count(self, count, smoke_test_count):
        return smoke_test_count if self.is_smoke_test else count


class Task(NamedTuple):
    """`is_large` marks a task that may hold 10 GB or more of the device's memory."""

    run: Callable
    is_large: bool = False


class Configuration(NamedTuple):
    """A tagger, at its default batch size in float32, or at `LARGE_BATCH_SIZE` in bfloat16.

    weaver takes the tagger's `options` too.
    """

    tagger: str
    bfloat16: bool = False
    options: Mapping = {}

    def get_batch_size(self, context):
        default = build_default_tagger(self.tagger).batch_size
        return context.select_count(LARGE_BATCH_SIZE if self.bfloat16 else default, 4)


def make_sample(context, jet_count):
    """Return distinct jets with random labels: 4,096 jets, repeated at random azimuths.

    Synthetic jets have 44 constituents on average, with a long tail, like those from Delphes.
    """
    rng = np.random.default_rng(0)
    if context.data_paths:
        source = jetjax.Sample.concatenate([jetjax.load(path) for path in context.data_paths])
        jets = source[rng.permutation(np.flatnonzero(source.sizes <= PADDED_LENGTH))[:4096]].jets
    else:
        sizes = rng.gamma(7, context.select_count(44, 20) / 7, (4096, 1))
        jets = make_full_jets(4096, PADDED_LENGTH, pt=(2500, 3500))
        jets = jets.where(np.arange(PADDED_LENGTH) < sizes.clip(3))
    return repeat_at_random_azimuths(jets, rng.integers(0, 2, len(jets)), jet_count)


def make_full_jets(jet_count, constituent_count, pt=(1000, 1500)):
    """Return synthetic jets without padding."""
    jets = make_synthetic_jets(jet_count, 2 * constituent_count, pt=pt)
    jets = jets.map_constituents(lambda array: array[:, :constituent_count])
    return jetjax.Jets.from_p4(jets.p4, charge=jets.charge, vertex=jets.vertex)


def load_store(context):
    """Open the shared store, which the first task to need it writes."""
    path = context.directory / "store"
    with (context.directory / "store.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            jetjax.save(make_sample(context, context.select_count(2**18, 160)), path)
    return jetjax.load(path)


def make_record(jet_count, seconds, **details):
    rate = {"jets_per_second": round(jet_count / seconds, 1), "jet_count": int(jet_count)}
    return rate | {"seconds": float(f"{seconds:.4g}")} | details


def make_jax_record(jet_count, seconds, **details):
    return make_record(jet_count, seconds, device=jax.devices()[0].device_kind, **details)


def measure_seconds(context, function, synchronize=jax.block_until_ready):
    """Warm `function` up, and return its time per call: the best of up to three timed loops."""
    synchronize(function())

    def time_calls(call_count):
        start = time.perf_counter()
        for _ in range(call_count):
            result = function()
        synchronize(result)
        return (time.perf_counter() - start) / call_count

    with context.pause_others():
        seconds = time_calls(1)
        if seconds > 1 or context.is_smoke_test:
            return seconds
        call_count = int(np.clip(MIN_TIMING_SECONDS / seconds, 1, 200))
        return min(time_calls(call_count) for _ in range(2 if call_count == 1 else 3))


def time_resident_feature(name, context):
    jet_count = context.select_count(2**20 if name.startswith("cluster") else 2**16, 16)
    jets = jetjax.Jets.from_p4(make_full_jets(min(jet_count, 4096), 64).p4)
    jets = jax.device_put(jets[np.arange(jet_count) % len(jets)])
    feature = jax.jit(FEATURES[name])
    # Waiting after each call keeps only one call's outputs in the device's memory.
    seconds = measure_seconds(context, lambda: jax.block_until_ready(feature(jets)))
    yield make_jax_record(jet_count, seconds, constituents=64)


def time_store_pass(name, context):
    sample = load_store(context)
    if name in FEATURES:
        function = FEATURES[name]
    else:
        function = TrainedTagger(build_random_model(build_default_tagger(name)))
        sample = sample[: context.select_count(2**15, 8)]
    seconds = measure_seconds(context, partial(jetjax.compute, function, sample))
    yield make_jax_record(len(sample), seconds, constituents=round(float(sample.sizes.mean())))


def time_steps(configuration, context):
    name, bfloat16, options = configuration
    batch_size = configuration.get_batch_size(context)
    step_count = context.select_count(get_steps_per_dispatch(batch_size, name in DENSE_TAGGERS), 2)
    sample = make_sample(context, batch_size * step_count)
    sample = sample.in_memory(["charge", "vertex"] if name == "2pcnn-full" else [])
    take_steps = make_step_function(name, sample, batch_size, bfloat16, **options)
    seconds = measure_seconds(context, take_steps)
    yield make_jax_record(batch_size, seconds / step_count, step_count=step_count)


def time_epoch(configuration, context):
    name, bfloat16, options = configuration
    is_fast = name in (*DENSE_TAGGERS, "pfn", "efn", "cnn")
    jet_count = 2**17 if is_fast else 2**14 if name in WEAVER_TAGGERS and not bfloat16 else 2**15
    sample = load_store(context)[: context.select_count(jet_count, 160)]
    pause, epoch_seconds = ExitStack(), []

    def time_second_epoch(metrics):
        if metrics["epoch"] == 1:
            pause.enter_context(context.pause_others())
        else:
            epoch_seconds.append(metrics["seconds"])
            raise StopTrainingError

    validation_count, test_count = max(len(sample) // 10, 64), 64
    train_count = len(sample) - validation_count - test_count
    batch_size = configuration.get_batch_size(context)
    with pause, suppress(StopTrainingError):
        jetjax.train(
            name,
            sample[:train_count],
            context.directory / "-".join(map(str, (name, bfloat16, *options.values()))),
            val=sample[train_count:-test_count],
            test=sample[-test_count:],
            epochs=2,
            batch_size=batch_size,
            bfloat16=bfloat16,
            match_pt=False,
            callbacks=[time_second_epoch],
            **options,
        )
    yield make_jax_record(train_count, epoch_seconds[0], batch_size=batch_size)


def make_bucket_batch(context, batch_size):
    """Return the longest jets that fit the mean padded length of batches from length buckets."""
    sample = make_sample(context, BUCKET_COUNT * batch_size)
    order = np.argsort(sample.sizes)
    lengths = sample.sizes[order].reshape(BUCKET_COUNT, batch_size).max(axis=1)
    length = -(-int(lengths.mean()) // 8) * 8  # tensor cores need a multiple of 8
    return sample[order[sample.sizes[order] <= length][-batch_size:]].padded(length)


def time_pytorch_steps(configuration, context):
    # JAX only prepares the inputs here, and must not take any of the device's memory.
    jax.config.update("jax_platforms", "cpu")
    import torch

    from benchmarks.torch_training import make_torch_step

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not context.is_smoke_test:
        raise RuntimeError("torch.cuda.is_available() is False")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    name, bfloat16, options = configuration
    jets = make_bucket_batch(context, configuration.get_batch_size(context))
    details = {"padded_length": jets.slots, "torch": str(torch.__version__), "device": device}

    def wait_for_device(_):
        if device == "cuda":
            torch.cuda.synchronize()

    for mode in ("eager", "compiled") if context.compiles_pytorch else ("eager",):
        step = make_torch_step(name, jets, device, bfloat16, mode == "compiled", **options)
        for _ in range(
            context.select_count(4, 0)
        ):  # CUDA graphs are recorded after the first calls
            step()
        seconds = measure_seconds(context, step, wait_for_device)
        yield make_record(len(jets), seconds, mode=mode, **details)
        del step
        torch.cuda.empty_cache()


def list_tasks():
    """Return the tasks in starting order: the features, and then the slowest to compile."""
    tasks = {f"resident:{name}": Task(partial(time_resident_feature, name)) for name in FEATURES}
    configurations = {
        f"{label}-bf16": Configuration(name, True, options)
        for label, (name, options) in VARIANTS.items()
    }
    configurations |= {
        f"{x}-bf16": Configuration(x, True) for x in (*WEAVER_TAGGERS, "transformer")
    }
    configurations |= {name: Configuration(name) for name in reversed(TAGGERS)}
    parts = {"pytorch": time_pytorch_steps, "step": time_steps, "epoch": time_epoch}
    for label, configuration in configurations.items():
        is_large = configuration.bfloat16 and configuration.tagger in WEAVER_TAGGERS
        for part, function in parts.items():
            tasks[f"{part}:{label}"] = Task(partial(function, configuration), is_large)
    for name in ("nbody_basis", "soft_drop", "d2", "2pcnn", *WEAVER_TAGGERS):
        tasks[f"store:{name}"] = Task(partial(time_store_pass, name), name in WEAVER_TAGGERS)
    return tasks


TASKS = list_tasks()
