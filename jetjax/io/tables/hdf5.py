"""HDF5 files as tables: plain datasets, compound datasets, and both pandas formats.

pandas would unpickle the file's content, so h5py reads the arrays instead.
"""

import pickletools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import awkward as ak
import h5py
import hdf5plugin  # noqa: F401  (pandas and the public datasets compress with Blosc)
import numpy as np

from jetjax.errors import InputError
from jetjax.io.formats import wrap_decode_errors
from jetjax.io.tables.table_columns import Arrays, Shape, Table, split_rows

_COMPONENTS = ("E", "PX", "PY", "PZ")
# The column names of the top-tagging reference set by block shape, for a copy that lacks them.
_TOP_TAGGING_NAMES = {
    (804,): [
        *(f"{component}_{index}" for index in range(200) for component in _COMPONENTS),
        *(f"truth{component}" for component in _COMPONENTS),
    ],
    (2,): ["ttv", "is_signal_new"],
}


class _Accessor(NamedTuple):
    """The location of one column in a dataset.

    Attributes:
        field: the field of a compound dataset.
        component: the index along the second axis.
        categories: the values that the codes of a pandas categorical column index.
    """

    dataset: h5py.Dataset
    field: str | None = None
    component: int | None = None
    categories: np.ndarray | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.dataset.dtype[self.field] if self.field else self.dataset.dtype

    @property
    def shape(self) -> Shape:
        if self.component is not None:
            return self.dataset.shape[:1]
        shape = self.dataset.shape + self.dtype.shape
        is_list = isinstance(h5py.check_vlen_dtype(self.dtype), np.dtype)
        return (*shape, None) if is_list else shape

    def extract_values(self, rows: np.ndarray) -> Any:
        """Return this column's values from rows of its dataset."""
        values = rows[self.field] if self.field else rows
        if self.component is not None:
            values = values[:, self.component]
        if self.categories is not None:
            if (values < 0).any():
                raise InputError("a categorical column has a missing value")
            values = self.categories[values]
        if self._is_boolean():
            return values.astype(bool)
        if values.dtype.kind == "S" or h5py.check_string_dtype(self.dtype.base):
            return np.char.decode(values.astype(bytes), errors="replace")
        if values.dtype != object:
            return values.astype(values.dtype.newbyteorder("="), copy=False)
        lists = ak.unflatten(np.concatenate(values.ravel()), [len(x) for x in values.flat])
        return lists if values.ndim == 1 else ak.unflatten(lists, values.shape[1])

    def _is_boolean(self) -> bool:
        """Return whether the type is a one-byte bit field, as PyTables writes booleans."""
        type_id = self.dataset.id.get_type()
        if self.field:
            type_id = type_id.get_member_type(type_id.get_member_index(self.field.encode()))
        if isinstance(type_id, h5py.h5t.TypeArrayID):
            type_id = type_id.get_super()
        return isinstance(type_id, h5py.h5t.TypeBitfieldID) and type_id.get_size() == 1


@contextmanager
def open_table(path: Path, group: str | None = None) -> Iterator[Table]:
    """Open the datasets under `group`, or under the root, as a table."""
    with ExitStack() as stack:
        with wrap_decode_errors("HDF5"):
            file = stack.enter_context(h5py.File(path, "r", locking=False))
            if group and not isinstance(file.get(group), h5py.Group):
                raise InputError(f"has no group {group!r} (it has {', '.join(file) or 'none'})")
            table = _Hdf5Table(_find_columns(file[group or "/"]))
        yield table


