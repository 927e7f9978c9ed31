"""Spectral distances from sorts, in batches that the gradient recomputes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax import kinematics
from jetjax._kernels.pair_blocks import get_pair_block_size
from jetjax._kernels.points import Points
from jetjax._kernels.radix_sort import argsort_non_negative


class Spectrum(NamedTuple):
    """A quantile function, which equals each of the ascending `angles` up to its `quantile`."""

    angles: Array
    quantiles: Array


def compute_tiles(rows: Points, columns: Points) -> Array:
    """Return the squared distances (tiles, rows, columns), for points (tiles, jets, length)."""
    tile_count, row_count, length = rows.pt.shape
    column_count = columns.pt.shape[1]
    batch_size = max(1, get_pair_block_size(length) // 2)  # in pairs of jets
    pair_count = row_count * column_count

    @jax.checkpoint
    def compute_tile(tile: tuple[Points, Points]) -> Array:
        spectra = [jax.vmap(_compute_spectrum)(points) for points in tile]

        def compute_entry(index: Array) -> Array:
            row, column = jnp.divmod(index, column_count)
            first, second = spectra
            return _integrate_squared_difference(
                Spectrum(*(x[row] for x in first)), Spectrum(*(x[column] for x in second))
            )

        indices = jnp.arange(pair_count, dtype=jnp.int32)
        if pair_count <= batch_size:
            return jax.vmap(compute_entry)(indices)
        return lax.map(jax.checkpoint(compute_entry), indices, batch_size=batch_size)

    tiles_per_batch = min(max(1, batch_size // pair_count), tile_count)
    squared = lax.map(compute_tile, (rows, columns), batch_size=tiles_per_batch)
    return squared.reshape(tile_count, row_count, column_count)


def _compute_spectrum(points: Points) -> Spectrum:
    first, second = (Points(*(x[i] for x in points)) for i in jnp.triu_indices(len(points.pt), 1))
    weights = 2 * first.pt * second.pt
    squared = jnp.where(weights > 0, kinematics.delta_r_squared(*first[1:], *second[1:]), 0)
    # The pairs with i = j come first, at the angle 0, and have the remaining weight.
    order = argsort_non_negative(squared)
    angles, weights = (_permute_pairs(x, order) for x in (kinematics.safe_sqrt(squared), weights))
    remaining = jnp.pad(lax.cumsum(weights, reverse=True), (0, 1))
    return Spectrum(jnp.pad(angles, (1, 0)), 1 - remaining)


def _permute_pairs(values: Array, order: Array) -> Array:
    return values.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _integrate_squared_difference(first: Spectrum, second: Spectrum) -> Array:
    """Sum over the intervals between all quantiles, in which both functions are constant."""
    quantiles = jnp.concatenate([first.quantiles, second.quantiles])
    order = argsort_non_negative(quantiles)
    quantiles, is_first = (
        _permute_pairs(quantiles, order),
        (order < len(first.quantiles)).astype(jnp.int32),
    )
    first_index = jnp.cumsum(is_first, dtype=jnp.int32) - is_first
    second_index = jnp.arange(len(quantiles), dtype=jnp.int32) - first_index
    difference = first.angles.take(first_index, mode="clip")
    difference -= second.angles.take(second_index, mode="clip")
    return (jnp.diff(quantiles, prepend=quantiles[:1]) * difference**2).sum()
