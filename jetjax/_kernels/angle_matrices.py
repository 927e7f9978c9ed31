"""Computations on each jet's matrix of pairwise angles, in blocks that hold little padding."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from jetjax import kinematics
from jetjax._kernels.cropping import map_cropped_blocks
from jetjax._kernels.dispatch import has_symbolic_shape
from jetjax._kernels.points import Points

_ANGLES_PER_CPU_BLOCK = 2**16  # so that a block stays in the cache


def compute_squared_angles(points: Points) -> Float[Array, "jets length length"]:
    return kinematics.delta_r_squared(
        *(x[:, :, None] for x in points[1:]), *(x[:, None] for x in points[1:])
    )


def map_angle_blocks(
    kernel: Callable[[Points], Any], points: Points, extents: Array, min_length: int = 0
) -> Any:
    """Return `kernel(points)`, computed in blocks of jets. Its gradient recomputes each block.

    On the CPU each block is cropped to about its longest jet, but not below `min_length`.
    """
    length = points.pt.shape[1]
    if has_symbolic_shape(points):
        return kernel(points)
    block_size = max(1, _ANGLES_PER_CPU_BLOCK // max(1, length**2))
    return map_cropped_blocks(kernel, points, _crop_points, extents, length, block_size, min_length)


def _crop_points(points: Points, length: int) -> Points:
    return Points(*(x[:, :length] for x in points))
