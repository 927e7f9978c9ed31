"""Particles and axes as points in rapidity and azimuth, and each particle's nearest axis.

Axes lie along the first dimension of their arrays, and the others broadcast against the particles'.
There are few axes, so loops over them are unrolled. XLA fuses those into one loop over the
particles, whereas it would store the operand of a reduction.
"""

from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax import kinematics
from jetjax._kernels.cpu_fusion import compute_once
from jetjax._kernels.rows import select_min


class Points(NamedTuple):
    """Constituents or axes. Padding has zero pT."""

    pt: Array
    rapidity: Array
    phi: Array

    @classmethod
    def from_p4(cls, p4: kinematics.P4) -> Self:
        return cls(kinematics.pt(p4), kinematics.rapidity(p4), kinematics.phi(p4))


class NearestAxis(NamedTuple):
    """Each particle's dR^2 to its nearest axis, and that axis as a one-hot mask over the axes."""

    angle_squared: Array
    is_nearest: Array


@jax.custom_jvp
@jax.numpy_rank_promotion("allow")
def find_nearest_axis(particles: Points, axes: Points) -> NearestAxis:
    """Return each particle's nearest axis. A tie goes to the first axis."""

    def compute_angles(axes: Points) -> Array:
        rapidity = jnp.where(axes.pt == 0, 1e9, axes.rapidity)  # padding is never the nearest
        return kinematics.delta_r_squared(*particles[1:], rapidity, axes.phi)

    angles = compute_once(compute_angles, axes)
    angle_squared = compute_once(lambda x: reduce(select_min, jnp.unstack(x)), angles)
    min_angle, *other_angles = jnp.unstack(angles)
    index = jnp.zeros(min_angle.shape, jnp.int32)
    for axis_index, angle in enumerate(other_angles, start=1):
        index = jnp.where(angle < min_angle, axis_index, index)
        min_angle = select_min(angle, min_angle)
    return NearestAxis(angle_squared, index == lax.broadcasted_iota(jnp.int32, angles.shape, 0))


@find_nearest_axis.defjvp
@jax.numpy_rank_promotion("allow")
def _(
    primals: tuple[Points, Points], tangents: tuple[Points, Points]
) -> tuple[NearestAxis, NearestAxis]:
    # Differentiate one distance per particle, not one per particle and axis.
    nearest = find_nearest_axis(*primals)

    def recompute_angle(particles: Points, axes: Points) -> NearestAxis:
        axis = (jnp.where(nearest.is_nearest, x, 0).sum(axis=0) for x in axes[1:])
        return nearest._replace(angle_squared=kinematics.delta_r_squared(*particles[1:], *axis))

    return nearest, jax.jvp(recompute_angle, primals, tangents)[1]
