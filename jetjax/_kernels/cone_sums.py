"""PUPPI's sums of pT^2 / dR^2 over the neighbors of each particle of one event.

NumPy arrays take a k-d tree. For JAX arrays, the reference visits every pair, and the CPU sorts
the particles by pseudorapidity and skips the pairs of tiles that are out of range.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jetjax import kinematics
from jetjax._kernels.blocks import reduce_any
from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation
from jetjax.kinematics import AnyArray

MIN_DISTANCE = 0.01  # a nearer neighbor, such as the particle itself, is excluded
_TILE_SIZE = 128
_TAIL_WIDTHS = 20  # a smooth cone ends this many `smoothing` beyond its radius, at a weight of 2e-9


class ConePoints(NamedTuple):
    """The particles of one event. Each array has shape (particle_count,), and is 0 for padding.

    Attributes:
        is_central: whether a particle sums its neighbors' `central_weight` or `forward_weight`.
    """

    eta: AnyArray
    phi: AnyArray
    mask: AnyArray
    is_central: AnyArray
    central_weight: AnyArray
    forward_weight: AnyArray


def sum_in_cones(points: ConePoints, radius: Any, smoothing: Any = None) -> AnyArray:
    """Return each particle's sum of weight / dR^2 over `MIN_DISTANCE` <= dR <= `radius`.

    With `smoothing`, for JAX arrays, the edge of the cone is a sigmoid of that width in ln dR. The
    sum remains 0 for a particle without a neighbor inside `radius`.
    """
    if kinematics.namespace(*points) is np:
        return _sum_with_tree(points, radius)
    if has_symbolic_shape(points) or len(points.mask) <= 2 * _TILE_SIZE:
        sharp, smooth = jax.checkpoint(_sum_tile)(points, points, radius, smoothing)
    else:
        sharp, smooth = select_implementation(
            points, radius, smoothing, reference=_sum_all_pairs, cpu=_sum_nearby_tiles
        )
    return jnp.where(points.mask & (sharp > 0), smooth, 0)


def map_events(function: Callable[..., Any], *arrays: Any) -> Any:
    """Map over the leading axis. The CPU does so serially, so that each event skips its tiles."""
    return select_implementation(
        *arrays,
        reference=jax.vmap(function),
        cpu=lambda *arrays: lax.map(lambda event: function(*event), arrays),
    )


def _sum_with_tree(points: ConePoints, radius: float) -> np.ndarray:
    from scipy.spatial import KDTree  # slow to import

    # The tree's azimuth is periodic, and must be below its period even after rounding.
    coordinates = np.stack([points.eta, points.phi % (2 * np.pi) % (2 * np.pi)], axis=1)

    def build_tree(rows: np.ndarray) -> KDTree:
        return KDTree(coordinates[rows], boxsize=(0, 2 * np.pi), balanced_tree=False)

    sums = np.zeros(len(coordinates))
    for is_target, weight in (
        (points.is_central, points.central_weight),
        (~points.is_central, points.forward_weight),
    ):
        targets, sources = np.flatnonzero(is_target & points.mask), np.flatnonzero(weight)
        pairs = build_tree(targets).sparse_distance_matrix(
            build_tree(sources), radius, output_type="ndarray"
        )
        distance = np.where(pairs["v"] >= MIN_DISTANCE, pairs["v"], np.inf)
        terms = weight[sources][pairs["j"]] / distance**2
        sums[targets] = np.bincount(pairs["i"], terms, len(targets))
    return sums


def _sum_tile(
    targets: ConePoints, sources: ConePoints, radius: Array, smoothing: Array | None
) -> tuple[Array, Array]:
    """Return the sums over `sources` with a sharp edge, and with `smoothing`."""
    targets = jax.tree.map(lambda x: x[None], targets)
    sources = jax.tree.map(lambda x: x[:, None], sources)
    squared = kinematics.delta_r_squared(targets.eta, targets.phi, sources.eta, sources.phi)
    weight = jnp.where(targets.is_central, sources.central_weight, sources.forward_weight)
    is_resolved = squared >= MIN_DISTANCE**2
    squared = jnp.where(is_resolved, squared, 1)
    terms = jnp.where(is_resolved, weight / squared, 0)
    is_inside = squared <= radius**2
    sharp = jnp.where(is_inside, terms, 0).sum(axis=0)
    if smoothing is None:
        return sharp, sharp
    margin = (jnp.log(radius) - jnp.log(squared) / 2) / jnp.where(smoothing > 0, smoothing, 1)
    edge = jnp.where(smoothing > 0, jax.nn.sigmoid(margin), is_inside.astype(terms.dtype))
    return lax.stop_gradient(sharp), jnp.where(margin > -_TAIL_WIDTHS, terms * edge, 0).sum(axis=0)


def _split_tiles(points: ConePoints) -> ConePoints:
    padding = 0, -len(points.mask) % _TILE_SIZE
    return jax.tree.map(lambda x: jnp.pad(x, padding).reshape(-1, _TILE_SIZE), points)


def _sum_all_pairs(points: ConePoints, radius: Array, smoothing: Array | None) -> Any:
    sum_row = jax.checkpoint(partial(_sum_tile, sources=points, radius=radius, smoothing=smoothing))
    sums = lax.map(sum_row, _split_tiles(points))
    return jax.tree.map(lambda x: x.ravel()[: len(points.mask)], sums)


def _sum_nearby_tiles(points: ConePoints, radius: Array, smoothing: Array | None) -> Any:
    order = jnp.argsort(jnp.where(points.mask, lax.stop_gradient(points.eta), jnp.inf))
    tiles = _split_tiles(jax.tree.map(lambda x: x[order], points))
    eta = lax.stop_gradient(tiles.eta)
    low = jnp.where(tiles.mask, eta, jnp.inf).min(axis=1)
    high = jnp.where(tiles.mask, eta, -jnp.inf).max(axis=1)
    reach = radius if smoothing is None else radius * jnp.exp(_TAIL_WIDTHS * smoothing)
    is_near = jnp.maximum(low[None] - high[:, None], low[:, None] - high[None]) <= reach

    @jax.checkpoint
    def sum_row(row: tuple[ConePoints, Array]) -> Any:
        targets, is_near = row
        zeros = (jnp.zeros_like(targets.eta),) * 2

        @jax.checkpoint
        def add_tile(sums: Any, column: tuple[ConePoints, Array]) -> tuple[Any, None]:
            sources, is_near = column
            terms = lax.cond(
                reduce_any(is_near),
                lambda: _sum_tile(targets, sources, radius, smoothing),
                lambda: zeros,
            )
            return jax.tree.map(jnp.add, sums, terms), None

        return lax.scan(add_tile, zeros, (tiles, is_near))[0]

    sums = lax.map(sum_row, (tiles, is_near))
    return jax.tree.map(
        lambda x: jnp.zeros_like(points.eta).at[order].set(x.ravel()[: len(order)]), sums
    )
