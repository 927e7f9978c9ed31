"""Tables with one row per constituent, presented as tables with one row per jet.

The options `offsets` and `counts` name arrays that delimit the jets, and `group_by` names columns
that identify them. Beside a chunk, only a few numbers per jet are held in memory.
"""

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from math import ceil
from typing import NamedTuple

import awkward as ak
import numpy as np

from jetjax.data.checks import MAX_CONSTITUENTS
from jetjax.data.coordinates import COORDINATES, select_attributes, select_coordinates
from jetjax.errors import InputError
from jetjax.io.sources import ReadOptions
from jetjax.io.tables.layouts import JET_FIELDS
from jetjax.io.tables.table_columns import (
    Arrays,
    Shape,
    Table,
    check_numeric,
    read_columns,
    resolve_column,
    resolve_expression,
    split_rows,
    summarize_names,
)


class _Group(NamedTuple):
    """Columns whose rows `offsets[i]` to `offsets[i + 1]` belong to jet `i`."""

    names: Collection[str]
    offsets: np.ndarray


def group_flat_rows(table: Table, options: ReadOptions) -> Table:
    """Return the table with one row per jet, if `options` describe it as flat."""
    if options.group_by:
        grouped = _group_by_keys(table, options)
    elif options.offsets or options.counts:
        grouped = _group_by_offsets(table, options)
    else:
        return table
    for group in grouped.groups:
        sizes = np.diff(group.offsets)
        if options.rows != "events" and sizes.max(initial=0) > MAX_CONSTITUENTS:
            raise InputError(
                f"jet {sizes.argmax()} has {sizes.max()} rows; the limit is {MAX_CONSTITUENTS}"
            )
    return grouped


class _GroupedTable:
    """A table whose `groups` are lists, except that `constant_names` have one value per jet."""

    def __init__(
        self,
        table: Table,
        groups: list[_Group],
        constant_names: Collection[str] = (),
        hidden_names: Collection[str] = (),
    ) -> None:
        self._table = table
        self._constant_names = constant_names
        self.groups = groups
        self.format = table.format
        self.pickled_names = table.pickled_names
        self.shapes = {name: x for name, x in table.shapes.items() if name not in hidden_names}
        for names, offsets in groups:
            for name in names:
                list_axis = () if name in constant_names else (None,)
                self.shapes[name] = (len(offsets) - 1, *list_axis, *table.shapes[name][1:])

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        jet_count = self.shapes[names[0]][0] or 0
        groups = [_Group([x for x in names if x in g.names], g.offsets) for g in self.groups]
        per_jet_names = [x for x in names if not any(x in group.names for group in groups)]
        readers = [(_RowReader(self._table, list(x.names)), x.offsets) for x in groups if x.names]
        per_jet_reader = _RowReader(self._table, per_jet_names)
        mean_shapes: list[Shape] = [
            (jet_count, ceil((shape[0] or 1) / max(jet_count, 1)), *shape[1:])
            for shape in map(self._table.shapes.__getitem__, names)
        ]
        for jets in split_rows(mean_shapes):
            arrays = per_jet_reader.read_rows(jets.stop - jets.start) if per_jet_names else {}
            for reader, all_offsets in readers:
                offsets = all_offsets[jets.start : jets.stop + 1] - all_offsets[jets.start]
                for name, values in reader.read_rows(offsets[-1]).items():
                    if name in self._constant_names:
                        arrays[name] = values[offsets[:-1]]
                    else:
                        check_numeric(name, values)
                        arrays[name] = ak.unflatten(ak.Array(values), np.diff(offsets))
            yield arrays


