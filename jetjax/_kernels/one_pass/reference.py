"""The iteration of fjcontrib's one-pass axes. Jets lie along the last axis of every array."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from jetjax import kinematics
from jetjax._kernels.constituent_sums import ConstituentBlock
from jetjax._kernels.cpu_fusion import compute_once
from jetjax._kernels.loops import repeat_differentiably
from jetjax._kernels.points import Points, find_nearest_axis

ACCURACY = 1e-4  # the mean shift in dR at which the axes stop, as in fjcontrib


class _IterationState(NamedTuple):
    axes: Points
    is_moving: Bool[Array, "*batch"]


def optimize_axes(constituents: ConstituentBlock, seeds: Points, beta: ArrayLike) -> Points:
    """Move the axes towards a local minimum of N-subjettiness, in at most 1,000 iterations.

    The axes stop short of their fixed point, so gradients are taken through the iterations.

    Args:
        seeds: of shape (orders, axes, ..., jets). Each order iterates until it converges.
        beta: the angular exponent, which broadcasts against (..., jets).
    """

    def optimize_order(seeds: Points) -> Points:
        start = _IterationState(seeds, jnp.ones(seeds.pt.shape[1:], bool))
        step = partial(_move_axes, constituents, beta)
        return repeat_differentiably(lambda state: state.is_moving, step, start).axes

    return lax.map(optimize_order, seeds)


@jax.numpy_rank_promotion("allow")
def _move_axes(
    constituents: ConstituentBlock, beta: ArrayLike, state: _IterationState
) -> _IterationState:
    """Move each axis to the mean of its constituents, weighted by pT dR^(beta - 2)."""
    axes, is_moving = state
    total, *moments = constituents.sum_terms(partial(_compute_moments, axes, beta))
    rapidity_step, phi_step = (
        jnp.where(is_moving, kinematics.safe_divide(x, total), 0) for x in moments
    )
    moved = axes._replace(rapidity=axes.rapidity + rapidity_step, phi=axes.phi + phi_step)
    shifts = jnp.sqrt(lax.stop_gradient(rapidity_step**2 + phi_step**2))
    min_shift = ACCURACY * (axes.pt != 0).sum(axis=0, dtype=shifts.dtype)
    return _IterationState(moved, is_moving & (shifts.sum(axis=0) >= min_shift) & (min_shift > 0))


def _compute_moments(axes: Points, beta: ArrayLike, particle: Points) -> tuple[Array, Array, Array]:
    """Return a particle's weight for each axis, and the weight times its offsets from the axis."""
    angle_squared, is_nearest = find_nearest_axis(particle, axes)
    angle_squared = jnp.where(particle.pt == 0, 1, angle_squared + ACCURACY**2)
    weight = particle.pt * kinematics.power(angle_squared, beta / 2 - 1)
    weights = compute_once(lambda weight: jnp.where(is_nearest, weight, 0), weight)
    delta_phi = kinematics.delta_phi(particle.phi, axes.phi)
    return weights, weights * (particle.rapidity - axes.rapidity), weights * delta_phi
