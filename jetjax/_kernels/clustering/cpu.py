"""Sequential recombination of a whole event on a CPU, in which a search visits few particles.

This is the lower-bound algorithm of `reference.py`, for one event at a time, with a spatial index.
The particles are sorted into tiles of `_TILE_SIZE` neighbors. Each tile stores its bounding box,
its lowest weight and its lowest bound, so a search skips the tiles that cannot hold a nearer
particle. A cluster stays at the index of its leader, and its tile's box grows to contain it.

A merge leaves the other bounds unchanged. Instead, the bound of a merged cluster covers all of its
pairs, including those whose distance has the other particle's weight.

Distances are compared as integers: non-negative floats sort as their bit patterns do, and LLVM
vectorizes an integer minimum.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax import kinematics
from jetjax._kernels.clustering.definitions import (
    BEAM_RAPIDITY,
    LEADER,
    Direction,
    JetDefinition,
    clamp_finite,
)
from jetjax._kernels.cpu_fusion import compile_as_single_kernel, compute_once
from jetjax._kernels.rows import get_row, select_min, set_row, to_bits

_TILE_SIZE = 32
_INDEX_BITS = 15  # of a sort key; enough for `MAX_PADDED_LENGTH` and one more tile

# The fields of a particle that follow its record. A search treats any weight below the floor as
# the floor, which is 0 for a merged cluster, and otherwise the particle's own weight.
_WEIGHT, _WEIGHT_FLOOR, _DIRECTION = 6, 7, 8


class TiledEvent(NamedTuple):
    """The particles, and each tile's bounding box and lowest weight.

    Attributes:
        table: of shape (tiles, fields, tile size). Padding and ended clusters have an infinite
            weight, and the first fields of an ended cluster are its rank, parent and distance. It
            is one array because, with several cores, XLA interprets the merge loop of a long event
            and would hand the update of each array to another thread.
    """

    table: Array
    lows: Direction
    highs: Direction
    min_weight: Array


class Candidate(NamedTuple):
    """The particle whose bound was refreshed last, and the lowest of the other bounds.

    Attributes:
        bounds, min_bounds: per particle and per tile; infinite at `particle`.
        neighbor: equal to `particle` if the beam is nearest.
    """

    bounds: Array
    min_bounds: Array
    particle: Array
    neighbor: Array
    distance: Array
    next_index: Array
    next_bound: Array


class Merge(NamedTuple):
    """The next step. A final jet is its own `absorbed` cluster."""

    record: Array
    absorbed: Array


def is_faster_with_tiles(jet_count: int, length: int) -> bool:
    """Return whether `cluster_events` beats the reference loop, which is vectorized over jets."""
    return length > (512 if jet_count < 32 else 1024)


def cluster_events(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
    """Return each constituent's rank, parent and distance, for `p4` of shape (jets, length, 4)."""
    with jax.numpy_rank_promotion("allow"):
        return lax.map(lambda x: _cluster_event(*x), (p4, mask, definition))


