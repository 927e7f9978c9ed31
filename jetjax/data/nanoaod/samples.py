"""Conversion of a collection of coffea's NanoEvents to a sample, as the file reader would read it.

`fields` and `columns` select the optional fields and per-jet columns; None selects all. On a
typetracer, every table is empty, and the code must then read all that it could read for any data.
"""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jetjax.data.awkward_arrays import Nesting, flatten_outer_axes, get_collection_name
from jetjax.data.awkward_records import RecordTable
from jetjax.data.columns import format_names
from jetjax.data.jets import Jets
from jetjax.data.nanoaod import matching
from jetjax.data.nanoaod.candidates import build_constituents, read_linked_branches
from jetjax.data.nanoaod.links import (
    GENERATOR_COLLECTIONS,
    PF_COLLECTIONS,
    LinkTable,
    Table,
    sum_segments,
)
from jetjax.data.nanoaod.matching import DIRECTION_FIELDS
from jetjax.data.nanoaod.nanoevents import StoredEvents
from jetjax.data.nanoaod.vertices import read_vertices
from jetjax.data.sample import Sample
from jetjax.errors import InputError

_MATCHED_CANDIDATE_COUNT = 1000
_AS_GIVEN_HINT = "to use the values as given, pass ak.zip of their fields"

Selection = Container[str] | None


class _Origin(NamedTuple):
    """What lists of candidates are: which have all their constituents, and how to read them."""

    is_complete: np.ndarray
    apply_puppi: bool = False
    table: LinkTable | None = None


def read_sample(
    array: ak.Array,
    source: ak.Array,
    fields: Selection = None,
    columns: Selection = None,
    schema_only: bool = False,
) -> tuple[Sample, Nesting]:
    """Return the complete jets of `array`, and their nesting, in which other jets are None.

    Args:
        array: jets, or lists of their links or candidates.
        source: the NanoEvents that `array` is derived from.
        schema_only: read nothing, and return a sample without jets.
    """
    layout = array.layout.form.length_zero_array() if schema_only else array.layout
    events, records = StoredEvents(source, schema_only), RecordTable(layout)
    name = get_collection_name(array)
    if name in events.link_tables:
        return _read_jets(events, events.link_tables[name], records, fields, columns)
    tables = [x for x in events.link_tables.values() if name in (x.name, x.candidates)]
    if name in (*PF_COLLECTIONS, *GENERATOR_COLLECTIONS) or tables:
        return _read_lists(events, tables, records, str(name), fields)
    raise InputError(
        f"these events do not link {name} to constituents; the jet collections that have links "
        f"are: {format_names(events.link_tables)}. If its entries are particles, pass ak.zip of "
        "their fields"
    )


def _list_branches(table: Table, name: str) -> list[str]:
    """List the fields as branches, without the indices that coffea derives, such as `jetIdxG`."""
    return [f"{name}_{x}" for x in table.fields if not ("Idx" in x and x.endswith("G"))]


def _select(names: Iterable[str], selection: Selection) -> list[str]:
    return [name for name in names if selection is None or name in selection]


def _read_jets(
    events: StoredEvents, table: LinkTable, jets: RecordTable, fields: Selection, columns: Selection
) -> tuple[Sample, Nesting]:
    linked, apply_puppi = events.link_jets(table)
    rows = matching.match_jets(jets, linked)
    is_complete = events.find_complete_jets(table)[rows]
    rows = rows[is_complete]
    linked = linked.select_jets(np.bincount(rows, minlength=len(linked.sizes)) > 0)
    branches = _list_branches(linked.candidates, table.candidates)
    branches += _list_branches(linked.links, table.name)
    extras = read_linked_branches(linked, _select(branches, fields))
    constituents = build_constituents(
        linked.candidates, linked.candidate_rows, apply_puppi, extras, fields
    )

    per_jet = {
        name: jets[name.removeprefix(f"{table.jets}_")][is_complete]
        for name in _select(_list_branches(jets, table.jets), columns)
    }
    event_rows = np.searchsorted(linked.jets.read_counts("pt").cumsum(), rows, "right")
    for name in _select(events.event_branches, columns):
        event_table, field = events.event_branches[name]
        per_jet[name] = event_table[field][event_rows]

    nesting = flatten_outer_axes(jets.get_nested("eta"), jet_ndim=0)[1].select_jets(is_complete)
    collections = read_vertices(events.open_table, table, fields)
    arguments = {"per_jet": per_jet, "collections": collections}
    return _build_sample(constituents, linked.sizes, rows, nesting, table, **arguments), nesting


