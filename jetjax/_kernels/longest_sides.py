"""Assigns each triple of particles to its most distant pair, in one O(n^3) pass."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jetjax._kernels.layout import materialize_stack
from jetjax._kernels.triple_sums.reference import split_into_tiles


def sum_third_weights(
    weights: Float[Array, "jets length"], angles: Float[Array, "jets length length"]
) -> Float[Array, "jets length length"]:
    """For each pair (a, b), sum the `weights` of the c for which ab is the triangle's longest side.

    A triangle whose longest sides tie is shared equally among them.
    """
    # Ties are found by comparing stored values, which must be symmetric to the last bit.
    angles = materialize_stack(lax.stop_gradient(angles))[0]
    ab = jnp.maximum(angles, angles.mT)

    def compute_term(weight: Array, to_third: Array) -> Array:
        ca, cb = to_third[:, :, None], to_third[:, None]
        fraction = jnp.where(ca == cb, 1 / 3, 1 / 2).astype(ab.dtype)
        other_side = jnp.maximum(ca, cb)
        fraction = jnp.where(other_side < ab, 1, jnp.where(other_side == ab, fraction, 0))
        return weight[:, None, None] * fraction

    @jax.checkpoint
    def add_tile(total: Array, tile: tuple[Array, ...]) -> tuple[Array, None]:
        return reduce(jnp.add, map(compute_term, *tile, strict=True), total), None

    tiles = tuple(split_into_tiles(x.swapaxes(0, 1)) for x in (weights, ab))
    return lax.scan(add_tile, jnp.zeros_like(ab), tiles)[0]
