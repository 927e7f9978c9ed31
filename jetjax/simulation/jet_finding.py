"""Anti-kT clustering with FastJet, and the cuts on the jets."""

from collections import Counter
from collections.abc import Iterator

import awkward as ak
import fastjet
import numpy as np

from jetjax import kinematics
from jetjax.data.jets import Jets
from jetjax.data.particles import Events, Particles
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io.counts import NO_HARD_PARTON, NO_TRUTH
from jetjax.simulation.selection import Selection

_LIGHT_PARTONS = (*range(-5, 6), 21)

# Otherwise every worker prints FastJet's banner to stdout. The README cites FastJet.
fastjet._swig.ClusterSequence.set_fastjet_banner_stream(None)


def find_jets(
    events: Events, selection: Selection, generated: Particles | None = None
) -> tuple[Sample, Counter[str]]:
    """Return the selected jets, by event and decreasing pT, and the count that each cut removed.

    Args:
        generated: the particles before pile-up and the detector, for `true_pt` and `true_mass`.
    """
    particles = events.particles
    if events.has_overlay and not events.is_detected:
        from jetjax.simulation.regions import omit_distant_pileup  # SciPy is slow to import

        particles = omit_distant_pileup(particles, len(events), selection.radius, selection.pt_min)
    particles, sizes, event, soft_jet_count = _cluster_particles(
        particles, len(events), selection.radius, selection.pt_min
    )
    constituents = Jets.unchecked(
        particles.p4.astype(np.float32),
        charge=particles.charge,
        vertex=particles.vertex,
        pdg_id=particles.pdg_id,
        extras=particles.extras,
    )
    p4 = _sum_per_jet(constituents.p4, sizes)
    rows, removed_counts = apply_cuts(p4, event, events.truth, selection)
    event = event[rows]
    counts = Counter(pt_min=soft_jet_count, **removed_counts)
    counts.update(count_unmatchable_events(events.truth, len(events), selection))
    counts.update(events=len(events), empty=len(events) - len(np.unique(event)))
    columns = {name: values[event] for name, values in events.per_event.items()}
    if generated is not None:
        columns |= _compute_true_columns(p4[rows], event, generated, len(events), selection.radius)
    ids = events.ids[event]
    sample = Sample.from_flat(
        constituents,
        sizes,
        rows,
        lambda jet: f"event {ids.item(jet) & 0xFFFFFFFF}: a jet",
        per_jet=columns,
        weights=events.weights[event],
        event_ids=ids,
        radius=selection.radius,
    )
    return sample, counts


def _cluster_particles(
    particles: Particles, event_count: int, radius: float, pt_min: float
) -> tuple[Particles, np.ndarray, np.ndarray, int]:
    """Cluster each event with anti-kT.

    Returns:
        The concatenated constituents, each jet's size and event, and the jet count below `pt_min`.
    """
    particles = particles[kinematics.pt(particles.p4) > 0]
    if not len(particles):
        return particles, np.zeros(0, int), np.zeros(0, int), 0
    offsets = np.searchsorted(particles.event, np.arange(event_count + 1))
    columns = [ak.contents.NumpyArray(np.ascontiguousarray(x, float)) for x in particles.p4.T]
    records = ak.contents.RecordArray(columns, ["px", "py", "pz", "E"])
    sequence = fastjet.ClusterSequence(
        ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(offsets), records)),
        fastjet.JetDefinition(fastjet.antikt_algorithm, radius),
    )
    indices = ak.to_packed(sequence.constituent_index(pt_min)).layout  # event, jet, constituent
    event = np.repeat(np.arange(event_count), np.diff(indices.offsets.data))
    sizes = np.diff(indices.content.offsets.data)
    rows = indices.content.content.data + np.repeat(offsets[event], sizes)
    soft_jet_count = len(sequence.inclusive_jets(0).layout.content) - len(sizes)
    return particles[rows], sizes, event, soft_jet_count


def _sum_per_jet(p4: kinematics.P4, sizes: np.ndarray) -> kinematics.P4:
    return np.add.reduceat(p4, sizes.cumsum() - sizes, dtype=float)


