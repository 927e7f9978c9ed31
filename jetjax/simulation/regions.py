"""The regions of an event that can hold a hard jet, so that FastJet skips the other pile-up.

Anti-kT grows a jet from its hardest particles, so soft particles far from it do not affect it.
"""

import numpy as np
from scipy import ndimage

from jetjax import kinematics
from jetjax.data.particles import PILEUP_FLAG, Particles

_CELLS_PER_RADIUS = 4
_MIN_CELL_SIZE = 0.2
_MAX_RAPIDITY = 5.0  # the first and last rows of cells extend to infinity
_PT_MARGIN = 0.7  # a jet has far more than this fraction of its pT within its radius


def omit_distant_pileup(
    particles: Particles, event_count: int, radius: float, pt_min: float
) -> Particles:
    """Omit the pile-up that is beyond `radius` of every disc that has nearly `pt_min`."""
    column_count = max(1, int(2 * np.pi / max(radius / _CELLS_PER_RADIUS, _MIN_CELL_SIZE)))
    cell_size = 2 * np.pi / column_count
    shape = event_count, int(2 * _MAX_RAPIDITY / cell_size) + 1, column_count
    px, py, pz, energy = particles.p4.T
    with np.errstate(all="ignore"):  # a particle along the beam goes to an outer row
        rapidity = np.nan_to_num(np.arctanh(np.clip(pz / energy, -1, 1)))
    row = np.clip((rapidity.clip(-10, 10) + _MAX_RAPIDITY) / cell_size, 0, shape[1] - 1)
    column = (np.arctan2(py, px) + np.pi) / cell_size
    indices = particles.event, row.astype(int), column.astype(int)
    cell = np.ravel_multi_index(indices, shape, mode="wrap")
    cell_pt = np.bincount(cell, kinematics.pt(particles.p4), np.prod(shape)).reshape(shape)

    # The disc around a cell covers that around any point of the cell. Wrapping the rapidity axis
    # too can only select more.
    reach = radius / cell_size + 2**0.5
    offsets = np.arange(-int(reach), int(reach) + 1)
    disc = (np.hypot(offsets, offsets[:, None]) <= reach)[None].astype(float)
    is_seed = ndimage.correlate(cell_pt, disc, mode="wrap") >= _PT_MARGIN * pt_min
    is_near = ndimage.correlate(is_seed.astype(float), disc, mode="wrap") > 0
    return particles[is_near.ravel()[cell] | ~particles.extras[PILEUP_FLAG]]