class _RowReader:
    """Reads consecutive rows of some columns, in counts that are independent of their chunks."""

    def __init__(self, table: Table, names: list[str]) -> None:
        self._chunks = table.iterate_chunks(names) if names else iter(())
        self._empty = {name: table.shapes[name][1:] for name in names}
        self._buffer: list[Arrays] = []
        self._buffered_count = 0

    def read_rows(self, row_count: int) -> Arrays:
        while self._buffered_count < row_count or not self._buffer:
            chunk = next(self._chunks, None)
            if chunk is None:  # an array without any row
                chunk = {k: np.zeros((0, *(n or 1 for n in x))) for k, x in self._empty.items()}
                if row_count:
                    raise InputError(f"{next(iter(chunk))} has fewer rows than its header states")
            self._buffer.append(chunk)
            self._buffered_count += len(next(iter(chunk.values())))
        arrays = {name: _concatenate_rows([x[name] for x in self._buffer]) for name in self._empty}
        self._buffer = [{name: values[row_count:] for name, values in arrays.items()}]
        self._buffered_count -= row_count
        return {name: values[:row_count] for name, values in arrays.items()}


def _concatenate_rows(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)


def _group_by_offsets(table: Table, options: ReadOptions) -> _GroupedTable:
    groups = []
    hidden_names: set[str] = set()
    for option, entries in {"offsets": options.offsets, "counts": options.counts}.items():
        for pattern, entry in entries.items():
            column = resolve_column(table, entry)
            names = [
                name
                for name in table.shapes
                if (name == pattern or fnmatchcase(name, pattern) or name.startswith(f"{pattern}."))
                and name not in column.names
            ]
            row_counts = {table.shapes[name][0] or 0 for name in names}
            if len(row_counts) != 1 or column.depth:
                raise InputError(
                    f"`{option}` must map flat arrays of one length to a 1-D array, but "
                    f"{pattern!r} matches {summarize_names(names)}, and {entry} has shape "
                    f"{column.shape}"
                )
            chunks = [arrays[column] for arrays in read_columns(table, [column])]
            values = np.ma.concatenate(chunks or [np.zeros(0, int)])
            check_numeric(entry, values)
            if np.ma.is_masked(values) or not (values.data % 1 == 0).all():
                raise InputError(f"`{option}`: {entry} must hold integers, without missing values")
            offsets = values.data.astype(np.int64)
            if option == "counts":
                offsets = np.append(0, offsets.cumsum())
            else:
                hidden_names.update(column.names)
                other_counts = {
                    x[0] for k, x in table.shapes.items() if k not in (*names, *column.names)
                }
                offsets = _complete_offsets(offsets, min(row_counts), other_counts)
            _check_offsets(f"`{option}`: {entry}", offsets, names[0], min(row_counts))
            groups.append(_Group(names, offsets))
    return _GroupedTable(table, groups, hidden_names=hidden_names)


def _complete_offsets(
    offsets: np.ndarray, row_count: int, other_counts: Collection[int | None]
) -> np.ndarray:
    """Add the omitted bound if other arrays show that `offsets` has one start or end per jet."""
    if not len(offsets) or len(offsets) - 1 in other_counts or len(offsets) not in other_counts:
        return offsets
    if offsets[0] == 0 and offsets[-1] < row_count:
        return np.append(offsets, row_count)
    return np.append(0, offsets) if offsets[0] > 0 else offsets


def _check_offsets(location: str, offsets: np.ndarray, flat_name: str, row_count: int) -> None:
    sizes = np.diff(offsets)
    if (sizes < 0).any():
        raise InputError(f"{location} gives jet {sizes.argmin()} the size {sizes.min()}")
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != row_count:
        span = f"rows {offsets[0]} to {offsets[-1]}" if len(offsets) else "no rows"
        raise InputError(f"{location} covers {span}, but {flat_name} has rows 0 to {row_count}")


