"""Decompositions of the primitives that ONNX lacks, as JAX functions of those that it has."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

# `table[rows]` and `table.at[rows]`, with every row in range. They are only ever translated.
_take_rows = Primitive("take_rows")
_take_rows.def_abstract_eval(lambda table, rows: table.update(shape=rows.shape + table.shape[1:]))
_put_rows = Primitive("put_rows")
_put_rows.def_abstract_eval(lambda table, *_, reduction: table)

# erfc(x) = t exp(polynomial(t) - x^2) with t = 1 / (1 + x / 2), to a relative 1.2e-7 for x >= 0
# (Press et al., Numerical Recipes, section 6.2). The highest power is first.
_ERFC_COEFFICIENTS = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


class _Windows(NamedTuple):
    """The windows of a gather or scatter, as rows of a table.

    Attributes:
        permutation: the operand's axes, starting with those that are merged into the table's rows.
        table: the transposed operand. Each row has the axes that the windows span entirely.
        rows: the row indices, of shape (*batch, *the remaining window axes).
        in_bounds: whether each row's window was in bounds before clamping.
        result_axes: for each axis of `table[rows]`, its axis in the gather's result or the updates.
    """

    permutation: list[int]
    table: Array
    rows: Array
    in_bounds: Array
    result_axes: list[int]


def _locate_windows(
    operand: Array, indices: Array, sizes: Sequence[Any], dimension_numbers: Sequence[Any]
) -> _Windows:
    offset_axes, collapsed_axes, indexed_axes, batch_axes, index_batch_axes = dimension_numbers
    shape = operand.shape
    window_axes = [x for x in range(operand.ndim) if x not in (*collapsed_axes, *batch_axes)]
    full_axes = [x for x in window_axes if sizes[x] == shape[x] and x not in indexed_axes]
    row_axes = [x for x in range(operand.ndim) if x not in full_axes]
    partial_axes = [x for x in window_axes if x in row_axes]
    batch_rank = indices.ndim - 1
    rows_shape = (*indices.shape[:-1], *(sizes[axis] for axis in partial_axes))
    iota_axes = dict(zip(batch_axes, index_batch_axes, strict=True))
    iota_axes |= {axis: batch_rank + n for n, axis in enumerate(partial_axes)}
    rows = jnp.zeros(rows_shape, jnp.int32)
    in_bounds = jnp.ones(rows_shape, bool)
    for axis in row_axes:
        rows *= shape[axis]
        if axis in iota_axes:
            rows += lax.broadcasted_iota(jnp.int32, rows_shape, iota_axes[axis])
        if axis in indexed_axes:
            start = lax.index_in_dim(indices, indexed_axes.index(axis), batch_rank, keepdims=False)
            start = lax.broadcast_in_dim(start.astype(jnp.int32), rows_shape, range(batch_rank))
            clamped_start = jnp.clip(start, 0, shape[axis] - sizes[axis])
            rows += clamped_start
            in_bounds &= clamped_start == start
    permutation = row_axes + full_axes
    table = lax.collapse(operand.transpose(permutation)[None], 0, 1 + len(row_axes))
    result_axes = [n for n in range(batch_rank + len(window_axes)) if n not in offset_axes]
    result_axes += [offset_axes[window_axes.index(axis)] for axis in partial_axes + full_axes]
    return _Windows(permutation, table, rows, in_bounds, result_axes)


def _rewrite_gather(operand: Array, indices: Array, **params: Any) -> Array:
    windows = _locate_windows(operand, indices, params["slice_sizes"], params["dimension_numbers"])
    values = _take_rows.bind(windows.table, windows.rows)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        in_bounds = lax.broadcast_in_dim(windows.in_bounds, values.shape, range(windows.rows.ndim))
        values = jnp.where(in_bounds, values, np.array(params["fill_value"], operand.dtype))
    return values.transpose(np.argsort(windows.result_axes))


def _rewrite_scatter(
    reduction: str, operand: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    if reduction == "none" and params.get("update_jaxpr") is not None:
        raise NotImplementedError("a scatter with a custom function, as in x.at[i].apply(f)")
    offset_axes, collapsed_axes, _, batch_axes, _ = params["dimension_numbers"]
    window_lengths = (updates.shape[axis] for axis in offset_axes)
    sizes = [
        1 if axis in (*collapsed_axes, *batch_axes) else next(window_lengths)
        for axis in range(operand.ndim)
    ]
    windows = _locate_windows(operand, indices, sizes, params["dimension_numbers"])
    row_count = windows.table.shape[0]
    row_size = prod(windows.table.shape[1:])
    rows = windows.rows
    if params["mode"] != lax.GatherScatterMode.CLIP:
        rows = jnp.where(windows.in_bounds, rows, row_count)  # a padding row takes dropped updates
    table = _put_rows.bind(
        jnp.pad(windows.table.reshape(row_count, row_size), ((0, 1), (0, 0))),
        rows.reshape(rows.size, 1),
        updates.transpose(windows.result_axes).reshape(rows.size, row_size),
        reduction=reduction,
    )
    transposed_shape = [operand.shape[axis] for axis in windows.permutation]
    transposed = lax.slice_in_dim(table, 0, row_count).reshape(transposed_shape)
    return transposed.transpose(np.argsort(windows.permutation))


def _rewrite_scatter_extremum(
    reduction: str, operand: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    """Scatter a minimum or maximum that propagates NaN, which onnxruntime's does not."""
    extrema = _rewrite_scatter(reduction, operand, indices, updates, **params)
    if operand.dtype.kind != "f":
        return extrema
    has_nan = _rewrite_scatter("max", jnp.isnan(operand), indices, jnp.isnan(updates), **params)
    return jnp.where(has_nan, np.nan, extrema)


