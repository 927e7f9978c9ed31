"""The meaning of a constituent's columns, and their conversion to four-momenta.

`resolve_columns` is the one rule for files and Awkward arrays alike: it selects one complete
coordinate system, and every other column is an extra.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jetjax.data.checks import check_not_negative
from jetjax.data.columns import format_names, rename_reserved_columns
from jetjax.data.fields import FIELDS, OPTIONAL_FIELDS, from_columns
from jetjax.errors import InputError

COORDINATES = ("px", "py", "pt", "phi", "pz", "eta", "rapidity", "theta", "energy", "mass")

# Each system maps three coordinates to their column names. The first complete system is selected.
_MOMENTUM_SYSTEMS = [
    {name: name for name in names}
    for names in (
        ("px", "py", "pz"),
        *(("pt", "phi", name) for name in ("eta", "theta", "rapidity", "pz")),
        *(("px", "py", name) for name in ("eta", "theta", "rapidity")),
    )
]
# The `vector` package stores momenta under geometric names. Beside pt or px, the same names mean
# something else: z is a pT fraction, t a time, tau a lifetime and y the rapidity.
_GEOMETRIC_SYSTEMS = [
    *({"px": "x", "py": "y", "pz": name} for name in ("pz", "z")),
    *({"pt": "rho", "phi": "phi", name: name} for name in ("eta", "theta", "rapidity", "pz")),
    *({"px": "x", "py": "y", name: name} for name in ("eta", "theta", "rapidity")),
    {"pt": "rho", "phi": "phi", "pz": "z"},
]
_SYSTEMS = [*_MOMENTUM_SYSTEMS, *_GEOMETRIC_SYSTEMS, {"pt": "pt", "phi": "phi", "rapidity": "y"}]
# The column names of the fourth coordinate, in order of priority.
_TEMPORAL_NAMES = dict.fromkeys(("energy", "E", "e"), "energy") | dict.fromkeys(
    ("mass", "M", "m"), "mass"
)
_GEOMETRIC_TEMPORAL_NAMES = {"t": "energy", "tau": "mass"}
_ATTRIBUTE_NAMES = {
    **{column: (column,) for name in OPTIONAL_FIELDS for column in FIELDS[name].columns},
    "pdg_id": ("pdg_id", "pdgId", "pid"),
    "mask": ("mask",),
}
# Stores and `Jets.to_awkward` write these names themselves, so no extra may have one.
_RESERVED_NAMES = (*FIELDS["p4"].columns, "E", "pid")
# `vector` takes a field with any of these names for a coordinate.
VECTOR_NAMES = frozenset(
    ("px", "py", "pz", "pt", "phi", "eta", "theta", "x", "y", "z", "rho")
).union(_TEMPORAL_NAMES, _GEOMETRIC_TEMPORAL_NAMES)
_GEV_PER_UNIT = {"MeV": 1e-3, "GeV": 1.0, "TeV": 1e3}
_BLOCK_SIZE = 2**14  # constituents whose float64 temporaries fit in the CPU cache


def find_name(names: Collection[str], name: str) -> str | None:
    """Return `name` if it is in `names`, else its one match in another letter case, else None."""
    if name in names:
        return name
    matches = [other for other in names if other.lower() == name.lower()]
    if len(matches) > 1:
        raise InputError(
            f"the columns {format_names(matches)} differ only in letter case; rename one to "
            f"{name!r}"
        )
    return matches[0] if matches else None


def select_coordinates(names: Collection[str], is_four_vector: bool = False) -> dict[str, str]:
    """Return the column name of each coordinate in the first complete system, or {} if none is.

    `is_four_vector` is true if the data's type declares a fourth coordinate, which may then be
    named `t` or `tau` in any system.

    >>> select_coordinates(["pt", "eta", "phi", "z", "tau"])
    {'pt': 'pt', 'phi': 'phi', 'eta': 'eta'}
    >>> select_coordinates(["rho", "eta", "phi", "tau"])
    {'pt': 'rho', 'phi': 'phi', 'eta': 'eta', 'mass': 'tau'}
    """
    lowercase_names = {name.lower() for name in names}
    system = next((x for x in _SYSTEMS if lowercase_names.issuperset(x.values())), None)
    if system is None:
        return {}
    selected = {key: find_name(names, name) or name for key, name in system.items()}
    temporal_names = _TEMPORAL_NAMES
    if is_four_vector or system in _GEOMETRIC_SYSTEMS:
        temporal_names = temporal_names | _GEOMETRIC_TEMPORAL_NAMES
    for name in sorted(temporal_names, key=lambda x: x not in names):  # exact matches first
        if column := find_name(names, name):
            return selected | {temporal_names[name]: column}
    return selected


def select_attributes(names: Collection[str]) -> dict[str, str]:
    """Return the column name of each known attribute, such as `charge`, that is in `names`."""
    selected = {}
    for attribute, spellings in _ATTRIBUTE_NAMES.items():
        for spelling in spellings:
            if attribute not in selected and (name := find_name(names, spelling)):
                selected[attribute] = name
    return selected


def resolve_columns[T](columns: Mapping[str, T], is_four_vector: bool = False) -> dict[str, T]:
    """Rename one complete coordinate system and the known attributes to their standard names.

    Every other column is an extra and keeps its name, with "input_" before a reserved one.
    `is_four_vector` is as for `select_coordinates`.

    >>> resolve_columns({"pt": 1, "y": 2, "phi": 3, "M": 4, "pdgId": 5, "t": 6})
    {'pt': 1, 'phi': 3, 'rapidity': 2, 'mass': 4, 'pdg_id': 5, 't': 6}
    """
    selected = select_coordinates(columns, is_four_vector)
    if not selected:
        raise InputError(
            "constituents need px and py, or pt and phi; and pz, eta, rapidity or theta; "
            f"these have {format_names(columns)}"
        )
    selected |= select_attributes(columns)
    extras = {name: values for name, values in columns.items() if name not in selected.values()}
    known = {standard_name: columns[name] for standard_name, name in selected.items()}
    return known | rename_reserved_columns(extras, {*_RESERVED_NAMES, *known})


def parse_unit(unit: str) -> str:
    """Return "MeV", "GeV" or "TeV" for that unit in any letter case."""
    name = find_name(_GEV_PER_UNIT, str(unit).strip())
    if name is None:
        raise InputError(f"unit must be one of {', '.join(_GEV_PER_UNIT)}, not {unit!r}")
    return name


def get_gev_per_unit(unit: str | None) -> float:
    """Return the factor that converts `unit` to GeV. None, for an unstated unit, gives 1."""
    return 1.0 if unit is None else _GEV_PER_UNIT[parse_unit(unit)]


def build_jet_fields(
    columns: Mapping[str, np.ndarray], unit: str | None = None, dtype: type | None = None
) -> dict[str, Any]:
    """Return the keyword arguments of `Jets.from_p4` for flat columns of constituents.

    Args:
        columns: arrays of shape (constituent_count,), named as `resolve_columns` accepts. Where a
            column `mask` is 0, the others may hold any value.
        unit: the unit of the momenta, which are converted to GeV.
        dtype: the type of `p4`; JAX's default float if None.
    """
    flat = resolve_columns(columns)
    if "mask" in flat:
        mask = parse_mask(flat.pop("mask"))
        flat = {name: np.where(mask, x, np.zeros((), x.dtype)) for name, x in flat.items()}
    coordinates = {key: flat.pop(name) for key, name in select_coordinates(flat).items()}
    p4 = compute_p4(coordinates, unit, dtype or jax.dtypes.canonicalize_dtype(float))
    if "t" in flat and coordinates.keys().isdisjoint(("energy", "mass")):
        _check_t_is_not_energy(flat["t"] * get_gev_per_unit(unit), p4[:, 3])
    return from_columns(flat) | {"p4": p4}


def _check_t_is_not_energy(t: np.ndarray, massless_energy: np.ndarray) -> None:
    """Reject an extra `t` with the values of an energy, since ignoring it would drop the masses."""
    is_present = massless_energy > 0
    ratio = t[is_present] / massless_energy[is_present]
    if len(ratio) and (ratio > 0.99).mean() > 0.9 and (ratio < 2).mean() > 0.5:
        raise InputError(
            "the constituents have no energy or mass, and their field `t` is ambiguous: beside px "
            "or pt it denotes a time, but its values look like energies; rename it to `energy` or "
            "to `time`"
        )


def parse_mask(values: np.ndarray) -> np.ndarray:
    """Return `values` as booleans. Values other than 0 and 1 are ambiguous, and raise."""
    if values.dtype != bool:
        invalid = values[(values != 0) & (values != 1)]
        if invalid.size:
            raise InputError(
                f"a mask must be 1 for a constituent and 0 for padding, not {invalid[0]}"
            )
    return values.astype(bool, copy=False)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")  # `check_values` reports these
def compute_p4(
    coordinates: Mapping[str, np.ndarray], unit: str | None = None, dtype: Any = float
) -> np.ndarray:
    """Return (px, py, pz, E) in GeV, of shape (particle_count, 4), computed in float64.

    Args:
        coordinates: one complete system under its standard names, each of shape (particle_count,).
            Particles are massless without `energy` or `mass`, and a negative mass counts as 0.
        unit: the unit of the input.
        dtype: the type of the result.
    """
    scale = get_gev_per_unit(unit)
    p4 = np.empty((len(next(iter(coordinates.values()))), 4), dtype)
    for start in range(0, len(p4), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        block = {name: values[rows].astype(float) for name, values in coordinates.items()}
        for axis, values in enumerate(_convert_to_cartesian(block)):
            p4[rows, axis] = values * scale
    return p4


def _convert_to_cartesian(coordinates: dict[str, Any]) -> tuple[np.ndarray, ...]:
    """Return px, py, pz and E. A converted particle of zero pT is padding, and is all zeros."""
    if coordinates.keys() == {"px", "py", "pz", "energy"}:
        return coordinates["px"], coordinates["py"], coordinates["pz"], coordinates["energy"]
    if "px" in coordinates:
        px, py = coordinates["px"], coordinates["py"]
        pt = np.hypot(px, py)
    else:
        pt, phi = coordinates["pt"], coordinates["phi"]
        check_not_negative(pt)
        px, py = pt * np.cos(phi), pt * np.sin(phi)
    mass = np.maximum(coordinates.get("mass", 0.0), 0)
    energy = coordinates.get("energy")
    if "pz" in coordinates:
        pz = coordinates["pz"]
    elif "eta" in coordinates:
        pz = pt * np.sinh(coordinates["eta"])
    elif "theta" in coordinates:
        pz = pt / np.tan(coordinates["theta"])
    elif energy is not None:
        pz = energy * np.tanh(coordinates["rapidity"])
    else:
        pz = np.hypot(pt, mass) * np.sinh(coordinates["rapidity"])
    if energy is None:
        energy = np.sqrt(pt**2 + pz**2 + mass**2)
    if pt.all():
        return px, py, pz, energy
    return tuple(np.where(pt == 0, 0, x) for x in (px, py, pz, energy))
