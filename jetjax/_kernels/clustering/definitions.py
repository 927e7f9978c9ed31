"""The distance measures and recombination schemes, which the JAX implementations share.

A particle's *record* holds px, py, pz, E, the index of its leading constituent, and its squared
scale: pT^2 at a hadron collider, and E^2 at a lepton collider.
"""

from math import pi
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jetjax import kinematics
from jetjax._kernels.rows import select_min

LEADER, SCALE_SQUARED = 4, 5  # indices in a record
BEAM_RAPIDITY = 1e5  # of a massless particle of zero pT, as in FastJet

Direction = tuple[Array, ...]


class Particles(NamedTuple):
    record: Array
    direction: Direction
    weight: Array


class JetDefinition(NamedTuple):
    """The distance min(w_i, w_j) angle_ij, where w = pT^(2 power) and the angle is dR^2.

    Each attribute has a value per jet, so that one executable serves every algorithm.

    Attributes:
        radius_squared: the angle of the beam to every particle; infinite for exclusive clustering.
    """

    power: Array
    winner_takes_all: Array
    radius_squared: Array

    @staticmethod
    def compute_scale_squared(p4: Array) -> Array:
        return kinematics.pt_squared(p4)

    @staticmethod
    def compute_direction(p4: Array) -> Direction:
        pz = p4[..., 2]
        is_along_beam = (kinematics.pt_squared(p4) == 0) & (p4[..., 3] <= abs(pz))
        beam_rapidity = BEAM_RAPIDITY * jnp.where(pz > 0, 1, -1).astype(pz.dtype)
        return jnp.where(is_along_beam, beam_rapidity, kinematics.rapidity(p4)), kinematics.phi(p4)

    @staticmethod
    def compute_angle(first: Direction, second: Direction) -> Array:
        return kinematics.delta_r_squared(*first, *second)

    @staticmethod
    def compute_box_angle(center: Direction, lows: Direction, highs: Direction) -> Array:
        """Return the angle from `center` to the nearest point between `lows` and `highs`."""
        rapidity_gap, phi_gap = map(_compute_gap, center, lows, highs, strict=True)
        wrapped_gap = 2 * pi + select_min(center[1] - highs[1], lows[1] - center[1])
        return rapidity_gap**2 + select_min(phi_gap, wrapped_gap) ** 2

    def compute_weight(self, scale_squared: Array) -> Array:
        for_unit_power = jnp.where(self.power > 0, scale_squared, 1 / scale_squared)
        return jnp.where(
            abs(self.power) == 1, for_unit_power, jnp.exp(self.power * jnp.log(scale_squared))
        )

    def compute_distance(self, weight: Array, angle: Array) -> Array:
        return clamp_finite(weight * select_min(angle, self.radius_squared))

    def make_particles(self, record: Array) -> Particles:
        """Complete each `record`, which ends with the leader, and derive the other fields."""
        p4 = record[..., :4]
        scale_squared = jnp.maximum(self.compute_scale_squared(p4), 1e-30)
        record = jnp.concatenate([record, scale_squared[..., None]], axis=-1)
        return Particles(record, self.compute_direction(p4), self.compute_weight(scale_squared))

    def recombine_pair(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Return the merged momentum with its leader, and the leader of the softer record."""
        # Compare stored values: XLA recomputes a value per use, and may round each differently.
        is_first_softer = (first[..., SCALE_SQUARED] < second[..., SCALE_SQUARED])[..., None]
        harder = jnp.where(is_first_softer, second, first)
        softer = jnp.where(is_first_softer, first, second)
        ratio = jnp.sqrt(softer[..., SCALE_SQUARED] / harder[..., SCALE_SQUARED])[..., None]
        addend = jnp.where(self.winner_takes_all[..., None], harder * ratio, softer)
        return (harder + jnp.where(jnp.arange(6) < 4, addend, 0))[..., :5], softer[..., LEADER]


class SphericalDefinition(JetDefinition):
    """For e+e- collisions: w = E^(2 power), and the angle is 2 (1 - cos theta).

    That angle is computed as the squared distance between unit vectors, which has no cancellation.
    """

    @staticmethod
    def compute_scale_squared(p4: Array) -> Array:
        return p4[..., 3] ** 2

    @staticmethod
    def compute_direction(p4: Array) -> Direction:
        norm = kinematics.safe_sqrt(kinematics.pt_squared(p4) + p4[..., 2] ** 2)
        x, y, z = (kinematics.safe_divide(p4[..., axis], norm) for axis in range(3))
        return x, y, jnp.where(norm == 0, 1, z)  # a cluster at rest points along z, as in FastJet

    @staticmethod
    def compute_angle(first: Direction, second: Direction) -> Array:
        x, y, z = map(jnp.subtract, first, second, strict=True)
        return x**2 + y**2 + z**2

    @staticmethod
    def compute_box_angle(center: Direction, lows: Direction, highs: Direction) -> Array:
        x, y, z = map(_compute_gap, center, lows, highs, strict=True)
        return x**2 + y**2 + z**2


def clamp_finite(values: Array) -> Array:
    """Map NaN and infinity to the largest float, which sorts before padding, so the loop ends."""
    return select_min(values, float(jnp.finfo(values.dtype).max))


def _compute_gap(value: Array, low: Array, high: Array) -> Array:
    """Return the distance from `value` to the interval from `low` to `high`."""
    return -select_min(select_min(value - low, high - value), 0.0)
