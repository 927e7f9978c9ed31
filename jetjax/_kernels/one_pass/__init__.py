"""One-pass axes: `reference.py` for any device, and `cuda.py` for NVIDIA GPUs."""

import numpy as np

from jetjax._kernels.constituent_sums import ConstituentBlock
from jetjax._kernels.cuda.selection import CudaKernel
from jetjax._kernels.one_pass import reference
from jetjax._kernels.points import Points


def _make_test_arguments(length: int) -> tuple:
    """Return 4 jets of particles in two prongs, with a seed near each prong."""
    generator = np.random.default_rng(0)
    offsets = generator.normal(0, 0.1, (2, length, 4)) + np.arange(length)[:, None] % 2
    points = np.concatenate([generator.uniform(1, 9, (1, length, 4)), offsets]).astype(np.float32)
    seeds = Points(*(points[:, None, :2] + np.float32(0.05)))
    constituents: list = [Points(*points), np.int32(length)]
    return ConstituentBlock(*constituents), seeds, np.array(1.5, np.float32)


optimize_axes = CudaKernel(
    "one-pass axis finding",
    f"{__name__}.cuda:optimize_axes",
    reference.optimize_axes,
    _make_test_arguments,
)
