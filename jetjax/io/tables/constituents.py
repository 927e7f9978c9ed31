"""Flattening of a table's padded or variable-length lists of constituents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jetjax.data.awkward_arrays import flatten_columns, flatten_records
from jetjax.data.columns import Columns
from jetjax.data.coordinates import parse_mask, select_coordinates
from jetjax.data.missing_values import fill_missing
from jetjax.errors import InputError
from jetjax.io.tables.nested_types import convert_to_numpy
from jetjax.io.tables.table_columns import Column

# A pT whose inputs are exactly 0, such as log(1 GeV), is rarer than this unless it is padding.
_MAX_ZERO_INPUT_FRACTION = 0.05


class FlatLists(NamedTuple):
    """Lists of constituents without padding.

    Attributes:
        columns: the concatenated values of each field.
        sizes: the length of each list.
        indices: each list's index along each outer axis.
    """

    columns: Columns
    sizes: np.ndarray
    indices: list[np.ndarray]

    def select_constituents(self, is_present: np.ndarray) -> FlatLists:
        """Return the lists with only the constituents for which `is_present` is true."""
        if is_present.all():
            return self
        rows = np.flatnonzero(is_present)
        sizes = np.diff(np.searchsorted(rows, np.append(0, self.sizes.cumsum())))
        return FlatLists({name: x[rows] for name, x in self.columns.items()}, sizes, self.indices)

    def sum_constituents(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` over each list, repeated for each of its constituents."""
        lists = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return np.bincount(lists, np.broadcast_to(values, lists.shape))[lists]


def gather_per_list(column: Column, array: Any, indices: list[np.ndarray]) -> np.ndarray:
    """Return one value per list, from a stored column with one value per row or per list."""
    try:
        return convert_to_numpy(array[tuple(indices[: column.depth + 1])])
    except IndexError as error:
        raise InputError(f"{column.names[0]} has fewer values than there are jets") from error


def flatten_constituents(
    columns: Mapping[str, Column], arrays: Mapping[Column, Any], padding: float | None = None
) -> FlatLists:
    """Concatenate the lists of constituents, remove their padding, then evaluate expressions.

    Args:
        columns: the column of each field, under the names that `resolve_columns` gives them.
        arrays: one chunk of `read_columns`. A column with fewer axes is broadcast.
        padding: the stored pT, or px and py, of padding. A slot is also padding where a column
            `mask` is 0, or where a regular array has zero pT.
    """
    depth = max(column.depth for column in columns.values())
    keys = {
        field: _name_sources(field, column, depth, columns) for field, column in columns.items()
    }
    sources = {key: source for named in keys.values() for key, source in named.items()}
    stored = {key: arrays[source] for key, source in sources.items() if source.depth == depth}
    is_regular = all(isinstance(values, np.ndarray) for values in stored.values())
    lists = FlatLists(*(_flatten_regular if is_regular else _flatten_jagged)(stored))
    for key, source in sources.items():
        if source.depth < depth:
            per_list = fill_missing(gather_per_list(source, arrays[source], lists.indices))
            lists.columns[key] = np.repeat(per_list, lists.sizes)

    def get_inputs(*fields: str) -> list[np.ndarray]:
        return [lists.columns[key] for field in fields for key in keys[field] if key in stored]

    def evaluate(field: str, *sum_constituents: Any) -> np.ndarray:
        values = [lists.columns[key] for key in keys[field]]
        return columns[field].evaluate(values, lists.sizes.sum(), *sum_constituents)

    coordinates = list(select_coordinates(columns))
    transverse = ["px", "py"] if "px" in coordinates else ["pt"]
    is_computed = any(columns[field].expression for field in transverse)
    is_present = np.ones(lists.sizes.sum(), bool)
    if "mask" in lists.columns:  # stored, or false for a missing constituent
        is_present &= parse_mask(lists.columns.pop("mask"))
    if "mask" in columns and columns["mask"].expression:
        is_present &= parse_mask(evaluate("mask"))
    if padding is not None:
        inputs = get_inputs(*transverse)
        is_present &= ~np.all(
            [np.isnan(x) if np.isnan(padding) else x == padding for x in inputs], axis=0
        )
    if is_regular and not is_computed:
        is_present &= _is_nonzero(get_inputs(*transverse))
    may_have_padding = is_computed and padding is None and "mask" not in columns
    if may_have_padding:
        # A jet's only constituent can have zeros for its log pT fraction and relative angles.
        is_alone = np.repeat(lists.sizes == 1, lists.sizes)
        is_present &= _is_nonzero(get_inputs(*coordinates)) | is_alone
    lists = lists.select_constituents(is_present)
    fields = {
        field: evaluate(field, lists.sum_constituents) for field in columns if field != "mask"
    }
    if not is_computed:
        return lists._replace(columns=fields)
    has_pt = _is_nonzero([fields[field] for field in transverse])
    if may_have_padding:
        is_ambiguous = has_pt & ~_is_nonzero(get_inputs(*transverse))
        _check_zero_inputs(
            columns[transverse[0]], is_ambiguous & np.repeat(lists.sizes > 1, lists.sizes)
        )
    return lists._replace(columns=fields).select_constituents(has_pt)


def _name_sources(
    field: str, column: Column, depth: int, columns: Mapping[str, Column]
) -> dict[str, Column]:
    """Return a unique key for each source of `field`, in order.

    A coordinate's first list has the coordinate's name, by which a missing constituent is detected.
    """
    if column.expression is None:
        return {field: column}
    lists = [
        x for x in column.operands if x.depth == depth and field in select_coordinates(columns)
    ]
    return {
        field if lists and x is lists[0] else f"{x.text} (operand {number} of {field})": x
        for number, x in enumerate(column.operands, start=1)
    }


def _is_nonzero(arrays: list[np.ndarray]) -> np.ndarray:
    return np.logical_or.reduce([values != 0 for values in arrays])


def _check_zero_inputs(pt: Column, is_ambiguous: np.ndarray) -> None:
    """Reject probable padding in which the pT's inputs are 0, but other coordinates are not."""
    count = is_ambiguous.sum()
    if count > max(1, _MAX_ZERO_INPUT_FRACTION * len(is_ambiguous)):
        raise InputError(
            f"the inputs of {pt.text} are 0 in {count} of {len(is_ambiguous)} slots that have "
            "other coordinates; state padding = 0 if those are padding, or else a mask, such as "
            'mask = "1"'
        )


def _flatten_regular(columns: Columns) -> tuple[Columns, np.ndarray, list[np.ndarray]]:
    first_name = next(iter(columns))
    shape = columns[first_name].shape
    for name, values in columns.items():
        if values.shape != shape:
            raise InputError(
                f"the lists {first_name} and {name} differ in length: {shape} and {values.shape}"
            )
        if values.dtype.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, not text")
    indices = [axis.ravel() for axis in np.indices(shape[:-1])]
    flat = {name: values.ravel() for name, values in columns.items()}
    return flat, np.full(len(indices[0]), shape[-1]), indices


def _flatten_jagged(columns: dict[str, Any]) -> tuple[Columns, np.ndarray, list[np.ndarray]]:
    arrays = {name: ak.Array(values) for name, values in columns.items()}
    first = next(iter(arrays.values()))
    if first.ndim == 2:
        return *flatten_columns(arrays), [np.arange(len(first))]
    flat, sizes, nesting = flatten_records(ak.Array(arrays))
    return flat, sizes, nesting.unravel_indices(np.arange(len(sizes)))
