"""The sequential-recombination loop in JAX, for a block of jets at once.

The distance of two particles is min(w_i, w_j) dR_ij^2, with w = pT^(2p). The closest pair always
consists of some particle and its nearest neighbor in angle, so each particle i stores one number:
a lower bound on w_i dR^2 to that neighbor. An iteration computes the true value for the particle
with the lowest bound. If that still beats every other bound the two merge, and otherwise it
becomes the new bound. The result is exact, an iteration costs O(n), and a jet takes one to two
iterations per particle.

With a radius R, the beam is one more neighbor of every particle, at the angle R. An e+e- algorithm
only has another weight and angle; see `definitions.py`.

Arrays have shape (length + 1, jets). Each jet's active particles fill its first rows. The last row
is a sentinel, which takes the writes of a jet that has nothing to write.

On the CPU the same loop is compiled as a single kernel, and only the initialization differs. Long
inputs go to `cpu.py` instead.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax._kernels import rows
from jetjax._kernels.blocks import compute_extents, map_blocks
from jetjax._kernels.clustering.cpu import cluster_events, is_faster_with_tiles
from jetjax._kernels.clustering.definitions import (
    LEADER,
    Direction,
    JetDefinition,
    Particles,
    clamp_finite,
)
from jetjax._kernels.cpu_fusion import compile_as_single_kernel
from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation
from jetjax._kernels.loops import repeat_until_done
from jetjax._kernels.rows import gather_per_jet, scatter_per_jet, select_min

_STEPS_PER_TEST = 16  # iterations between two tests of the loop condition, on an accelerator
_MAX_ANGLES_PER_JET = 2**22  # that the initialization computes at once


class ActiveParticles(NamedTuple):
    """The particles that have not ended. `angles` is a buffer for one particle's dR^2 to them."""

    particles: Particles
    bounds: Array
    counts: Array
    angles: Array


class MergeCandidate(NamedTuple):
    """Each jet's particle of lowest bound, and what happens to it."""

    row: Array
    neighbor_row: Array
    distance: Array
    is_merge: Array
    is_final_jet: Array
    merged: Array  # the momentum of the pair, and its leader
    absorbed_leader: Array  # the leader of the softer particle


class LoopState(NamedTuple):
    active: ActiveParticles
    history: Array
    # The loop applies a candidate and then finds the next. With every read after the writes, XLA
    # updates the arrays in place; in the other order it copies them in each iteration.
    pending: MergeCandidate


