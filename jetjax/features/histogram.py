"""Weighted histograms on a square grid, exact or smoothed."""

from math import ceil, prod

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax._kernels.layout import materialize_stack
from jetjax.errors import InputError

MAX_PIXELS = 1024
_MAX_SMOOTHING = 16


def compute_histogram(
    deposits: Float[Array, "*batch_shape points channels"],
    x: Array,
    y: Array,
    pixels: int,
    width: float,
) -> Float[Array, "*batch_shape pixels pixels channels"]:
    """Sum the deposits, each spread over a square of side `width` at (x, y), all in pixels."""
    if not 1 <= pixels <= MAX_PIXELS:
        raise InputError(f"`pixels` must be from 1 to {MAX_PIXELS}, got {pixels}")
    if not 0 <= width <= _MAX_SMOOTHING:
        raise InputError(f"`smoothing` must be from 0 to {_MAX_SMOOTHING} pixels, got {width}")
    if width:
        x, y = materialize_stack(
            x, y
        )  # so that a deposit's pixel indices and fractions are consistent
    deposits = jnp.where(is_inside(x, y, pixels)[..., None], deposits, 0)
    row, row_fractions = _compute_overlaps(x, pixels, width)
    column, column_fractions = _compute_overlaps(y, pixels, width)
    batch_shape, channels = x.shape[:-1], deposits.shape[-1]
    jet_index = jnp.arange(prod(batch_shape), dtype=jnp.int32).reshape(*batch_shape, 1, 1, 1)
    index = (jet_index * pixels + row[..., None]) * pixels + column[..., None, :]
    fractions = row_fractions[..., None] * column_fractions[..., None, :]
    values = fractions[..., None] * deposits[..., None, None, :]
    flat = jax.ops.segment_sum(
        values.reshape(-1, channels),
        index.ravel(),
        prod(batch_shape) * pixels**2,
        mode="promise_in_bounds",
    )
    return flat.reshape(*batch_shape, pixels, pixels, channels)


def is_inside(x: Array, y: Array, pixels: int) -> Array:
    """Return whether each point is on the grid. NaN counts as inside, so that it propagates."""
    return ~((x < 0) | (x > pixels) | (y < 0) | (y > pixels))


def _compute_overlaps(position: Array, pixels: int, width: float) -> tuple[Array, Array]:
    """Return the pixels that each box overlaps along one axis, and its fraction in each."""
    first = jnp.floor(position - width / 2)
    pixel = jnp.stack([first + n for n in range(ceil(width) + 1)], axis=-1)
    fractions = jnp.ones_like(pixel)
    if width:
        fraction_below = (pixel[..., 1:] - position[..., None]) / width + 0.5
        # Unlike `clip`, this has the full derivative for a deposit at a pixel's centre.
        fraction_below = jnp.where(fraction_below > 1, 1, fraction_below)
        fractions = jnp.diff(fraction_below, axis=-1, prepend=0.0, append=1.0)
    # The fraction beyond the edge goes to the outermost pixel, which conserves the total.
    return jnp.clip(pixel.astype(jnp.int32), 0, pixels - 1), fractions
