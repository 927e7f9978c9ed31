"""The pipeline from events to jets, shared by generated events and event files."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jetjax.data.particles import PILEUP_FLAG, Events, Particles
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_choice
from jetjax.io.counts import MITIGATED
from jetjax.simulation import delphes, particle_flow
from jetjax.simulation.jet_finding import find_jets
from jetjax.simulation.mitigation import Mitigation, mitigate_pileup
from jetjax.simulation.selection import Selection
from jetjax.simulation.visibility import NEUTRINOS, is_visible

_DETECTORS: dict[str, Callable[[Events, int], Particles] | None] = {
    "none": None,
    "cms": particle_flow.simulate_detector,
    "cms-tracks": partial(particle_flow.simulate_detector, with_impact_parameters=True),
    "delphes": delphes.simulate_detector,
}


def validate_detector(detector: str, seed: int) -> None:
    """Raise `InputError` if `detector` is unknown or not installed, or `seed` is out of range."""
    check_choice("detector", detector, _DETECTORS)
    if not 0 <= seed < 2**32:
        raise InputError(f"`seed` must be from 0 to 2^32 - 1, got {seed}")
    if detector == "delphes":
        delphes.find_installation()


def reconstruct_jets(
    events: Events,
    selection: Selection,
    detector: str,
    seed: int,
    mitigation: Sequence[Mitigation] = (),
) -> tuple[Sample, Counter[str]]:
    """Return the jets that pass `selection`, and counts of the events and of what was removed.

    Neutrinos are removed without a count. Other undetectable particles count as "invisible".
    """
    detector_name = "external" if events.is_detected else detector
    visible = is_visible(events.particles.pdg_id)
    invisible_count = np.isin(abs(events.particles.pdg_id[~visible]), NEUTRINOS, invert=True).sum()
    events = replace(events, particles=events.particles[visible])
    generated = None
    if events.has_overlay:
        generated = events.particles[~events.particles.extras[PILEUP_FLAG]]
    if simulate := _DETECTORS[detector]:
        if events.is_detected:
            raise InputError(f"contains detector-level particles; omit `detector={detector!r}`")
        generated = events.particles if generated is None else generated
        events = replace(events, particles=simulate(events, seed), is_detected=True)
    mitigated = mitigate_pileup(events.particles, mitigation)
    sample, counts = find_jets(replace(events, particles=mitigated), selection, generated)
    if mitigation:
        before, after = (x.p4[:, :2].any(axis=1).sum() for x in (events.particles, mitigated))
        counts[MITIGATED] = int(before - after)  # FastJet never gets a particle without pT
    counts.update(events.omitted_counts)
    if invisible_count:
        counts["invisible"] = int(invisible_count)
    return sample.replace(detectors=[detector_name]), counts
