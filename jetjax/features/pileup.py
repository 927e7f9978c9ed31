"""Pile-up mitigation, on the particles of whole events."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jetjax._compile import cached_jit
from jetjax._kernels import pileup as kernels
from jetjax._kernels.batch_axes import flatten_batch_axes, restore_batch_axes
from jetjax._kernels.blocks import MAX_PADDED_LENGTH
from jetjax._kernels.cone_sums import map_events
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_minimum


def soft_killer(
    particles: Jets,
    grid_size: float = kernels.GRID_SIZE,
    max_rapidity: float = kernels.MAX_RAPIDITY,
    scale: ArrayLike = 1.0,
    smoothing: ArrayLike | None = None,
) -> Jets:
    """Remove the softest particles with SoftKiller (arXiv:1407.0408), as fjcontrib does.

    The threshold is the lowest pT that empties half the cells of a grid in rapidity and azimuth.
    It also applies outside the grid. The cost is linear in the number of particles.

    Args:
        particles: whole events of any batch shape, padded to at most 16,384 particles.
        grid_size: the requested side of a cell. It sets a shape, so it cannot be traced.
        max_rapidity: the grid spans |rapidity| < `max_rapidity`. It cannot be traced either.
        scale: a factor on the threshold.
        smoothing: the width of the cut in ln pT, which gives `scale` and the threshold gradients.
            Each momentum is multiplied by sigmoid(ln(pT / threshold) / smoothing).

    Returns:
        The events, with the removed particles masked.

    >>> event = Jets.from_ptetaphim([50.0, 2.0, 1.0, 0.5], [1.0, -1.0, 1.0, -1.0], [1, 1, -1, -1])
    >>> soft_killer(event, grid_size=3.0, max_rapidity=3.0).mask.tolist()
    [True, False, False, False]
    """
    _validate_input(particles, "soft_killer", scale=scale, smoothing=smoothing)
    grid = kernels.build_grid(grid_size, max_rapidity)
    return _apply_soft_killer(particles, grid, scale, smoothing)


@cached_jit("grid")
def _apply_soft_killer(
    particles: Jets, grid: kernels.Grid, scale: ArrayLike, smoothing: ArrayLike | None
) -> Jets:
    scale, smoothing = _cast_parameters(particles, scale, smoothing)
    kernel = partial(
        kernels.compute_soft_killer_survival, grid=grid, scale=scale, smoothing=smoothing
    )
    return _scale_momenta(particles, _call_per_event(kernel, particles, "p4"))


def pileup_tracks(
    particles: Jets, max_dz: ArrayLike = kernels.MAX_DZ
) -> Bool[Array, "*batch slots"]:
    """Identify the tracks from pile-up vertices, without truth information.

    Each charged particle is extrapolated from its vertex to the beam line. The primary vertex is
    the group of tracks with the largest sum of pT^2. A track below 20 GeV is pile-up if it is more
    than `max_dz` + 3 |d0| from that vertex in z. The cost is linear in the number of particles.

    Args:
        particles: events or jets of any batch shape, with `charge` and `vertex`, and padded to at
            most 16,384 particles.
        max_dz: the maximum distance from the primary vertex, in mm.

    Returns:
        A mask of shape (*batch, slots). It is false for neutral particles and padding.
    """
    _validate_input(particles, "pileup_tracks", "charge", "vertex", max_dz=max_dz)
    return _compute_pileup_probability(particles, max_dz, None)


def charged_hadron_subtraction(
    particles: Jets, max_dz: ArrayLike = kernels.MAX_DZ, smoothing: ArrayLike | None = None
) -> Jets:
    """Remove the tracks from pile-up vertices (CHS, arXiv:2003.00503).

    Args:
        particles, max_dz: as for `pileup_tracks`, which selects the tracks.
        smoothing: the width of the cut in ln |dz|, which gives `max_dz` and the vertices gradients.
            Each momentum is multiplied by its probability of passing.

    Returns:
        The events, with the removed tracks masked.

    >>> fields = {"charge": [1, -1, 0], "vertex": [[0, 0, 7.0], [0, 0, 40.0], [0, 0, 0]]}
    >>> event = Jets.from_ptetaphim([30.0, 2.0, 1.0], 0.0, [0.0, 1.0, 2.0], **fields)
    >>> charged_hadron_subtraction(event).mask.tolist()
    [True, False, True]
    """
    parameters = {"max_dz": max_dz, "smoothing": smoothing}
    _validate_input(particles, "charged_hadron_subtraction", "charge", "vertex", **parameters)
    return _subtract_tracks(particles, max_dz, smoothing)


@cached_jit()
def _subtract_tracks(particles: Jets, max_dz: ArrayLike, smoothing: ArrayLike | None) -> Jets:
    probability = _compute_pileup_probability(particles, max_dz, smoothing)
    return _scale_momenta(particles, ~probability if smoothing is None else 1 - probability)


@cached_jit()
def _compute_pileup_probability(
    particles: Jets, max_dz: ArrayLike, smoothing: ArrayLike | None
) -> Array:
    max_dz, smoothing = _cast_parameters(particles, max_dz, smoothing)
    kernel = partial(kernels.compute_pileup_probability, max_dz=max_dz, smoothing=smoothing)
    return _call_per_event(kernel, particles, "p4", "charge", "vertex")


def puppi_weights(
    particles: Jets,
    radius: ArrayLike = kernels.CONE_RADIUS,
    neutral_pt_min: ArrayLike | None = None,
    weight_min: ArrayLike = kernels.MIN_WEIGHT,
    tracker_eta: ArrayLike = kernels.TRACKER_ETA,
    smoothing: ArrayLike | None = None,
    *,
    is_pileup_track: ArrayLike | None = None,
) -> Float[Array, "*batch slots"]:
    """Compute each particle's PUPPI weight (arXiv:1407.6013).

    A track has weight 0 if it is from pile-up, and otherwise 1. A neutral particle has
    alpha = ln sum (pT / dR)^2 over the primary vertex's tracks within `radius`, and its weight is
    the chi-squared probability of the excess of alpha over the median of the pile-up tracks. Beyond
    the tracker, the sum and the median use all particles. The cost is quadratic in their number.

    Args:
        particles: as for `pileup_tracks`.
        radius: the radius of the cone, in pseudorapidity and azimuth.
        neutral_pt_min: a neutral particle whose weighted pT is lower gets weight 0. The default is
            0.2 GeV, plus 0.003 GeV per central pile-up track above 1 GeV.
        weight_min: a lower weight becomes 0.
        tracker_eta: the |pseudorapidity| at which the tracker ends.
        smoothing: the width of the cuts in ln dR, ln pT and ln weight, which gives `radius`,
            `neutral_pt_min` and `weight_min` gradients.
        is_pileup_track: a mask of shape (*batch, slots), such as a truth flag; by default
            `pileup_tracks(particles)`. With it, `particles` needs no `vertex`.

    Returns:
        Weights from 0 to 1, of shape (*batch, slots); 0 for padding.
    """
    options = kernels.PuppiOptions(radius, neutral_pt_min, weight_min, tracker_eta, smoothing)
    fields = ("charge", "vertex") if is_pileup_track is None else ("charge",)
    _validate_input(particles, "PUPPI", *fields, **options._asdict())
    if is_pileup_track is None:
        return _compute_puppi_weights(particles, pileup_tracks(particles), options)
    if np.shape(is_pileup_track) != particles.mask.shape:
        raise InputError(
            f"`is_pileup_track` must have the shape of the mask, {particles.mask.shape}, not "
            f"{np.shape(is_pileup_track)}"
        )
    return _compute_puppi_weights(particles, jnp.asarray(is_pileup_track, bool), options)


def puppi(particles: Jets, **options: Any) -> Jets:
    """Multiply each momentum by its PUPPI weight.

    Args:
        particles, options: as for `puppi_weights`.

    Returns:
        The events, with the particles of weight 0 masked.
    """
    return _scale_momenta(particles, puppi_weights(particles, **options))


@cached_jit()
def _compute_puppi_weights(
    particles: Jets, is_pileup_track: Array, options: kernels.PuppiOptions
) -> Array:
    options = kernels.PuppiOptions(*_cast_parameters(particles, *options))
    kernel = partial(kernels.compute_puppi_weights, options=options)
    return _call_per_event(kernel, particles, "p4", "charge", is_pileup_track)


@cached_jit()
def _scale_momenta(particles: Jets, weights: Array) -> Jets:
    if weights.dtype == bool:
        return particles.where(weights)
    return replace(particles, p4=particles.cleaned().p4 * weights[..., None]).where(weights != 0)


def _call_per_event(kernel: Callable[..., Array], particles: Jets, *inputs: str | Array) -> Array:
    """Call `kernel` on each event. An input is the name of a field, or an array."""
    if not particles.slots:
        raise InputError("the events are padded to 0 particles; at least 1 is required")
    cleaned = particles.cleaned()
    arrays = [getattr(cleaned, x) if isinstance(x, str) else x for x in inputs]
    outputs = map_events(kernel, *flatten_batch_axes(arrays, particles.batch_shape))
    return restore_batch_axes(outputs, particles.batch_shape)


def _cast_parameters(particles: Jets, *parameters: ArrayLike | None) -> list[Any]:
    return [None if x is None else jnp.asarray(x, particles.p4.dtype) for x in parameters]


def _validate_input(particles: Jets, operation: str, *fields: str, **parameters: Any) -> None:
    particles.require(*fields, by=operation)
    if isinstance(particles.slots, int) and particles.slots > MAX_PADDED_LENGTH:
        raise InputError(
            f"the events are padded to {particles.slots} particles, and the limit for {operation} "
            f"is {MAX_PADDED_LENGTH}; the `mitigation` of jetjax.convert has no limit"
        )
    for name, value in parameters.items():
        if np.ndim(value):
            raise InputError(f"`{name}` must be a scalar, not of shape {np.shape(value)}")
        if value is not None and not isinstance(value, jax.core.Tracer):
            check_minimum(f"`{name}`", value, 0)
