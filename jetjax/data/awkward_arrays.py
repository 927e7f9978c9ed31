"""Conversion between flat columns and Awkward arrays in which a jet is a list of constituents."""

from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jetjax.data.checks import JetError
from jetjax.data.columns import Columns, rename_reserved_columns
from jetjax.data.coordinates import VECTOR_NAMES, resolve_columns, select_coordinates
from jetjax.data.missing_values import fill_missing, has_large_integers
from jetjax.errors import InputError

_FOUR_VECTOR_RECORDS = ("Momentum4D", "Vector4D", "LorentzVector")  # of `vector` and coffea


class _Axis(NamedTuple):
    """One axis above the constituents.

    Attributes:
        is_present: which entries are not None; None if the type is not optional.
        counts: the length of each present entry; None if the entries are the jets themselves.
        size: that length, if the type is regular.
    """

    is_present: np.ndarray | None
    counts: np.ndarray | None = None
    size: int | None = None


class Nesting(NamedTuple):
    """The structure of an array above its jets, outermost axis first."""

    axes: list[_Axis]

    def restore_structure(self, values: Any) -> ak.Array:
        """Nest `values`, which has one row per jet, like the jets, with None where they had it."""
        array = values if isinstance(values, ak.Array) else ak.from_numpy(values, regulararray=True)
        for is_present, counts, size in reversed(self.axes):
            if counts is not None and size is not None:
                array = ak.Array(ak.contents.RegularArray(array.layout, size, len(counts)))
            elif counts is not None:
                offsets = ak.index.Index64(np.append(0, counts.cumsum()))
                array = ak.Array(ak.contents.ListOffsetArray(offsets, array.layout))
            if is_present is not None:
                index = ak.index.Index64(np.where(is_present, is_present.cumsum() - 1, -1))
                array = ak.Array(ak.contents.IndexedOptionArray.simplified(index, array.layout))
        return array

    def select_jets(self, is_selected: np.ndarray) -> Nesting:
        """Return the nesting in which the jets that are not selected are None as well."""
        *outer_axes, (is_present, _, _) = self.axes
        if is_present is not None:
            indices, is_present = np.flatnonzero(is_present), is_present.copy()
            is_present[indices] = is_selected
        return Nesting([*outer_axes, _Axis(is_selected if is_present is None else is_present)])

    def unravel_indices(self, indices: np.ndarray) -> list[np.ndarray]:
        """Convert flat jet indices to one array of indices per axis."""
        inner_indices = []
        for is_present, counts, _ in reversed(self.axes):
            if counts is not None:
                parents = np.searchsorted(counts.cumsum(), indices, "right")
                inner_indices.append(indices - (counts.cumsum() - counts)[parents])
                indices = parents
            if is_present is not None:
                indices = np.flatnonzero(is_present)[indices]
        return [indices, *reversed(inner_indices)]

    def locate_jet(self, flat_index: int) -> str:
        """Return the jet's location for an error message, such as "event 2, jet 1"."""
        *outer, jet_index = (str(x[0]) for x in self.unravel_indices(np.array([flat_index])))
        return f"event {', '.join(outer)}, jet {jet_index}" if outer else f"jet {jet_index}"


def flatten_outer_axes(array: ak.Array, jet_ndim: int = 1) -> tuple[ak.Array, Nesting]:
    """Return the jets that are not None, along one axis, and their nesting.

    `jet_ndim` is 1 if a jet is a list, and 0 if it is a single value.
    """
    axes: list[_Axis] = []
    while True:
        is_present = None
        if array.layout.is_option:
            is_present = ~ak.to_numpy(ak.is_none(array))
            array = ak.Array(array.layout.project())
        if array.ndim <= 1 + jet_ndim:
            return array, Nesting([*axes, _Axis(is_present)])
        size = getattr(array.type.content, "size", None)
        axes.append(_Axis(is_present, ak.to_numpy(ak.num(array)), size))
        array = ak.flatten(array)


def flatten_columns(columns: Mapping[str, ak.Array]) -> tuple[Columns, np.ndarray]:
    """Concatenate each column's lists, of which there is one per jet.

    A constituent whose coordinates are all missing is padding, and is false in the column `mask`.
    Other missing values go through `fill_missing`, so a missing momentum is rejected later as NaN.

    Returns:
        The flat columns, and the size of each jet.
    """
    first_name = next(iter(columns))
    sizes = _count_constituents(columns[first_name])
    flat, is_missing = {}, {}
    for name, lists in columns.items():
        differs = _count_constituents(lists) != sizes
        if differs.any():
            detail = f": the lists {first_name} and {name} differ in length"
            raise JetError(differs.argmax(), detail)
        if not _is_numeric(lists):
            raise InputError(f"{name} must hold one list of numbers per jet, not {lists.type}")
        values = ak.to_numpy(ak.flatten(lists))
        flat[name], is_missing[name] = np.ma.getdata(values), np.ma.getmask(values)
    is_padding = np.True_
    for name in select_coordinates(flat).values():
        is_padding = is_padding & is_missing[name]
    for name, values in flat.items():
        if is_missing[name].any() and (is_missing[name] & ~is_padding).any():
            masked = np.ma.array(values, mask=is_missing[name])
            if name == "mask":
                flat[name] = masked.filled(0)
            else:
                flat[name] = fill_missing(masked, has_large_integers(masked))
    if is_padding.ndim:
        flat["mask"] = np.logical_and(flat.get("mask", True), ~is_padding)
    return flat, sizes


