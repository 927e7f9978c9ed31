"""Unpadded convolution and 2 x 2 max pooling.

The CPU implementation is matrix products over tiles of the image. Images have shape (height,
width, jets, channels), so that a tile is a gather of whole rows.

With many channels a tile goes through the Toom-Cook (Winograd) transform, in which 4 x 4 outputs of
a 4 x 4 kernel cost 49 products and not 256. With few, the kernel is spread over the tile instead.
"""

from functools import cache, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jetjax._kernels.cpu_fusion import prevent_fusion
from jetjax._kernels.dispatch import select_implementation

_POINTS = (0, 1, -1, 2, -2, 0.5)  # with infinity, they fix a polynomial of degree 6
_TILE_INPUTS = len(_POINTS) + 1
_MIN_CHANNELS_TO_TRANSFORM = 8

# The transform cancels large terms, which products of a lower precision would corrupt.
_matmul = partial(jnp.matmul, precision="highest")


def convolve(
    images: Float[Array, "h w jets inputs"],
    kernel: Float[Array, "k k inputs outputs"],
    pool: bool = False,
) -> Float[Array, "h2 w2 jets outputs"]:
    """Convolve images without padding, as `lax.conv` does with "VALID", and optionally pool them.

    Args:
        images: of shape (height, width, jets, input channels).
        kernel: of shape (size, size, input channels, output channels).
        pool: take the maximum of each 2 x 2 window of the result.

    Returns:
        Images of shape (height, width, jets, output channels), smaller by size - 1 before pooling.
    """
    reference, cpu = (partial(x, pool=pool) for x in (_convolve_reference, _convolve_by_tiles))
    return select_implementation(images, kernel, reference=reference, cpu=cpu)


def _convolve_reference(images: Array, kernel: Array, pool: bool) -> Array:
    """Use the two primitives for which accelerators and ONNX runtimes have their own kernels."""
    layout = ("NHWC", "HWIO", "NHWC")
    images = images.transpose(2, 0, 1, 3)
    images = lax.conv_general_dilated(images, kernel, (1, 1), "VALID", dimension_numbers=layout)
    images = nnx.max_pool(images, window_shape=(2, 2), strides=(2, 2)) if pool else images
    return images.transpose(1, 2, 0, 3)


def _convolve_by_tiles(images: Array, kernel: Array, pool: bool) -> Array:
    size, _, inputs, outputs = kernel.shape
    transform = inputs >= _MIN_CHANNELS_TO_TRANSFORM and size in (2, 4, 6)
    step = _TILE_INPUTS + 1 - size if transform else 1 + pool
    extent = [(length - size + 1) // (1 + pool) for length in images.shape[:2]]
    side = step // (1 + pool)
    grid = tuple(-(-length // side) for length in extent)
    multiply = _multiply_transformed if transform else _multiply_directly
    tiles = multiply(images, kernel, step, grid, pool)

    def assemble_tiles(tiles: Array) -> Array:
        tiles = tiles.reshape(side, side, *grid, -1, outputs).transpose(2, 0, 3, 1, 4, 5)
        return tiles.reshape(grid[0] * side, grid[1] * side, -1, outputs)[: extent[0], : extent[1]]

    return prevent_fusion(assemble_tiles, tiles) if transform else assemble_tiles(tiles)


def _get_output_order(step: int, pool: bool) -> np.ndarray:
    """Order a tile's outputs by their index in the pooling window, so that pooling is cheap."""
    order = np.arange(step**2)
    return order.reshape(-1, 2, step // 2, 2).transpose(1, 3, 0, 2).ravel() if pool else order


def _multiply_directly(
    images: Array, kernel: Array, step: int, grid: tuple[int, ...], pool: bool
) -> Array:
    patches = _gather_tiles(images, step + len(kernel) - 1, step, grid).swapaxes(0, 1)
    shifted = [
        jnp.pad(kernel, ((row, step - 1 - row), (column, step - 1 - column), (0, 0), (0, 0)))
        for row, column in np.ndindex(step, step)
    ]
    weights = jnp.concatenate(shifted, axis=-1).reshape(-1, step**2 * kernel.shape[-1])
    products = patches.reshape(len(patches), -1) @ weights
    return _pool_windows(products.reshape(len(patches), 4, -1), 1) if pool else products


def _multiply_transformed(
    images: Array, kernel: Array, step: int, grid: tuple[int, ...], pool: bool
) -> Array:
    tile_transform, kernel_transform, inverse = (
        x.astype(images.dtype) for x in _build_toom_cook_transforms(step, len(kernel))
    )
    tiles = _apply_transform(tile_transform, _gather_tiles(images, _TILE_INPUTS, step, grid))
    weights = _apply_transform(kernel_transform, kernel.reshape(-1, *kernel.shape[2:]))
    products = _apply_transform(inverse[_get_output_order(step, pool)], _matmul(tiles, weights))
    return _pool_windows(products.reshape(4, -1), 0) if pool else products


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _pool_windows(windows: Array, axis: int) -> Array:
    """Return the maximum of each four. As in the reference, a tie's gradient goes to only one."""
    return reduce(jnp.maximum, jnp.unstack(windows, axis=axis))


@_pool_windows.defjvp
def _(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def find_maximum(windows: Array) -> tuple[Array, Array]:
        largest = _pool_windows(windows, axis)
        argmax = jnp.int32(3)
        for earlier in (2, 1, 0):
            is_largest = lax.index_in_dim(windows, earlier, axis, keepdims=False) == largest
            argmax = jnp.where(is_largest, earlier, argmax)
        return largest, argmax

    def select_tangent(tangent: Array) -> Array:
        indices = lax.broadcasted_iota(jnp.int32, tangent.shape, axis)
        return jnp.where(indices == jnp.expand_dims(argmax, axis), tangent, 0).sum(axis)

    largest, argmax = prevent_fusion(find_maximum, *primals)
    return largest, prevent_fusion(select_tangent, *tangents)


@cache
def _build_toom_cook_transforms(outputs: int, size: int) -> tuple[np.ndarray, ...]:
    """Return the tile, kernel and inverse transforms, each over both image axes at once."""

    def build_evaluation_matrix(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    tile_transform = np.linalg.inv(build_evaluation_matrix(_TILE_INPUTS)).T
    return tuple(
        np.kron(x, x)
        for x in (tile_transform, build_evaluation_matrix(size), build_evaluation_matrix(outputs).T)
    )


def _apply_transform(matrix: np.ndarray, values: Array) -> Array:
    """Apply a constant matrix along the first axis."""
    return _matmul(matrix, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


def _gather_tiles(images: Array, span: int, step: int, grid: tuple[int, ...]) -> Array:
    """Return (span^2, tiles x jets, channels). Pixels past the edge affect only cropped outputs."""
    height, width, _, channels = images.shape
    rows, columns = (np.arange(span)[:, None] + step * np.arange(count) for count in grid)
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    pixels = (np.minimum(rows, height - 1) * width + np.minimum(columns, width - 1)).ravel()
    gathered = prevent_fusion(
        lambda x: lax.collapse(x, 0, 2).at[pixels].get(mode="promise_in_bounds"), images
    )
    return gathered.reshape(span**2, -1, channels)
