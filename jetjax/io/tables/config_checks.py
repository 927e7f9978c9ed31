"""Detection of dataset configs that misdescribe their table, and the expressions that fix them.

Each test concerns stored columns only. An expression, even `1 * pt`, states what the user means.
"""

import re
from collections.abc import Mapping

import numpy as np

from jetjax.data.coordinates import select_coordinates
from jetjax.errors import InputError
from jetjax.expressions import quote_name
from jetjax.io.tables.constituents import FlatLists
from jetjax.io.tables.table_columns import Column, Table, read_columns, resolve_column

_JETNET_COLUMNS = {"pt": "jet_features[0]", "eta": "jet_features[1]"}
_CHECKED_LIST_COUNT = 1000
_MAX_LOG_PT = 16.0  # the beam energy in MeV
_MIN_SPECTRUM_SIZE = 200  # constituents
_MAX_CENTERED_ETA = 0.1


def create_flat_column_error(table: Table, column: Column) -> InputError:
    """Return the error for a coordinate with one value per row, with the likely fix."""
    if not column.names:
        return InputError(f"a coordinate must have one value per constituent, not {column.text}")
    name = column.names[0]
    others = {k: x for k, x in table.shapes.items() if len(x) == 1}
    offsets = [
        k
        for k, x in others.items()
        if x[0] != column.shape[0] and re.search(r"(?i)index|offset|ptr|start", k)
    ]
    counts = [
        k
        for k, x in others.items()
        if x[0] != column.shape[0] and re.search(r"(?i)^n|count|size", k)
    ]
    keys = [k for k in others if re.search(r"(?i)(jet|event)_?(id|index|idx|n[ou]\w*)?$", k)]
    if offsets or counts:
        option, entry = ("offsets", offsets[0]) if offsets else ("counts", counts[0])
        hint = f'for a flat array, delimit its jets, as in {option} = {{ "{name}" = "{entry}" }}'
    elif re.search(r"\d", name) and not column.selections:
        hint = 'for one column per constituent, replace its number with *, as in px = "PX_*"'
    else:
        key = keys[0] if keys else "jet_id"
        hint = f'for one row per constituent, name the jet\'s id, as in group_by = "{key}"'
    return InputError(f"{name} has one value per row, and not a list of constituents; {hint}")


def check_axis_order(table: Table, columns: Mapping[str, Column]) -> None:
    """Reject `X[0]` for an array of shape (jets, features, constituents), as weaver has them."""
    field = next(iter(select_coordinates(columns)))
    for source in columns[field].sources:
        shape = table.shapes[source.names[0]]
        if len(shape) != 3 or None in shape or [x[0] for x in source.selections] != [...]:
            continue
        if (shape[1] or 0) >= (shape[2] or 0):  # there are fewer features than constituents
            continue
        array = resolve_column(table, source.names[0])
        first_chunk = next(read_columns(table, [array]), {}).get(array)
        if not isinstance(first_chunk, np.ndarray) or first_chunk.dtype.kind != "f":
            continue
        # Only along the constituent axis does the amount of padding vary between jets.
        is_filled = np.nan_to_num(first_chunk) != 0
        second, last = (is_filled.any(axis=axis).sum(axis=1) for axis in (2, 1))
        is_last_padded = np.ptp(last) > np.ptp(second) + 4 and np.median(second) >= second.max()
        if is_last_padded and (np.diff(is_filled.any(axis=1).astype(int)) <= 0).all():
            raise InputError(
                f"{array.text} has shape {shape}, with the constituents along its last axis; index "
                f'the second axis, as in {field} = "{array.text}[:, {source.selections[0][1]}, :]"'
            )


@np.errstate(all="ignore")
def check_coordinates(
    table: Table, columns: Mapping[str, Column], lists: FlatLists, unit: str | None
) -> None:
    """Reject a stored pT that is a logarithm or a fraction, and angles relative to the jet."""
    if "pt" not in select_coordinates(columns):
        return
    sizes = lists.sizes[:_CHECKED_LIST_COUNT]
    lists = FlatLists({name: x[: sizes.sum()] for name, x in lists.columns.items()}, sizes, [])
    lists = lists.select_constituents(np.isfinite(lists.columns["pt"]) & (lists.columns["pt"] != 0))
    if not lists.sizes.any():
        return
    if not columns["pt"].expression:
        _check_not_logarithm(table, columns, lists, unit)
        _check_not_fraction(table, columns["pt"], lists, unit)
    coordinates = select_coordinates(columns)
    if "energy" in coordinates and "eta" in coordinates and not columns["eta"].expression:
        _check_not_relative(table, columns, lists)


