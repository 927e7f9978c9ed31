"""The input arrays of an exported tagger, and synthetic jets to test it on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import export

from jetjax.data.checks import MAX_CONSTITUENTS
from jetjax.data.columns import select_jax_columns
from jetjax.data.fields import FIELDS
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.data.synthetic import make_synthetic_jets
from jetjax.taggers.domain import Domain

# By name, in order: `p4`, the other constituent fields, the extras, the fields of each collection
# under names such as "sv.p4", and the per-jet columns.
type Arrays = dict[str, np.ndarray]
# From what `Model` takes, `Jets` or `PrecomputedFeatures`, to further outputs by name.
type AuxiliaryOutputs = Callable[[Any], Mapping[str, Any]]

_EXAMPLE_JET_COUNT = 8
_EXAMPLE_PADDED_LENGTH = 40
_EXAMPLE_COLLECTION_LENGTH = 6


def _find_collections(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Return the collection of each array that belongs to one."""
    prefixes = {name: name.partition(".")[0] for name in arrays if "." in name}
    return {
        name: prefix
        for name, prefix in prefixes.items()
        if arrays[name].ndim > 1 and getattr(arrays.get(f"{prefix}.p4"), "ndim", 0) == 3
    }


def build_jets(arrays: Mapping[str, Any]) -> Jets:
    """Build `Jets` from an exported tagger's named inputs."""
    collections: dict[str, dict[str, Any]] = {}
    remaining = dict(arrays)
    for name, collection in _find_collections(arrays).items():
        field = name.removeprefix(f"{collection}.")
        collections.setdefault(collection, {})[field] = remaining.pop(name)
    custom_arrays = {name: x for name, x in remaining.items() if name not in FIELDS}
    return Jets.from_p4(
        **{name: x for name, x in remaining.items() if name in FIELDS},
        extras={name: x for name, x in custom_arrays.items() if x.ndim > 1},
        per_jet={name: x for name, x in custom_arrays.items() if x.ndim == 1},
        collections={name: build_jets(fields) for name, fields in collections.items()},
    )


