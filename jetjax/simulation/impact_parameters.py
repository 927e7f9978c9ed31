"""Smearing of track impact parameters, as in JetClass (Qu, Li and Qian, arXiv:2202.03772).

The resolutions are from its Delphes card, and the sign conventions from Delphes 3.5.
"""

from typing import NamedTuple

import numpy as np

_ETA_EDGES = (0.9, 1.4)
# Below 0.1823 GeV the card has no entry and Delphes does not smear. Here the first bin is extended.
_PT_EDGES = np.geomspace(0.1823, 134.713, 34)[1:]

# In micrometers. Axes: |eta| bin, pT bin.
# fmt: off
_D0_RESOLUTION = np.array([
    [354.3, 280.9, 230.4, 191.7, 173.7, 143.4, 106.0, 89.3, 75.3, 67.0, 57.7, 52.4, 45.2, 37.6,
     35.0, 32.4, 28.3, 25.8, 23.7, 21.1, 19.1, 16.4, 15.0, 14.3, 13.0, 13.0, 11.6, 11.6, 11.0,
     11.0, 11.0, 10.4, 10.9, 11.0],
    [456.4, 358.0, 301.0, 235.3, 202.6, 159.5, 138.3, 111.9, 92.6, 81.6, 66.3, 55.3, 48.8, 43.1,
     39.9, 35.7, 31.3, 27.7, 23.3, 22.1, 21.4, 18.0, 15.5, 14.1, 12.8, 13.4, 12.1, 10.8, 10.1,
     10.1, 10.1, 10.2, 8.8, 9.5],
    [697.0, 604.6, 531.5, 430.6, 339.8, 278.8, 238.7, 181.4, 155.7, 123.0, 100.9, 91.4, 76.7,
     63.8, 54.4, 46.8, 42.5, 38.5, 33.1, 27.8, 25.6, 23.6, 21.7, 19.6, 17.6, 16.5, 15.7, 15.0,
     14.4, 14.4, 13.7, 13.0, 13.7, 13.7],
])
_DZ_RESOLUTION = np.array([
    [369.3, 313.5, 312.5, 257.8, 222.1, 193.6, 168.6, 135.1, 111.3, 98.3, 88.2, 78.6, 68.4, 61.5,
     55.1, 51.6, 48.4, 45.0, 41.6, 41.6, 38.2, 35.0, 31.7, 31.6, 31.6, 31.6, 34.8, 31.6, 31.6,
     31.6, 28.4, 28.3, 31.5, 31.8],
    [706.2, 601.0, 599.2, 495.9, 387.7, 319.9, 264.9, 251.8, 198.2, 158.7, 139.9, 119.9, 103.1,
     96.7, 80.5, 73.6, 70.7, 60.3, 60.9, 54.1, 51.1, 44.3, 40.9, 40.8, 40.9, 37.7, 37.5, 37.7,
     34.2, 34.2, 34.3, 34.3, 30.9, 31.0],
    [2171.7, 2071.5, 2067.9, 1767.9, 1439.3, 1199.7, 980.0, 825.1, 669.5, 554.5, 436.6, 371.1,
     331.9, 272.1, 244.3, 208.5, 181.6, 164.1, 145.1, 131.7, 111.7, 102.0, 101.7, 98.3, 88.2,
     84.7, 81.4, 78.4, 81.7, 75.0, 81.6, 82.0, 81.4, 85.0],
])
# fmt: on


class ImpactParameters(NamedTuple):
    """Impact parameters in mm, at a track's perigee (x, y, z), its closest approach to the beam.

    Attributes:
        d0val: (x py - y px) / pT, with the momentum at the perigee.
        dzval: z.
    """

    d0val: np.ndarray
    d0err: np.ndarray
    dzval: np.ndarray
    dzerr: np.ndarray

    def get_perigee(self, phi: np.ndarray) -> np.ndarray:
        """Return the perigee, (track_count, 3), given the momentum's azimuth `phi` there."""
        return np.stack([self.d0val * np.sin(phi), -self.d0val * np.cos(phi), self.dzval], axis=-1)


def smear_impact_parameters(
    d0: np.ndarray, dz: np.ndarray, pt: np.ndarray, eta: np.ndarray, noise: np.ndarray
) -> ImpactParameters:
    """Smear the true `d0` and `dz` with standard normal `noise` of shape (2, track_count)."""
    index = np.searchsorted(_ETA_EDGES, abs(eta)), np.searchsorted(_PT_EDGES, pt)
    d0_error = _D0_RESOLUTION[index] / 1000
    dz_error = _DZ_RESOLUTION[index] / 1000
    return ImpactParameters(d0 + d0_error * noise[0], d0_error, dz + dz_error * noise[1], dz_error)