def _check_not_logarithm(
    table: Table, columns: Mapping[str, Column], lists: FlatLists, unit: str | None
) -> None:
    pt = lists.columns["pt"].astype(float)
    if pt.max() > _MAX_LOG_PT:
        return
    median = np.median(pt)
    if len(np.unique(pt[pt < 0])) > 2:  # padding would have one value
        evidence = f"pT is {pt.min():.3g} for a constituent"
    elif _fits_energy_as_logarithm(lists):
        evidence = "its exponential fits the energy"
    elif unit == "TeV" or len(pt) < _MIN_SPECTRUM_SIZE:
        return
    elif 4 < pt.max() < 9 and 2.5 * median < pt.max() < 7 * median:
        # A pT spectrum spans decades, so its maximum is tens of times its median.
        evidence = f"its median is {median:.3g} and its maximum only {pt.max():.3g}"
    else:
        return
    text = columns["pt"].text
    factor = f" * {_find_jet_column(table, 'pt')}" if pt.max() <= 0 else ""
    raise InputError(
        f'{text} looks like the logarithm of a pT: {evidence}; write pt = "exp({text}){factor}", '
        f'and likewise for an energy, or "1 * {text}" if it is the pT itself'
    )


def _fits_energy_as_logarithm(lists: FlatLists) -> bool:
    """Return whether exp(pT) cosh(eta) matches the energy, or its exponential, and pT does not."""
    if not {"eta", "energy"} <= lists.columns.keys():
        return False
    pt, eta, energy = (lists.columns[name].astype(float) for name in ("pt", "eta", "energy"))
    log_momentum = pt + np.log(np.cosh(eta))
    *as_logarithm, as_stored = (
        np.median(abs(residual))
        for residual in (
            log_momentum - energy,
            log_momentum - np.log(energy),
            pt * np.cosh(eta) / energy - 1,
        )
    )
    return any(residual < min(0.02, as_stored / 10 - 1e-4) for residual in as_logarithm)


def _check_not_fraction(table: Table, column: Column, lists: FlatLists, unit: str | None) -> None:
    sums = _sum_lists(lists, lists.columns["pt"])
    # Truncation lowers the sum of the fractions, and a calibrated or groomed jet pT shifts it.
    if unit != "TeV" and lists.sizes.max() > 1 and 0.5 < np.median(sums) < 1.2 and sums.max() < 2:
        raise InputError(
            f"{column.text} looks like a fraction of the jet's pT: its median sum is "
            f'{np.median(sums):.3g}; write pt = "{column.text} * {_find_jet_column(table, "pt")}", '
            f'or "1 * {column.text}" to retain the fractions, or state unit = "TeV"'
        )


def _check_not_relative(table: Table, columns: Mapping[str, Column], lists: FlatLists) -> None:
    """Reject jets that all lie at eta = 0, but whose energies are those of forward jets."""
    pt, eta, energy = (lists.columns[name].astype(float) for name in ("pt", "eta", "energy"))
    jet_eta = _sum_lists(lists, pt * eta) / _sum_lists(lists, pt)
    ratio = _sum_lists(lists, energy) / _sum_lists(lists, pt * np.cosh(eta))
    is_centered = len(jet_eta) > 1 and np.median(abs(jet_eta)) < _MAX_CENTERED_ETA
    if not is_centered or not np.quantile(ratio, 0.75) > 1.05:
        return
    fixes = [f'{x} = "{columns[x].text} + {_find_jet_column(table, x)}"' for x in ("eta", "phi")]
    raise InputError(
        f"{columns['eta'].text} looks relative to the jet axis, but the energy does not: the jets "
        f"lie at eta = 0, and their constituents are far from massless, with E / |p| up to "
        f"{ratio.max():.3g}; write {' and '.join(fixes)}, or omit the energy"
    )


def _sum_lists(lists: FlatLists, values: np.ndarray) -> np.ndarray:
    """Return the sum of `values` over each list that is not empty."""
    starts = (lists.sizes.cumsum() - lists.sizes)[lists.sizes > 0]
    return np.add.reduceat(values, starts, dtype=float)


def _find_jet_column(table: Table, coordinate: str) -> str:
    """Return the table's likely column for the jet's `coordinate`, or else a placeholder."""
    pattern = re.compile(rf"(\w*jets?[._]?|j_)?{coordinate}", re.IGNORECASE)
    for name, shape in table.shapes.items():
        if len(shape) == 1 and pattern.fullmatch(name):
            return quote_name(name)
    if table.shapes.get("jet_features", ())[1:] == (4,) and coordinate in _JETNET_COLUMNS:
        return _JETNET_COLUMNS[coordinate]
    return f"JET_{coordinate.upper()}"
