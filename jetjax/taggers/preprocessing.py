"""Passes over a sample before training: precomputing features, and fitting their scaling."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jetjax._compile import CachedJit, jax_compat
from jetjax._runtime import hosts
from jetjax._runtime.batching import compute
from jetjax.data.blocks import make_abstract_block_factory
from jetjax.data.jet_collections import list_used_fields
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.taggers.model import Scale, Scaling
from jetjax.taggers.probes import FeatureLayout

_MAX_PRECOMPUTED_VALUES = 2**28  # in total, of features that are large and costly
_MAX_SCALING_JETS = 100_000

Features = Callable[[Jets], Any]


def precompute_features(
    features: Features, sample: Sample, rows: np.ndarray, is_costly: bool = False
) -> Any:
    """Return the features of `sample[rows]`, or None if they have weights or are too large.

    If `is_costly`, large features are precomputed too, up to 1 GB.
    """
    with prefix_errors(sample.name):
        layout = FeatureLayout.from_features(features, sample)
    fits_in_memory = layout.values_per_jet * len(rows) <= _MAX_PRECOMPUTED_VALUES
    if isinstance(features, nnx.Module) or not (layout.is_small or (is_costly and fits_in_memory)):
        return None
    return _compute_sharded(features, sample, rows, "Computing features")


def fit_scaling(
    features: Features, sample: Sample, rows: np.ndarray, precomputed: Any = None
) -> Scaling:
    """Fit a `Scale` to each float scalar or fixed-length vector of the features of `sample[rows]`.

    `precomputed` is the result of `precompute_features` for the same `rows`.
    """
    is_scaled = [
        is_fixed and x.ndim <= 2 and np.issubdtype(x.dtype, np.floating)
        for x, is_fixed in zip(*FeatureLayout.from_features(features, sample), strict=True)
    ]
    if not any(is_scaled):
        return ()

    def select_scaled(tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        return [x if flag else None for x, flag in zip(leaves, is_scaled, strict=True)]

    stride = -(-len(rows) // _MAX_SCALING_JETS)
    if precomputed is None:
        function = CachedJit(lambda jets: select_scaled(features(jets)))
        values = _compute_sharded(function, sample, rows[::stride], "Fitting the scaling")
    else:
        values = select_scaled(jax.tree.map(lambda x: x[::stride], precomputed))
    return tuple(None if x is None else Scale.from_values(x) for x in values)


def validate_features(features: Features, sample: Sample, rows: np.ndarray) -> None:
    """Raise `InputError` if a feature of `sample[rows]` is not finite. It uses no collective."""
    _validate_finite(compute(features, sample[rows]), sample.name, rows)


def select_used_fields(function: Features, sample: Sample) -> Sample:
    """Return a view of `sample` without the fields that `function` does not depend on."""

    def trace_function(sample: Sample) -> tuple[str, Jets]:
        jets = make_abstract_block_factory(sample)(8, 64)
        jaxpr = jax.make_jaxpr(lambda jets: function(jets))(jets).jaxpr
        jaxpr, flags = jax_compat.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        is_used = jax.tree.unflatten(jax.tree.structure(jets), flags)
        return jaxpr.pretty_print(source_info=False), is_used

    if not sample.fields or jax_compat.dce_jaxpr is None:
        return sample
    expected, is_used = trace_function(sample)
    view = sample.only(list_used_fields(is_used))
    try:
        return view if trace_function(view)[0] == expected else sample
    except Exception:  # `function` accesses a field that its result does not depend on
        return sample


def _compute_sharded(function: Features, sample: Sample, rows: np.ndarray, title: str) -> Any:
    values = hosts.map_sharded(lambda x: compute(function, sample[x], description=title), rows)
    _validate_finite(values, sample.name, rows)
    return values


def _validate_finite(features: Any, sample_name: str, rows: np.ndarray) -> None:
    for values in jax.tree.leaves(features):
        if not np.isfinite(values).all():
            index, *entry = np.argwhere(~np.isfinite(values))[0].tolist()
            raise InputError(
                f"{sample_name}: jet {rows[index]}: feature {entry or [0]} is not finite"
            )
