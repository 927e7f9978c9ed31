"""Spectral distances in a single kernel, whose cost does not depend on the padding.

Each spectrum is sorted once per tile, by a radix sort, and each distance is one merge of two
spectra. A spectrum is an integer array of shape (entries, 2): the bit pattern of each angle, and
its weight or cumulative weight in fixed point, whose sums are exact.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax import kinematics
from jetjax._kernels.cpu_fusion import compile_as_single_kernel
from jetjax._kernels.points import Points
from jetjax._kernels.radix_sort import sort_entries
from jetjax._kernels.rows import get_row, loop_over_range, set_row, to_bits

_STEPS_PER_PARTIAL_SUM = 1024  # limits the rounding error of a long merge


def compute_tiles(rows: Points, columns: Points) -> Array:
    """Return the squared distances (tiles, rows, columns), for points (tiles, jets, length)."""
    points = jnp.concatenate([jnp.stack(x, axis=-1) for x in (rows, columns)], axis=1)
    row_count = rows.pt.shape[1]
    with jax.numpy_rank_promotion("allow"):
        squared = compile_as_single_kernel(partial(_run_tile_loop, row_count))(points)
    return squared.reshape(len(points), row_count, -1)


def _run_tile_loop(row_count: int, points: Array) -> Array:
    """Take `points` of shape (tiles, jets, length, 3), whose first `row_count` jets are rows."""
    tile_count, jet_count, length, _ = points.shape
    column_count = jet_count - row_count
    integer = to_bits(points).dtype
    capacity = length * (length + 1) // 2 + 2

    def compute_tile(tile: Array, state: tuple) -> tuple:
        squared, spectra, sizes, buffers = state

        def add_spectrum(jet: Array, state: tuple) -> tuple:
            spectra, sizes, (entries, scratch) = state
            constituents = get_row(lax.collapse(points, 0, 2), tile * jet_count + jet)
            entries, size = _list_pairs(constituents, entries)
            entries, scratch = sort_entries(entries, scratch, size)
            spectra = _accumulate_weights(entries, size, spectra, jet * capacity)
            return spectra, set_row(sizes, jet, size), (entries, scratch)

        spectra, sizes, buffers = loop_over_range(
            jet_count, add_spectrum, (spectra, sizes, buffers)
        )

        def add_distance(index: Array, squared: Array) -> Array:
            row, column = index // column_count, row_count + index % column_count
            step_count = get_row(sizes, row) + get_row(sizes, column) + 2
            value = _merge_spectra(
                spectra, row * capacity, column * capacity, step_count, points.dtype
            )
            return lax.dynamic_update_slice(squared, value[None, None], (tile, index))

        return (
            loop_over_range(row_count * column_count, add_distance, squared),
            spectra,
            sizes,
            buffers,
        )

    state = (
        jnp.zeros((tile_count, row_count * column_count), points.dtype),
        jnp.zeros((jet_count * capacity, 2), integer),
        jnp.zeros(jet_count, jnp.int32),
        (jnp.zeros((capacity, 2), integer),) * 2,
    )
    return loop_over_range(tile_count, compute_tile, state)[0]


def _list_pairs(constituents: Array, entries: Array) -> tuple[Array, Array]:
    """Write each pair of real constituents to `entries`, and also return the number of pairs."""

    def pack_constituent(index: Array, state: tuple[Points, Array]) -> tuple[Points, Array]:
        packed, count = state
        point = Points(*get_row(constituents, index))
        return set_row(packed, count, point), jnp.where(point.pt > 0, count + 1, count)

    empty = Points(*[jnp.zeros(len(constituents), constituents.dtype)] * 3)
    packed, count = loop_over_range(len(constituents), pack_constituent, (empty, jnp.int32(0)))

    def add_pairs(index: Array, entries: Array) -> Array:
        """Write a whole row, of which the next row overwrites all but the first `index` pairs."""
        point = Points(*(get_row(x, index) for x in packed))
        angles = jnp.sqrt(kinematics.delta_r_squared(*packed[1:], *point[1:]))
        weights = 2 * point.pt * packed.pt * _get_total_weight(entries) + 0.5
        row = jnp.stack([to_bits(angles), weights.astype(entries.dtype)], axis=-1)
        return lax.dynamic_update_slice_in_dim(entries, row, index * (index - 1) // 2, axis=0)

    return loop_over_range(count, add_pairs, entries), count * (count - 1) // 2


def _accumulate_weights(entries: Array, size: Array, spectra: Array, start: Array) -> Array:
    """Write the angle 0, the sorted `entries` and a sentinel, with cumulative weights."""

    def write_entry(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        spectra, quantile = state
        angle, weight = get_row(entries, size - 1 - step)
        return set_row(
            spectra, start + size - step, jnp.stack([angle, quantile])
        ), quantile - weight

    total = jnp.array(_get_total_weight(entries), entries.dtype)
    spectra = set_row(spectra, start + size + 1, jnp.stack([0 * total, total + 1]))
    spectra, quantile = loop_over_range(size, write_entry, (spectra, total))
    return set_row(spectra, start, jnp.stack([0 * total, quantile]))


def _merge_spectra(
    spectra: Array, first: Array, second: Array, step_count: Array, dtype: Any
) -> Array:
    """Integrate the squared difference of the spectra that start at rows `first` and `second`."""

    def add_interval(step: Array, state: tuple) -> tuple:
        index, lower, total = state
        (angle, quantile), (other_angle, other_quantile) = (
            get_row(spectra, x) for x in (first + index, second + step - index)
        )
        upper = jnp.minimum(quantile, other_quantile)
        difference = jnp.subtract(
            *(lax.bitcast_convert_type(x, dtype) for x in (angle, other_angle))
        )
        total += (upper - lower).astype(dtype) * difference**2
        return index + (quantile <= other_quantile).astype(jnp.int32), upper, total

    def add_partial_sum(chunk: Array, state: tuple) -> tuple:
        start = chunk * _STEPS_PER_PARTIAL_SUM
        stop = jnp.minimum(start + _STEPS_PER_PARTIAL_SUM, step_count)
        *position, partial_sum = lax.fori_loop(start, stop, add_interval, (*state[:2], zero))
        return *position, state[2] + partial_sum

    zero = jnp.zeros((), dtype)
    state = jnp.int32(0), jnp.zeros((), spectra.dtype), zero
    total = loop_over_range(step_count // _STEPS_PER_PARTIAL_SUM + 1, add_partial_sum, state)[2]
    return total / float(_get_total_weight(spectra))


def _get_total_weight(entries: Array) -> int:
    """Return the fixed-point value of 1."""
    return 2 ** (8 * entries.dtype.itemsize - 2)