def _compute_true_columns(
    p4: kinematics.P4, event: np.ndarray, generated: Particles, event_count: int, radius: float
) -> dict[str, np.ndarray]:
    """Return the pT and mass of the hardest generator jet within `radius` of each jet, or 0."""
    generated = generated[np.isin(generated.event, event)]
    constituents, sizes, true_event, _ = _cluster_particles(generated, event_count, radius, 0.0)
    true_p4 = _sum_per_jet(constituents.p4, sizes)
    hardest = np.zeros_like(p4)
    for rows, true_rows in _iterate_same_event_pairs(event, true_event):
        is_near = kinematics.delta_r(p4[rows], true_p4[true_rows]) < radius
        is_better = is_near & (kinematics.pt(true_p4[true_rows]) > kinematics.pt(hardest[rows]))
        hardest[rows[is_better]] = true_p4[true_rows[is_better]]
    columns = {"true_pt": kinematics.pt(hardest), "true_mass": kinematics.mass(hardest)}
    return {name: values.astype(np.float32) for name, values in columns.items()}


def apply_cuts(
    p4: kinematics.P4, event: np.ndarray, truth: Particles | None, selection: Selection
) -> tuple[np.ndarray, Counter[str]]:
    """Apply every cut except `pt_min`.

    Returns:
        The passing rows, by event and decreasing pT, and the jet count that each cut removed.
    """
    pt = kinematics.pt(p4)
    match_radius = selection.match_radius or selection.radius / 2
    fail_masks = {}
    if selection.pt_max:
        fail_masks["pt_max"] = pt > selection.pt_max
    if selection.eta_max:
        fail_masks["eta_max"] = abs(kinematics.eta(p4)) > selection.eta_max
    if selection.match:
        fail_masks["match"] = ~_match_truth(p4, event, truth, selection.match, match_radius)
    if selection.whole_decay:
        fail_masks["whole_decay"] = ~_match_truth(
            p4, event, truth, selection.match, match_radius, decay_radius=selection.radius
        )
    if selection.veto:
        fail_masks["veto"] = _match_truth(p4, event, truth, selection.veto, match_radius)
    rows = np.lexsort((-pt, event))
    removed_counts = Counter[str]()
    for cut, fails in fail_masks.items():
        removed_counts[cut] = int(fails[rows].sum())
        rows = rows[~fails[rows]]
    if selection.leading:
        rank = np.arange(len(rows)) - np.searchsorted(event[rows], event[rows])
        removed_counts["leading"] = int((rank >= selection.leading).sum())
        rows = rows[rank < selection.leading]
    return rows, removed_counts


def count_unmatchable_events(
    truth: Particles | None, event_count: int, selection: Selection
) -> Counter[str]:
    """Count the events that have no truth particle in `selection.match`.

    If `match` has a light parton, also count the events without any such truth particle.
    """
    if truth is None or not selection.match:
        return Counter()
    pdg_ids = {NO_TRUTH: selection.match}
    if np.isin(selection.match, _LIGHT_PARTONS).any():
        pdg_ids[NO_HARD_PARTON] = _LIGHT_PARTONS
    counts = Counter[str]()
    for key, ids in pdg_ids.items():
        counts[key] = event_count - len(np.unique(truth.event[np.isin(truth.pdg_id, ids)]))
    return +counts


def _match_truth(
    p4: kinematics.P4,
    event: np.ndarray,
    truth: Particles | None,
    pdg_ids: tuple[int, ...],
    match_radius: float,
    decay_radius: float | None = None,
) -> np.ndarray:
    """Return the mask of the jets within `match_radius` of a truth particle in `pdg_ids`.

    Args:
        decay_radius: also require that particle's visible decay products within this distance.
    """
    if truth is None:
        raise InputError("has no truth particles, which `match` and `veto` require")
    if decay_radius and "decay_p4" not in truth.extras:
        raise InputError("`whole_decay` requires events that jetjax generates or showers")
    targets = truth[np.isin(truth.pdg_id, pdg_ids) & (kinematics.pt(truth.p4) > 0)]
    is_matched = np.zeros(len(event), bool)
    for rows, target_rows in _iterate_same_event_pairs(event, targets.event):
        matches = kinematics.delta_r(p4[rows], targets.p4[target_rows]) < match_radius
        if decay_radius:
            products = targets.extras["decay_p4"][target_rows]
            is_inside = kinematics.delta_r(p4[rows, None], products) < decay_radius
            matches &= (is_inside | ~products.any(axis=-1)).all(axis=-1)
        is_matched[rows] |= matches
    return is_matched


def _iterate_same_event_pairs(
    event: np.ndarray, other_event: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield all (rows, other_rows) pairs of equal event, in batches without a repeated row."""
    start = np.searchsorted(other_event, event, "left")
    stop = np.searchsorted(other_event, event, "right")
    for offset in range((stop - start).max(initial=0)):
        rows = np.flatnonzero(start + offset < stop)
        yield rows, start[rows] + offset
