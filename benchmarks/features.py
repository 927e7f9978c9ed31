"""Features through `jetjax.compute`, including bucketing and padding."""

import os
from contextlib import suppress
from functools import partial

import jax
import numpy as np

import jetjax
from benchmarks import peers
from benchmarks.harness import (
    load_top_jets,
    make_row,
    make_synthetic_sample,
    register_case,
    time_best,
    time_interleaved,
    time_once,
)
from jetjax import features

JET_COUNT, PEER_JET_COUNT = 20_000, 2000
HEADLINES = "8-body basis", "kT clustering", "Lund declusterings"
FEATURES = {
    "tau21": lambda jets: features.nsubjettiness_ratio(jets, 2),
    "8-body basis": lambda jets: features.nbody_basis(jets, 8),
    "kT clustering": lambda jets: features.cluster(jets).rank,
    "37 x 37 image": lambda jets: features.image(jets, 37, 0.8),
    "soft drop": lambda jets: features.soft_drop(jets).mask,
    "Lund declusterings": features.lund,
    "e2": lambda jets: features.energy_correlation(jets, 2),
    "C2": features.c2,
    "D2": features.d2,
    "N2": features.n2,
    "telescoping": features.telescoping,
    "16 hardest pairs": lambda jets: features.pairs(jets, top_k=16),
    "16 widest pairs": lambda jets: features.pairs(jets, 16, features.pair_delta_r),
    "EFPs to degree 4": features.efps,
    "two-point correlator": features.eec,
    "trimming": lambda jets: features.trim(jets).mask,
    "cloud": features.cloud,
    "Lund tree": features.lund_tree,
    "Durham merging scales": lambda jets: features.merging_scales(jets, 4, "durham"),
    "Lund image": features.lund_image,
    "angularity": features.angularity,
    "jet charge": features.jet_charge,
}


@register_case("against_peers")
def time_features_against_peers():
    """Time each feature against the fastest of its peers."""
    sample = load_top_jets(JET_COUNT).in_memory([])
    peer_jets = load_top_jets(PEER_JET_COUNT).jets
    cpp_peers = peers.make_cpp_peers(peer_jets)
    for name, (peer, run_peer) in (peers.make_python_peers(peer_jets) | cpp_peers).items():
        compute = partial(jetjax.compute, FEATURES[name], sample)
        seconds, peer_seconds = time_interleaved(
            compute, run_peer, rounds=6 if name in HEADLINES else 1
        )
        yield make_row(
            name, seconds, peer, peer_seconds * JET_COUNT / PEER_JET_COUNT, count=JET_COUNT
        ) | {"table": "peers"}
    expected = np.delete(cpp_peers["8-body basis"][1](), -3, axis=1) / peer_jets.pt[:, None]
    actual = jetjax.compute(FEATURES["8-body basis"], sample)[:PEER_JET_COUNT]
    assert np.isclose(actual, expected, rtol=1e-3).mean() > 0.99, "the C++ peer's values differ"


@register_case("two_cores", core_count=2)
def time_two_cores():
    sample, cores = load_top_jets(40_000).in_memory([]), os.sched_getaffinity(0)

    def compute_on_cores(cores):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            with suppress(ProcessLookupError):  # the thread has exited
                os.sched_setaffinity(int(thread), cores)
        return jetjax.compute(FEATURES["8-body basis"], sample)

    two_core_seconds, one_core_seconds = time_interleaved(
        partial(compute_on_cores, cores), partial(compute_on_cores, {min(cores)}), rounds=5
    )
    yield make_row(
        "8-body basis, two cores", two_core_seconds, "one core", one_core_seconds, count=len(sample)
    )


@register_case("under_vmap")
def time_vmap():
    jets, basis = jax.device_put(load_top_jets(4000).jets), FEATURES["8-body basis"]
    mapped = jax.jit(jax.vmap(basis))
    seconds = time_best(lambda: mapped(jets)), time_best(lambda: basis(jets))
    yield make_row(
        "8-body basis, jit(vmap)", seconds[0], "the batched call", seconds[1], count=len(jets)
    )


@register_case("many_jets", 100_000, 1_000_000, is_slow=True)
def time_first_call_on_many_jets(count):
    sample = load_top_jets(count)
    seconds = time_once(lambda: jetjax.compute(FEATURES["8-body basis"], sample))
    yield make_row(f"8-body basis, first call on {count:,} jets", seconds, count=count)


@register_case("one_huge_jet")
def time_sample_with_one_large_jet():
    small, basis = load_top_jets(JET_COUNT), FEATURES["8-body basis"]
    mixed = jetjax.Sample.concatenate([small.replace(labels=None), make_synthetic_sample(1, 2000)])
    seconds = [
        time_best(lambda x=x: jetjax.compute(basis, x), 1) for x in (mixed.in_memory(), small)
    ]
    yield make_row(
        "8-body basis, with one jet of 2,000", seconds[0], "without it", seconds[1], count=JET_COUNT
    )
