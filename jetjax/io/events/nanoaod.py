"""Reader of CMS NanoAOD and PFNano: the stored jets with their candidates, or whole events."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count

from jetjax._runtime.threads import map_in_threads
from jetjax.data.columns import format_names
from jetjax.data.coordinates import compute_p4
from jetjax.data.nanoaod import links
from jetjax.data.nanoaod.candidates import (
    build_constituents,
    read_candidate_columns,
    read_linked_branches,
)
from jetjax.data.nanoaod.links import (
    COORDINATES,
    GENERATOR_COLLECTIONS,
    PF_COLLECTIONS,
    LinkedJets,
    LinkTable,
    TableOpener,
)
from jetjax.data.nanoaod.vertices import read_vertices
from jetjax.data.particles import Events, Particles, get_charges, hash_event_ids
from jetjax.errors import InputError
from jetjax.io.events import event_trees
from jetjax.io.events.event_trees import Collection, EventHeaders, StoredJets, select_truth
from jetjax.io.sources import EventSource, JetChunk, JetSource, ReadOptions, Source
from jetjax.io.tables.root import get_children, open_tree, read_branch, split_entries

_MAX_THREADS = 4  # each holds two chunks in memory
# In PFNano's complete events, about 10% of the PF candidates and 30% of the generator particles are
# linked to a jet. Above this fraction, the file stores only the candidates of its jets.
_MAX_LINKED_FRACTION = 0.9

Branches = dict[str, Any]


class _ExtraBranches(NamedTuple):
    """The branches that are stored beside the momenta. `per_event` maps columns to branches."""

    per_event: dict[str, str]
    per_jet: list[str]
    per_candidate: list[str]


def make_source(path: Path, tree: Any, options: ReadOptions, truth: bool = False) -> Source:
    """Return the stored jets if the file links them to candidates, and otherwise the events."""
    options.reject_options("unit", "padding", "rows", "classes", layout="NanoAOD")
    branches = get_children(tree)
    tables = links.find_link_tables(branches)
    pf_jets = [name for name, table in tables.items() if table.candidates in PF_COLLECTIONS]
    if options.particles or not (options.jets or pf_jets):
        name = _select_particle_collection(branches, options.particles)
        extras = _select_extra_branches(branches, options, (name,))
        batches = (
            partial(read_events, path.absolute(), tree.name, entries, name, extras, truth)
            for entries in event_trees.split_into_tasks(tree.num_entries)
        )
        has_puppi = f"{name}_puppiWeight" in branches
        collection = f"{name}, without PUPPI weights" if has_puppi else name
        summary = _summarize_source(branches, name, collection, extras)
        radius = _find_stored_jet_radius(tree, branches, name)
        return EventSource(summary, batches, stored_jet_radius=radius)
    if not tables:
        _select_particle_collection(branches, None)  # missing candidates are the better diagnosis
        raise InputError("has no table that links its jets to candidates; omit `jets`")
    table = _select_link_table(tables, pf_jets, options)
    apply_puppi = _needs_puppi_weights(tree, branches, table)
    scaling = "with PUPPI weights applied" if apply_puppi else "as stored"
    collection = f"{table.jets} from {table.candidates}, {scaling}"
    extras = _select_extra_branches(branches, options, (table.candidates, table.name), table.jets)
    chunks = _read_stored_jets(tree, branches, table, extras, apply_puppi, truth)
    chunks = event_trees.require_complete_jet(chunks, table.jets, "select others with `jets`")
    summary = _summarize_source(branches, table.candidates, collection, extras)
    return JetSource(summary, chunks, (), True)


def read_events(
    path: Path,
    tree_name: str,
    entries: range,
    name: str,
    extras: _ExtraBranches,
    truth: bool,
) -> Events:
    """Read the candidates of the collection `name` in `entries`. `truth` is slow to read."""
    with open_tree(path, tree_name) as tree:
        branches = get_children(tree)
        candidates = Collection(branches, f"{name}_", entries)
        columns = read_candidate_columns(candidates, slice(None))
        columns |= {x: candidates[x.removeprefix(f"{name}_")] for x in extras.per_candidate}
        p4 = compute_p4({x: columns.pop(x) for x in COORDINATES})
        pdg_id, charge = columns.pop("pdg_id"), columns.pop("charge")
        event = candidates.read_event_indices("pt")
        return _read_headers(branches, entries, extras.per_event).build_events(
            Particles(event, p4, pdg_id, charge, extras=columns),
            _read_truth(branches, entries) if truth else None,
            is_detected=name not in GENERATOR_COLLECTIONS,
        )


def _summarize_source(
    branches: Branches, candidates: str, collection: str, extras: _ExtraBranches
) -> dict[str, str]:
    weight = extras.per_event.get("weight", "none")
    summary = {"layout": "NanoAOD", "collection": collection, "weight": weight, "unit": "GeV"}
    # Stores record this, so `convert` does not take one with the other sign for up to date.
    if f"{candidates}_d0" in branches:
        summary["d0val"] = f"-{candidates}_d0"
    return summary


def _select_particle_collection(branches: Branches, requested: str | None) -> str:
    for name in [requested] if requested else PF_COLLECTIONS:
        if all(f"{name}_{x}" in branches for x in (*COORDINATES, "pdgId")) and name != "GenPart":
            return name
    if requested:
        available = [x for x in (*PF_COLLECTIONS, *GENERATOR_COLLECTIONS) if f"{x}_pt" in branches]
        raise InputError(
            f"has no particle collection {requested} to cluster; available: "
            f"{format_names(available)}"
        )
    raise InputError("has no jet constituents: NanoAOD needs the branches of PFCand or PFCands")


def _select_link_table(
    tables: dict[str, LinkTable], pf_jets: list[str], options: ReadOptions
) -> LinkTable:
    """Return the table of `options.jets`, else of FatJet, else of the only one in `pf_jets`."""
    name = options.jets or ("FatJet" if "FatJet" in pf_jets else " or ".join(pf_jets))
    if name not in tables:
        raise InputError(
            f"has no unique jet collection {name} with constituents; available: "
            f"{format_names(tables)}. Select one with `jets`, or recluster with `particles`"
        )
    radius = tables[name].radius
    if None not in (radius, options.radius) and radius != options.radius:
        raise InputError(
            f"its stored {name} jets have radius {radius}, not {options.radius}; select from "
            f"{format_names(tables)} with `jets`, or recluster with "
            f"`particles={tables[name].candidates!r}`, which gives truncated jets if the file has "
            "only the candidates of its stored jets"
        )
    return tables[name]


def _make_table_opener(branches: Branches, entries: range) -> TableOpener:
    return cache(lambda name: Collection(branches, f"{name}_", entries))


def _link_first_jets(branches: Branches, table: LinkTable, entries: range) -> LinkedJets:
    """Link the jets of at most `EVENTS_PER_TASK` of `entries`."""
    open_table = _make_table_opener(branches, entries[: event_trees.EVENTS_PER_TASK])
    return links.link_jets(open_table, table, entries.start)


def _needs_puppi_weights(tree: Any, branches: Branches, table: LinkTable) -> bool:
    ranges = split_entries(tree, branches[f"{table.candidates}_pt"], 1)
    return f"{table.candidates}_puppiWeight" in branches and links.needs_puppi_weights(
        _link_first_jets(branches, table, entries) for entries in ranges
    )


def _find_stored_jet_radius(tree: Any, branches: Branches, candidates: str) -> float | None:
    """Return `EventSource.stored_jet_radius` for the collection `candidates`."""
    all_tables = links.find_link_tables(branches).values()
    tables = [table for table in all_tables if table.candidates == candidates]
    if not tables:
        return None
    try:
        tables = _find_selecting_tables(tree, branches, tables)
    except InputError:  # a skim can invalidate the links, which clustering does not need
        return None
    return max((table.radius or np.inf for table in tables), default=None)


def _find_selecting_tables(
    tree: Any, branches: Branches, tables: list[LinkTable]
) -> list[LinkTable]:
    """Return the tables whose jets selected the stored candidates; [] if the events are complete.

    All `tables` link to the same candidates. Only the first entries are read.
    """
    per_table = [_link_first_jets(branches, table, range(tree.num_entries)) for table in tables]
    linked_count = len(np.unique(np.concatenate([x.candidate_rows for x in per_table])))
    if linked_count <= _MAX_LINKED_FRACTION * per_table[0].candidates.read_counts("pt").sum():
        return []
    selecting_tables = []
    for linked in per_table:
        apply_puppi = _needs_puppi_weights(tree, branches, linked.table)
        is_complete = links.find_complete_jets(linked, apply_puppi)[linked.sizes > 0]
        if 2 * is_complete.sum() >= len(is_complete):
            selecting_tables.append(linked.table)
    return selecting_tables or tables


def _select_header_branches(branches: Branches, weight: str | int | None) -> dict[str, str]:
    """Map the columns "run", "lumi" and "weight" to their branches, where those exist."""
    if weight is not None and not _is_scalar_branch(branches, str(weight)):
        available = format_names([name for name in branches if "weight" in name.lower()])
        raise InputError(f"has no weight {weight!r} with one value per event; see {available}")
    names = {"run": "run", "lumi": "luminosityBlock", "weight": str(weight or "genWeight")}
    return {column: branch for column, branch in names.items() if branch in branches}


def _select_extra_branches(
    branches: Branches,
    options: ReadOptions,
    candidate_tables: tuple[str, ...],
    jet_collection: str = "",
) -> _ExtraBranches:
    """Return the header branches, and those that `options.keep` selects.

    The default selects only per-jet branches: there are hundreds per event, and each one per
    candidate adds about a tenth to the size of a store.
    """
    headers = _select_header_branches(branches, options.weight)
    per_jet = [name for name in branches if name.startswith(f"{jet_collection}_")]
    if options.keep == "*":
        return _ExtraBranches(headers, per_jet, [])
    per_event = [name for name in branches if _is_scalar_branch(branches, name)]
    prefixes = tuple(f"{name}_" for name in candidate_tables)
    per_candidate = [name for name in branches if name.startswith(prefixes)]
    selected = set(options.select_columns([*per_jet, *per_candidate, *per_event]))
    return _ExtraBranches(
        headers | {name: name for name in per_event if name in selected},
        [name for name in per_jet if name in selected],
        [name for name in per_candidate if name in selected],
    )


def _is_scalar_branch(branches: Branches, name: str) -> bool:
    return name in branches and read_branch(branches[name], range(0)).ndim == 1


def _read_headers(
    branches: Branches, entries: range, event_branches: dict[str, str]
) -> EventHeaders:
    scalars = Collection(branches, "", entries)
    columns = {column: scalars[branch] for column, branch in event_branches.items()}
    weights = columns.pop("weight", ())
    return EventHeaders.from_branches(entries, scalars.get("event", ()), weights, columns)


def _read_truth(branches: Branches, entries: range) -> Particles | None:
    record = Collection(branches, "GenPart_", entries)
    if "pt" not in record:
        return None
    p4 = compute_p4({x: record[x] for x in COORDINATES})
    pdg_id = record["pdgId"]
    particles = Particles(record.read_event_indices("pt"), p4, pdg_id, get_charges(pdg_id))
    return select_truth(particles, record["status"], record["genPartIdxMother"])


def _read_stored_jets(
    tree: Any,
    branches: Branches,
    table: LinkTable,
    extras: _ExtraBranches,
    apply_puppi: bool,
    truth: bool,
) -> Iterator[JetChunk]:
    """Yield chunks of complete jets, then raise `InputError` if too many were truncated."""

    def read_chunk(entries: range) -> tuple[JetChunk, int]:
        """Return the chunk, and the number of its jets that have any link."""
        open_table = _make_table_opener(branches, entries)
        linked = links.link_jets(open_table, table, entries.start)
        complete = linked.select_jets(links.find_complete_jets(linked, apply_puppi))
        jets, candidates = linked.jets, linked.candidates
        constituents = build_constituents(
            candidates,
            complete.candidate_rows,
            apply_puppi,
            read_linked_branches(complete, extras.per_candidate),
        )
        columns = {name: jets[name.removeprefix(f"{table.jets}_")] for name in extras.per_jet}
        headers = _read_headers(branches, entries, extras.per_event)
        jet_event, candidate_event = (
            np.repeat(np.arange(len(entries)), x.read_counts("pt")) for x in (jets, candidates)
        )
        with np.errstate(invalid="ignore"):  # `Sample` reports non-finite values
            ids = hash_event_ids(
                headers.numbers, candidate_event, candidates["pt"], candidates["pdgId"]
            )
        chunk = StoredJets(constituents, complete.sizes, jet_event, columns).build_chunk(
            headers,
            ids,
            _read_truth(branches, entries) if truth else None,
            collections=read_vertices(open_table, table, first_entry=entries.start),
            radius=table.radius,
            detectors=[table.detector],
        )
        return chunk, int(np.count_nonzero(linked.sizes))

    ranges = split_entries(tree, branches[f"{table.candidates}_pt"], event_trees.EVENTS_PER_CHUNK)
    linked_total = complete_total = 0
    for chunk, linked_count in map_in_threads(read_chunk, ranges, min(_MAX_THREADS, cpu_count())):
        linked_total += linked_count
        complete_total += len(chunk.sample)
        yield chunk
    links.validate_truncated_count(
        table,
        f"{table.jets}_nConstituents" in branches,
        linked_total - complete_total,
        linked_total,
        "select that collection with `jets`",
    )