def _rewrite_update_slice(operand: Array, update: Array, *start_indices: Array) -> Array:
    axes = tuple(range(operand.ndim))
    return _rewrite_scatter(
        "none",
        operand,
        jnp.stack(start_indices),
        update,
        dimension_numbers=lax.ScatterDimensionNumbers(axes, (), axes),
        mode=lax.GatherScatterMode.CLIP,
    )


def _rewrite_split(operand: Array, sizes: Sequence[Any], axis: int) -> list[Array]:
    ends_and_sizes = zip(accumulate(sizes), sizes, strict=True)
    return [lax.slice_in_dim(operand, end - size, end, axis=axis) for end, size in ends_and_sizes]


def _rewrite_unstack(operand: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(operand, n, axis, keepdims=False) for n in range(operand.shape[axis])]


def _rewrite_stack(*operands: Array, axis: int) -> Array:
    return lax.concatenate([jnp.expand_dims(x, axis) for x in operands], axis)


def _rewrite_integer_pow(base: Array, y: int) -> Array:
    power = reduce(jnp.multiply, [base] * abs(y)) if y else jnp.ones_like(base)
    return 1 / power if y < 0 else power


def _rewrite_log1p(operand: Array, **_: Any) -> Array:
    """Compute log(1 + x), and correct for the rounding of the sum (Kahan's method)."""
    total = 1 + operand
    corrected = jnp.log(total) * (operand / (total - 1))
    return jnp.where((total == 1) | (total == np.inf), operand, corrected)


def _rewrite_expm1(operand: Array, **_: Any) -> Array:
    """Compute exp(x) - 1, and correct for the cancellation near 0 (Kahan's method)."""
    power = jnp.exp(operand)
    corrected = jnp.where(power == 1, operand, (power - 1) * (operand / jnp.log(power)))
    return jnp.where(abs(operand) < 1, corrected, power - 1)


def _rewrite_erfc(operand: Array, **_: Any) -> Array:
    """Approximate erfc directly, because 1 - erf(x) cancels in the tail."""
    argument = 1 / (1 + abs(operand) / 2)
    polynomial = jnp.zeros_like(operand)
    for coefficient in _ERFC_COEFFICIENTS:
        polynomial = polynomial * argument + coefficient
    tail = argument * jnp.exp(polynomial - operand * operand)
    return jnp.where(operand < 0, 2 - tail, tail)


def _rewrite_identity(*operands: Array, **_: Any) -> tuple[Array, ...]:
    return operands


_IDENTITIES = ("stop_gradient", "optimization_barrier", "copy")

REWRITES: dict[str, Callable[..., Any]] = {
    "gather": _rewrite_gather,
    "scatter": partial(_rewrite_scatter, "none"),
    **{f"scatter-{x}": partial(_rewrite_scatter, x) for x in ("add", "mul")},
    **{f"scatter-{x}": partial(_rewrite_scatter_extremum, x) for x in ("min", "max")},
    "dynamic_update_slice": _rewrite_update_slice,
    "split": _rewrite_split,
    "stack": _rewrite_stack,
    "unstack": _rewrite_unstack,
    "integer_pow": _rewrite_integer_pow,
    "square": lambda x: x * x,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "log1p": _rewrite_log1p,
    "expm1": _rewrite_expm1,
    "erfc": _rewrite_erfc,
    # onnxruntime's Sigmoid has an absolute error of 1e-7, which swamps small probabilities.
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "ne": lambda x, y: ~(x == y),
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    **dict.fromkeys(_IDENTITIES, _rewrite_identity),
}