def _group_by_keys(table: Table, options: ReadOptions) -> _GroupedTable:
    """Scan for the rows at which the keys change, and for columns that change only there."""
    entries = [options.group_by] if isinstance(options.group_by, str) else options.group_by
    keys = [resolve_column(table, entry) for entry in entries]
    row_count = keys[0].shape[0] or 0
    if any(key.depth or key.shape[0] != row_count for key in keys):
        raise InputError(
            f"`group_by` must name 1-D columns of one length, not {', '.join(entries)}"
        )
    names = [name for name, shape in table.shapes.items() if shape[0] == row_count]
    jet_fields, list_names = _find_stated_names(table, options.columns)
    selected_names = {*options.select_columns([*table.shapes, *table.pickled_names]), *jet_fields}
    constant_names = {
        x for x in names if x in selected_names and None not in table.shapes[x]
    } - list_names
    scanned_names = list(constant_names | {key.names[0] for key in keys})
    starts, key_chunks = [], []
    previous: Arrays = {}
    start = 0
    for chunk in table.iterate_chunks(scanned_names):
        length = len(chunk[scanned_names[0]])
        # The previous chunk's last row is prepended; the file's first row is compared with itself.
        arrays = {k: _concatenate_rows([previous.get(k, x[:1]), x]) for k, x in chunk.items()}
        key_values = [key.extract_values(arrays) for key in keys]
        for entry, values in zip(entries, key_values, strict=True):
            if (is_missing := _is_missing(values[1:])).any():
                raise InputError(f"row {start + is_missing.argmax()}: {entry} is missing")
        is_start = np.logical_or.reduce([_find_changes(values) for values in key_values])
        is_start[:1] |= start == 0
        for name in list(constant_names):
            if (is_varying := _find_changes(arrays[name]) & ~is_start).any():
                if name in jet_fields:
                    row = is_varying.argmax()
                    before, after = arrays[name][row : row + 2].tolist()
                    raise InputError(
                        f"row {start + row}: {name} changes within a jet, from {before!r} to "
                        f"{after!r}, but {jet_fields[name]} takes one value per jet"
                    )
                constant_names.remove(name)
        starts.append(start + np.flatnonzero(is_start))
        key_chunks.append([np.asarray(values)[1:][is_start] for values in key_values])
        previous = {name: values[-1:] for name, values in arrays.items()}
        start += length
    offsets = np.concatenate([*starts, [row_count]])
    if key_chunks:
        _check_contiguous(
            entries, [np.concatenate(x) for x in zip(*key_chunks, strict=True)], offsets
        )
    return _GroupedTable(table, [_Group(names, offsets)], constant_names)


def _find_stated_names(
    table: Table, columns: Mapping[str, str | tuple[str, ...]]
) -> tuple[dict[str, str], set[str]]:
    """Return the field of each name that must be per jet, and the names that must be lists.

    A column such as the mass may be constant within every jet of one file by chance.
    """
    jet_fields: dict[str, str] = {}
    list_names: set[str] = set()
    constituent_fields = {
        *select_coordinates(columns).values(),
        *select_attributes(columns).values(),
    }
    constituent_fields |= {*COORDINATES, "p"}
    for field, entries in columns.items():
        for entry in [entries] if isinstance(entries, str) else entries:
            column = resolve_expression(table, entry)
            if field in JET_FIELDS:
                # Other components of an indexed array may vary within a jet.
                names = [name for x in column.sources if not x.selections for name in x.names]
                jet_fields |= dict.fromkeys(names, field)
            elif field in constituent_fields:
                list_names.update(column.names)
    return jet_fields, list_names


def _is_missing(values: np.ndarray) -> np.ndarray:
    data = np.ma.getdata(values)
    return np.ma.getmaskarray(values) | (data == "" if data.dtype.kind == "U" else data != data)


def _find_changes(values: np.ndarray) -> np.ndarray:
    """Return whether each row but the first differs from the preceding one. NaN equals NaN."""
    values = values if isinstance(values, np.ndarray) else ak.to_numpy(values)
    data, is_missing = np.ma.getdata(values), _is_missing(values)
    differs = (data[1:] != data[:-1]) & ~is_missing[1:] | (is_missing[1:] != is_missing[:-1])
    return differs.any(axis=tuple(range(1, differs.ndim)))


def _check_contiguous(
    entries: Collection[str], keys: list[np.ndarray], offsets: np.ndarray
) -> None:
    """Reject a key that recurs after other rows, which would split one jet into several."""
    order = np.lexsort(keys)
    is_repeated = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
    if is_repeated.any():
        jet = order[1:][is_repeated].min()
        key_text = ", ".join(
            f"{entry} = {key[jet]}" for entry, key in zip(entries, keys, strict=True)
        )
        raise InputError(
            f"row {offsets[jet]}: {key_text} recurs after other jets; sort the rows by `group_by`, "
            'or name more columns in it, as in ["event", "jet"]'
        )