def _cluster_event(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
    length = len(mask)
    padding = _TILE_SIZE - length % _TILE_SIZE
    p4, mask = jnp.pad(p4, [(0, padding), (0, 0)]), jnp.pad(mask, (0, padding))
    count = mask.sum(dtype=jnp.int32)
    order = _sort_into_tiles(p4, mask, count)
    event = _build_event(p4[order], count, definition)
    table = compile_as_single_kernel(_run_merge_loop)(event, count, definition)
    index = jnp.arange(len(order), dtype=jnp.int32)
    position = jnp.zeros_like(order).at[order].set(index)[:length]
    rank, parent, distance, weight = (table[:, x].ravel()[position] for x in (0, 1, 2, _WEIGHT))
    is_last = weight < jnp.inf
    rank = jnp.where(is_last, 0, rank.astype(jnp.int32))
    parent = order[jnp.where(is_last, position, parent.astype(jnp.int32))]
    mask = mask[:length]
    return (
        jnp.where(mask, rank, -1),
        jnp.where(mask, parent, -1),
        jnp.where(mask & ~is_last, distance, 0),
    )


def _sort_into_tiles(p4: Array, mask: Array, count: Array) -> Array:
    """Return an order by strips in rapidity and then by azimuth, with the padding last."""
    index = jnp.arange(len(mask), dtype=jnp.int32)

    def quantize_coordinate(values: Array, limit: float, bits: int) -> Array:
        return jnp.clip(((values / limit + 1) * 2 ** (bits - 1)).astype(jnp.int32), 0, 2**bits - 1)

    def sort_by_key(keys: Array, indices: Array) -> Array:
        """XLA sorts a single integer array several times as fast as keys with values."""
        return lax.sort(keys << _INDEX_BITS | indices, is_stable=False) % 2**_INDEX_BITS

    order = sort_by_key(
        jnp.where(mask, quantize_coordinate(kinematics.rapidity(p4), 8, 15), 2**15), index
    )
    tiles_per_strip = jnp.sqrt(count / _TILE_SIZE).astype(jnp.int32) + 1
    strip = index // (tiles_per_strip * _TILE_SIZE)
    keys = strip << 10 | quantize_coordinate(kinematics.phi(p4), pi, 10)[order]
    return sort_by_key(jnp.where(index < count, keys, 2**15), order)


def _make_fields(record: Array, is_merged: bool, definition: JetDefinition) -> list[Array]:
    """Return fields with which a search finds a particle, even if its momentum is not finite."""
    record, direction, weight = definition.make_particles(record)
    direction = tuple(-select_min(-select_min(x, BEAM_RAPIDITY), BEAM_RAPIDITY) for x in direction)
    weight = jnp.maximum(clamp_finite(weight), jnp.finfo(weight.dtype).tiny)
    floor = jnp.zeros_like(weight) if is_merged else weight
    return [*jnp.unstack(record, axis=-1), weight, floor, *direction]


def _build_event(p4: Array, count: Array, definition: JetDefinition) -> TiledEvent:
    index = jnp.arange(len(p4), dtype=jnp.int32)
    fields = _make_fields(jnp.column_stack([p4, index.astype(p4.dtype)]), False, definition)
    table = jnp.stack(
        [jnp.where(index < count, x, jnp.inf).reshape(-1, _TILE_SIZE) for x in fields], 1
    )
    directions = jnp.unstack(table[:, _DIRECTION:], axis=1)
    lows = tuple(x.min(axis=1) for x in directions)
    highs = tuple(jnp.where(x < jnp.inf, x, -jnp.inf).max(axis=1) for x in directions)
    return TiledEvent(table, lows, highs, table[:, _WEIGHT].min(axis=1))


def _run_merge_loop(event: TiledEvent, count: Array, definition: JetDefinition) -> Array:
    """Return the table once one cluster is left.

    Each iteration applies the pending merge and then finds the next, as in `reference.py`.
    """
    weight = event.table[:, _WEIGHT].ravel()
    infinity = to_bits(jnp.array(jnp.inf, weight.dtype))

    def merge_step(step: Array, state: tuple) -> tuple:
        event, candidate, merge = state
        event = _apply_merge(event, merge, count - step, candidate.distance, definition)
        # The first refresh removes the absorbed cluster's bound, and searches from the survivor.
        survivor = merge.record[LEADER].astype(jnp.int32)
        candidate = candidate._replace(
            particle=merge.absorbed,
            distance=infinity,
            next_index=jnp.where(survivor == merge.absorbed, candidate.next_index, survivor),
            next_bound=zero,
        )
        refresh = partial(_refresh_next_bound, event, definition)
        candidate = lax.while_loop(lambda x: x.distance > x.next_bound, refresh, candidate)
        pair = (
            _get_fields(event.table, x)[:_WEIGHT] for x in (candidate.particle, candidate.neighbor)
        )
        record, absorbed = definition.recombine_pair(*pair)
        return event, candidate, Merge(record, absorbed.astype(jnp.int32))

    # Every bound starts at 0. The first step ends the last entry, which is always padding.
    zero, last = jnp.zeros_like(infinity), jnp.int32(len(weight) - 1)
    bounds, min_bounds = (
        jnp.where(x < jnp.inf, zero, infinity) for x in (weight, event.min_weight)
    )
    candidate = Candidate(bounds, min_bounds, last, last, zero, jnp.int32(0), zero)
    merge = Merge(jnp.array([0, 0, 0, 0, len(weight) - 1], weight.dtype), last)
    return lax.fori_loop(jnp.int32(0), count, merge_step, (event, candidate, merge))[0].table


def _apply_merge(
    event: TiledEvent, merge: Merge, rank: Array, distance: Array, definition: JetDefinition
) -> TiledEvent:
    dtype, survivor = event.table.dtype, merge.record[LEADER].astype(jnp.int32)
    merged = compute_once(lambda x: jnp.stack(_make_fields(x, True, definition)), merge.record)
    history = rank.astype(dtype), merge.record[LEADER], lax.bitcast_convert_type(distance, dtype)
    ended = jnp.pad(jnp.stack(history), (0, _WEIGHT - 2), constant_values=jnp.inf)
    table = event.table
    for index, fields in ((survivor, merged), (merge.absorbed, ended)):
        table = lax.dynamic_update_slice(table, fields[None, :, None], _locate_fields(index))
    tile = _get_tile_index(survivor)

    def extend_box(limits: Direction, function: Any) -> Direction:
        pairs = zip(limits, merged[_DIRECTION:], strict=True)
        return tuple(set_row(x, tile, function(get_row(x, tile), value)) for x, value in pairs)

    def get_weights(tile: Array) -> Array:
        return get_row(table, tile)[_WEIGHT]

    min_weight = _update_tile_minima(event.min_weight, get_weights, survivor, merge.absorbed)
    return TiledEvent(
        table, extend_box(event.lows, jnp.minimum), extend_box(event.highs, jnp.maximum), min_weight
    )


def _refresh_next_bound(event: TiledEvent, definition: JetDefinition, last: Candidate) -> Candidate:
    """Store the distance of the `last` candidate as its bound, and search from the next."""
    index = last.next_index
    infinity = to_bits(jnp.array(jnp.inf, event.min_weight.dtype))
    bounds = set_row(set_row(last.bounds, last.particle, last.distance), index, infinity)
    min_bounds = _update_tile_minima(
        last.min_bounds, partial(_get_tile, bounds), last.particle, index
    )
    distance, neighbor = _find_nearest(event, definition, index)
    next_bound, tile = _find_argmin(min_bounds)
    next_index = tile * _TILE_SIZE + _find_first(_get_tile(bounds, tile), next_bound)
    return Candidate(bounds, min_bounds, index, neighbor, distance, next_index, next_bound)


def _find_nearest(
    event: TiledEvent, definition: JetDefinition, index: Array
) -> tuple[Array, Array]:
    """Return the lowest distance of particle `index`, and its neighbor or, for the beam, itself."""
    weight, floor, *center = compute_once(lambda x: _get_fields(event.table, x)[_WEIGHT:], index)

    def compute_distances(angle: Array, other_weight: Array) -> Array:
        pair_weight = select_min(jnp.where(other_weight < floor, floor, other_weight), weight)
        is_candidate = (angle < definition.radius_squared) & (other_weight < jnp.inf)
        return to_bits(jnp.where(is_candidate, clamp_finite(pair_weight * angle), jnp.inf))

    # A tile's key is a lower bound on its distances, with its index in the lowest bits.
    box_angles = definition.compute_box_angle(tuple(center), event.lows, event.highs)
    keys = compute_distances(box_angles, event.min_weight)
    tile_mask = 2 ** (len(keys) - 1).bit_length() - 1
    keys = keys & ~tile_mask | jnp.arange(len(keys), dtype=keys.dtype)
    keys = compute_once(lambda x: x, keys)

    def visit_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, distance, neighbor = state
        tile = (key & tile_mask).astype(jnp.int32)

        def compute_tile_distances(tile: Array) -> Array:
            other_weight, _, *others = get_row(event.table, tile)[_WEIGHT:]
            is_center = jnp.arange(_TILE_SIZE, dtype=jnp.int32) == index - tile * _TILE_SIZE
            other_weight = jnp.where(is_center, jnp.inf, other_weight)
            angles = definition.compute_angle(tuple(others), tuple(center))
            return compute_distances(angles, other_weight)

        tile_distance, lane = _find_argmin(compute_once(compute_tile_distances, tile))
        neighbor = jnp.where(tile_distance < distance, tile * _TILE_SIZE + lane, neighbor)
        next_key = _find_min(jnp.where(keys > key, keys, jnp.iinfo(keys.dtype).max))
        return next_key, jnp.minimum(tile_distance, distance), neighbor

    state = _find_min(keys), to_bits(weight * definition.radius_squared), index
    _, distance, neighbor = lax.while_loop(lambda x: x[0] & ~tile_mask < x[1], visit_tile, state)
    return jnp.minimum(distance, to_bits(jnp.finfo(weight.dtype).max)), neighbor


def _update_tile_minima(
    minima: Array, get_values: Callable[[Array], Array], *indices: Array
) -> Array:
    """Recompute the minimum of the non-negative `get_values(tile)` in the tile of each index."""
    for tile in map(_get_tile_index, indices):
        minimum = _find_min(to_bits(get_values(tile)))
        minima = set_row(minima, tile, lax.bitcast_convert_type(minimum, minima.dtype))
    return minima


def _find_min(values: Array) -> Array:
    """Reduce at most 32 values: XLA turns a longer reduction into windows, which are slow."""
    chunks = [values[start : start + 32] for start in range(0, len(values) - 32, 32)]
    return reduce(jnp.minimum, chunks, values[-32:]).min()


def _find_argmin(values: Array) -> tuple[Array, Array]:
    minimum = _find_min(values)
    return minimum, _find_first(values, minimum)


def _find_first(values: Array, value: Array) -> Array:
    index = jnp.arange(len(values), dtype=jnp.int32)
    return _find_min(jnp.where(values == value, index, len(values)))


def _get_tile(values: Array, tile: Array) -> Array:
    return get_row(values.reshape(-1, _TILE_SIZE), tile)


def _get_tile_index(index: Array) -> Array:
    return lax.div(index, jnp.int32(_TILE_SIZE))


def _locate_fields(index: Array) -> tuple[Array, Array, Array]:
    return _get_tile_index(index), jnp.int32(0), lax.rem(index, jnp.int32(_TILE_SIZE))


def _get_fields(table: Array, index: Array) -> Array:
    return lax.dynamic_slice(table, _locate_fields(index), (1, table.shape[1], 1))[0, :, 0]
