"""Conversion of a table, by its layout, to a source of jets or of events.

A row is one jet, one event with several jets, or all the particles of one event.
"""

import unicodedata
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from jetjax import kinematics
from jetjax.data.checks import check_unit, locate_jet_errors
from jetjax.data.classes import Names
from jetjax.data.columns import rename_reserved_columns, to_numeric_column
from jetjax.data.coordinates import build_jet_fields, select_coordinates
from jetjax.data.jets import Jets
from jetjax.data.missing_values import fill_missing
from jetjax.data.particles import Events, Particles, compute_event_ids, get_charges, hash_event_ids
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io import labels
from jetjax.io.sources import UNSTORED, EventSource, JetChunk, JetSource, ReadOptions, Source
from jetjax.io.tables import config_checks
from jetjax.io.tables.extra_columns import describe_unread, find_extra_columns
from jetjax.io.tables.flat_tables import group_flat_rows
from jetjax.io.tables.layouts import JET_FIELDS, Layout, detect_layout
from jetjax.io.tables.row_chunks import RowChunk, iterate_flat_values, iterate_row_chunks
from jetjax.io.tables.table_columns import Column, Table, read_columns

_MIN_PT_RATIO = 0.3  # of a jet's pT to the scalar sum of its constituents'; near 0 for an event


def create_source(table: Table, options: ReadOptions, rows_are_events: bool = False) -> Source:
    """Return the table's jets or events. `rows_are_events` is true if its format implies that."""
    options.reject_options("jets", "particles", layout="a table")
    table = group_flat_rows(table, options)
    layout = detect_layout(table, options)
    depth = _get_constituent_depth(table, layout.columns)
    has_events = layout.has_events or (rows_are_events and depth == 1 and not options.rows)
    if has_events and depth > 1:
        raise InputError('has several lists per row, which are jets; remove rows = "events"')
    for name, columns in layout.collections.items():
        with prefix_errors(f"collections.{name}"):
            if has_events or _get_constituent_depth(table, columns) != depth:
                raise InputError("a collection must have one list per jet, as the constituents do")
    extras, unread = _find_per_jet_extras(table, layout, options)
    classes = layout.classes or _infer_classes(table, layout.columns.get("label"))
    metadata = {
        "layout": f"{table.format}, {layout.name}",
        "weight": layout.columns["weight"].text.strip("`")
        if "weight" in layout.columns
        else "none",
        "unit": options.unit or "GeV",
        **describe_unread(unread),
    }
    layout = layout._replace(columns=layout.columns | extras, classes=classes)
    chunks = iterate_row_chunks(table, layout, depth, options)
    if has_events:
        batches = (partial(_build_events, chunk, options.unit) for chunk in chunks)
        return EventSource(metadata, batches, classes, _list_particle_fields(layout, depth))
    may_be_events = bool(options.columns) and not options.rows and depth == 1
    jets = (_build_jets(x, options.unit, layout.radius, classes, may_be_events) for x in chunks)
    return JetSource(metadata, jets, classes)


def _get_constituent_depth(table: Table, columns: Mapping[str, Column]) -> int:
    """Return the number of list axes above a constituent in a row, and validate all shapes."""
    coordinates = select_coordinates(columns)
    depth = max(columns[name].depth for name in coordinates)
    if depth == 0:
        raise config_checks.create_flat_column_error(table, columns[next(iter(coordinates))])
    for field, column in columns.items():
        is_constant = field in ("mass", "mask") and not column.names
        is_per_constituent = field in (*coordinates, "mask") and not is_constant
        if column.depth > min(depth, 2) or (is_per_constituent and column.depth != depth):
            source = max(column.sources, key=lambda x: x.depth, default=column)
            raise InputError(
                f"{source.text} has shape {source.shape}, which does not fit {field}; select "
                f'one index of its last axis, as in {field} = "{source.text}[0]"'
            )
    return depth


def _list_particle_fields(layout: Layout, depth: int) -> tuple[str, ...]:
    fields = list(layout.select_constituent_columns(depth))
    if "pdg_id" in fields:
        fields.append("charge")
    if "vx" in fields:
        fields.append("vertex")
    return tuple(fields)


def _find_per_jet_extras(
    table: Table, layout: Layout, options: ReadOptions
) -> tuple[dict[str, Column], list[str]]:
    """Return the extra columns with one value per row or per jet, and the names of the others."""
    coordinate = layout.columns[next(iter(select_coordinates(layout.columns)))]
    used = list(layout.one_hot)
    for columns in (layout.columns, *layout.collections.values()):
        for field, column in columns.items():
            # A per-jet operand, such as the jet's eta, is still of interest as a column.
            is_used = field in JET_FIELDS or not column.expression
            used += [x for x in column.sources if is_used or x.depth == coordinate.depth]
    used_names = {name for column in used for name in column.names}
    fields = [*layout.columns, "label"] if layout.one_hot else layout.columns
    extras = find_extra_columns(table, options, used_names, coordinate.shape, fields)
    lists = {name: column for name, column in extras.per_jet.items() if column.depth}
    # A list of other objects, such as leptons, differs from the jets in length in some row.
    mismatched = set()
    if lists:
        source = max(coordinate.sources, key=lambda x: x.depth)
        for arrays in read_columns(table, [source, *lists.values()]):
            jet_counts = ak.num(arrays[source])
            mismatched |= {k for k, x in lists.items() if ak.any(ak.num(arrays[x]) != jet_counts)}
    per_jet = {name: column for name, column in extras.per_jet.items() if name not in mismatched}
    unread = [*extras.unread, *extras.per_constituent, *(x for x in lists if x in mismatched)]
    return rename_reserved_columns(per_jet, {*layout.columns, *JET_FIELDS}), unread


