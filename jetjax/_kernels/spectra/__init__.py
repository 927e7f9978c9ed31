"""Distances between spectra of pairwise angles: `reference.py` for any device, and `cpu.py`."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax._kernels.batch_axes import map_batch_axes
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.points import Points
from jetjax._kernels.spectra import cpu, reference


def compute_squared_distances(rows: Points, columns: Points) -> Float[Array, "tiles rows columns"]:
    """Return the squared spectral distances between the jets `rows` and `columns` of each tile.

    Both have the shape (tiles, jets, length), and hold pT fractions. Derivatives use the reference.
    """
    shape = *rows.pt.shape[:2], columns.pt.shape[1]
    if 0 in shape:
        return jnp.zeros(shape, rows.pt.dtype)
    is_finite = [jnp.isfinite(sum(points)).all(axis=-1) for points in (rows, columns)]
    is_valid = is_finite[0][:, :, None] & is_finite[1][:, None]
    return jnp.where(is_valid, _compute_tiles(rows, columns), jnp.nan)


@jax.custom_jvp
def _compute_tiles(rows: Points, columns: Points) -> Array:
    kernel = partial(
        select_implementation, reference=reference.compute_tiles, cpu=cpu.compute_tiles
    )
    return map_batch_axes(kernel, rows.pt.shape[:1], rows, columns)


@_compute_tiles.defjvp
def _(primals: tuple[Points, Points], tangents: tuple[Points, Points]) -> tuple[Array, Array]:
    # The reference recomputes its sorts for the gradient, so its own values are dead code.
    return _compute_tiles(*primals), jax.jvp(reference.compute_tiles, primals, tangents)[1]
