"""Host arrays that JAX can use without copying them."""

from math import prod

import numpy as np


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate at a multiple of 64 bytes, so that JAX's CPU backend need not copy the array."""
    buffer = np.zeros(prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % 64)