class _Hdf5Table:
    format = "HDF5"

    def __init__(self, accessors: dict[str, _Accessor | None]) -> None:
        self._accessors = {k: x for k, x in accessors.items() if x and _is_supported(x.dtype)}
        self.pickled_names = [name for name, accessor in accessors.items() if accessor is None]
        self.shapes = {name: accessor.shape for name, accessor in self._accessors.items()}

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        accessors = {name: self._accessors[name] for name in names}
        datasets = {id(x.dataset): x.dataset for x in accessors.values()}
        # A dataset is read with all its fields, so each counts toward the chunk size.
        shapes = [(*x.shape, x.dtype.itemsize // 4 or 1) for x in datasets.values()]
        shapes += [x.shape for x in accessors.values() if None in x.shape]
        for rows in split_rows(shapes):
            with wrap_decode_errors("HDF5"):
                arrays = {key: _read_rows(dataset, rows) for key, dataset in datasets.items()}
            yield {name: x.extract_values(arrays[id(x.dataset)]) for name, x in accessors.items()}


def _read_rows(dataset: h5py.Dataset, rows: slice) -> np.ndarray:
    """Read rows. Those of PyTables are read as raw bytes, as h5py cannot convert its bit fields."""
    is_pytables = "CLASS" in dataset.attrs
    if not is_pytables or dataset.dtype.hasobject:
        return dataset[rows]
    shape = (rows.stop - rows.start, *dataset.shape[1:])
    space = dataset.id.get_space()
    space.select_hyperslab((rows.start, *[0] * len(shape[1:])), shape)
    raw = np.empty(shape, f"V{dataset.id.get_type().get_size()}")
    dataset.id.read(h5py.h5s.create_simple(shape), space, raw, dataset.id.get_type())
    return raw.view(dataset.dtype)


def _is_supported(dtype: np.dtype) -> bool:
    element_dtype = h5py.check_vlen_dtype(dtype) or dtype.base
    return np.dtype(element_dtype).kind in "biufSU"


def _find_columns(group: h5py.Group) -> dict[str, _Accessor | None]:
    """Return an accessor for each column under `group`, or None for a pickled column."""
    items: dict[str, Any] = {"": group}
    group.visititems(items.__setitem__)
    frames = [name for name, x in items.items() if _is_dataframe(x) and not name.endswith("/meta")]
    if len(frames) > 1:
        raise InputError(f"has {len(frames)} tables; name one with `tree`: {', '.join(frames)}")
    if frames:
        frame = items[frames[0]]
        if "table" in frame:
            return dict(_iterate_table_format(frame["table"]))
        return dict(_iterate_fixed_format(frame))
    return {
        f"{name}.{field}" if field else name: _Accessor(dataset, field)
        for name, dataset in items.items()
        if isinstance(dataset, h5py.Dataset) and dataset.shape
        for field in dataset.dtype.names or [None]
    }


def _is_dataframe(item: Any) -> bool:
    if not isinstance(item, h5py.Group):
        return False
    table = item.get("table")
    has_blocks = isinstance(table, h5py.Dataset) and "values_block_0" in (table.dtype.names or ())
    return has_blocks or "block0_items" in item or ("pandas_type" in item.attrs and bool(table))


def _iterate_fixed_format(frame: h5py.Group) -> Iterator[tuple[str, _Accessor | None]]:
    """Yield the columns of `DataFrame.to_hdf(format="fixed")`, where object blocks are pickles."""
    for block in (key.removesuffix("_items") for key in frame if key.endswith("_items")):
        names = frame[f"{block}_items"][:]
        values = frame[f"{block}_values"]
        is_pickled = values.shape[1:] != names.shape
        for index, key in enumerate(names.tolist() if names.dtype != object else []):
            name = key.decode() if isinstance(key, bytes) else str(key)
            yield name, None if is_pickled else _Accessor(values, None, index)


def _iterate_table_format(dataset: h5py.Dataset) -> Iterator[tuple[str, _Accessor]]:
    """Yield the columns of `DataFrame.to_hdf(format="table")`, which has one field per dtype."""
    for field in dataset.dtype.names:
        if field == "index":
            continue
        category_table = dataset.parent.get(f"meta/{field}/meta/table")
        categories = None if category_table is None else category_table["values"]
        shape = dataset.dtype[field].shape
        if not shape:
            yield field, _Accessor(dataset, field, None, categories)
            continue
        names = _scan_pickle_literals(dataset.attrs.get(f"{field}_kind", b"."))
        if (len(names),) != shape:
            names = _TOP_TAGGING_NAMES.get(shape, [])
        for index, name in enumerate(names):
            yield name, _Accessor(dataset, field, index, categories)


def _scan_pickle_literals(pickle: bytes) -> list[str]:
    """Return the strings and integers in a pickled list by scanning it, without unpickling."""
    literal_kinds = ("UNICODE", "STRING", "INT", "LONG")
    return [
        str(value)
        for opcode, value, _ in pickletools.genops(bytes(pickle))
        if any(kind in opcode.name for kind in literal_kinds)
    ]