def _read_lists(
    events: StoredEvents,
    tables: list[LinkTable],
    records: RecordTable,
    name: str,
    fields: Selection,
) -> tuple[Sample, Nesting]:
    """Read lists of candidates, or of links to them. Their values may have been modified."""
    is_link_table = any(name == table.name for table in tables)
    if records.layout.purelist_depth < 2:
        raise InputError(f"{name} must be in lists, one per jet, not in a flat array")
    index_field = f"{tables[0].candidate_index}G" if is_link_table else "eta"
    if index_field not in records:
        raise InputError(f"{name} is a link table; pass the jets that it links")
    lists, nesting = flatten_outer_axes(records.get_nested(index_field))
    sizes = ak.to_numpy(ak.count(lists, axis=1))
    candidates: Table = records
    rows: Any = slice(None)
    if is_link_table:
        name, rows = tables[0].candidates, records[index_field]
        candidates = events.open_table(name)
        if (rows < 0).any():  # the candidate was removed, so the jet is truncated
            sizes = np.where(sum_segments((rows < 0).astype(int), sizes) > 0, 0, sizes)
            rows = rows[np.repeat(sizes > 0, ak.to_numpy(ak.count(lists, axis=1)))]
    is_per_event = records.layout.purelist_depth == 2
    origin = _identify_lists(events, tables, candidates, rows, sizes, name, is_per_event)
    if is_link_table and not (origin and origin.table):
        raise InputError(f"{tables[0].name} is a link table; pass the jets that it links")
    if origin is None:
        raise InputError(
            f"cannot determine whether PUPPI weights apply to these lists of {name}, which are "
            "neither whole jets nor whole events; pass the jets, and select constituents inside "
            f"the function with Jets.where; or, {_AS_GIVEN_HINT}"
        )
    extras = {
        branch: candidates[branch.removeprefix(f"{name}_")][rows]
        for branch in _select(_list_branches(candidates, name), fields)
    }
    constituents = build_constituents(candidates, rows, origin.apply_puppi, extras, fields)
    nesting = nesting.select_jets(origin.is_complete)
    return _build_sample(constituents, sizes, origin.is_complete, nesting, origin.table), nesting


def _identify_lists(
    events: StoredEvents,
    tables: list[LinkTable],
    candidates: Table,
    rows: Any,
    sizes: np.ndarray,
    name: str,
    is_per_event: bool,
) -> _Origin | None:
    """Find whether the lists are whole jets, whole events, or parts of jets; None if unknown.

    PUPPI weights apply to the candidates of some jet collections only, and not to whole events.
    """
    is_nonempty = sizes > 0
    directions = matching.hash_rows(candidates[x][rows] for x in DIRECTION_FIELDS)
    hashes = sum_segments(directions, sizes)[is_nonempty]
    origin = None
    for table in tables:
        linked, apply_puppi = events.link_jets(table)
        jet_rows = matching.find_rows(hashes, matching.hash_linked_jets(linked))
        if jet_rows is None:
            continue
        is_complete = is_nonempty.copy()
        is_complete[is_nonempty] = events.find_complete_jets(table)[jet_rows]
        if apply_puppi:
            stored = linked.read_candidates("pt"), linked.read_candidates("puppiWeight")
            provided = candidates["pt"][rows], candidates["puppiWeight"][rows], sizes[is_nonempty]
            apply_puppi = _is_unweighted(provided, (*stored, linked.sizes), jet_rows)
        origin = origin or _Origin(is_complete, apply_puppi, table)
        if len(sizes):
            break
    if origin:
        return origin

    stored_table = events.open_table(name)
    stored_directions = matching.hash_rows(stored_table[x] for x in DIRECTION_FIELDS)
    event_hashes = sum_segments(stored_directions, stored_table.read_counts("eta"))
    if is_per_event and matching.find_rows(hashes, event_hashes) is not None:
        return _Origin(is_nonempty)
    if not is_per_event:
        subset = slice(None, None, len(directions) // _MATCHED_CANDIDATE_COUNT + 1)
        keys = matching.hash_rows([candidates["pt"][rows][subset]], directions[subset])
        stored_keys = matching.hash_rows([stored_table["pt"]], stored_directions)
        matches = [
            (apply_puppi, linked.table)
            for linked, apply_puppi in map(events.link_jets, tables)
            if np.isin(keys, stored_keys[linked.candidate_rows]).all()
        ]
        if len({apply_puppi for apply_puppi, _ in matches}) == 1:
            apply_puppi, table = matches[0]
            events.find_complete_jets(table)  # raises if the file's jets are truncated
            return _Origin(is_nonempty, apply_puppi, table)
    return None if "puppiWeight" in candidates else _Origin(is_nonempty)


@np.errstate(invalid="ignore", divide="ignore")
def _is_unweighted(
    provided: tuple[np.ndarray, ...], stored: tuple[np.ndarray, ...], jet_rows: np.ndarray
) -> bool:
    """Return whether the provided pT still lacks the PUPPI weights, up to a factor per jet.

    Args:
        provided, stored: the candidates' pT and weights, and the size of each jet.
        jet_rows: the stored jet of each provided jet.
    """

    def average_weights(pt: np.ndarray, weights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        pt = pt.astype(float)
        return sum_segments(pt * weights, sizes) / sum_segments(pt, sizes)

    actual = average_weights(*provided)
    pt, weights, sizes = stored
    for is_unweighted, reference_pt in ((True, pt), (False, pt * weights)):
        expected = average_weights(reference_pt, weights, sizes)[jet_rows]
        if np.allclose(actual, expected, rtol=1e-6, equal_nan=True):
            return is_unweighted
    raise InputError(
        "cannot determine whether the modified pT of these candidates includes their PUPPI "
        f"weights; modify it inside the function with Jets.shifted; or, {_AS_GIVEN_HINT}"
    )


def _build_sample(
    constituents: Jets,
    sizes: np.ndarray,
    rows: np.ndarray,
    nesting: Nesting,
    table: LinkTable | None,
    **arguments: Any,
) -> Sample:
    if table:
        arguments |= {"name": table.jets, "radius": table.radius, "detectors": [table.detector]}
    event_ids = np.zeros(len(sizes[rows]), np.int64)  # the default would hash every jet
    return Sample.from_flat(
        constituents, sizes, rows, nesting.locate_jet, event_ids=event_ids, **arguments
    )
