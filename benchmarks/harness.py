"""The registry of benchmark cases, timing functions, and the jets that are timed."""

import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jetjax
from jetjax.diagnostics.check_cases import build_default_tagger
from jetjax.taggers.model import Model

WORK_DIRECTORY = Path("work/benchmarks")
CASES = {}


class Case(NamedTuple):
    generate_rows: Callable
    core_count: int
    is_slow: bool


class StopTrainingError(Exception):
    """Raised by a callback to end `jetjax.train` before it tests the tagger and writes the run."""


def register_case(name, *arguments, core_count=1, is_slow=False):
    """Register a generator of result rows as `name`, or as `name:argument` for each argument."""

    def register_function(function):
        if not arguments:
            CASES[name] = Case(function, core_count, is_slow)
        for argument in arguments:
            CASES[f"{name}:{argument}"] = Case(partial(function, argument), core_count, is_slow)
        return function

    return register_function


def time_once(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def time_best(function, repeats=2):
    """Return the minimum time of `repeats` calls, after one warm-up call."""
    time_once(function)
    return min(time_once(function) for _ in range(repeats))


def time_interleaved(*functions, rounds=3):
    """Return each function's minimum time. Calls alternate, so background load affects them all."""
    seconds = [[time_once(function) for function in functions] for _ in range(1 + rounds)]
    return np.min(seconds[1:], axis=0).tolist()


def make_row(work, seconds, peer=None, peer_seconds=None, per="jet", count=1, cold=None):
    """Make a row of results.json. Both times are for `count` items; `cold` is the first call's."""
    return {
        "work": work,
        "seconds": seconds / count,
        "per": per,
        "cold": cold,
        "peer": peer,
        "ratio": peer_seconds and peer_seconds / seconds,
        "megabytes": get_peak_megabytes(),
    }


def make_memory_row(work, megabytes):
    return {"table": "memory", "work": work, "megabytes": megabytes}


def get_peak_megabytes():
    """Return the peak resident memory of this process, or of a child process if that is larger."""
    scopes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(scope).ru_maxrss for scope in scopes) // 1024


def build_untrained_tagger(name):
    return jetjax.TrainedTagger(Model(build_default_tagger(name)))


def load_top_jets(count):
    """Repeat 2,000 top jets of R = 0.8, with detector simulation and about 60 constituents."""
    store = jetjax.generate("top", 2000, WORK_DIRECTORY / "top", seed=7, detector="cms")
    sample = jetjax.load(store).in_memory(["charge", "vertex"]).replace(per_jet={})
    rows = np.arange(count)
    return sample[rows % len(sample)].replace(labels=rows % 2, event_ids=rows)


def load_mixed_jets(count):
    """Return top and light-quark jets of R = 0.8 with detector simulation, labelled 1 and 0."""
    stores = [
        jetjax.generate(recipe, 2000, WORK_DIRECTORY / recipe, seed=7, detector="cms")
        for recipe in ("light_quark", "top")
    ]
    samples = [jetjax.load(x).in_memory(["charge", "vertex"]).replace(per_jet={}) for x in stores]
    jets = jetjax.Sample.concatenate([x.replace(labels=None) for x in samples]).jets
    order = np.random.default_rng(0).permutation(len(jets))
    return repeat_at_random_azimuths(jets[order], (order >= len(samples[0])).astype(int), count)


def repeat_at_random_azimuths(jets, labels, count):
    """Return a sample of `count` distinct jets, which are rotated copies of `jets`."""
    rng, chunks = np.random.default_rng(0), []
    for start in range(0, count, len(jets)):
        chunk = jets[: count - start]
        chunk = chunk.shifted(phi=rng.uniform(0, 2 * np.pi, (len(chunk), 1)))
        chunks.append(jetjax.Sample(chunk, labels[: len(chunk)], radius=0.8))
    return jetjax.Sample.concatenate(chunks)


def make_synthetic_sample(count, constituent_count):
    """Make two-prong jets with wide tails, a distribution that no kernel was tuned on."""
    rng, shape = np.random.default_rng(3), (min(count, 500), constituent_count)
    eta, phi = rng.laplace(0, 0.1, (2, *shape)) + 0.3 * (rng.random((2, *shape)) < 0.3)
    fields = {"charge": rng.integers(-1, 2, shape), "vertex": rng.normal(0, 0.1, (*shape, 3))}
    jets = jetjax.Jets.from_ptetaphim(rng.lognormal(1, 1.5, shape), eta, phi, **fields)
    return jetjax.Sample(jets, radius=0.8)[np.arange(count) % shape[0]]
