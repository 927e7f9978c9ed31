"""`compute` on nested arrays: Awkward arrays, coffea's NanoEvents, and dask-awkward arrays.

Awkward is slow to import, so this module imports it, and the modules that use it, on demand.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax.data.checks import check_unit
from jetjax.data.columns import PerJet
from jetjax.data.coordinates import build_jet_fields
from jetjax.data.jet_collections import locate_collection_errors, split_awkward_collections
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError

_JET_FIELDS = ("nConstituents", "rawFactor", "msoftdrop")  # of NanoAOD
_TRACED_LENGTH = 128  # the padded length at which a function's inputs are found


class Computation(NamedTuple):
    """A function of `Jets`, with the operations of `compute` that later layers implement.

    Attributes:
        compute_sample: applies a function to a sample.
        find_used_inputs: returns the fields and columns of a sample that a function depends on,
            at the given padded lengths.
    """

    function: Callable[[Jets], Any]
    compute_sample: Callable[[Any, Sample], Any]
    find_used_inputs: Callable[[Any, Sample, Iterable[int]], tuple[set[str], set[str]]]


def is_awkward(value: object) -> bool:
    """Return whether `value` is an Awkward or dask-awkward array, without importing either."""
    return _is_array_of("awkward", value) or _is_array_of("dask_awkward", value)


def _is_array_of(module: str, value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), "Array", ()))


def compute_nested(computation: Computation, array: Any) -> Any:
    """Return the function's results as a pytree of arrays with the nesting of `array`'s jets."""
    from jetjax.data.awkward_arrays import get_collection_name
    from jetjax.data.nanoaod.nanoevents import get_source_events

    is_dask = _is_array_of("dask_awkward", array)
    meta = array._meta if is_dask else array
    arrays = [array, get_source_events(meta)] if get_collection_name(meta) else [array]
    if any(_is_array_of("dask_awkward", x) != is_dask for x in arrays):
        raise InputError(
            "within map_partitions, a collection of NanoEvents has no access to its links; pass "
            "the dask-awkward array itself to jetjax.compute or to the tagger"
        )
    return (_compute_lazily if is_dask else _compute_in_memory)(computation, *arrays)


def _compute_lazily(computation: Computation, *arrays: Any) -> Any:
    """Add one task per partition, whose outputs are the fields of one array."""
    import dask_awkward as dak

    outputs = _compute_in_memory(computation, *(x._meta for x in arrays))
    leaves, structure = jax.tree.flatten(outputs)
    records = dak.map_partitions(
        partial(_compute_partition, computation), *arrays, label="jetjax", meta=_zip_leaves(leaves)
    )
    return jax.tree.unflatten(structure, [records[name] for name in records.fields])


def _compute_partition(computation: Computation, *arrays: Any) -> Any:
    return _zip_leaves(jax.tree.leaves(_compute_in_memory(computation, *arrays)))


def _zip_leaves(leaves: list[Any]) -> Any:
    import awkward as ak

    return ak.zip({f"output_{index}": x for index, x in enumerate(leaves)}, depth_limit=1)


def _compute_in_memory(computation: Computation, array: Any, events: Any = None) -> Any:
    """Compute on real or virtual arrays. For a typetracer, compute the types of the results."""
    import awkward as ak

    if events is None:
        sample, nesting = _read_constituents(ak.typetracer.length_zero_if_typetracer(array))
    else:
        sample, nesting = _read_nanoevents(computation, array, events)

    def nest_result(result: Any) -> Any:
        values = result.to_awkward() if isinstance(result, Jets) else result
        nested = nesting.restore_structure(values)
        if ak.backend(array) == "typetracer":
            return ak.Array(nested.layout.to_typetracer(forget_length=True))
        return nested

    results = computation.compute_sample(computation.function, sample)
    return jax.tree.map(nest_result, results, is_leaf=_is_jets)


def _is_jets(value: object) -> bool:
    return isinstance(value, Jets)


def _read_nanoevents(computation: Computation, array: Any, events: Any) -> tuple[Sample, Any]:
    """Read only the branches that the function uses, which tracing it without data reveals."""
    from jetjax.data.nanoaod.samples import read_sample

    def call_function(jets: Jets) -> Any:
        # Nested results have no per-jet columns, so returning `Jets` does not use them.
        return jax.tree.map(
            lambda x: replace(x, per_jet=PerJet()) if _is_jets(x) else x,
            computation.function(jets),
            is_leaf=_is_jets,
        )

    schema, _ = read_sample(array, events, schema_only=True)
    fields, columns = computation.find_used_inputs(call_function, schema, [_TRACED_LENGTH])
    reduced_schema = schema.only(fields).replace(per_jet={x: schema.per_jet[x] for x in columns})
    try:
        computation.compute_sample(computation.function, reduced_schema)
    except InputError, LookupError, TypeError, AttributeError:
        # The function accesses an input on which its result does not depend.
        return read_sample(array, events)
    return read_sample(array, events, fields, columns)


def _read_constituents(array: Any) -> tuple[Sample, Any]:
    """Read lists of constituents, and any further collections, with their values as given."""
    import awkward as ak

    from jetjax.data.awkward_arrays import flatten_records

    array, collection_lists = split_awkward_collections(array)
    if array.ndim == 2 and (names := [name for name in _JET_FIELDS if name in array.fields]):
        raise InputError(
            f"the records have the field {names[0]}, so they are jets and not constituents; pass "
            "a jet collection of coffea's NanoEvents, or each jet's list of constituents"
        )
    columns, sizes, nesting = flatten_records(array)
    constituents = Jets.unchecked(**build_jet_fields(columns))
    collections = {}
    for name, lists in collection_lists.items():
        with locate_collection_errors(name):
            # A jet that is present has a list, possibly empty; any other has None.
            axis = array.ndim - 2
            lists = ak.mask(ak.fill_none(lists, [], axis=axis), ~ak.is_none(array, axis=axis))
            entry_columns, counts, _ = flatten_records(lists)
            collections[name] = Jets.unchecked(**build_jet_fields(entry_columns)), counts
    event_ids = np.zeros(len(sizes), np.int64)  # the default would hash every jet
    sample = Sample.from_flat(
        constituents,
        sizes,
        slice(None),
        nesting.locate_jet,
        collections=collections,
        event_ids=event_ids,
    )
    check_unit(np.asarray(constituents.p4), sizes)
    return sample, nesting
