"""The pile-up mitigation algorithms, on the particles of one event.

The features call them with JAX arrays. `generate` and `convert` call them with NumPy arrays, so
that their worker processes need no device and no compilation. Padding has zero momentum.
"""

from math import pi
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax import kinematics
from jetjax._kernels.cone_sums import ConePoints, sum_in_cones
from jetjax.errors import InputError
from jetjax.kinematics import AnyArray, namespace

# The defaults of the features, and of the `mitigation` of `generate` and `convert`.
MAX_DZ = 1.0  # mm
GRID_SIZE = 0.4
MAX_RAPIDITY = 2.4
CONE_RADIUS = 0.4
MIN_WEIGHT = 0.05
TRACKER_ETA = 2.5

_MAX_CELL_COUNT = 2**16
_VERTEX_SEED_COUNT = 16
_MAX_PILEUP_TRACK_PT = 20.0  # GeV
# A decay in flight displaces a track along the beam too, so its limit on dz grows with its d0.
_DZ_PER_D0 = 3.0
# The minimum pT, in GeV, of the particles that define the distribution of PUPPI's alpha.
_CENTRAL_REFERENCE_PT = 0.1
_FORWARD_REFERENCE_PT = 0.5
_MIN_REFERENCE_COUNT = 10
# The default threshold on the weighted pT of a neutral particle, in GeV. A collision has about four
# tracks above 1 GeV, so the threshold grows by about 0.01 GeV per collision.
_NEUTRAL_PT_OFFSET = 0.2
_NEUTRAL_PT_PER_TRACK = 0.003


def compute_pass_probability(value: AnyArray, threshold: Any, smoothing: Any) -> AnyArray:
    """Return whether `value` exceeds `threshold` or, with `smoothing`, a sigmoid in their ratio."""
    passes = value > threshold
    if smoothing is None:
        return passes
    xp = jax.numpy
    is_smooth = (value > 0) & (threshold > 0) & (smoothing > 0)
    log_value, log_threshold = (
        kinematics.where_defined(is_smooth, xp.log, x) for x in (value, threshold)
    )
    margin = (log_value - log_threshold) / xp.where(is_smooth, smoothing, 1)
    return xp.where(is_smooth, jax.nn.sigmoid(margin), passes.astype(value.dtype))


def compute_pileup_probability(
    p4: AnyArray, charge: AnyArray, vertex: AnyArray, max_dz: Any, smoothing: Any = None
) -> AnyArray:
    """Return whether each particle is a track from another vertex than the primary one."""
    xp = namespace(p4)
    pt = kinematics.pt(p4)
    is_track = (charge != 0) & (pt > 0)
    cos, sin, slope = (kinematics.safe_divide(p4[:, axis], pt) for axis in range(3))
    x, y, z = vertex.astype(p4.dtype).T
    beam_z = z - (x * cos + y * sin) * slope
    primary_z = _find_primary_vertex(beam_z, xp.where(is_track, pt, 0), max_dz)
    is_candidate = is_track & (pt < _MAX_PILEUP_TRACK_PT)
    dz = xp.where(is_candidate, abs(beam_z - primary_z), 0)
    return compute_pass_probability(dz, max_dz + _DZ_PER_D0 * abs(x * sin - y * cos), smoothing)


def _find_primary_vertex(z: AnyArray, track_pt: AnyArray, max_dz: Any) -> AnyArray:
    """Return the mean z of the window, around a hard track, that has the largest sum of pT^2."""
    xp = namespace(z)
    seed_count = min(_VERTEX_SEED_COUNT, len(z))
    seeds: AnyArray
    if xp is np:
        seeds = np.argsort(-track_pt, kind="stable")[:seed_count]
    else:
        seeds = jax.lax.top_k(jax.lax.stop_gradient(track_pt), seed_count)[1]
    is_member = (abs(z[None] - z[seeds, None]) <= max_dz) & (track_pt[seeds, None] > 0)
    # The cap prevents one hard track, as from a decay in flight, from outweighing a vertex.
    weights = xp.where(is_member, xp.minimum(track_pt, _MAX_PILEUP_TRACK_PT)[None] ** 2, 0)
    weights = weights[weights.sum(axis=1).argmax()]
    return kinematics.safe_divide((weights * z).sum(), weights.sum())


class Grid(NamedTuple):
    """SoftKiller's grid, which spans |rapidity| < `max_rapidity`."""

    max_rapidity: float
    row_count: int
    column_count: int


def build_grid(grid_size: float, max_rapidity: float) -> Grid:
    """Round the cells to fit the grid, as FastJet's `RectangularGrid` does."""
    if not (0 < grid_size <= 2 * pi and 0 < max_rapidity < np.inf):
        raise InputError(
            f"`grid_size={grid_size}` and `max_rapidity={max_rapidity}` must be positive and "
            "finite, and `grid_size` at most 2 pi"
        )
    row_count = max(int(2 * max_rapidity / grid_size + 0.5), 1)
    column_count = int(2 * pi / grid_size + 0.5)
    if not 2 <= row_count * column_count <= _MAX_CELL_COUNT:
        raise InputError(
            f"`grid_size={grid_size}` and `max_rapidity={max_rapidity}` give "
            f"{row_count * column_count} cells; the limits are 2 and {_MAX_CELL_COUNT}"
        )
    return Grid(float(max_rapidity), row_count, column_count)


