"""The columns inside Awkward arrays, which the ROOT and Parquet readers produce."""

from collections.abc import Iterator
from typing import Any

import awkward as ak
import numpy as np

from jetjax.io.tables.table_columns import Shape

FieldPath = tuple[str, ...]


def iterate_leaves(array_type: ak.types.Type) -> Iterator[tuple[FieldPath, Shape]]:
    """Yield the path and the inner shape of each numeric or string leaf of the type."""
    if array_type.parameter("__array__") in ("string", "bytestring"):
        yield (), ()
    elif isinstance(array_type, ak.types.NumpyType):
        if np.dtype(array_type.primitive).kind in "biuf":
            yield (), ()
    elif isinstance(array_type, ak.types.RecordType):
        for field in array_type.fields or ():
            for path, shape in iterate_leaves(array_type.content(field)):
                # In an empty array, uproot flattens a class such as TLorentzVector to fields like
                # "fP/fX", and includes its header fields, such as "fP/@fBits".
                parts = field.split("/")
                if not parts[-1].startswith("@"):
                    yield (*parts, *path), shape
    elif isinstance(array_type, ak.types.OptionType):
        yield from iterate_leaves(array_type.content)
    elif isinstance(array_type, ak.types.ListType | ak.types.RegularType):
        size = getattr(array_type, "size", None)
        for path, shape in iterate_leaves(array_type.content):
            yield path, (size, *shape)


def extract_leaf(array: ak.Array, path: FieldPath) -> Any:
    """Return the leaf at `path`: as NumPy if it is 1-D, or regular and not optional."""
    leaf = array
    while path:
        length = next(n for n in range(1, len(path) + 1) if "/".join(path[:n]) in leaf.fields)
        leaf, path = leaf["/".join(path[:length])], path[length:]
    if leaf.ndim == 1:
        return convert_to_numpy(leaf)
    is_regular = set(str(leaf.type)).isdisjoint("?[v")  # no "?", "option[" or "var"
    return leaf.to_numpy() if is_regular else leaf


def convert_to_numpy(array: ak.Array | np.ndarray) -> np.ndarray:
    """Return the values as a NumPy array, which is masked if any value is missing."""
    if isinstance(array, np.ndarray):
        return array
    values = ak.to_numpy(array)
    return values if np.ma.is_masked(values) else np.ma.getdata(values)