def _count_constituents(lists: ak.Array) -> np.ndarray:
    return np.ma.filled(ak.to_numpy(ak.num(lists)), 0)


def _is_numeric(array: ak.Array) -> bool:
    leaf_type = array.type
    while hasattr(leaf_type, "content"):
        leaf_type = leaf_type.content
    if not isinstance(leaf_type, ak.types.NumpyType):
        return isinstance(leaf_type, ak.types.UnknownType)
    return np.dtype(leaf_type.primitive).kind in "biuf" and not leaf_type.parameter("__array__")


def get_collection_name(array: Any) -> str | None:
    """Return the name of the collection of coffea's NanoEvents that the records are from."""
    return array.layout.purelist_parameter("collection_name")


def _reject_nanoevents(array: ak.Array) -> None:
    if name := get_collection_name(array):
        raise InputError(
            f"{name} is a collection of NanoEvents, whose links and PUPPI weights are applied by "
            "jetjax.compute and trained taggers only; to use its values as given, pass ak.zip of "
            "its fields"
        )


def flatten_records(array: ak.Array) -> tuple[Columns, np.ndarray, Nesting]:
    """Apply `flatten_columns` to lists of records at any depth, or to uproot's record of lists.

    The constituents are at the greatest depth that has a complete coordinate system. Only numeric
    fields of that depth are read, under the names that `resolve_columns` gives them.
    """
    _reject_nanoevents(array)
    fields_by_depth: dict[int, dict[str, ak.Array]] = {}
    for name in array.fields:
        field = array[name]
        if field.ndim >= 2 and _is_numeric(field):
            fields_by_depth.setdefault(field.ndim, {})[name] = field
    if not fields_by_depth:
        raise InputError(
            "jets must be lists of constituents, each a record with pt, eta and phi, or px, py and "
            f"pz, as ak.zip makes them; not {str(array.type)[:200]}"
        )
    depth = max(fields_by_depth, key=lambda x: (bool(select_coordinates(fields_by_depth[x])), x))
    fields = fields_by_depth[depth]
    is_four_vector = array.layout.purelist_parameter("__record__") in _FOUR_VECTOR_RECORDS
    input_names = resolve_columns({name: name for name in fields}, is_four_vector)
    if array.ndim == depth:
        jets, nesting = flatten_outer_axes(array[list(fields)])
    else:
        try:
            jets, nesting = flatten_outer_axes(ak.zip(fields))
        except ValueError as error:
            raise InputError(f"the lists {', '.join(fields)} differ in length") from error
    return *flatten_columns({key: jets[name] for key, name in input_names.items()}), nesting


def build_records(columns: Columns, extras: Mapping[str, Any], sizes: np.ndarray) -> ak.Array:
    """Return lists of `vector`'s `Momentum4D` records, with the batch shape of `sizes`."""
    fields = {"E" if name == "energy" else name: values for name, values in columns.items()}
    fields |= rename_reserved_columns(extras, {*VECTOR_NAMES, *fields})
    array = ak.unflatten(ak.zip(fields, with_name="Momentum4D"), sizes.ravel())
    for length in sizes.shape[:0:-1]:
        array = ak.unflatten(array, length)
    return array if sizes.shape else array[0]


def flatten_jet_list(array: Any) -> tuple[Columns, np.ndarray]:
    """Flatten one jet, or a list of jets. A constituent that is None is omitted.

    Returns:
        The flat columns, and the sizes, of shape () or (jet_count,). A missing jet has size 0.
    """
    array = ak.Array(array)
    if array.ndim == 1 and not any(array[name].ndim > 1 for name in array.fields):
        flat, sizes = flatten_jet_list(array[None])
        return flat, sizes[0]
    if array.ndim == 2 and (coordinates := select_coordinates(array.fields)):
        # `ak.drop_none` would also drop the missing values of a single field.
        is_missing = reduce(and_, (ak.is_none(array[x], axis=1) for x in coordinates.values()))
        if ak.any(is_missing):
            array = array[~is_missing]
    flat, present_sizes, nesting = flatten_records(array)
    if len(nesting.axes) > 1:
        raise InputError(
            f"jets must be lists of records, not {array.type}; for a list of jets per event, use "
            "ak.flatten first, or give the array itself to jetjax.compute or to a trained tagger"
        )
    sizes = np.zeros(len(array), present_sizes.dtype)
    sizes[nesting.unravel_indices(np.arange(len(present_sizes)))[0]] = present_sizes
    return flat, sizes
