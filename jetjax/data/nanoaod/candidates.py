"""Conversion of NanoAOD's candidates to jetjax's field names, units and signs."""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from jetjax.data.columns import Columns
from jetjax.data.coordinates import build_jet_fields
from jetjax.data.jets import Jets
from jetjax.data.nanoaod.links import COORDINATES, LinkedJets, Table
from jetjax.data.particles import get_charges

# Each extra's field and scale, from cm to mm. PFNano's `d0` is CMSSW's `dxy()`, which is
# (y px - x py) / pT. `d0val` has the opposite sign, as in Delphes and JetClass.
_IMPACT_FIELDS = {
    "d0val": ("d0", -10),
    "d0err": ("d0Err", 10),
    "dzval": ("dz", 10),
    "dzerr": ("dzErr", 10),
}
_STANDARD_FIELDS = ("pdg_id", "charge", *_IMPACT_FIELDS, "puppi_weight")


def read_candidate_columns(
    candidates: Table, rows: Any, fields: Container[str] | None = None
) -> Columns:
    """Read the coordinates of `rows`, and those of `fields` that exist; by default all."""
    fields = _STANDARD_FIELDS if fields is None else fields
    columns = {name: candidates[name][rows] for name in COORDINATES}
    if "pdg_id" in fields and "pdgId" in candidates:
        columns["pdg_id"] = candidates["pdgId"][rows]
    if "charge" in fields and "charge" in candidates:
        columns["charge"] = candidates["charge"][rows].astype(np.float32)
    elif "charge" in fields and "pdgId" in candidates:
        pdg_id = candidates["pdgId"][rows]
        # Ids 1 and 2 denote forward calorimeter deposits here, not quarks.
        columns["charge"] = get_charges(np.where(abs(pdg_id) < 11, 0, pdg_id))
    impact_extras = [
        extra
        for extra, (field, _) in _IMPACT_FIELDS.items()
        if extra in fields and field in candidates
    ]
    if impact_extras and "d0Err" in candidates:
        has_track = candidates["d0Err"][rows] >= 0  # without a track, all four fields are -1
        for extra in impact_extras:
            field, scale = _IMPACT_FIELDS[extra]
            columns[extra] = np.where(has_track, scale * candidates[field][rows], 0)
    if "puppi_weight" in fields and "puppiWeight" in candidates:
        columns["puppi_weight"] = candidates["puppiWeight"][rows]
    return columns


def read_linked_branches(linked: LinkedJets, branches: Iterable[str]) -> Columns:
    """Read branches of the candidates or of the link table, with one value per link."""
    columns = {}
    for branch in branches:
        if branch.startswith(prefix := f"{linked.table.name}_"):
            columns[branch] = linked.links[branch.removeprefix(prefix)][linked.link_rows]
        else:
            field = branch.removeprefix(f"{linked.table.candidates}_")
            columns[branch] = linked.read_candidates(field)
    return columns


def build_constituents(
    candidates: Table,
    rows: Any,
    apply_puppi: bool,
    extras: Columns,
    fields: Container[str] | None = None,
) -> Jets:
    """Return `rows` of the candidates as flat `Jets`, with `extras` added unconverted.

    Args:
        apply_puppi: multiply the momenta by the PUPPI weights.
        fields: as for `read_candidate_columns`.
    """
    columns = read_candidate_columns(candidates, rows, fields)
    if apply_puppi:
        weights = candidates["puppiWeight"][rows]
        columns |= {name: columns[name] * weights for name in ("pt", "mass")}
    return Jets.unchecked(**build_jet_fields(columns | extras))