def _infer_classes(table: Table, label: Column | None) -> Names:
    if label is None:
        return ()
    classes = labels.infer_classes(map(fill_missing, iterate_flat_values(table, label)))
    _check_distinct_labels(label.text, classes)
    return classes


def _check_distinct_labels(column_name: str, classes: Names) -> None:
    """Reject labels such as "QCD" and "qcd", which would split one class in two."""
    spellings: dict[str, str] = {}
    for name in classes:
        key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if spellings.setdefault(key, name) != name:
            raise InputError(
                f"{column_name} has both {spellings[key]!r} and {name!r}; use one spelling for "
                "one class, or clearly different names for two"
            )


def _build_jets(
    chunk: RowChunk, unit: str | None, radius: float | None, classes: Names, may_be_events: bool
) -> JetChunk:
    constituents = Jets.unchecked(**build_jet_fields(chunk.constituents, unit))
    selected = np.arange(len(chunk.sizes))
    per_jet = chunk.per_list
    counts = Counter[str]()
    if chunk.jet_indices is not None:  # an empty jet is then padding in an event's list of jets
        selected = np.unique(np.repeat(selected, chunk.sizes)[constituents.mask])
        counts.update({"events": chunk.row_count, UNSTORED: len(chunk.sizes) - len(selected)})
        location = {
            "entry": chunk.start + chunk.row_indices,
            "jet_index": chunk.jet_indices.astype(np.int32),
        }
        ids = _hash_event_ids(chunk, constituents)
        per_jet = {"event_id": ids} | location | rename_reserved_columns(per_jet, location)
    per_jet = {name: values[selected] for name, values in per_jet.items()}
    arguments: dict[str, Any] = {f"{name}s": per_jet.pop(name, None) for name in JET_FIELDS}
    arguments |= {"radius": radius, "classes": classes, "per_jet": per_jet}
    if chunk.collections:
        arguments["collections"] = {
            name: (Jets.unchecked(**build_jet_fields(lists.columns, unit)), lists.sizes)
            for name, lists in chunk.collections.items()
        }
    with locate_jet_errors(lambda index: chunk.locate_jet(selected.item(index))):
        sample = Sample.from_flat(constituents, chunk.sizes, selected, **arguments)
    if unit is None:
        check_unit(np.asarray(constituents.p4), chunk.sizes)
    if may_be_events and chunk.start == 0:
        _check_collimated(sample[:200])
    return JetChunk(sample, counts)


@np.errstate(invalid="ignore")  # `Sample` reports non-finite values
def _hash_event_ids(chunk: RowChunk, constituents: Jets) -> np.ndarray:
    """Return an event id for each jet, which the jets of one row share."""
    pt = kinematics.pt(constituents.p4)
    entries = chunk.start + np.arange(chunk.row_count)
    rows = np.repeat(chunk.row_indices, chunk.sizes)
    return hash_event_ids(entries, rows, pt, np.zeros(len(pt)))[chunk.row_indices]


def _check_collimated(sample: Sample) -> None:
    """Reject a sample in which the majority of rows are isotropic, as whole events are."""
    jets = sample.jets[sample.sizes > 20]
    scalar_pt = kinematics.pt(jets.p4).sum(axis=-1)
    if 2 * (jets.pt < _MIN_PT_RATIO * scalar_pt).sum() > len(sample):
        raise InputError(
            "the particles of a row are not collimated, as in a whole event; to cluster them, "
            'put rows = "events" in the dataset config and use `convert`, or else rows = "jets"'
        )


def _build_events(chunk: RowChunk, unit: str | None) -> Events:
    """Build events. Particles without `pdg_id` count as detector candidates, with code 0."""
    entries = chunk.start + np.arange(chunk.row_count)
    fields = build_jet_fields(chunk.constituents, unit, dtype=float)
    has_pdg_id = "pdg_id" in fields
    pdg_id = np.nan_to_num(fields.pop("pdg_id", np.zeros(len(fields["p4"])))).astype(np.int32)
    charge = fields.pop("charge") if "charge" in fields else get_charges(pdg_id)
    rows = np.repeat(chunk.row_indices, chunk.sizes)
    particles = Particles(rows, pdg_id=pdg_id, charge=charge, **fields)
    particles.validate_momenta(lambda row: f"event {entries[row]}: ")
    if unit is None:
        check_unit(particles.p4, chunk.sizes)
    particles = particles[particles.p4[:, :2].any(axis=1)]
    per_event = dict(chunk.per_list)
    weights = per_event.pop("weight", np.ones(chunk.row_count))
    with locate_jet_errors(lambda row: f"event {entries[row]}"):
        weights = to_numeric_column("weight", weights, chunk.row_count)
    ids = (
        per_event.pop("event_id")
        if "event_id" in per_event
        else compute_event_ids(entries, particles)
    )
    per_event = {"entry": entries} | rename_reserved_columns(per_event, ["entry"])
    return Events(ids, weights, particles, is_detected=not has_pdg_id, per_event=per_event)
