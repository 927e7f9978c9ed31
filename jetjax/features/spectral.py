"""The spectral energy mover's distance (Gambhir, Larkoski and Thaler, arXiv:2410.05379)."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.blocks import validate_padded_length
from jetjax._kernels.points import Points
from jetjax._kernels.spectra import compute_squared_distances
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.features.pt_fractions import compute_pt_fractions

# A matrix is computed in square tiles, each of which sorts the spectra of its own rows and columns.
_MIN_TILE_SIZE, _MAX_TILE_SIZE = 4, 256
_PAIRS_PER_TILE_SIDE = 2**24  # pairs of constituents, in the spectra of a tile's rows


@cached_jit()
def spectral_emd(jets: Jets, other_jets: Jets) -> Float[Array, "*batch"]:
    """Compute the spectral energy mover's distance between pairs of jets (arXiv:2410.05379).

    A jet's spectrum is the distribution of dR_ij over its ordered pairs of constituents, i = j
    included, with weights z_i z_j and z_i = pT_i / sum_j pT_j. The result is the 2-Wasserstein
    distance between two spectra: the root of the integral over q in [0, 1] of (Q_1(q) - Q_2(q))^2,
    where Q is the quantile function. Moving, rotating or rescaling a jet does not change it.

    Args:
        jets, other_jets: with batch shapes that broadcast together, and any padded lengths up to
            4,096. An empty jet has the spectrum of one particle.

    Returns:
        The distances in dR, with the broadcast batch shape. SPECTER returns their squares.

    >>> two_prongs = Jets.from_ptetaphim([50.0, 50.0], [-0.2, 0.2], 0.0)
    >>> round(float(spectral_emd(two_prongs, Jets.from_ptetaphim([80.0], [1.0], 0.0))), 4)
    0.2828
    """
    try:
        shape = jnp.broadcast_shapes(jets.batch_shape, other_jets.batch_shape)
    except ValueError as error:
        raise InputError(
            f"`jets` has batch shape {jets.batch_shape} and `other_jets` has "
            f"{other_jets.batch_shape}, which do not broadcast; see spectral_emd_matrix"
        ) from error

    def broadcast_field(batch_shape: tuple[int, ...], values: Array) -> Array:
        length = values.shape[-1]
        values = jnp.broadcast_to(values.reshape(*batch_shape, length), (*shape, length))
        return values.reshape(prod(shape), 1, length)

    first, second = _compute_points(jets, other_jets)
    first = Points(*(broadcast_field(jets.batch_shape, x) for x in first))
    second = Points(*(broadcast_field(other_jets.batch_shape, x) for x in second))
    return kinematics.safe_sqrt(compute_squared_distances(first, second)).reshape(shape)


@cached_jit()
def spectral_emd_matrix(jets: Jets, other_jets: Jets | None = None) -> Float[Array, "..."]:
    """Compute `spectral_emd` between every jet and every other jet.

    This is several times as fast per pair as `spectral_emd`, because pairs share sorted spectra.

    Args:
        jets, other_jets: of any batch shapes. By default `other_jets` is `jets`.

    Returns:
        The distances, of shape `jets.batch_shape + other_jets.batch_shape`.

    >>> jets = Jets.from_ptetaphim([[50.0, 50.0], [80.0, 0.0]], [-0.2, 0.2], 0.0)
    >>> [[round(x, 4) for x in row] for row in spectral_emd_matrix(jets).tolist()]
    [[0.0, 0.2828], [0.2828, 0.0]]
    """
    is_symmetric = other_jets is None
    other_jets = jets if other_jets is None else other_jets
    rows, columns = _compute_points(jets, other_jets)
    row_count, column_count = len(rows.pt), len(columns.pt)
    tile_size = _PAIRS_PER_TILE_SIDE // rows.pt.shape[-1] ** 2
    tile_size = min(max(tile_size, _MIN_TILE_SIZE), _MAX_TILE_SIZE)
    if is_symmetric:  # smaller tiles, so that those on the diagonal repeat fewer pairs
        tile_size = min(tile_size, max(32, row_count // 8))
    rows, columns = (_split_into_tiles(x, tile_size) for x in (rows, columns))
    grid_shape = len(rows.pt), len(columns.pt)
    is_needed = np.ones(grid_shape, bool)
    row, column = np.nonzero(np.triu(is_needed) if is_symmetric else is_needed)
    tiles = compute_squared_distances(
        Points(*(x[row] for x in rows)), Points(*(x[column] for x in columns))
    )
    grid = jnp.zeros(grid_shape + tiles.shape[1:], tiles.dtype).at[row, column].set(tiles)
    squared = lax.collapse(lax.collapse(grid.swapaxes(1, 2), 2), 0, 2)[:row_count, :column_count]
    if is_symmetric:
        squared = jnp.triu(squared) + jnp.triu(squared, 1).T
    return kinematics.safe_sqrt(squared).reshape(jets.batch_shape + other_jets.batch_shape)


def _compute_points(*inputs: Jets) -> list[Points]:
    """Return the constituents of each input, with one batch axis and a common length and dtype."""
    length = max(2, *(jets.slots for jets in inputs))
    validate_padded_length(length, "the spectral distance")
    dtype = jnp.result_type(*(jets.p4 for jets in inputs))
    return jax.tree.map(
        lambda x: jnp.pad(x.astype(dtype), [(0, 0), (0, length - x.shape[1])]),
        [compute_pt_fractions(jets)[0] for jets in inputs],
    )


def _split_into_tiles(points: Points, max_size: int) -> Points:
    """Split the jet axis into tiles of equal size, and fill the last with empty jets."""
    jet_count, length = points.pt.shape
    tile_count = max(1, -(-jet_count // max_size))
    size = -(-jet_count // tile_count)
    padding = [(0, tile_count * size - jet_count), (0, 0)]
    return Points(*(jnp.pad(x, padding).reshape(tile_count, size, length) for x in points))
