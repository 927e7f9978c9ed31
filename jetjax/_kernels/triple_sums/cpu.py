"""The CPU's sums over pairs and triples, one tile of particles at a time, vectorized over jets.

They skip the padding, and visit each set of tiles in only one order.
"""

from functools import partial, reduce

import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax import kinematics
from jetjax._kernels.blocks import reduce_any
from jetjax._kernels.cpu_fusion import prevent_fusion
from jetjax._kernels.loops import sum_terms_where
from jetjax._kernels.points import Points
from jetjax._kernels.triple_sums.reference import multiply_smallest_angles, split_into_tiles

_TILE_SIZE = 8


def sum_block(
    beta: Array, angle_counts: tuple[int, ...], points: Points, extents: Array
) -> list[Array]:
    """Return what `sum_pairs_and_triples` does. a, b and c are tile indices, with c <= b <= a."""
    tiles = Points(*(split_into_tiles(x.T, _TILE_SIZE) for x in points))
    tile_count = len(tiles.pt)
    zeros = [jnp.zeros(len(extents), beta.dtype)] * (1 + len(angle_counts))

    def sum_row(a: Array) -> list[Array]:
        sum_tile_pair = partial(_sum_tile_pair, beta, angle_counts, tiles, a)
        return sum_terms_where(lambda b: b <= a, sum_tile_pair, tile_count, zeros)

    return sum_terms_where(
        lambda a: reduce_any(a * _TILE_SIZE < extents), sum_row, tile_count, zeros
    )


def _sum_tile_pair(
    beta: Array, angle_counts: tuple[int, ...], tiles: Points, a: Array, b: Array
) -> list[Array]:
    """Sum over a particle of tile `a`, one of tile `b`, and a third of a tile up to `b`."""
    first, second = _get_tile(tiles, a), _get_tile(tiles, b)
    ab = _compute_angles(beta, first, second)
    weights = first.pt[:, None] * second.pt[None]

    def sum_third_tile(c: Array) -> list[Array]:
        third = _get_tile(tiles, c)
        ca, cb = (prevent_fusion(partial(_compute_angles, beta, third), x) for x in (first, second))
        # Particles that share a tile are visited once per permutation.
        permutations = jnp.where(a == c, 6, jnp.where((a == b) | (b == c), 2, 1)).astype(ab.dtype)
        return [_sum_over_third(n, ab, ca, cb, third.pt / permutations) for n in angle_counts]

    zeros = [0 * ab] * len(angle_counts)
    triples = sum_terms_where(lambda c: c <= b, sum_third_tile, len(tiles.pt), zeros)
    pairs = ab / jnp.where(a == b, 2, 1).astype(ab.dtype)
    return [(weights * x).sum(axis=(0, 1)) for x in (pairs, *triples)]


def _get_tile(tiles: Points, index: Array) -> Points:
    return Points(*(x[index] for x in tiles))


def _compute_angles(
    beta: Array, rows: Points, columns: Points
) -> Float[Array, "rows columns jets"]:
    angle_squared = kinematics.delta_r_squared(
        *(x[:, None] for x in rows[1:]), *(x[None] for x in columns[1:])
    )
    return kinematics.angle_power(angle_squared, beta)


def _sum_over_third(angle_count: int, ab: Array, ca: Array, cb: Array, pt: Array) -> Array:
    """Return, per pair (a, b), the sum over c of its `pt` times the triple's smallest angles."""
    if angle_count == 3:
        return ab * prevent_fusion(
            lambda x: reduce(jnp.add, map(jnp.multiply, *x, strict=True)),
            ((pt[:, None] * ca)[:, :, None], cb[:, None]),
        )
    multiply_angles = partial(multiply_smallest_angles, angle_count, ab)
    products = map(multiply_angles, ca[:, :, None], cb[:, None], strict=True)
    return reduce(jnp.add, map(jnp.multiply, pt[:, None, None], products, strict=True))
