"""The reference sums over pairs and triples, which store each jet's matrix of angles."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax import kinematics
from jetjax._kernels.angle_matrices import compute_squared_angles
from jetjax._kernels.dispatch import has_symbolic_shape
from jetjax._kernels.points import Points

_TILE_SIZE = 16  # third particles per pass over the matrix of angles


def sum_block(beta: Array, angle_counts: tuple[int, ...], points: Points) -> list[Array]:
    """Return what `sum_pairs_and_triples` does. `ab` is dR^beta between particles a and b."""
    pt = points.pt
    ab = kinematics.angle_power(compute_squared_angles(points), beta)

    def sum_over_pairs(terms: Array) -> Array:
        return ((terms * pt[:, None]).sum(axis=2) * pt).sum(axis=1)

    def sum_over_triples(angle_count: int) -> Array:
        if angle_count == 3:
            return sum_over_pairs(ab * jnp.matmul(ab * pt[:, None], ab, precision="highest"))

        @jax.checkpoint
        def sum_over_tile(tile: tuple[Array, ...]) -> Array:
            terms = (
                third_pt[:, None, None]
                * multiply_smallest_angles(angle_count, ab, ca[:, :, None], ca[:, None])
                for third_pt, ca in zip(*tile, strict=True)
            )
            return sum_over_pairs(reduce(jnp.add, terms))

        tiles = (split_into_tiles(x.swapaxes(0, 1)) for x in (pt, ab))
        return lax.map(sum_over_tile, tuple(tiles)).sum(axis=0)

    return [sum_over_pairs(ab) / 2, *(sum_over_triples(count) / 6 for count in angle_counts)]


def multiply_smallest_angles(count: int, ab: Array, ca: Array, cb: Array) -> Array:
    """Return the product of the `count` smallest of a triple's three angles, for 1 or 2."""
    smaller = jnp.minimum(ca, cb)
    if count == 1:
        return jnp.minimum(smaller, ab)
    return smaller * jnp.minimum(jnp.maximum(ca, cb), ab)


def split_into_tiles(array: Array, tile_size: int = _TILE_SIZE) -> Array:
    """Split the first axis into (tiles, tile_size), padded with zeros; tiles of 1 if symbolic."""
    if has_symbolic_shape(array):
        return array[:, None]
    padding = [(0, -array.shape[0] % tile_size)] + [(0, 0)] * (array.ndim - 1)
    padded = jnp.pad(array, padding)
    return padded.reshape(padded.shape[0] // tile_size, tile_size, *array.shape[1:])
