"""EFPs, trimming and jets from whole events, against EnergyFlow and `fastjet`."""

from functools import partial

import awkward as ak
import fastjet
import jax
import numpy as np

import jetjax
from benchmarks import peers
from benchmarks.harness import (
    WORK_DIRECTORY,
    load_top_jets,
    make_row,
    register_case,
    time_best,
    time_interleaved,
    time_once,
)
from jetjax import features


@register_case("efps", 5, 7)
def time_efps(degree):
    sample = load_top_jets(2000 if degree > 5 else 20_000).in_memory([])
    compute = partial(jetjax.compute, lambda jets: features.efps(jets, degree), sample)
    cold, warm = time_once(compute), time_best(compute, 1)
    row = make_row(f"EFPs to degree {degree}", warm, count=len(sample), cold=cold)
    peer_jets = sample[: 20 if degree > 5 else 500].jets
    efp_set = peers.import_energyflow().EFPSet(
        f"d<={degree}", measure="hadr", beta=1, coords="epxpypz"
    )
    momenta = [np.roll(p4, 1, axis=1) for p4 in peers.remove_padding(peer_jets.p4, peer_jets)]
    peer_seconds = time_once(lambda: efp_set.batch_compute(momenta, n_jobs=1)) / len(peer_jets)
    yield row | {"peer": "EnergyFlow", "ratio": peer_seconds / row["seconds"]}


@register_case("trimming")
def time_trimming():
    sample, peer_jets = load_top_jets(20_000).in_memory([]), load_top_jets(2000).jets
    lists = peers.convert_to_awkward(peer_jets)
    definition = fastjet.JetDefinition(fastjet.kt_algorithm, 0.2)

    def trim_with_fastjet():
        subjets = fastjet.ClusterSequence(lists, definition).inclusive_jets()
        selected = subjets[np.hypot(subjets.px, subjets.py) >= 0.05 * peer_jets.pt]
        px, py, pz, energy = (ak.sum(selected[x], axis=1) for x in ("px", "py", "pz", "E"))
        return np.sqrt(np.maximum(energy**2 - px**2 - py**2 - pz**2, 0)).to_numpy()

    compute = partial(jetjax.compute, lambda jets: features.trim(jets).mass, sample)
    cold = time_once(compute)
    warm, peer_seconds = time_interleaved(compute, trim_with_fastjet)
    is_close = np.isclose(compute()[:2000], trim_with_fastjet(), atol=0.1)
    assert is_close.mean() > 0.99, "the peer's masses differ"
    yield make_row("trimmed mass", warm, "fastjet", 10 * peer_seconds, count=len(sample), cold=cold)


@register_case("whole_events")
def time_event_clustering():
    """Cluster top-pair events, each made of the constituents of all its jets of any pT."""
    recipe = WORK_DIRECTORY / "events.toml"
    recipe.parent.mkdir(parents=True, exist_ok=True)
    recipe.write_text('pythia = ["Top:all = on"]\n[jets]\nradius = 1.0\npt_min = 0\n')
    jets = jetjax.load(jetjax.generate(recipe, 20_000, WORK_DIRECTORY / "events"))
    jets = jets[abs(jets.columns()["jet_eta"]) < 4]
    counts = np.unique(jets.event_ids, return_counts=True)[1]
    lists = ak.flatten(
        ak.unflatten(peers.convert_to_awkward(jets[np.argsort(jets.event_ids)].jets), counts), 2
    )
    lists = ak.to_packed(lists[np.arange(3000) % len(lists)])
    events = jetjax.Sample(jetjax.Jets.from_awkward(lists))
    definition = fastjet.JetDefinition(fastjet.antikt_algorithm, 0.4)
    find_jets = jax.jit(lambda x: features.inclusive_jets(x, max_jets=16).total_p4)
    compute = partial(jetjax.compute, find_jets, events)
    cold, warm = time_once(compute), time_best(compute)
    peer_seconds = time_best(lambda: fastjet.ClusterSequence(lists, definition).inclusive_jets(20))
    work = f"anti-kT on events of {events.sizes.mean():.0f} particles"
    yield make_row(work, warm, "fastjet", peer_seconds, "event", len(events), cold)
