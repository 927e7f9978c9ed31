"""Operations on arrays of shape (rows, jets), in which each jet fills the first rows.

Within `compile_as_single_kernel` they loop over the filled rows, so their cost falls as particles
merge. Elsewhere they operate on whole arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax._kernels.cpu_fusion import is_in_single_kernel

_NON_NEGATIVE: dict = {"allow_negative_indices": False}
_IN_BOUNDS: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

RowSelector = Callable[[Array], Array]  # returns the current row, or all rows, of an array


def gather_per_jet(arrays: Any, rows: Array) -> Any:
    """Return each jet's entries at its own row."""
    return jax.tree.map(
        lambda x: lax.collapse(x, 0, 2).at[_compute_flat_indices(rows)].get(**_IN_BOUNDS), arrays
    )


def scatter_per_jet(arrays: Any, rows: Array, values: Any) -> Any:
    """Set each jet's entries at its own row to `values`."""
    if is_in_single_kernel():
        return _scatter_sequentially(arrays, rows, values)

    def scatter_values(array: Array, values: Array) -> Array:
        entries = lax.collapse(array, 0, 2).at[_compute_flat_indices(rows)]
        return entries.set(values, unique_indices=True, **_IN_BOUNDS).reshape(array.shape)

    return jax.tree.map(scatter_values, arrays, values)


def _compute_flat_indices(rows: Array) -> Array:
    return rows * rows.shape[0] + jnp.arange(rows.shape[0], dtype=rows.dtype)


def _scatter_sequentially(arrays: Any, rows: Array, values: Any) -> Any:
    def update_jet(jet: Array, arrays: Any) -> Any:
        start = get_row(rows, jet), jet, jnp.int32(0)
        return jax.tree.map(
            lambda array, x: lax.dynamic_update_slice(
                array, get_row(x, jet)[None, None], start[: array.ndim], **_NON_NEGATIVE
            ),
            arrays,
            values,
        )

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(rows)), update_jet, arrays)


def get_row(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, **_NON_NEGATIVE)


def set_row(arrays: Any, index: Array, values: Any) -> Any:
    update = partial(lax.dynamic_update_index_in_dim, index=index, axis=0, **_NON_NEGATIVE)
    return jax.tree.map(update, arrays, values)


def loop_over_range[State](
    count: Array | int, step: Callable[[Array, State], State], state: State
) -> State:
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)


def update_rows(
    array: Array, compute_values: Callable[[Array, RowSelector, Array], Array], row_count: Array
) -> Array:
    """Set the first `row_count` rows to `compute_values(old_values, select_row, row_index)`.

    The later rows are unspecified.
    """

    def update_row(index: Array, array: Array) -> Array:
        values = compute_values(get_row(array, index), partial(get_row, index=index), index)
        return set_row(array, index, values)

    if is_in_single_kernel():
        return lax.fori_loop(jnp.int32(0), row_count, update_row, array)
    return compute_values(array, lambda x: x, _make_row_indices(array))


def find_min(array: Array, is_candidate: Callable[[Array], Array], row_count: Array) -> Array:
    """Return each jet's minimum over its candidate rows, all below `row_count`. NaN is invalid."""

    def update_min(index: Array, minimum: Array) -> Array:
        return select_min(jnp.where(is_candidate(index), get_row(array, index), jnp.inf), minimum)

    if is_in_single_kernel():
        return lax.fori_loop(jnp.int32(0), row_count, update_min, jnp.full_like(array[0], jnp.inf))
    return jnp.where(is_candidate(_make_row_indices(array)), array, jnp.inf).min(axis=0)


def find_argmin(array: Array, counts: Array, row_count: Array) -> tuple[Array, Array]:
    """Return the minimum of each jet's first `counts` values, and the first row that holds it."""
    minimum = find_min(array, lambda index: index < counts, row_count)

    def update_argmin(step: Array, argmin: Array) -> Array:
        index = row_count - 1 - step
        return jnp.where(get_row(array, index) == minimum, index, argmin)

    if is_in_single_kernel():  # in two passes: a loop that carries both is three times as slow
        zeros = jnp.zeros_like(counts)
        return minimum, lax.fori_loop(jnp.int32(0), row_count, update_argmin, zeros)
    candidates = jnp.where(_make_row_indices(array) < counts, array, jnp.inf)
    return minimum, lax.argmin(candidates, 0, jnp.int32)


def select_min(values: Array, others: Array | float) -> Array:
    """Return the minimum in one instruction; `others` where `values` is NaN."""
    return jnp.where(values < others, values, others)


def to_bits(values: Any) -> Array:
    """Return the bit patterns as signed integers, which sort as non-negative floats do."""
    return lax.bitcast_convert_type(values, jnp.dtype(f"int{8 * values.dtype.itemsize}"))


def _make_row_indices(array: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, array.shape, 0)
