"""Fitting `extra_inputs` and `collections` to training jets."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jetjax._runtime.progress import log
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.expressions import parse_expression, quote_name
from jetjax.features.named_columns import find_readers, get_entries, list_field_columns
from jetjax.taggers.declared_inputs import (
    MAX_CATEGORY,
    MAX_CATEGORY_COUNT,
    OPTION_NAMES,
    DeclaredInput,
    DeclaredInputs,
)
from jetjax.taggers.options import parse_list

_MAX_INFERRED_CATEGORY_COUNT = 32
_MAX_FITTED_JETS = 100_000
_MAX_SLICE_VALUES = 2**20  # per padded column
_COLLECTION_MASS = "log1p({0}.mass)"
_MIN_MASS_DEVIATION = 0.02  # below it the masses differ by rounding, which scaling would amplify
_COLLECTION_KINEMATICS = (
    "log({0}.pt)",
    "log({0}.pt_fraction)",
    _COLLECTION_MASS,
    "{0}.deta",
    "{0}.dphi",
    "{0}.delta_r",
)


def fit_inputs(
    sample: Sample, extra_inputs: Sequence[str] = (), collections: Sequence[str] = ()
) -> dict[str, tuple[str, ...]]:
    """Fit a tagger's additional inputs to its training jets, as `train` and `build_model` do.

    An input is a category if it has an integer dtype and at most 32 distinct values, or reads
    `pdg_id`. Any other is a number, which is standardized. The suffix ":number" or ":category"
    overrides this.

    Args:
        sample: the training jets. At most 100,000 are used, at even intervals.
        extra_inputs: names of extras, or expressions such as "log(pt / jet_pt)" or "sv.dxy".
        collections: names of collections. Each contributes its kinematics, and all its fields and
            extras unless `extra_inputs` reads that collection.

    Returns:
        Options for `named_tagger`, in which each input states its mean and deviation, or its
        categories.

    >>> jets = Jets.from_ptetaphim([[30.0, 10.0]], 0.0, 0.0, extras={"quality": [[5, 2]]})
    >>> fit_inputs(Sample(jets), ["quality", "pt"])
    {'extra_inputs': ('quality:category:2:5', 'pt:number:20.0:10.0')}
    """
    collections = tuple(sorted(set(_list_entries("collections", collections))))
    entries = _list_entries("extra_inputs", extra_inputs)
    if not (entries or collections):
        return {}
    with prefix_errors(sample.name):
        if not len(sample):
            raise InputError("has no jets to fit `extra_inputs` to")
        sample = sample[:: -(-len(sample) // _MAX_FITTED_JETS)]
        template = _pad_jets(sample[:1])
        inputs = [_parse_entry(entry, collections, template) for entry in entries]
        masses = {_COLLECTION_MASS.format(name) for name in collections}
        masses -= {x.expression.text for x in inputs}
        for collection in collections:
            inputs += _list_default_inputs(collection, template, inputs)
        statistics = [_Statistics(x) for x in inputs]
        for part in sample.iterate_slices(max(_MAX_SLICE_VALUES // max(sample.slots, 1), 1)):
            jets = _pad_jets(part)
            for accumulator in statistics:
                accumulator.add_jets(jets)
        fitted = tuple(
            str(x.fit_input())
            for x in statistics
            if str(x.declared) not in masses or x.compute_moments()[1] > _MIN_MASS_DEVIATION
        )
    return {"extra_inputs": fitted} | ({"collections": collections} if collections else {})


def fit_input_options(
    sample: Sample, options: Mapping[str, Any], inherited: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return `options` with their inputs fitted, or with those of the options of an `init` run."""
    fitted = fit_inputs(sample, *(options.get(name) or () for name in OPTION_NAMES))
    if fitted and inherited is not None:
        actual, expected = (_list_expressions(x) for x in (fitted, inherited))
        if actual != expected:
            raise InputError(
                f"`extra_inputs` and `collections` give the inputs {actual}, but the `init` run "
                f"has {expected}; omit them to use that run's"
            )
        fitted = {name: inherited[name] for name in fitted}
    if fitted:
        log.info("Extra inputs: %s", ", ".join(fitted["extra_inputs"]))
    return {name: x for name, x in options.items() if name not in OPTION_NAMES} | fitted


def _list_expressions(options: Mapping[str, Any]) -> list[str]:
    declared = DeclaredInputs.from_options(*(options.get(name, ()) for name in OPTION_NAMES))
    return sorted(x.expression.text for x in declared.inputs)


def _list_entries(option: str, value: Any) -> list[str]:
    """Return the entries of a list of strings, each of which may be comma-separated."""
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if all(isinstance(text, str) for text in texts):
        entries = [entry for text in texts for entry in parse_list(text)]
        if all(isinstance(entry, str) for entry in entries):
            return entries
    raise InputError(f"`{option}` must be a list of strings, got {value!r}")


