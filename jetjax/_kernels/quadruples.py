"""The four-point correlation function 2e4, summed over tiles of quadruples of constituents."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jetjax import kinematics
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.points import Points

_TILE_SIZE = 8


def sum_quadruples(points: Points, beta: Array) -> Float[Array, "jets"]:
    """Sum the product of a quadruple's four `pt` and its two smallest dR^beta, over quadruples.

    Only the tiles that contain constituents are visited: on a CPU those of each jet, and on an
    accelerator those of the largest jet, for all jets at once.
    """
    order = jnp.argsort(points.pt == 0, axis=1)
    pad_widths = (0, 0), (0, -order.shape[1] % _TILE_SIZE)
    points = jax.tree.map(lambda x: jnp.pad(jnp.take_along_axis(x, order, 1), pad_widths), points)
    if not points.pt.size:
        return points.pt.sum(axis=1)
    tile_counts = -(-(points.pt != 0).sum(axis=1, dtype=jnp.int32) // _TILE_SIZE)

    def sum_sequentially(points: Points, beta: Array, tile_counts: Array) -> Array:
        return lax.map(lambda jet: _sum_jet(jet[0], beta, jet[1]), (points, tile_counts))

    def sum_in_parallel(points: Points, beta: Array, tile_counts: Array) -> Array:
        return jax.vmap(_sum_jet, (0, None, None))(points, beta, tile_counts.max())

    return select_implementation(
        points, beta, tile_counts, reference=sum_in_parallel, cpu=sum_sequentially
    )


def _sum_jet(points: Points, beta: Array, tile_count: Array) -> Array:
    z, rapidity, phi = points
    squared = kinematics.delta_r_squared(rapidity[:, None], phi[:, None], rapidity[None], phi[None])
    return _sum_tiles(z, kinematics.angle_power(squared, beta), tile_count)


@jax.custom_jvp
def _sum_tiles(z: Array, angles: Array, tile_count: Array) -> Array:
    return _accumulate_tiles(partial(_sum_tile, z, angles), tile_count)


@_sum_tiles.defjvp
def _compute_tiles_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Reverse mode cannot differentiate a loop of dynamic length, so the loop sums the gradient too.
    z, angles, tile_count = primals
    differentiate_tile = partial(jax.value_and_grad(_sum_tile, (0, 1)), z, angles)
    value, (z_gradient, angle_gradient) = _accumulate_tiles(differentiate_tile, tile_count)
    return value, (z_gradient * tangents[0]).sum() + (angle_gradient * tangents[1]).sum()


def _accumulate_tiles(function: Callable[[tuple[Array, ...]], Any], tile_count: Array) -> Any:
    """Sum `function(starts)` over the non-increasing quadruples of tile offsets."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, (tile_count,) * 4))

    def sum_remaining_axes(starts: tuple[Array, ...], tile_count: Array) -> Any:
        if len(starts) == 4:
            return function(starts)

        def add_tile(tile: Array, total: Any) -> Any:
            subtotal = sum_remaining_axes((*starts, tile * _TILE_SIZE), tile + 1)
            return jax.tree.map(jnp.add, total, subtotal)

        return lax.fori_loop(jnp.int32(0), tile_count, add_tile, zeros)

    return sum_remaining_axes((), tile_count)


def _sum_tile(z: Array, angles: Array, starts: tuple[Array, ...]) -> Array:
    """Sum over the quadruples i > j > k > m whose indices lie in the tiles at `starts`."""

    def slice_tile(values: Array, *axes: int) -> Array:
        tile = lax.dynamic_slice(values, [starts[axis] for axis in axes], [_TILE_SIZE] * len(axes))
        return jnp.expand_dims(tile, [axis for axis in range(4) if axis not in axes])

    smallest = second_smallest = jnp.full((1,) * 4, jnp.inf, z.dtype)
    for axes in combinations(range(4), 2):
        angle = slice_tile(angles, *axes)
        second_smallest = jnp.minimum(second_smallest, jnp.maximum(smallest, angle))
        smallest = jnp.minimum(smallest, angle)
    z_product = reduce(jnp.multiply, [slice_tile(z, axis) for axis in range(4)])
    i, j, k, m = (
        start + lax.broadcasted_iota(start.dtype, (_TILE_SIZE,) * 4, axis)
        for axis, start in enumerate(starts)
    )
    return jnp.where((i > j) & (j > k) & (k > m), z_product * smallest * second_smallest, 0).sum()
