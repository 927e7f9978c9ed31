"""Sequential recombination in one launch: one program per jet, with all its state in registers.

This is the lower-bound algorithm of `reference.py`. A cluster stays in the lane of its leading
constituent, and `position` is the row that the reference would hold it in. Ties go to the lowest
position, so both implementations break them in the same way.
"""

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import Array

from jetjax._kernels.clustering.definitions import BEAM_RAPIDITY, JetDefinition, SphericalDefinition
from jetjax._kernels.cuda import launch
from jetjax._kernels.cuda.kinematics import PI, compute_phi, compute_rapidity, safe_divide

_MAX_FLOAT = tl.constexpr(float(np.finfo(np.float32).max))
_INFINITY = tl.constexpr(float("inf"))
_BEAM_RAPIDITY = tl.constexpr(BEAM_RAPIDITY)
_INACTIVE = tl.constexpr(2**30)  # the position of padding, and of a cluster that has ended

_PARTICLES_PER_WARP = 256  # 8 per thread; reductions within one warp need no barrier
_MAX_WARP_COUNT = 16


def cluster_jets(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
    """Return each constituent's rank, parent and distance, for `p4` of shape (jets, length, 4)."""
    jet_count, length = mask.shape
    lane_count = max(launch.WARP_SIZE, triton.next_power_of_2(length))
    results = launch.launch_kernel(
        cluster_kernel,
        [p4, mask, jnp.stack(definition, axis=-1, dtype=jnp.float32)],
        [jax.ShapeDtypeStruct(mask.shape, x) for x in (np.int32, np.int32, np.float32)],
        program_count=jet_count,
        warp_count=min(triton.cdiv(lane_count, _PARTICLES_PER_WARP), _MAX_WARP_COUNT),
        LENGTH=length,
        LANE_COUNT=lane_count,
        IS_SPHERICAL=isinstance(definition, SphericalDefinition),
    )
    return tuple(results)


@triton.jit
def cluster_kernel(
    p4_pointer: tl.tensor,
    mask_pointer: tl.tensor,
    definition_pointer: tl.tensor,
    rank_pointer: tl.tensor,
    parent_pointer: tl.tensor,
    distance_pointer: tl.tensor,
    LENGTH: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    IS_SPHERICAL: tl.constexpr,
) -> None:
    jet = tl.program_id(0).to(tl.int64)
    power = tl.load(definition_pointer + 3 * jet)
    winner_takes_all = tl.load(definition_pointer + 3 * jet + 1) != 0
    radius_squared = tl.load(definition_pointer + 3 * jet + 2)

    lane = tl.arange(0, LANE_COUNT)
    offset = jet * LENGTH + lane
    is_real = tl.load(mask_pointer + offset, lane < LENGTH, other=0) != 0
    px = tl.load(p4_pointer + 4 * offset, is_real, other=0.0)
    py = tl.load(p4_pointer + 4 * offset + 1, is_real, other=0.0)
    pz = tl.load(p4_pointer + 4 * offset + 2, is_real, other=0.0)
    energy = tl.load(p4_pointer + 4 * offset + 3, is_real, other=0.0)
    weight = _compute_weight((px, py, pz, energy), power, IS_SPHERICAL)
    x, y, z = _compute_direction((px, py, pz, energy), IS_SPHERICAL)
    position = tl.where(is_real, tl.cumsum(is_real.to(tl.int32), 0) - 1, _INACTIVE)
    active_count = tl.sum(is_real.to(tl.int32), 0)

    nearest = _find_nearest_angles((x, y, z), position, active_count, IS_SPHERICAL)
    bound = tl.where(is_real, _compute_distance(weight, nearest, radius_squared), _INFINITY)
    rank = tl.where(is_real, 0, -1)
    parent = tl.where(is_real, lane, -1)
    merge_distance = tl.zeros_like(bound)

    while active_count > 1:
        # Refresh the lowest bound. It is the next step if it still beats all the other bounds.
        center_position = _find_first_position(bound == _reduce_min(bound), position)
        is_center = position == center_position
        angles = _compute_angles_to_lane((x, y, z), is_center, IS_SPHERICAL)
        angles = tl.where(is_center | (position == _INACTIVE), _INFINITY, angles)
        angle = _reduce_min(angles)
        distance = _compute_distance(_extract_value(weight, is_center), angle, radius_squared)
        if distance > _reduce_min(tl.where(is_center, _INFINITY, bound)):
            bound = tl.where(is_center, distance, bound)
        else:
            active_count -= 1
            if angle >= radius_squared:  # the cluster is a final jet, and stays its own parent
                has_ended = is_center
                position = tl.where(position == active_count, center_position, position)
            else:
                neighbor_position = _find_first_position(angles == angle, position)
                is_neighbor = position == neighbor_position
                center = _extract_momentum(px, py, pz, energy, is_center)
                neighbor = _extract_momentum(px, py, pz, energy, is_neighbor)
                merged, is_center_softer = _recombine_pair(
                    center, neighbor, winner_takes_all, IS_SPHERICAL
                )
                has_ended = tl.where(is_center_softer, is_center, is_neighbor)
                is_merged = tl.where(is_center_softer, is_neighbor, is_center)
                parent = tl.where(has_ended, tl.max(tl.where(is_merged, lane, 0), 0), parent)

                # The merged cluster takes the lower position, and the last cluster the higher.
                higher_position = tl.maximum(center_position, neighbor_position)
                lower_position = tl.minimum(center_position, neighbor_position)
                position = tl.where(position == active_count, higher_position, position)
                position = tl.where(is_merged, lower_position, position)

                new_weight = _compute_weight(merged, power, IS_SPHERICAL)
                new_direction = _compute_direction(merged, IS_SPHERICAL)
                px = tl.where(is_merged, merged[0], px)
                py = tl.where(is_merged, merged[1], py)
                pz = tl.where(is_merged, merged[2], pz)
                energy = tl.where(is_merged, merged[3], energy)
                weight = tl.where(is_merged, new_weight, weight)
                x = tl.where(is_merged, new_direction[0], x)
                y = tl.where(is_merged, new_direction[1], y)
                if IS_SPHERICAL:
                    z = tl.where(is_merged, new_direction[2], z)

                # It may be nearer to the others than their bounds allow.
                is_other = ~(is_center | is_neighbor | (position == _INACTIVE))
                angles = _compute_angles((x, y, z), new_direction, IS_SPHERICAL)
                bound = tl.where(is_other & (weight * angles < bound), weight * angles, bound)
                angle = _reduce_min(tl.where(is_other, angles, _INFINITY))
                new_bound = _compute_distance(new_weight, angle, radius_squared)
                bound = tl.where(is_merged, new_bound, bound)
            position = tl.where(has_ended, _INACTIVE, position)
            bound = tl.where(has_ended, _INFINITY, bound)
            rank = tl.where(has_ended, active_count, rank)
            merge_distance = tl.where(has_ended, distance, merge_distance)

    tl.store(rank_pointer + offset, rank, lane < LENGTH)
    tl.store(parent_pointer + offset, parent, lane < LENGTH)
    tl.store(distance_pointer + offset, merge_distance, lane < LENGTH)


@triton.jit
def _compute_scale_squared(p4: tl.tuple, IS_SPHERICAL: tl.constexpr) -> tl.tensor:
    scale_squared = p4[3] * p4[3] if IS_SPHERICAL else p4[0] * p4[0] + p4[1] * p4[1]
    return tl.maximum(scale_squared, 1e-30)


@triton.jit
def _compute_weight(p4: tl.tuple, power: tl.tensor, IS_SPHERICAL: tl.constexpr) -> tl.tensor:
    weight = _compute_scale_squared(p4, IS_SPHERICAL)
    if power == -1:
        weight = 1.0 / weight
    elif power == 0:
        weight = tl.zeros_like(weight) + 1.0
    elif power != 1:
        weight = tl.exp(power * tl.log(weight))
    return weight


@triton.jit
def _compute_direction(p4: tl.tuple, IS_SPHERICAL: tl.constexpr) -> tl.tuple:
    """Return a unit vector, or else the rapidity, the azimuth and an unused zero."""
    px, py, pz, energy = p4
    pt_squared = px * px + py * py
    if IS_SPHERICAL:
        norm = tl.sqrt(pt_squared + pz * pz)
        x, y = safe_divide(px, norm), safe_divide(py, norm)
        z = tl.where(norm == 0, 1.0, safe_divide(pz, norm))
    else:
        is_along_beam = (pt_squared == 0) & (energy <= tl.abs(pz))
        beam_rapidity = tl.where(pz > 0, _BEAM_RAPIDITY, -_BEAM_RAPIDITY)
        x = tl.where(is_along_beam, beam_rapidity, compute_rapidity(pt_squared, pz, energy))
        y, z = compute_phi(px, py), tl.zeros_like(px)
    return x, y, z


@triton.jit
def _find_nearest_angles(
    direction: tl.tuple, position: tl.tensor, active_count: tl.tensor, IS_SPHERICAL: tl.constexpr
) -> tl.tensor:
    """Return each particle's angle to its nearest neighbor."""
    nearest = tl.full(position.shape, _INFINITY, tl.float32)
    for other_position in range(active_count):
        is_other = position == other_position
        angles = _compute_angles_to_lane(direction, is_other, IS_SPHERICAL)
        nearest = tl.where(is_other, nearest, tl.minimum(nearest, angles))
    return nearest


@triton.jit
def _recombine_pair(
    first: tl.tuple, second: tl.tuple, winner_takes_all: tl.tensor, IS_SPHERICAL: tl.constexpr
) -> tl.tuple:
    """Return the merged momentum, and whether `first` is the softer input."""
    first_squared = _compute_scale_squared(first, IS_SPHERICAL)
    second_squared = _compute_scale_squared(second, IS_SPHERICAL)
    is_first_softer = first_squared < second_squared
    first_factor, second_factor = 1.0, 1.0
    if winner_takes_all:  # the harder input, scaled to the sum of both pT or energies
        softer = tl.minimum(first_squared, second_squared)
        factor = 1.0 + tl.sqrt(softer / tl.maximum(first_squared, second_squared))
        first_factor = tl.where(is_first_softer, 0.0, factor)
        second_factor = tl.where(is_first_softer, factor, 0.0)
    px = first_factor * first[0] + second_factor * second[0]
    py = first_factor * first[1] + second_factor * second[1]
    pz = first_factor * first[2] + second_factor * second[2]
    energy = first_factor * first[3] + second_factor * second[3]
    return (px, py, pz, energy), is_first_softer


@triton.jit
def _compute_angles(direction: tl.tuple, center: tl.tuple, IS_SPHERICAL: tl.constexpr) -> tl.tensor:
    """Return dR^2 or 2 (1 - cos theta), which is symmetric in its two particles to the last bit."""
    delta_x, delta_y = direction[0] - center[0], tl.abs(direction[1] - center[1])
    if IS_SPHERICAL:
        delta_z = direction[2] - center[2]
        angles = delta_x * delta_x + delta_y * delta_y + delta_z * delta_z
    else:
        delta_y = tl.minimum(delta_y, 2 * PI - delta_y)
        angles = delta_x * delta_x + delta_y * delta_y
    return _clamp_finite(angles)


@triton.jit
def _compute_angles_to_lane(
    direction: tl.tuple, is_center: tl.tensor, IS_SPHERICAL: tl.constexpr
) -> tl.tensor:
    x, y = _extract_value(direction[0], is_center), _extract_value(direction[1], is_center)
    z = _extract_value(direction[2], is_center) if IS_SPHERICAL else 0.0
    return _compute_angles(direction, (x, y, z), IS_SPHERICAL)


@triton.jit
def _compute_distance(weight: tl.tensor, angle: tl.tensor, radius_squared: tl.tensor) -> tl.tensor:
    return _clamp_finite(weight * tl.minimum(angle, radius_squared))


@triton.jit
def _clamp_finite(values: tl.tensor) -> tl.tensor:
    """Map NaN and infinity to the largest float, which sorts before padding, so the loop ends."""
    return tl.where(values < _MAX_FLOAT, values, _MAX_FLOAT)


# An integer reduction over a warp is one instruction, and a float reduction is five shuffles.
# So these functions reduce bit patterns.


@triton.jit
def _reduce_min(values: tl.tensor) -> tl.tensor:
    """Return the minimum of non-negative floats, which sort as their bit patterns do."""
    return tl.min(values.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)


@triton.jit
def _find_first_position(is_candidate: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(is_candidate, position, _INACTIVE), 0)


@triton.jit
def _extract_value(values: tl.tensor, is_selected: tl.tensor) -> tl.tensor:
    """Return the value of the one selected lane."""
    bits = tl.where(is_selected, values.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, 0).to(tl.float32, bitcast=True)


@triton.jit
def _extract_momentum(
    px: tl.tensor, py: tl.tensor, pz: tl.tensor, energy: tl.tensor, is_selected: tl.tensor
) -> tl.tuple:
    return (
        _extract_value(px, is_selected),
        _extract_value(py, is_selected),
        _extract_value(pz, is_selected),
        _extract_value(energy, is_selected),
    )
