"""Energy correlators, as histograms in angle (arXiv:2004.11381)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.angle_matrices import compute_squared_angles, map_angle_blocks
from jetjax._kernels.blocks import compute_extents, validate_padded_length
from jetjax._kernels.longest_sides import sum_third_weights
from jetjax._kernels.points import Points
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.features.pt_fractions import compute_pt_fractions

Pairs = Float[Array, "jets length length"]

_MAX_BIN_COUNT = 1000


@cached_jit("tracks")
def eec(
    jets: Jets,
    edges: ArrayLike | None = None,
    tracks: bool = False,
    smoothing: ArrayLike | None = None,
) -> Float[Array, "*batch bins"]:
    """Compute the energy-energy correlator: the sum of z_i z_j over ordered pairs, binned in dR.

    z_i is pT_i / sum_j pT_j. A particle also pairs with itself, at dR = 0, so that the sum over all
    angles is 1.

    Args:
        jets: of any batch shape.
        edges: increasing bin edges in dR; by default 31, log-spaced from 0.001 to 1.
        tracks: sum only over charged particles. z remains a fraction of the whole jet.
        smoothing: the width of each edge in ln dR, which gives gradients in angle. An angle is then
            below an edge with the weight sigmoid(ln(edge / dR) / smoothing).

    Returns:
        The sum per bin, of shape (..., bins). It is not divided by the bin width.

    >>> jets = Jets.from_ptetaphim([75.0, 25.0], [0.0, 0.4], [0.0, 0.0])
    >>> [round(x, 4) for x in eec(jets, np.array([0.0, 0.1, 1.0])).tolist()]
    [0.625, 0.375]
    """
    return _compute_histogram(2, jets, edges, tracks, smoothing)


@cached_jit("tracks")
def e3c(
    jets: Jets,
    edges: ArrayLike | None = None,
    tracks: bool = False,
    smoothing: ArrayLike | None = None,
) -> Float[Array, "*batch bins"]:
    """Compute the projected three-point correlator: `eec` for triples, binned in their largest dR.

    A particle may occur in a triple more than once.

    Args:
        jets, edges, tracks, smoothing: as for `eec`.

    Returns:
        The sum per bin, of shape (..., bins).

    >>> jets = Jets.from_ptetaphim([50.0, 50.0], [0.0, 0.4], [0.0, 0.0])
    >>> [round(x, 4) for x in e3c(jets, np.array([0.0, 0.1, 1.0])).tolist()]
    [0.25, 0.75]
    """
    return _compute_histogram(3, jets, edges, tracks, smoothing)


def _sum_pairs(z: Array, weights: Pairs) -> Float[Array, "jets"]:
    return ((weights * z[:, None]).sum(axis=2) * z).sum(axis=1)


def _weigh_smooth_triples(z: Array, below: Pairs, within: Pairs) -> Pairs:
    """Expand (below + within)^3 - below^3 around a triangle, in terms that do not cancel."""

    def contract_third(first: Pairs, second: Pairs) -> Pairs:
        return jnp.matmul(first * z[:, None], second, precision="highest")

    return 3 * contract_third(below, below + within) + contract_third(within, within)


def _compute_histogram(
    point_count: int, jets: Jets, edges: ArrayLike | None, tracks: bool, smoothing: ArrayLike | None
) -> Float[Array, "*batch bins"]:
    points, mask = compute_pt_fractions(jets)
    dtype = points.pt.dtype
    angles = jnp.asarray(np.geomspace(1e-3, 1, 31) if edges is None else edges, dtype)
    if angles.ndim != 1 or not 2 <= len(angles) <= _MAX_BIN_COUNT + 1:
        raise InputError(
            f"`edges` must be 2 to {_MAX_BIN_COUNT + 1} angles, got the shape {angles.shape}"
        )
    validate_padded_length(jets.slots, "correlators")
    if tracks:
        jets.require("charge", by="a correlator of tracks")
        points = points._replace(
            pt=jnp.where(jnp.reshape(jets.charge != 0, mask.shape), points.pt, 0)
        )

    def process_block(points: Points) -> Float[Array, "jets bins"]:
        squared = compute_squared_angles(points)
        is_below = _make_step_function(squared, smoothing)
        # With sharp edges, a triple falls in the bin of its most distant pair, any of three.
        is_sharp_triple = point_count == 3 and smoothing is None
        pair_weights = 3 * sum_third_weights(points.pt, squared) if is_sharp_triple else 1

        @jax.checkpoint
        def process_bin(bin_edges: tuple[Array, Array]) -> Float[Array, "jets"]:
            low, high = map(is_below, bin_edges)
            weights = (high - low) * pair_weights
            if point_count == 3 and smoothing is not None:
                weights *= _weigh_smooth_triples(points.pt, low, high - low)
            return _sum_pairs(points.pt, weights)

        return lax.map(process_bin, (angles[:-1], angles[1:])).T

    histograms = map_angle_blocks(process_block, points, compute_extents(mask))
    # Traced edges cannot raise an error, and unsorted ones would give plausible wrong values.
    histograms = jnp.where((angles[0] >= 0) & (jnp.diff(angles) > 0).all(), histograms, jnp.nan)
    return histograms.reshape(*jets.batch_shape, len(angles) - 1)


def _make_step_function(squared: Pairs, smoothing: ArrayLike | None) -> Any:
    """Return a function from an edge to the weight with which each pair lies below it."""
    is_apart = kinematics.angle_power(squared, 1.0) > 0

    def apply_sharp_step(edge: Array) -> Pairs:
        return (jnp.where(is_apart, squared, 0) < edge**2).astype(squared.dtype)

    if smoothing is None:
        return apply_sharp_step
    width = jnp.asarray(smoothing, squared.dtype)
    log_angle = kinematics.where_defined(is_apart, jnp.log, squared) / 2

    def apply_smooth_step(edge: Array) -> Pairs:
        is_smooth = (edge > 0) & (width > 0) & (edge < jnp.inf)
        margin = kinematics.where_defined(is_smooth, jnp.log, edge) - log_angle
        soft = jax.nn.sigmoid(margin / jnp.where(is_smooth, width, 1))
        return jnp.where(is_smooth & is_apart, soft, apply_sharp_step(edge))

    return apply_smooth_step
