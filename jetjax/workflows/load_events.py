"""`load_events`: the particles of whole events, from the readers that `convert` uses."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from jetjax import kinematics
from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.data.checks import MAX_CONSTITUENTS
from jetjax.data.jets import Jets
from jetjax.data.particles import Events, Particles
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum
from jetjax.io.counts import HOLES
from jetjax.io.jet_files import open_source
from jetjax.io.loading import (
    apply_class_options,
    build_read_options,
    check_unique_sources,
    ensure_list,
    expand_source,
)
from jetjax.io.remote import Location, fetch_file
from jetjax.io.sources import EventSource, ReadOptions, merge_source_metadata
from jetjax.simulation.visibility import is_visible


def load_events(
    files: PathLike | Sequence[PathLike],
    *,
    pt_min: float = 0.0,
    eta_max: float | None = None,
    visible_only: bool = False,
    particles: str | None = None,
    weight: str | int | None = None,
    keep: str | Sequence[str] | None = None,
    tree: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    unit: str | None = None,
    padding: float | None = None,
) -> Sample:
    """Load the final-state particles of whole events into memory, without clustering.

    An event may have up to 16,384 particles after the cuts, and a larger one is an error.
    Particles exactly along the beam are kept.

    Args:
        files: paths, URLs, glob patterns or TOML dataset configs of HepMC, Delphes or NanoAOD
            files, or of tables with one event per row.
        pt_min: omit particles with a lower pT, in GeV.
        eta_max: omit particles with a larger |pseudorapidity|.
        visible_only: omit neutrinos and other undetectable particles, as `convert` does.
        particles: the collection to read, such as "Particle", "Tower" or "PFCands".
        weight, keep, tree, columns, unit, padding: as for `load`.

    Returns:
        A sample with one row per event, in file order, whose constituents are the particles. Its
        weights and event ids are those that `convert` gives to the event's jets.
    """
    check_minimum("`pt_min`", pt_min, 0)
    check_minimum("`eta_max`", eta_max or 0, 0)
    options = build_read_options(
        particles=particles,
        weight=weight,
        keep=keep,
        tree=tree,
        columns=columns,
        unit=unit,
        padding=padding,
    )
    inputs = [x for pattern in ensure_list(files) for x in expand_source(pattern, options)]
    if not inputs:
        raise InputError("`files` is empty")
    check_unique_sources(inputs)

    def select_particles(candidates: Particles) -> Particles:
        pt = kinematics.pt(candidates.p4)
        is_selected = pt >= pt_min
        if eta_max is not None:
            is_selected &= abs(candidates.p4[:, 2]) <= pt * np.sinh(eta_max)
        if visible_only:
            is_selected &= is_visible(candidates.pdg_id)
        return candidates[is_selected]

    samples = [_read_file(location, x, select_particles) for location, x in inputs]
    metadata = merge_source_metadata(sample.origin["read"] for sample in samples)
    samples = apply_class_options(samples, [x for _, x in inputs])
    return Sample.concatenate(samples).replace(origin={"read": metadata})


@contextmanager
def _open_events(location: Location, options: ReadOptions) -> Iterator[EventSource]:
    """Open a file as events, even if its default is the jets that it stores."""
    event_options = msgspec.structs.replace(options, rows=options.rows or "events")
    with fetch_file(location):
        with open_source(location, event_options if options.columns else options) as source:
            if isinstance(source, EventSource):
                yield source
                return
            if not source.has_events or options.jets:
                raise InputError("is read as jets, not as events; use `jetjax.load`")
        with open_source(location, event_options) as source:
            assert isinstance(source, EventSource)
            yield source


def _read_file(
    location: Location, options: ReadOptions, select_particles: Callable[[Particles], Particles]
) -> Sample:
    samples: list[Sample] = []
    counts = Counter[str]()
    with _open_events(location, options) as source:
        for read_batch in source.batches:
            events = read_batch()
            selected = select_particles(events.particles)
            samples.append(_build_sample(events, selected, source, counts["events"]))
            counts.update(events.omitted_counts, events=len(events))
        if not counts["events"]:
            raise InputError("contains no events")
    if counts[HOLES]:
        log.warning("%s: omitting %d holes (status -1)", location, counts[HOLES])
    if source.stored_jet_radius is not None:
        log.warning("%s: stores only the particles of its jets, so events are partial", location)
    return Sample.concatenate(samples).replace(name=str(location), origin={"read": source.metadata})


def _build_sample(
    events: Events, particles: Particles, source: EventSource, first_entry: int
) -> Sample:
    """Return one row per event. `first_entry` is the index of the first one in its file."""
    sizes = np.bincount(particles.event, minlength=len(events))
    if sizes.max(initial=0) > MAX_CONSTITUENTS:
        row = (sizes > MAX_CONSTITUENTS).argmax()
        raise InputError(
            f"the event at entry {first_entry + row} has {sizes[row]} particles, but the limit is "
            f"{MAX_CONSTITUENTS}; select fewer with `pt_min` or `eta_max`, or cluster the events "
            "with `jetjax convert`, which has no limit per event"
        )
    fields = {x: getattr(particles, x) for x in ("charge", "vertex", "pdg_id", "extras")}
    columns = {"entry": first_entry + np.arange(len(events))} | events.per_event
    event_labels = columns.pop("label", None)
    sample = Sample.from_flat(
        Jets.unchecked(particles.p4.astype(np.float32), keep_beam_particles=True, **fields),
        sizes,
        slice(None),
        lambda row: f"the event at entry {first_entry + row}",
        labels=event_labels,
        classes=source.classes,
        weights=events.weights,
        event_ids=events.ids,
        per_jet=columns,
    )
    if source.fields is not None:  # a table, which does not record its detector
        return sample.in_memory(source.fields)
    return sample.replace(detectors=["external" if events.is_detected else "none"])