def get_length_names(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Name the second axis of each array that has one: "slots", or "sv_slots" in a collection."""
    collections = _find_collections(arrays)
    return {
        name: f"{collections[name]}_slots" if name in collections else "slots"
        for name, values in arrays.items()
        if values.ndim > 1
    }


def make_symbolic_shapes(arrays: Arrays, max_length: int = MAX_CONSTITUENTS) -> dict[str, Any]:
    """Return the shapes of `arrays`, with a symbolic jet count and padded lengths."""
    lengths = get_length_names(arrays)
    axes = {name: (lengths[name], *arrays[name].shape[2:]) for name in lengths}
    return declare_shapes(arrays, axes, max_length)


def declare_shapes(
    arrays: Arrays, axes: Mapping[str, tuple[int | str, ...]], max_length: int = MAX_CONSTITUENTS
) -> dict[str, Any]:
    """Return the shape ("jets", *axes[name]) for each array, with each string as a symbol.

    A sum such as "slots + sv_slots" is a symbol of its own, unless each of its terms is an axis.
    """
    known = {x for name in arrays for x in axes.get(name, ())}

    def resolve_sum(axis: int | str) -> int | str:
        terms = str(axis).split(" + ")
        is_resolvable = all(x in known or x.isdigit() for x in terms)
        return axis if is_resolvable else "_and_".join(terms)

    axes = {name: tuple(map(resolve_sum, shape)) for name, shape in axes.items()}
    symbols = sorted({x for shape in axes.values() for x in shape if str(x).isidentifier()})
    scope = export.SymbolicScope([f"{symbol} <= {max_length}" for symbol in symbols])
    return {
        name: jax.ShapeDtypeStruct(
            export.symbolic_shape(", ".join(map(str, ("jets", *axes.get(name, ())))), scope=scope),
            values.dtype,
        )
        for name, values in arrays.items()
    }


def infer_output_axes(function: Callable[[Jets], Any], arrays: Arrays) -> list[tuple[Any, ...]]:
    """Return the axes after the first of each leaf of `function(jets)`.

    An axis is its size, or else the name of the padded length on which it depends. The names of
    several lengths are joined by "_and_", or by " + " where a collection is concatenated.
    """
    lengths = get_length_names(arrays)

    def infer_shapes(changed_length: str | None) -> list[tuple[int, ...]]:
        inputs = {}
        for name, values in arrays.items():
            shape = list(values.shape)
            if lengths.get(name, "") == changed_length:
                shape[1] = shape[1] - 1 or 2
            inputs[name] = jax.ShapeDtypeStruct(shape, values.dtype)
        outputs = jax.eval_shape(lambda x: function(build_jets(x)), inputs)
        return [x.shape[1:] for x in jax.tree.leaves(outputs)]

    changed_shapes = {name: infer_shapes(name) for name in dict.fromkeys(lengths.values())}
    sizes = {length: arrays[name].shape[1] for name, length in lengths.items()}

    def describe_axis(index: int, axis: int, size: int) -> int | str:
        changes = {name: abs(x[index][axis] - size) for name, x in changed_shapes.items()}
        names = [name for name, change in changes.items() if change]
        offset = size - sum(sizes[name] for name in names)
        if names in ([], ["slots"]) or offset < 0 or max(changes.values()) > 1:
            return "_and_".join(names) or size
        return " + ".join([*names, str(offset)] if offset else names)

    return [
        tuple(describe_axis(index, axis, size) for axis, size in enumerate(shape))
        for index, shape in enumerate(infer_shapes(None))
    ]


def make_positional(function: Callable[[Any], Any], names: Iterable[str]) -> Callable[..., Any]:
    """Turn a function of a dict into one that takes the values of `names` positionally."""
    return lambda *values: function(dict(zip(names, values, strict=True)))


def select_used_arrays(function: Callable[[Arrays], Any], arrays: Arrays) -> Arrays:
    """Return the entries of `arrays` on which the result of `function` depends."""
    jitted = jax.jit(make_positional(function, arrays))
    used_indices = export.export(jitted, platforms=["tpu"])(*arrays.values()).module_kept_var_idx
    return {name: x for index, (name, x) in enumerate(arrays.items()) if index in used_indices}


def make_example_arrays(domain: Domain, template: Sample | None) -> Arrays:
    """Return synthetic jets of one to three prongs, so that an export includes no user's jets.

    Args:
        domain: the radius and pT range of the jets.
        template: jets with the fields, collections and columns that the tagger was trained with,
            if known.
    """
    jets = make_synthetic_jets(
        _EXAMPLE_JET_COUNT, _EXAMPLE_PADDED_LENGTH, domain.radius or 0.8, domain.pt or (500, 1000)
    )
    if template is None:
        arrays = {name: getattr(jets, name) for name in FIELDS} | jets.extras
    else:
        arrays = _make_fields(jets, template.flat()[0])
        # A collection's entries are copies of the first constituents. Jet 0 has none.
        entries = jets.map_constituents(lambda x: x[:, :_EXAMPLE_COLLECTION_LENGTH])
        entries = entries.where(np.arange(entries.slots) < np.arange(len(entries))[:, None])
        for collection in template.collection_slots:
            fields = _make_fields(entries, template.flat(collection)[0])
            arrays |= {f"{collection}.{name}": values for name, values in fields.items()}
        for name, values in select_jax_columns(template.per_jet).items():
            median = np.median(values.astype(float))
            arrays.setdefault(name, np.full(_EXAMPLE_JET_COUNT, median, values.dtype))
    return {name: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for name, x in arrays.items()}


def _make_fields(synthetic: Jets, template: Jets) -> Arrays:
    """Return the fields of `synthetic` that flat `template` has, and values for its extras.

    An extra is drawn from its deciles in `template`, so that it has a valid dtype and range.
    """
    arrays = {x: getattr(synthetic, x) for x in FIELDS if getattr(template, x) is not None}
    rng = np.random.default_rng(0)
    for name, values in template.extras.items():
        finite = np.sort(np.asarray(values)[np.isfinite(values)])
        deciles = finite[np.arange(1, 10) * len(finite) // 10] if len(finite) else np.ones(1)
        drawn = np.where(synthetic.mask, rng.choice(deciles, synthetic.mask.shape), 0)
        arrays[name] = drawn.astype(values.dtype)
    return arrays
