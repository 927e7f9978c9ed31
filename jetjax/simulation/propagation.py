"""Propagation of particles through a solenoid field to the inner surface of the calorimeters."""

from typing import NamedTuple

import numpy as np

from jetjax import kinematics
from jetjax.data.particles import Particles
from jetjax.simulation.cms_card import MAGNETIC_FIELD, TRACKER_HALF_LENGTH, TRACKER_RADIUS

_MM_PER_GEV = 1e3 / (0.299792458 * MAGNETIC_FIELD)  # bending radius per pT, for a unit charge


class Trajectories(NamedTuple):
    """The result of propagation.

    Attributes:
        eta, phi: the position at which each particle leaves the tracker.
        perigee_phi: the momentum's azimuth at the closest approach to the beam.
        d0, dz: the impact parameters in mm; 0 for a neutral particle.
    """

    eta: np.ndarray
    phi: np.ndarray
    perigee_phi: np.ndarray
    d0: np.ndarray
    dz: np.ndarray


def is_inside_tracker(particles: Particles) -> np.ndarray:
    """Return the mask of the particles whose production vertex is inside the tracker."""
    assert particles.vertex is not None
    x, y, z = particles.vertex.T
    return (x**2 + y**2 < TRACKER_RADIUS**2) & (abs(z) < TRACKER_HALF_LENGTH)


def propagate_particles(particles: Particles) -> Trajectories:
    """Follow each particle's line or helix.

    Points in the transverse plane are complex numbers, and path lengths are measured in that plane.
    """
    assert particles.vertex is not None
    pt = kinematics.pt(particles.p4)
    z = particles.vertex[:, 2]
    start = particles.vertex[:, 0] + 1j * particles.vertex[:, 1]
    direction = (particles.p4[:, 0] + 1j * particles.p4[:, 1]) / pt
    z_slope = particles.p4[:, 2] / pt
    with np.errstate(divide="ignore"):
        to_endcap = abs((np.copysign(TRACKER_HALF_LENGTH, z_slope) - z) / z_slope)

    # Straight lines, which the helices overwrite for charged particles.
    projection = (start / direction).real
    to_barrel = np.sqrt(projection**2 + TRACKER_RADIUS**2 - abs(start) ** 2) - projection
    length = np.minimum(to_barrel, to_endcap)
    end = start + length * direction
    perigee_direction = direction.copy()

    charged = np.flatnonzero(particles.charge)
    radius = _MM_PER_GEV * pt[charged] / particles.charge[charged]  # positive is clockwise
    radius_vector = 1j * radius * direction[charged]
    center = start[charged] - radius_vector
    to_perigee = -radius * np.angle(-center / radius_vector)
    cosine = (radius**2 + abs(center) ** 2 - TRACKER_RADIUS**2) / (2 * abs(radius * center))
    to_barrel = to_perigee + abs(radius) * np.arccos(np.clip(cosine, -1, 1))
    # A looper (cosine < -1) never reaches the barrel, and leaves through an endcap unless pz = 0.
    length[charged] = np.minimum(np.where(cosine < -1, 1e9, to_barrel), to_endcap[charged])
    end[charged] = center + radius_vector * np.exp(-1j * length[charged] / radius)
    perigee_direction[charged] *= np.exp(-1j * to_perigee / radius)
    eta = np.arcsinh((z + length * z_slope) / np.maximum(abs(end), 1e-6))
    d0, dz = np.zeros((2, len(pt)))
    d0[charged] = np.sign(radius) * abs(center) - radius
    dz[charged] = z[charged] + to_perigee * z_slope[charged]
    return Trajectories(eta, np.angle(end), np.angle(perigee_direction), d0, dz)
