"""Reader of HepMC2 and HepMC3 text files.

pyhepmc parses each event's units and weights. `hepmc_particles` parses particles and vertices.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyhepmc

from jetjax import kinematics
from jetjax.data.particles import Events, Particles, compute_event_ids, get_charges, is_truth
from jetjax.errors import InputError, prefix_errors
from jetjax.io import text
from jetjax.io.counts import HOLES
from jetjax.io.events.hepmc_particles import Tokens, parse_hepmc2_graph, parse_hepmc3_graph
from jetjax.io.events.weights import find_weight_index
from jetjax.io.sources import EventSource, ReadOptions

_CHARACTERS_PER_BLOCK = 2**23  # one block is one task
_MAX_EVENT_PT = 1e5  # GeV: the collision energy of FCC-hh, the largest planned collider
_HOLE_STATUS = -1  # in JETSCAPE, the momentum that a recoil took from the medium
_VERSIONS = {"Asciiv3": "hepmc3", "IO_GenEvent": "hepmc2"}
_START_MARKER = re.compile(rf"HepMC::({'|'.join(_VERSIONS)})-START_EVENT_LISTING")
_IGNORE_WEIGHTS = "\n"  # a sentinel for `weight`: no weight name can contain a newline
_FIRST_VERTEX_OR_PARTICLE = re.compile(r"\n[VP] ")
_NUMERIC_CHARACTERS = re.compile(r"[-+.\d\s@eEnaifNAIF]*")


class EventBlock(NamedTuple):
    """The text of consecutive events, their file header, and the index of the first in the file."""

    header: str
    events: list[str]
    start_index: int


class _EventHeader(NamedTuple):
    weight: float
    weight_name: str
    gev_per_unit: float
    mm_per_unit: float


def is_hepmc(path: Path) -> bool:
    return bool(_START_MARKER.search(text.read_first_chunk(path)))


def make_source(path: Path, options: ReadOptions, truth: bool = False) -> EventSource:
    """Validate the first event of `path`, and return a source with one task per block."""
    options.reject_options(
        "tree", "columns", "unit", "padding", "rows", "jets", "particles", "classes", layout="HepMC"
    )
    weight = None if options.weight is None else str(options.weight)
    blocks = iterate_blocks(path)
    first_block = next(blocks)
    first_event = first_block._replace(events=first_block.events[:1])
    try:
        is_empty = not len(read_block(first_event, weight).particles)
    except InputError:
        # Report a malformed event in preference to an ambiguous weight.
        for block in (first_block, *islice(blocks, 3)):
            read_block(block, _IGNORE_WEIGHTS)
        raise
    if is_empty and not len(read_block(first_block, weight).particles):
        raise InputError(
            "no particle has status 1, which marks the final state, in the first "
            f"{len(first_block.events)} events"
        )
    (header,) = _parse_event_headers(first_event, weight)
    summary = {
        "layout": _get_version(first_event).replace("hepmc", "HepMC"),
        "collection": "particles of status 1",
        "weight": header.weight_name,
        "unit": "GeV" if header.gev_per_unit == 1 else "MeV",
    }
    batches = (partial(read_block, block, weight, truth) for block in chain([first_block], blocks))
    return EventSource(summary, batches)


def iterate_blocks(path: Path) -> Iterator[EventBlock]:
    """Split a file into blocks. In concatenated files, each block gets its own file's header."""
    records = text.iterate_records(path, "E ")
    header = next(records)
    events: list[str] = []
    start_index = character_count = 0
    for record in records:
        event, marker, remainder = record.partition("\nHepMC::")
        events.append(event + marker[:1])
        character_count += len(event)
        if character_count >= _CHARACTERS_PER_BLOCK or marker:
            yield EventBlock(header, events, start_index)
            start_index += len(events)
            events = []
            character_count = 0
        if _START_MARKER.search(marker + remainder):
            header = marker + remainder
    if events:
        yield EventBlock(header, events, start_index)
    elif not start_index:
        raise InputError("contains no events")


def read_block(block: EventBlock, weight: str | None = None, truth: bool = False) -> Events:
    """Parse `block` into GeV and mm, with the named `weight` or else the nominal one."""
    try:
        return _parse_block(block, weight, truth)
    except InputError:
        # Parse the events one by one, to name the invalid one.
        for position, event in enumerate(block.events, start=block.start_index + 1):
            with prefix_errors(f"event {_get_number_token(event)} (at position {position})"):
                _parse_block(block._replace(events=[event]), weight, truth)
        raise


def _get_version(block: EventBlock) -> str:
    marker = _START_MARKER.search(block.header)
    if not marker:
        raise InputError("precedes the HepMC header")
    return _VERSIONS[marker[1]]


def _get_number_token(event: str) -> str:
    return "".join(event[:64].split()[1:2])


