"""Reading of a table's rows in chunks, as flat constituents and one value per jet or event."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jetjax.data.checks import JetError, locate_jet_errors
from jetjax.data.columns import Columns
from jetjax.data.missing_values import fill_missing, has_large_integers
from jetjax.errors import InputError, prefix_errors
from jetjax.io import labels
from jetjax.io.sources import ReadOptions
from jetjax.io.tables import config_checks
from jetjax.io.tables.constituents import FlatLists, flatten_constituents, gather_per_list
from jetjax.io.tables.layouts import JET_FIELDS, Layout
from jetjax.io.tables.nested_types import convert_to_numpy
from jetjax.io.tables.table_columns import Column, Table, check_numeric, read_columns

_NAN_FUNCTIONS = re.compile(r"\b(isnan|isfinite|nan_to_num)\b")


class RowChunk(NamedTuple):
    """The rows `start` to `start + row_count` of a table, which hold lists: jets or events.

    Attributes:
        constituents: the concatenated constituents of all lists.
        sizes: the length of each list.
        row_indices: the row of each list, within the chunk.
        jet_indices: the index of each list within its row, if a row has several.
        per_list: the columns with one value per list.
        collections: the further collections, each with as many lists.
    """

    start: int
    row_count: int
    constituents: Columns
    sizes: np.ndarray
    row_indices: np.ndarray
    jet_indices: np.ndarray | None
    per_list: Columns
    collections: dict[str, FlatLists]

    def locate_jet(self, index: int) -> str:
        """Return the location in the file of this chunk's list `index`."""
        row = self.start + self.row_indices[index]
        if self.jet_indices is None:
            return f"jet {row}"
        return f"event {row}, jet {self.jet_indices[index]}"


def iterate_flat_values(table: Table, column: Column) -> Iterator[np.ndarray]:
    """Yield a column's values in chunks, with any lists concatenated and their None omitted."""
    if not column.sources:
        yield column.evaluate([], 1)
        return
    for arrays in read_columns(table, [column]):
        sources = [arrays[source] for source in column.sources]
        if column.depth and column.expression:
            try:
                sources = ak.broadcast_arrays(*(ak.from_regular(x, axis=None) for x in sources))
            except ValueError as error:
                raise InputError(f"the lists in {column.text} differ in length") from error
        if column.depth:
            sources = [ak.drop_none(ak.ravel(values)) for values in sources]
        flat = [convert_to_numpy(values) for values in sources]
        yield (
            column.evaluate([*map(fill_missing, flat)], len(flat[0]))
            if column.expression
            else flat[0]
        )


def iterate_row_chunks(
    table: Table, layout: Layout, depth: int, options: ReadOptions
) -> Iterator[RowChunk]:
    """Yield all rows. `depth` is the number of list axes above a constituent in a row."""
    constituent_columns = layout.select_constituent_columns(depth)
    jet_columns = {k: x for k, x in layout.columns.items() if k not in constituent_columns}
    columns = [*constituent_columns.values(), *jet_columns.values(), *layout.one_hot]
    columns += [x for collection in layout.collections.values() for x in collection.values()]
    if options.columns:
        config_checks.check_axis_order(table, constituent_columns)
    start = 0

    def locate_row(index: int) -> str:
        return f"{'jet' if depth == 1 else 'event'} {start + index}"

    @cache
    def is_identifier(column: Column) -> bool:
        """Scan the whole column, so that the result does not depend on the chunk size."""
        return any(map(has_large_integers, iterate_flat_values(table, column)))

    for arrays in read_columns(table, columns):
        row_count = len(next(iter(arrays.values())))
        with locate_jet_errors(locate_row):
            lists = flatten_constituents(constituent_columns, arrays, options.padding)
        collections = {}
        for name, entries in layout.collections.items():
            with prefix_errors(f"collections.{name}"), locate_jet_errors(locate_row):
                collections[name] = flatten_constituents(entries, arrays, options.padding)
                if not np.array_equal(collections[name].indices, lists.indices):
                    raise InputError(
                        "a collection must have one list per jet, as the constituents do"
                    )
        if options.columns and start == 0:
            config_checks.check_coordinates(table, constituent_columns, lists, options.unit)
        jet_indices = lists.indices[1] if depth > 1 else None
        per_list: Columns = {}
        chunk = RowChunk(
            start,
            row_count,
            lists.columns,
            lists.sizes,
            lists.indices[0],
            jet_indices,
            per_list,
            collections,
        )
        read_field = partial(_read_per_list, arrays, lists.indices)
        with locate_jet_errors(chunk.locate_jet):
            for field, column in jet_columns.items():
                values = read_field(field, column)
                if np.ma.isMaskedArray(values):
                    values = fill_missing(values, is_identifier(column))
                per_list[field] = values
            if layout.one_hot:
                per_list["label"] = _decode_one_hot(
                    [read_field("label", x) for x in layout.one_hot]
                )
            if "label" in per_list and options.classes:
                per_list["label"] = labels.apply_stated_classes(per_list["label"], options.classes)
            elif "label" in jet_columns:
                per_list["label"] = labels.convert_labels(per_list["label"], layout.classes)
        yield chunk
        start += row_count


def _read_per_list(
    arrays: Mapping[Column, Any], indices: list[np.ndarray], field: str, column: Column
) -> np.ndarray:
    """Return one value of `column` per list, where `indices` has each list's outer indices."""
    sources = []
    for source in column.sources:
        array = arrays[source]
        if source.depth == len(indices):
            is_empty = ak.any(ak.num(array, axis=-1) == 0)
            if is_empty or ak.any(array[..., 1:] != array[..., :-1]):
                raise InputError(f"{source.text} holds lists, but {field} takes one value per jet")
            source, array = source.select_index(..., 0), array[..., 0]
        values = gather_per_list(source, array, indices)
        if field in ("weight", "event_id"):
            check_numeric(source.names[0], values)
        if field in JET_FIELDS and not (column.expression and _NAN_FUNCTIONS.search(column.text)):
            is_missing = np.ma.getmaskarray(values)
            if column.expression:  # a comparison would turn NaN into a valid label
                is_missing = is_missing | np.ma.getdata(values != values)
            if is_missing.any():
                raise JetError(is_missing.argmax(), f": {field} is missing")
        sources.append(fill_missing(values) if column.expression else values)
    return column.evaluate(sources, len(indices[0]))


def _decode_one_hot(flags: list[np.ndarray]) -> np.ndarray:
    for values in flags:
        check_numeric("a one-hot label", values)
    is_set = np.stack(flags, axis=-1) != 0
    counts = is_set.sum(axis=-1)
    if (counts != 1).any():
        index = (counts != 1).argmax()
        raise JetError(index, f": {counts[index]} label columns are set; exactly one must be")
    return is_set.argmax(axis=-1)