def cluster_jets(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
    """Return each constituent's rank, parent and distance, for `p4` of shape (jets, length, 4)."""

    def cluster_blocks(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
        return map_blocks(_cluster_block, mask.sum(axis=1), p4, mask, definition)

    if has_symbolic_shape(mask) or not is_faster_with_tiles(*mask.shape):
        return cluster_blocks(p4, mask, definition)
    return select_implementation(p4, mask, definition, reference=cluster_blocks, cpu=cluster_events)


def _cluster_block(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
    history = p4[..., :3]
    if mask.size:
        history = select_implementation(
            p4,
            mask,
            definition,
            reference=partial(_run_merge_loop, _initialize_in_parallel),
            cpu=compile_as_single_kernel(partial(_run_merge_loop, _initialize_sequentially)),
        )[:-1].swapaxes(0, 1)
    rank, parent, distance = jnp.unstack(history, axis=-1)
    return rank.astype(jnp.int32), parent.astype(jnp.int32), distance


@jax.numpy_rank_promotion("allow")
def _run_merge_loop(
    initialize: Callable[..., ActiveParticles], p4: Array, mask: Array, definition: JetDefinition
) -> Array:
    def merge_step(state: LoopState) -> LoopState:
        active, history = _apply_candidate(state, definition)
        angles, candidate = _find_candidate(active, definition)
        return LoopState(active._replace(angles=angles), history, candidate)

    active = initialize(p4, mask, definition)
    jet_count, length = mask.shape
    sentinel = jnp.full(jet_count, length, jnp.int32)
    false = jnp.full(jet_count, False, bool)
    zero = jnp.full(jet_count, 0, p4.dtype)
    no_op = MergeCandidate(sentinel, sentinel, zero, false, false, jnp.stack([zero] * 5, -1), zero)
    history = jnp.broadcast_to(jnp.array([-1, -1, 0], p4.dtype), (*active.bounds.shape, 3))
    active, history, _ = repeat_until_done(
        lambda state: state.active.counts > 1,
        merge_step,
        LoopState(active, history, no_op),
        _STEPS_PER_TEST,
    )
    last_leader = active.particles.record[0, :, LEADER]
    return _record_end(history, active.counts > 0, last_leader, zero, last_leader, zero)


def _initialize_in_parallel(p4: Array, mask: Array, definition: JetDefinition) -> ActiveParticles:
    """Pack the constituents into the first rows, and compute their exact bounds."""
    jet_count, length = mask.shape
    index = lax.broadcasted_iota(p4.dtype, (jet_count, length, 1), 1)
    row = jnp.where(mask, jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1, length)
    empty = jnp.zeros((length + 1, jet_count, 5), p4.dtype)
    packed = empty.at[row, jnp.arange(jet_count)[:, None]].set(jnp.concatenate([p4, index], -1))
    particles = definition.make_particles(packed)
    count = mask.sum(axis=1, dtype=jnp.int32)
    row = lax.broadcasted_iota(jnp.int32, particles.weight.shape, 0)

    def find_nearest_angle(center: tuple[Direction, Array]) -> Array:
        angles = clamp_finite(definition.compute_angle(particles.direction, center[0]))
        return jnp.where((row < count) & (row != center[1]), angles, jnp.inf).min(axis=0)

    if has_symbolic_shape(mask) or length**2 <= _MAX_ANGLES_PER_JET:
        nearest = jax.vmap(find_nearest_angle)((particles.direction, row))
    else:
        batch_size = _MAX_ANGLES_PER_JET // length
        nearest = lax.map(find_nearest_angle, (particles.direction, row), batch_size=batch_size)
    bounds = definition.compute_distance(particles.weight, nearest)
    return ActiveParticles(particles, bounds, count, nearest)


def _initialize_sequentially(p4: Array, mask: Array, definition: JetDefinition) -> ActiveParticles:
    """Like `_initialize_in_parallel`, at a cost that does not grow with the padding."""
    jet_count, length = mask.shape

    def add_constituent(index: Array, active: ActiveParticles) -> ActiveParticles:
        momentum, is_real = (rows.get_row(x, index, axis=1) for x in (p4, mask))
        record = jnp.concatenate([momentum, jnp.full((jet_count, 1), index, p4.dtype)], axis=1)
        row = jnp.where(is_real, active.counts, length)
        active = active._replace(counts=jnp.where(is_real, active.counts + 1, active.counts))
        active, bound = _insert_particle(active, record, row, is_real, definition)
        return active._replace(bounds=scatter_per_jet(active.bounds, row, bound))

    zeros = jnp.zeros((length + 1, jet_count), p4.dtype)
    direction = (zeros,) * len(jax.eval_shape(definition.compute_direction, p4))
    particles = Particles(jnp.zeros((length + 1, jet_count, 6), p4.dtype), direction, zeros)
    empty = ActiveParticles(particles, zeros, jnp.zeros(jet_count, jnp.int32), zeros)
    return lax.fori_loop(jnp.int32(0), compute_extents(mask).max(), add_constituent, empty)


def _compute_angles_to_center(
    center: Particles, center_row: Array, active: ActiveParticles, definition: JetDefinition
) -> Array:
    def compute_row(_: Array, select_row: rows.RowSelector, row: Array) -> Array:
        others = jax.tree.map(select_row, active.particles.direction)
        angles = clamp_finite(definition.compute_angle(others, center.direction))
        return jnp.where(row == center_row, jnp.inf, angles)

    return rows.update_rows(active.angles, compute_row, active.counts.max())


def _insert_particle(
    active: ActiveParticles, record: Array, row: Array, is_new: Array, definition: JetDefinition
) -> tuple[ActiveParticles, Array]:
    """Write a particle to `row`, update the other bounds, and also return its own bound."""
    particle = definition.make_particles(record)
    row_count = active.counts.max()
    active = active._replace(particles=scatter_per_jet(active.particles, row, particle))
    angles = _compute_angles_to_center(particle, row, active, definition)

    def lower_bounds(bounds: Array, select_row: rows.RowSelector, _: Array) -> Array:
        """The new particle may be nearer to the others than their bounds allow."""
        distances = select_row(active.particles.weight) * select_row(angles)
        return select_min(jnp.where(is_new, distances, jnp.inf), bounds)

    nearest = rows.find_min(angles, lambda other: other < active.counts, row_count)
    bounds = rows.update_rows(active.bounds, lower_bounds, row_count)
    bound = definition.compute_distance(particle.weight, nearest)
    return active._replace(bounds=bounds, angles=angles), bound


def _find_candidate(
    active: ActiveParticles, definition: JetDefinition
) -> tuple[Array, MergeCandidate]:
    particles, bounds, count, _ = active
    row_count = count.max()
    _, row = rows.find_argmin(bounds, count, row_count)
    second_bound = rows.find_min(bounds, lambda other: (other < count) & (other != row), row_count)
    center = gather_per_jet(particles, row)
    angles = _compute_angles_to_center(center, row, active, definition)
    angle, neighbor_row = rows.find_argmin(angles, count, row_count)
    distance = definition.compute_distance(center.weight, angle)
    is_closest = (count > 1) & (distance <= second_bound)
    is_final_jet = is_closest & (angle >= definition.radius_squared)
    neighbor = gather_per_jet(particles.record, neighbor_row)
    neighbor = jnp.where(is_final_jet[:, None], center.record, neighbor)
    merged, absorbed_leader = definition.recombine_pair(center.record, neighbor)
    is_merge = is_closest & ~is_final_jet
    return angles, MergeCandidate(
        row, neighbor_row, distance, is_merge, is_final_jet, merged, absorbed_leader
    )


def _apply_candidate(state: LoopState, definition: JetDefinition) -> tuple[ActiveParticles, Array]:
    """The merged particle takes the pair's lower row, and the last particle the freed row."""
    (particles, bounds, count, angles), history, candidate = state
    row, neighbor_row, distance, is_merge, is_final_jet, merged, absorbed_leader = candidate
    sentinel = bounds.shape[0] - 1
    last_row = jnp.maximum(count - 1, 0)
    merged_row = jnp.where(is_merge, jnp.minimum(row, neighbor_row), sentinel)
    freed_row = jnp.where(is_merge, jnp.maximum(row, neighbor_row), sentinel)
    freed_row = jnp.where(is_final_jet, row, freed_row)
    has_ended = is_merge | is_final_jet
    last = gather_per_jet((particles, bounds), last_row)
    particles, bounds = scatter_per_jet((particles, bounds), freed_row, last)
    active = ActiveParticles(particles, bounds, jnp.where(has_ended, last_row, count), angles)
    active, merged_bound = _insert_particle(active, merged, merged_row, is_merge, definition)
    bounds = scatter_per_jet(
        active.bounds,
        jnp.where(has_ended, merged_row, row),
        jnp.where(is_merge, merged_bound, distance),
    )
    entry = last_row.astype(history.dtype), merged[:, LEADER], distance
    return active._replace(bounds=bounds), _record_end(history, has_ended, absorbed_leader, *entry)


def _record_end(history: Array, has_ended: Array, leader: Array, *entry: Array) -> Array:
    """Write the rank, parent and distance of `leader`, in jets where its cluster `has_ended`."""
    row = jnp.where(has_ended, leader.astype(jnp.int32), history.shape[0] - 1)
    return scatter_per_jet(history, row, jnp.stack(entry, axis=-1))
