"""Reader of Delphes trees: candidates as events, or the stored jets with their constituents."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jetjax.data.columns import format_names
from jetjax.data.coordinates import compute_p4
from jetjax.data.jets import Jets
from jetjax.data.nanoaod.links import parse_radius
from jetjax.data.particles import (
    Events,
    Particles,
    compute_event_ids,
    concatenate_particles,
    get_charges,
)
from jetjax.errors import InputError
from jetjax.io.events import event_trees
from jetjax.io.events.event_trees import Collection, EventHeaders, StoredJets, select_truth
from jetjax.io.events.weights import find_weight_index
from jetjax.io.sources import EventSource, JetChunk, JetSource, ReadOptions, Source
from jetjax.io.tables.root import get_children, open_tree, split_entries

_EFLOW_COLLECTIONS = ("EFlowTrack", "EFlowPhoton", "EFlowNeutralHadron")
_CANDIDATE_COLLECTION = "ParticleFlowCandidate"
_TRUTH_COLLECTION = "Particle"
_IMPACT_BRANCHES = {"d0val": "D0", "d0err": "ErrorD0", "dzval": "DZ", "dzerr": "ErrorDZ"}  # in mm
_OBJECT_ID_BITS = 24  # the higher bits of `fUniqueID` identify the writing process
_NUMERIC_TYPES = ("float[]", "double[]", "int32_t[]", "uint32_t[]", "int64_t[]", "bool[]")

Branches = dict[str, dict[str, Any]]  # by collection name, then by full branch name


def make_source(path: Path, tree: Any, options: ReadOptions, truth: bool = False) -> Source:
    """Return the stored jets if `options.jets` names a collection, and otherwise the events."""
    options.reject_options("unit", "padding", "rows", "classes", layout="Delphes")
    branches = _get_branches(tree)
    jet_collections = _list_jet_collections(branches)
    if options.jets and options.jets not in jet_collections:
        raise InputError(
            f"has no jet collection {options.jets}; available: {format_names(jet_collections)}"
        )
    if options.jets:
        names: tuple[str, ...] = (options.jets,)
    else:
        names = _select_particle_collections(branches, options.particles)
    weight_index = _select_weight_index(branches, tree.num_entries, options.weight)
    if weight_index is not None:
        weight = f"number {weight_index}"
    else:
        weight = "Event.Weight" if "Event.Weight" in branches.get("Event", {}) else "none"
    summary = {
        "layout": "Delphes",
        "collection": " + ".join(names),
        "weight": weight,
        "unit": "GeV",
    }
    if options.jets:
        chunks = _read_stored_jets(tree, branches, options, weight_index, truth)
        hint = "add their input collection to the TreeWriter of the Delphes card"
        chunks = event_trees.require_complete_jet(chunks, options.jets, hint)
        return JetSource(summary, chunks, (), True)
    options.reject_options("keep", layout="Delphes particles")
    batches = (
        partial(read_events, path.absolute(), entries, names, weight_index, truth)
        for entries in event_trees.split_into_tasks(tree.num_entries)
    )
    return EventSource(summary, batches)


def read_events(
    path: Path,
    entries: range | None = None,
    names: tuple[str, ...] = _EFLOW_COLLECTIONS,
    weight_index: int | None = None,
    truth: bool = False,
) -> Events:
    """Read `entries` (all by default) from the collections `names`. `truth` is slow to read."""
    with open_tree(path, "Delphes") as tree:
        entries = entries or range(tree.num_entries)
        collections = _make_collections(_get_branches(tree), entries)
        first = collections[names[0]]
        is_detected = "Status" not in first
        if is_detected:
            particles = concatenate_particles([_read_candidates(collections[x], x) for x in names])
            particles = particles[np.argsort(particles.event, kind="stable")]
        else:
            particles = _read_generator_particles(first)[first["Status"] == 1]
        headers = _read_headers(collections, entries, weight_index)
        truth_particles = _read_truth(collections) if truth else None
        return headers.build_events(particles, truth_particles, is_detected)


def _get_branches(tree: Any) -> Branches:
    """Index the branches. Of two collections with one name, the first (the generator's) is used."""
    return {name: get_children(branch) for name, branch in get_children(tree).items()}


def _make_collections(branches: Branches, entries: range) -> dict[str, Collection]:
    return {name: Collection(fields, f"{name}.", entries) for name, fields in branches.items()}


def _list_jet_collections(branches: Branches) -> list[str]:
    return [name for name, fields in branches.items() if f"{name}.Constituents" in fields]


def _list_particle_collections(branches: Branches) -> list[str]:
    """List the possible inputs of jet clustering, by decreasing likelihood."""
    jet_collections = _list_jet_collections(branches)
    names = [
        name
        for name, fields in branches.items()
        if name not in jet_collections
        and any(f"{name}.{x}" in fields for x in ("PT", "ET", "Status"))
    ]
    particle_flow = (*_EFLOW_COLLECTIONS, _CANDIDATE_COLLECTION)
    return sorted(names, key=lambda x: (x not in particle_flow, "Tower" not in x, "Track" not in x))


def _select_particle_collections(branches: Branches, requested: str | None) -> tuple[str, ...]:
    """Return the comma-separated `requested` names, or else the particle-flow collections."""
    available = _list_particle_collections(branches)
    if requested:
        names = tuple(dict.fromkeys(name.strip() for name in requested.split(",")))
        for name in names:
            if name not in available:
                raise InputError(
                    f"has no particle collection {name}; available: {format_names(available)}"
                )
        if len(names) > 1 and any(f"{name}.Status" in branches[name] for name in names):
            raise InputError(
                f"`particles={requested!r}` combines truth particles with other collections"
            )
        return names
    for names in (_EFLOW_COLLECTIONS, (_CANDIDATE_COLLECTION,)):
        if set(names) <= set(available):
            return names
    message = (
        f"has no particle-flow candidates ({', '.join(_EFLOW_COLLECTIONS)}, or "
        f"{_CANDIDATE_COLLECTION}); add them to the Delphes card, or select from "
        f"{format_names(available)} with `particles`"
    )
    if _TRUTH_COLLECTION in available:
        message += f". `particles={_TRUTH_COLLECTION!r}` reads truth particles, with no detector"
    raise InputError(message)


def _select_weight_index(
    branches: Branches, event_count: int, requested: str | int | None
) -> int | None:
    """Return an index into the `Weight` branch, or None to use `Event.Weight`.

    For HepMC input, Delphes discards the weight names and copies the first weight to
    `Event.Weight`, whether or not it is the nominal one.
    """
    collections = _make_collections(branches, range(min(event_count, event_trees.EVENTS_PER_TASK)))
    if "Weight" not in collections or not collections["Weight"].read_counts("Weight").all():
        return None if requested is None else find_weight_index((), 0, str(requested))
    weight_count = collections["Weight"].read_counts("Weight").min()
    if requested is not None:
        return find_weight_index((), weight_count, str(requested))
    ragged_weights = collections["Weight"].read_ragged("Weight")
    weights = ak.to_numpy(ragged_weights[:, :weight_count]).astype(float)
    event_weights = collections["Event"].get("Weight", ()) if "Event" in collections else ()
    if len(event_weights) == len(weights) and (event_weights != weights[:, 0]).any():
        return None  # not a copy of the first weight, so it was chosen as the nominal one
    # Weights with a constant ratio differ only in their unit, as Pythia's two do.
    cross_products = weights * weights[0, 0], weights[:, :1] * weights[:1]
    are_proportional = np.allclose(*cross_products, rtol=1e-5, atol=0)
    if are_proportional and (event_count > 1 or np.ptp(weights) == 0):
        return None
    return find_weight_index((), weight_count, None)


def _read_headers(
    collections: dict[str, Collection], entries: range, weight_index: int | None
) -> EventHeaders:
    event: Any = collections.get("Event", {})
    weights = event.get("Weight", ())
    if weight_index is not None:
        counts = collections["Weight"].read_counts("Weight")
        if (counts <= weight_index).any():
            row = (counts <= weight_index).argmax()
            raise InputError(
                f"the event at entry {entries[row]} has only {counts[row]} weights, "
                f"but `weight={weight_index}`"
            )
        weights = collections["Weight"]["Weight"][counts.cumsum() - counts + weight_index]
    return EventHeaders.from_branches(entries, event.get("Number", ()), weights, {})


def _read_candidates(collection: Collection, name: str) -> Particles:
    pt_branch = "PT" if "PT" in collection else "ET"
    pt = collection[pt_branch]
    zeros = np.zeros(len(pt), np.float32)
    charge = collection.get("Charge", zeros).astype(np.float32)
    mass = collection.get("Mass", zeros)
    if "PID" in collection:
        pdg_id = collection["PID"]
    elif "Photon" in name:
        pdg_id = np.full(len(pt), 22, np.int32)
    else:
        pdg_id = (charge * (-11 if "Electron" in name else -13)).astype(np.int32)

    def read_track_branch(branch: str) -> np.ndarray:
        return np.where(charge != 0, collection.get(branch, zeros), 0)

    return Particles(
        collection.read_event_indices(pt_branch),
        compute_p4({"pt": pt, "eta": collection["Eta"], "phi": collection["Phi"], "mass": mass}),
        np.where(pdg_id == 0, 130, pdg_id),
        charge,
        np.stack([read_track_branch(axis) for axis in "XYZ"], axis=-1),
        {extra: read_track_branch(branch) for extra, branch in _IMPACT_BRANCHES.items()},
    )


def _read_generator_particles(record: Collection) -> Particles:
    p4 = np.stack([record[x] for x in ("Px", "Py", "Pz", "E")], axis=-1, dtype=float)
    vertex = np.stack([record[axis] for axis in "XYZ"], axis=-1, dtype=float)
    pdg_id = record["PID"]
    return Particles(record.read_event_indices("PID"), p4, pdg_id, get_charges(pdg_id), vertex)


def _read_truth(collections: dict[str, Collection]) -> Particles | None:
    if _TRUTH_COLLECTION not in collections:
        return None
    record = collections[_TRUTH_COLLECTION]
    return select_truth(_read_generator_particles(record), record["Status"], record["M1"])


def _read_stored_jets(
    tree: Any, branches: Branches, options: ReadOptions, weight_index: int | None, truth: bool
) -> Iterator[JetChunk]:
    name = str(options.jets)
    field_by_column = {
        branch_name.replace(".", "_"): branch_name.removeprefix(f"{name}.")
        for branch_name, branch in branches[name].items()
        if branch.typename in _NUMERIC_TYPES and ".f" not in branch_name  # not ROOT's own members
    }
    column_names = options.select_columns(field_by_column)
    is_generator_level = name.startswith("Gen")
    input_names = [
        x
        for x in _list_particle_collections(branches)
        if (f"{x}.Status" in branches[x]) == is_generator_level
    ]
    references = branches[name][f"{name}.Constituents"]
    for entries in split_entries(tree, references, event_trees.EVENTS_PER_TASK):
        collections = _make_collections(branches, entries)
        headers = _read_headers(collections, entries, weight_index)
        jets = collections[name]
        particles, sizes = _resolve_references(jets, {x: collections[x] for x in input_names})
        headers.validate_particles(particles)
        fields = {x: getattr(particles, x) for x in ("charge", "vertex", "pdg_id", "extras")}
        constituents = Jets.unchecked(particles.p4, **fields)
        columns = {column: jets[field_by_column[column]] for column in column_names}
        yield StoredJets(constituents, sizes, jets.read_event_indices("PT"), columns).build_chunk(
            headers,
            compute_event_ids(headers.numbers, particles),
            _read_truth(collections) if truth else None,
            radius=parse_radius(name),
            detectors=["none" if is_generator_level else "external"],
        )


def _resolve_references(
    jets: Collection, inputs: dict[str, Collection]
) -> tuple[Particles, np.ndarray]:
    """Return the constituents of `jets`, and their count per jet (0 for an incomplete jet)."""
    if not inputs:
        raise InputError("stores no constituents of these jets; add them to the Delphes card")
    references = ak.flatten(jets.read_ragged("Constituents").refs)
    sizes = ak.to_numpy(ak.num(references))
    jet = np.repeat(np.arange(len(sizes)), sizes)
    reference_keys = _make_object_keys(
        jets.read_event_indices("PT")[jet], ak.to_numpy(ak.flatten(references))
    )
    rows = np.full(len(reference_keys), -1)
    parts: list[Particles] = []
    for name, collection in inputs.items():
        keys = _make_object_keys(
            collection.read_event_indices("fUniqueID"), collection["fUniqueID"]
        )
        indices = pc.index_in(reference_keys, pa.array(keys)).fill_null(-1).to_numpy()
        is_new = (rows < 0) & (indices >= 0)
        if is_new.any() or not parts:
            rows[is_new] = sum(len(part) for part in parts) + indices[is_new]
            if "Status" in collection:
                parts.append(_read_generator_particles(collection))
            else:
                parts.append(_read_candidates(collection, name))
        if (rows >= 0).all():
            break
    is_complete = np.bincount(jet[rows < 0], minlength=len(sizes)) == 0
    return concatenate_particles(parts)[rows[is_complete[jet]]], np.where(is_complete, sizes, 0)


def _make_object_keys(event: np.ndarray, unique_ids: np.ndarray) -> np.ndarray:
    """Pack an event index and an `fUniqueID` into one int64."""
    return (event << _OBJECT_ID_BITS) | (unique_ids.astype(np.int64) & (2**_OBJECT_ID_BITS - 1))