def _parse_block(block: EventBlock, weight: str | None, with_truth: bool) -> Events:
    parse_graph = parse_hepmc3_graph if _get_version(block) == "hepmc3" else parse_hepmc2_graph
    if not block.events[-1].endswith("\n"):
        raise InputError("is truncated in the middle of a line")
    tokens = Tokens("".join(block.events).encode())
    graph = parse_graph(tokens)
    headers = _parse_event_headers(block, weight)
    weights, _, gev_per_unit, mm_per_unit = map(np.array, zip(*headers, strict=True))
    try:  # pyhepmc would wrap the event numbers to 32 bits
        numbers = np.array([int(_get_number_token(event)) for event in block.events], np.int64)
    except (ValueError, OverflowError) as error:
        raise InputError("has a malformed event number; expected a 64-bit integer") from error

    def select_particles(mask: np.ndarray) -> Particles:
        rows = np.flatnonzero(mask)
        event, pdg_id = graph.event[rows], graph.pdg_id[rows]
        p4 = tokens.parse_four_vectors(graph.momentum_token[rows]) * gev_per_unit[event, None]
        vertex = graph.get_production_positions(rows) * mm_per_unit[event, None]
        return Particles(event, p4, pdg_id, get_charges(pdg_id), vertex)

    final_state = select_particles(graph.status == 1)
    final_state.validate_momenta()
    _validate_energy_scale(final_state)
    truth = None
    if with_truth:
        truth = select_particles(is_truth(graph.pdg_id, graph.status, graph.has_copy()))
        truth = truth[np.isfinite(truth.p4).all(axis=1)]
    ids = compute_event_ids(numbers, final_state)
    omitted = +Counter({HOLES: int(np.count_nonzero(graph.status == _HOLE_STATUS))})
    columns = {"event": numbers}
    return Events(ids, weights, final_state, truth, per_event=columns, omitted_counts=omitted)


def _validate_energy_scale(final_state: Particles) -> None:
    """Raise if the declared unit implies an event that no collider can produce."""
    scalar_pt = np.bincount(final_state.event, kinematics.pt(final_state.p4)).max(initial=0)
    if scalar_pt > _MAX_EVENT_PT:
        raise InputError(
            f"the particles' pT sums to {scalar_pt:,.0f} GeV, above the {_MAX_EVENT_PT:,.0f} of "
            "any collider, so the momenta look like MeV; correct the unit in the U lines"
        )


def _parse_event_headers(block: EventBlock, weight: str | None) -> Iterator[_EventHeader]:
    version = _get_version(block)
    file_header = block.header[next(_START_MARKER.finditer(block.header)).start() :]
    pyhepmc.Setup.print_errors = pyhepmc.Setup.print_warnings = False
    pyhepmc.Setup.debug_level = 0
    lines = [line.rstrip() for line in file_header.splitlines() if line.strip()]
    lines += [line for event in block.events for line in _strip_particles(event, version)]
    with pyhepmc.open(io.BytesIO("\n".join([*lines, ""]).encode()), format=version) as file:
        for _ in block.events:
            try:
                event = file.read()
            except (RuntimeError, ValueError, IndexError, MemoryError) as error:
                raise InputError(f"is malformed: {error}") from error
            if event is None:
                raise InputError("is malformed before its first vertex")
            names = list(event.run_info.weight_names) if event.run_info else []
            yield _EventHeader(
                *_select_weight(names, list(event.weights), weight),
                gev_per_unit=1e-3 if event.momentum_unit == pyhepmc.Units.MEV else 1.0,
                mm_per_unit=10.0 if event.length_unit == pyhepmc.Units.CM else 1.0,
            )


def _strip_particles(event: str, version: str) -> list[str]:
    """Return the event's E, U, N and W lines, followed by placeholder particles."""
    body = _FIRST_VERTEX_OR_PARTICLE.search(event)
    event_line, *other_lines = event[: body.start() if body else None].splitlines()
    header_lines = [line.rstrip() for line in other_lines if line.startswith(("U ", "N ", "W "))]
    for line in header_lines:
        if line[0] == "U" and not re.fullmatch(r"U [GM]EV [MC]M", line):
            raise InputError(f"has the units {line[2:40]!r}; expected GEV or MEV, and MM or CM")
    numeric_text = " ".join(line[2:] for line in (event_line, *header_lines) if line[0] in "EW")
    if not _NUMERIC_CHARACTERS.fullmatch(numeric_text):
        raise InputError("has a malformed number in its E or W line")
    fields = event_line.split()
    if version == "hepmc3":
        return [f"E {fields[1]} 0 1", *header_lines, "P 1 0 22 0 0 1 1 0 1"]
    seed_count = int(fields[11]) if fields[11].isdigit() else 0
    declared_count, *weights = fields[12 + seed_count :] or ["0"]
    if str(len(weights)) != declared_count:
        raise InputError(f"has {len(weights)} weights, but declares {declared_count}")
    event_line = " ".join([*fields[:7], "0 1 0 0", *fields[11:]])
    particle_lines = "P 1 22 0 0 1 1 0 4 0 0 -1 0", "P 2 22 0 0 1 1 0 1 0 0 0 0"
    return [event_line, *header_lines, "V -1 0 0 0 0 0 1 1 0", *particle_lines]


def _select_weight(
    names: list[str], values: list[float], requested: str | None
) -> tuple[float, str]:
    """Return the value and the name of the `requested` weight, or of the nominal one."""
    if requested == _IGNORE_WEIGHTS or (not values and requested is None):
        return 1.0, "none"
    names = names[: len(values)]
    if requested is None and len(set(values)) == 1:  # equal weights are not ambiguous
        index = 0
    else:
        index = find_weight_index(tuple(names), len(values), requested)
    if not np.isfinite(values[index]):
        raise InputError(f"its weight is not finite: {values[index]}")
    return values[index], names[index] if index < len(names) else f"number {index}"