def compute_soft_killer_survival(
    p4: AnyArray, grid: Grid, scale: Any = 1.0, smoothing: Any = None
) -> AnyArray:
    """Return whether each pT exceeds `scale` times the median of the cells' maximum pT."""
    xp = namespace(p4)
    pt, phi = kinematics.pt(p4), kinematics.phi(p4)
    rows_per_unit = grid.row_count / (2 * grid.max_rapidity)
    row = xp.floor((kinematics.rapidity(p4) + grid.max_rapidity) * rows_per_unit)
    column = xp.floor(phi * (grid.column_count / (2 * pi))) % grid.column_count
    is_inside = (row >= 0) & (row < grid.row_count)
    cell = xp.where(is_inside, row * grid.column_count + column, 0).astype(np.int32)
    max_pt = xp.zeros(grid.row_count * grid.column_count, pt.dtype)
    if xp is np:
        np.maximum.at(max_pt, cell, np.where(is_inside, pt, 0))
    else:
        max_pt = max_pt.at[cell].max(xp.where(is_inside, pt, 0))
    # The margin removes the median particle itself, however its pT is rounded.
    margin = max(5e-13, 2 * float(np.finfo(pt.dtype).eps))
    threshold = xp.sort(max_pt)[len(max_pt) // 2] * (1 + margin)
    return compute_pass_probability(pt, scale * threshold, smoothing)


class PuppiOptions(NamedTuple):
    """The parameters of `features.puppi_weights`."""

    radius: Any
    neutral_pt_min: Any
    weight_min: Any
    tracker_eta: Any
    smoothing: Any = None


def compute_puppi_weights(
    p4: AnyArray, charge: AnyArray, is_pileup_track: AnyArray, options: PuppiOptions
) -> AnyArray:
    """Return each particle's weight, which is 0 for padding."""
    xp = namespace(p4)
    pt, eta = kinematics.pt(p4), kinematics.eta(p4)
    mask = pt != 0
    is_central = abs(eta) <= options.tracker_eta
    is_track = mask & (charge != 0)
    is_pileup_track = is_track & is_pileup_track
    is_primary_track = is_track & ~is_pileup_track
    cone_weights = xp.where(is_primary_track, pt**2, 0), pt**2
    points = ConePoints(eta, kinematics.phi(p4), mask, is_central, *cone_weights)
    sums = sum_in_cones(points, options.radius, options.smoothing)
    alpha = kinematics.where_defined(sums > 0, xp.log, sums)

    is_central_reference = is_central & (pt >= _CENTRAL_REFERENCE_PT)
    is_forward_reference = ~is_central & (pt >= _FORWARD_REFERENCE_PT)
    central_reference = is_central_reference & is_pileup_track
    weights = xp.where(
        is_central,
        _compute_probability(alpha, central_reference, is_central_reference & is_primary_track),
        _compute_probability(alpha, is_forward_reference, xp.zeros_like(mask)),
    )
    has_pileup = xp.count_nonzero(central_reference & (alpha != 0)) >= _MIN_REFERENCE_COUNT
    weights = xp.where(has_pileup, weights, 1)

    neutral_pt_min = options.neutral_pt_min
    if neutral_pt_min is None:
        track_count = (is_pileup_track & is_central & (pt > 1)).sum().astype(pt.dtype)
        neutral_pt_min = _NEUTRAL_PT_OFFSET + _NEUTRAL_PT_PER_TRACK * track_count
    passes_weight, passes_pt = (
        compute_pass_probability(value, threshold, options.smoothing).astype(pt.dtype)
        for value, threshold in ((weights, options.weight_min), (weights * pt, neutral_pt_min))
    )
    weights = weights * passes_weight * passes_pt
    return xp.where(is_track, is_primary_track.astype(pt.dtype), weights)


def _compute_probability(alpha: AnyArray, is_reference: AnyArray, is_primary: AnyArray) -> AnyArray:
    """Return the chi-squared probability of the excess of `alpha` over that of the reference.

    As in CMS, the median and the RMS below it omit the particles without a neighbor, whose alpha is
    0. Both are lowered according to the fraction of `is_primary` tracks that are below the median.
    """
    xp = namespace(alpha)
    special = _import_special_functions(xp)

    def count_flags(flags: AnyArray) -> AnyArray:
        return flags.sum().astype(alpha.dtype)

    reference_count = is_reference.sum()
    has_zero = (is_reference & (alpha == 0)).any()
    last_zero = xp.where(has_zero, (is_reference & (alpha <= 0)).sum() - 1, 0)
    index = last_zero + (reference_count - last_zero) // 2
    median = xp.sort(xp.where(is_reference, alpha, xp.inf))[index]
    median = xp.where(reference_count > 0, median, 0)
    is_lower = is_reference & (alpha != 0) & (alpha <= median)
    variance = xp.where(is_lower, (alpha - median) ** 2, 0).sum() / xp.maximum(
        count_flags(is_lower), 1
    )
    rms = xp.sqrt(xp.maximum(variance, 1e-5))

    lower_count = count_flags(is_primary & (alpha <= median))
    fraction = lower_count / (lower_count + xp.maximum(count_flags(is_reference), 1) / 2)
    shift = special.erfinv(fraction) * xp.sqrt(2 * rms)
    excess = xp.where(alpha != 0, xp.maximum(alpha - (median - shift), 0), 0)
    probability = special.erf(excess / (2**0.5 * xp.maximum(abs(rms - shift), 1e-3)))
    return xp.where(reference_count > 0, probability, 1)


def _import_special_functions(xp: Any) -> Any:
    import scipy.special  # slow to import
    from jax.scipy import special

    return scipy.special if xp is np else special
