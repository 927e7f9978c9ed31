"""PFNano's secondary vertices, which a link table such as FatJetSVs assigns to jets.

The link table describes each vertex itself, except for its direction. That is in the collection
SV, which has a tighter selection: about a third of the links have the index -1.
"""

from collections.abc import Container

import numpy as np

from jetjax._runtime.progress import log
from jetjax.data.columns import Columns
from jetjax.data.coordinates import compute_p4
from jetjax.data.jets import Jets
from jetjax.data.nanoaod.links import (
    COORDINATES,
    GENERATOR_COLLECTIONS,
    LinkTable,
    Table,
    TableOpener,
    resolve_index,
    validate_index_range,
)

_RELATIVE_COORDINATES = ("pt", "mass", "phirel", "deltaR", "ptrel", "enration")
_DELTA_R_OFFSET = 0.5  # `deltaR` is min(dR - 0.5, 0), the input of CMS's DeepJet
_INDEX_FIELDS = ("jetIdx", "sVIdx", "jetIdxG", "sVIdxG")  # coffea adds the last two


def read_vertices(
    open_table: TableOpener,
    table: LinkTable,
    fields: Container[str] | None = None,
    first_entry: int = 0,
) -> dict[str, tuple[Jets, np.ndarray]]:
    """Return `collections` for `Sample.from_flat`: "sv", if the jets of `table` have vertices.

    Args:
        fields: the qualified fields to read, such as "sv.p4" and "sv.dxy"; by default all.
        first_entry: the entry number of the first event, for error messages.
    """
    name = f"{table.jets}SVs"
    links, jets, vertices = map(open_table, (name, table.jets, "SV"))
    has_coordinates = _has_fields(links, _RELATIVE_COORDINATES) and _has_fields(jets, COORDINATES)
    has_index = "sVIdx" in links and _has_fields(vertices, COORDINATES)
    source = links if has_coordinates else vertices
    extra_names = [x for x in source.fields if x not in (*COORDINATES, *_INDEX_FIELDS)]
    if fields is not None:
        extra_names = [x for x in extra_names if f"sv.{x}" in fields]
        if not (extra_names or "sv.p4" in fields or "sv" in fields):
            return {}
    is_available = "jetIdx" in links and (has_coordinates or has_index)
    if not is_available or table.candidates in GENERATOR_COLLECTIONS:
        return {}

    link_counts = links.read_counts("jetIdx")
    jet_rows, is_out_of_range = resolve_index(links, "jetIdx", jets)
    validate_index_range(is_out_of_range, link_counts, (name, table.jets), first_entry)
    link_rows = np.flatnonzero(links["jetIdx"] >= 0)
    link_rows = link_rows[np.argsort(jet_rows[link_rows], kind="stable")]
    if has_coordinates:
        rows = link_rows
        coordinates = _compute_coordinates(links, rows, jets, jet_rows[rows])
        if has_index:
            _copy_stored_directions(coordinates, links, rows, vertices)
    else:
        vertex_rows, is_out_of_range = resolve_index(links, "sVIdx", vertices)
        validate_index_range(is_out_of_range, link_counts, (name, "SV"), first_entry)
        is_stored = links["sVIdx"][link_rows] >= 0
        if not is_stored.all():
            message = "Omitting %d vertices that are not in SV: %s lacks some of the branches %s"
            log.warning(message, (~is_stored).sum(), name, ", ".join(_RELATIVE_COORDINATES))
        link_rows = link_rows[is_stored]
        rows = vertex_rows[link_rows]
        coordinates = {x: vertices[x][rows] for x in COORDINATES}
    entries = Jets.unchecked(
        compute_p4(coordinates), extras={x: source[x][rows] for x in extra_names}
    )
    counts = np.bincount(jet_rows[link_rows], minlength=jets.read_counts("pt").sum())
    return {"sv": (entries, counts)}


def _has_fields(table: Table, names: tuple[str, ...]) -> bool:
    return all(name in table for name in names)


@np.errstate(invalid="ignore", divide="ignore")  # `Sample` reports non-finite values
def _compute_coordinates(
    links: Table, link_rows: np.ndarray, jets: Table, jet_rows: np.ndarray
) -> Columns:
    """Return the vertices' coordinates, from those relative to their jets.

    `deltaR` and `phirel` give the distance from the jet in eta, and `enration` and `ptrel` give
    |eta| through E / pT. Each has two solutions, and the pair that agrees best is selected. The
    distance is the more precise, except where `deltaR` is clipped and so is only a lower bound.
    """
    pt, mass, delta_phi, shifted_delta_r, pt_ratio, energy_ratio = (
        links[name][link_rows].astype(float) for name in _RELATIVE_COORDINATES
    )
    jet_pt, jet_eta, jet_phi, jet_mass = (jets[x][jet_rows].astype(float) for x in COORDINATES)
    energy_over_pt = energy_ratio / pt_ratio * np.hypot(np.cosh(jet_eta), jet_mass / jet_pt)
    abs_eta = np.arccosh(np.sqrt(np.maximum(energy_over_pt**2 - (mass / pt) ** 2, 1)))
    delta_r = shifted_delta_r + _DELTA_R_OFFSET
    delta_eta = np.sqrt(np.maximum(delta_r**2 - delta_phi**2, 0))
    from_distance = jet_eta + np.outer([1, 1, -1, -1], delta_eta)
    from_energy = np.outer([1, -1, 1, -1], abs_eta)
    best = abs(from_distance - from_energy).argmin(axis=0), np.arange(len(pt))
    eta = np.where(shifted_delta_r < 0, from_distance[best], from_energy[best])
    return {"pt": pt, "eta": eta, "phi": jet_phi + delta_phi, "mass": mass}


def _copy_stored_directions(
    coordinates: Columns, links: Table, link_rows: np.ndarray, vertices: Table
) -> None:
    """Overwrite eta and phi in `coordinates` for each link to a vertex of the same pT in SV."""
    vertex_rows, is_out_of_range = resolve_index(links, "sVIdx", vertices)
    indices = np.flatnonzero(((links["sVIdx"] >= 0) & ~is_out_of_range)[link_rows])
    rows = vertex_rows[link_rows[indices]]
    # A skim may have filtered SV without updating the links.
    is_same = np.isclose(vertices["pt"][rows], coordinates["pt"][indices], rtol=2e-3)
    for name in ("eta", "phi"):
        coordinates[name][indices[is_same]] = vertices[name][rows[is_same]]
