"""One-pass axes in one launch. Each program iterates one set of axes until that set converges."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jetjax._kernels.constituent_sums import ConstituentBlock
from jetjax._kernels.cuda import launch
from jetjax._kernels.cuda.kinematics import PI, safe_divide
from jetjax._kernels.loops import MAX_STEPS
from jetjax._kernels.one_pass import reference
from jetjax._kernels.points import Points

_ACCURACY = tl.constexpr(reference.ACCURACY)
_MAX_STEPS = tl.constexpr(MAX_STEPS)

_DISTANCES_PER_WARP = 512
_MAX_WARP_COUNT = 16


def optimize_axes(constituents: ConstituentBlock, seeds: Points, beta: Array) -> Points:
    """Return what `reference.optimize_axes` does."""
    length, jet_count = constituents.points.pt.shape
    lane_count = max(launch.WARP_SIZE, triton.next_power_of_2(length))
    axis_count = seeds.pt.shape[1]
    row_count = triton.next_power_of_2(axis_count)
    warp_count = triton.cdiv(row_count * lane_count, _DISTANCES_PER_WARP)
    if warp_count > 2 * _MAX_WARP_COUNT:  # the distances would not fit in registers
        return reference.optimize_axes(constituents, seeds, beta)
    # From (3, orders, axes, ..., jets) to (orders, ..., jets, 3, axes): one row per program.
    axes = jnp.moveaxis(jnp.stack(seeds), (0, 2), (-2, -1))
    betas = jnp.broadcast_to(beta, axes.shape[:-2])
    (moved,) = launch.launch_kernel(
        one_pass_kernel,
        [jnp.stack(constituents.points).transpose(2, 0, 1), axes, betas, jnp.int32([jet_count])],
        [jax.ShapeDtypeStruct(axes.shape, axes.dtype)],
        program_count=betas.size,
        warp_count=min(warp_count, _MAX_WARP_COUNT),
        LENGTH=length,
        LANE_COUNT=lane_count,
        AXIS_COUNT=axis_count,
        ROW_COUNT=row_count,
    )
    return Points(*jnp.moveaxis(moved, (-2, -1), (0, 2)))


@triton.jit
def one_pass_kernel(
    particle_pointer: tl.tensor,
    seed_pointer: tl.tensor,
    beta_pointer: tl.tensor,
    jet_count_pointer: tl.tensor,
    axis_pointer: tl.tensor,
    LENGTH: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    AXIS_COUNT: tl.constexpr,
    ROW_COUNT: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    exponent = 0.5 * tl.load(beta_pointer + program) - 1

    # Particles lie along the columns of each tile, and axes along its rows.
    lane = tl.arange(0, LANE_COUNT)[None, :]
    particle_pointer += program % tl.load(jet_count_pointer) * 3 * LENGTH + lane
    pt = tl.load(particle_pointer, lane < LENGTH, other=0.0)
    rapidity = tl.load(particle_pointer + LENGTH, lane < LENGTH, other=0.0)
    phi = tl.load(particle_pointer + 2 * LENGTH, lane < LENGTH, other=0.0)

    row = tl.arange(0, ROW_COUNT)[:, None]
    offset = program * 3 * AXIS_COUNT + row
    axis_pt = tl.load(seed_pointer + offset, row < AXIS_COUNT, other=0.0)
    axis_rapidity = tl.load(seed_pointer + offset + AXIS_COUNT, row < AXIS_COUNT, other=0.0)
    axis_phi = tl.load(seed_pointer + offset + 2 * AXIS_COUNT, row < AXIS_COUNT, other=0.0)
    min_shift = _ACCURACY * tl.sum((axis_pt != 0).to(tl.float32))

    remaining_steps = tl.where(min_shift > 0, _MAX_STEPS, 0)
    while remaining_steps > 0:
        delta_rapidity = rapidity - axis_rapidity
        delta_phi = phi - axis_phi
        delta_phi -= 2 * PI * tl.floor(delta_phi * (0.5 / PI) + 0.5)
        angles = delta_rapidity * delta_rapidity + delta_phi * delta_phi
        angles = tl.where(axis_pt == 0, 1e18, angles)
        nearest = tl.min(angles, 0, keep_dims=True)
        nearest_row = tl.min(tl.where(angles == nearest, row, ROW_COUNT), 0, keep_dims=True)

        weight = pt * tl.exp(exponent * tl.log(nearest + _ACCURACY * _ACCURACY))
        weights = tl.where((row == nearest_row) & (pt != 0), weight, 0.0)
        total = tl.sum(weights, 1, keep_dims=True)
        rapidity_step = safe_divide(tl.sum(weights * delta_rapidity, 1, keep_dims=True), total)
        phi_step = safe_divide(tl.sum(weights * delta_phi, 1, keep_dims=True), total)
        axis_rapidity += rapidity_step
        axis_phi += phi_step
        shift = tl.sum(tl.sqrt(rapidity_step * rapidity_step + phi_step * phi_step))
        remaining_steps = tl.where(shift >= min_shift, remaining_steps - 1, 0)

    tl.store(axis_pointer + offset, axis_pt, row < AXIS_COUNT)
    tl.store(axis_pointer + offset + AXIS_COUNT, axis_rapidity, row < AXIS_COUNT)
    tl.store(axis_pointer + offset + 2 * AXIS_COUNT, axis_phi, row < AXIS_COUNT)
