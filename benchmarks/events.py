"""Jet finding in large hadron collisions and in e+e- collisions, against FastJet."""

import ctypes
from functools import partial

import fastjet
import jax
import numpy as np

import jetjax
from benchmarks import peers
from benchmarks.harness import make_row, register_case, time_interleaved, time_once
from jetjax import features, kinematics
from jetjax.simulation import pythia

Z_POLE_SETTINGS = (
    *("Beams:idA = 11", "Beams:idB = -11", "Beams:eCM = 91.1876"),
    *("WeakSingleBoson:ffbar2gmZ = on", "23:onMode = off", "23:onIfAny = 1 2 3 4 5"),
)


def generate_particles(settings, event_count):
    return next(pythia.generate_events(settings, 1, event_count)).particles


@register_case("large_events", 2000, 16_384)
def time_large_events(particle_count):
    """Cluster consecutive top-pair events as one, which stands in for pile-up."""
    event_count = 2**16 // particle_count
    p4 = generate_particles(["Top:all = on"], 160).p4[: event_count * particle_count]
    events = jetjax.Jets.from_p4(p4.reshape(event_count, particle_count, 4))

    @jax.jit
    def find_jets(events):
        limits = {"max_jets": particle_count // 40, "max_constituents": 384}
        return features.inclusive_jets(events, 0.4, **limits).total_p4

    compute = partial(jetjax.compute, find_jets, jetjax.Sample(events))
    library, lists = peers.load_cpp_peer(events), peers.convert_to_awkward(events)
    definition = fastjet.JetDefinition(fastjet.antikt_algorithm, 0.4)
    baselines = {
        "FastJet in C++": partial(library.count_inclusive_jets, *map(ctypes.c_double, (0.4, 20))),
        "fastjet": lambda: fastjet.ClusterSequence(lists, definition).inclusive_jets(20),
    }
    cold = time_once(compute)
    seconds, *peer_times = time_interleaved(compute, *baselines.values())
    jet_count = (kinematics.pt(compute()) > 0).sum()
    assert abs(jet_count - baselines["FastJet in C++"]()) <= 1, "the peer's jets differ"
    work = f"anti-kT on events of {particle_count:,} particles"
    for peer, peer_seconds in zip(baselines, peer_times, strict=True):
        yield make_row(work, seconds, peer, peer_seconds, "event", event_count, cold)


@register_case("durham")
def time_durham():
    """Find four exclusive jets in hadronic Z decays. The baseline gets 2,000 of the 20,000."""
    particles = generate_particles(Z_POLE_SETTINGS, 2000)
    flat = jetjax.Jets.from_p4(particles.p4, keep_beam_particles=True)
    distinct = jetjax.Sample.from_flat(flat, np.unique(particles.event, return_counts=True)[1])
    lists = peers.convert_to_awkward(distinct.jets)
    definition = fastjet.JetDefinition0Param(fastjet.ee_kt_algorithm)

    def find_with_fastjet():
        return fastjet.ClusterSequence(lists, definition).exclusive_jets(4)

    def find_jets(events):
        return features.exclusive_subjets(events, 4, "durham").p4

    events = distinct[np.arange(10 * len(distinct)) % len(distinct)].in_memory([])
    cases = {
        "Durham, through compute": partial(jetjax.compute, find_jets, events),
        "Durham, on padded arrays": partial(find_jets, jax.device_put(events.jets)),
    }
    expected = -np.sort(-find_with_fastjet().E.to_numpy())
    for work, compute in cases.items():
        cold = time_once(compute)
        seconds, peer_seconds = time_interleaved(compute, find_with_fastjet, rounds=6)
        is_close = np.isclose(compute()[: len(distinct), :, 3], expected, rtol=1e-4)
        assert is_close.mean() > 0.99, "the peer's jets differ"
        yield make_row(work, seconds, "fastjet", 10 * peer_seconds, "event", len(events), cold)