def _pad_jets(sample: Sample) -> Jets:
    return sample.padded(sample.sizes.max(initial=1))


def _parse_entry(entry: str, collections: Sequence[str], jets: Jets) -> DeclaredInput:
    """Parse `entry`, which may be the unquoted name of any extra, and reject ambiguous names."""
    for collection in (None, *collections):
        prefix = f"{collection}." if collection else ""
        for name in get_entries(jets, collection).extras:
            if entry in (prefix + name + suffix for suffix in ("", ":number", ":category")):
                kind = entry.removeprefix(prefix + name).removeprefix(":")
                return _declare_extra(name, collection, jets)._replace(kind=kind or None)
    declared = DeclaredInput.parse(entry, collections)
    for name in declared.expression.names:
        readers = find_readers(name, jets, declared.collection)
        if len(readers) > 1 and not declared.parameters:
            raise InputError(
                f"the entry {entry!r} of `extra_inputs` reads {name}, which is ambiguous; write "
                f"{' or '.join(readers)}"
            )
    return declared


def _declare_extra(name: str, collection: str | None, jets: Jets) -> DeclaredInput:
    prefix = f"{collection}." if collection else ""
    if len(find_readers(prefix + name, jets, collection)) > 1:
        prefix += "extras."
    return DeclaredInput(parse_expression(quote_name(prefix + name)), collection)


def _list_default_inputs(
    collection: str, jets: Jets, declared: list[DeclaredInput]
) -> list[DeclaredInput]:
    """Return the kinematics of `collection`, and its other columns if none is `declared`."""
    entries = jets.collections[collection]
    selected = {x.expression.text for x in declared if x.collection == collection}
    texts = [text.format(collection) for text in _COLLECTION_KINEMATICS]
    extras = []
    if not selected:
        texts += [f"{collection}.{name}" for name in list_field_columns(entries)]
        extras = [_declare_extra(name, collection, jets) for name in sorted(entries.extras)]
    inputs = [DeclaredInput(parse_expression(x), collection) for x in texts if x not in selected]
    return inputs + extras


class _Statistics:
    """Accumulates the moments and the distinct values of one input, over the real entries."""

    def __init__(self, declared: DeclaredInput) -> None:
        self.declared = declared
        self.moments: list[tuple[int, float, float]] = []  # count, mean and variance per slice
        self.categories: np.ndarray | None = None if declared.kind == "number" else np.empty(0)
        reads_pdg_id = any(name.endswith("pdg_id") for name in declared.expression.names)
        is_stated = declared.kind == "category" or reads_pdg_id
        self.max_category_count = MAX_CATEGORY_COUNT if is_stated else _MAX_INFERRED_CATEGORY_COUNT

    def add_jets(self, jets: Jets) -> None:
        values = self.declared.evaluate(jets)[get_entries(jets, self.declared.collection).mask]
        if not np.isfinite(values).all():
            raise self.declared.create_non_finite_error()
        if not len(values):
            return
        self.moments.append((len(values), values.mean(dtype=float), values.var(dtype=float)))
        if self.categories is not None and (self.declared.kind or values.dtype.kind in "iu"):
            distinct = np.union1d(self.categories, np.unique(values))
            is_valid = ((distinct % 1 == 0) & (abs(distinct) < MAX_CATEGORY)).all()
            is_valid &= len(distinct) <= self.max_category_count
            self.categories = distinct if is_valid else None
        else:
            self.categories = None

    def compute_moments(self) -> tuple[float, float]:
        """Return the mean and the standard deviation."""
        if not self.moments:
            raise InputError(f"the input {str(self.declared)!r} has no values in the training jets")
        counts, means, variances = np.transpose(self.moments)
        mean = float(np.average(means, weights=counts))
        return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))

    def fit_input(self) -> DeclaredInput:
        declared = self.declared
        if declared.parameters:
            return declared
        mean, std = self.compute_moments()
        if self.categories is not None:
            return declared._replace(kind="category", parameters=tuple(map(int, self.categories)))
        if declared.kind == "category":
            raise InputError(
                f"the input {str(declared)!r} must have at most {MAX_CATEGORY_COUNT} distinct "
                "values, which are integers below 2^24"
            )
        if std <= 1e-6 * abs(mean):  # rounding noise of a constant, which division would amplify
            std = 1.0
        # Rounded, so that a run resumes on a machine whose last bits differ.
        decimals = 3 - math.floor(math.log10(std))
        parameters = round(mean, decimals) + 0.0, round(std, decimals)
        return declared._replace(kind="number", parameters=parameters)
