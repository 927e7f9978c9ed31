"""Sequential recombination: `reference.py` for any device, `cpu.py` for whole events on a CPU, and
`cuda.py` for NVIDIA GPUs.
"""

from functools import partial

import numpy as np
from jax import Array

from jetjax import kinematics
from jetjax._kernels.clustering import reference
from jetjax._kernels.clustering.definitions import JetDefinition, SphericalDefinition
from jetjax._kernels.cuda.selection import CudaKernel


def _make_test_arguments(
    definition_type: type[JetDefinition], length: int
) -> tuple[np.ndarray, np.ndarray, JetDefinition]:
    """Return 8 jets of about 24 scattered constituents, each with its own definition."""
    generator = np.random.default_rng(0)
    pt = generator.uniform(1, 100, (8, length))
    eta, phi = generator.normal(0, 0.4, (2, *pt.shape))
    p4 = kinematics.p4_from_ptetaphim(pt, eta, phi + 3, 0 * pt).astype(np.float32)
    mask = generator.random(pt.shape) < 24 / length
    p4[:, 1], mask[:, :2] = p4[:, 0], True  # a duplicate, which is an exact tie
    jet = np.arange(8)
    definition: list = [
        np.array([1, 0, -1, 0.5], np.float32)[jet % 4],
        jet % 3 == 0,
        np.where(jet < 4, np.inf, 0.1).astype(np.float32),
    ]
    return p4, mask, definition_type(*definition)


# Each distance measure compiles to its own kernel, and so has its own self-test.
KERNELS = {
    definition_type: CudaKernel(
        name,
        f"{__name__}.cuda:cluster_jets",
        reference.cluster_jets,
        partial(_make_test_arguments, definition_type),
    )
    for name, definition_type in (
        ("clustering", JetDefinition),
        ("e+e- clustering", SphericalDefinition),
    )
}


def cluster_jets(p4: Array, mask: Array, definition: JetDefinition) -> tuple[Array, ...]:
    """Return each constituent's rank, parent and distance, for `p4` of shape (jets, length, 4)."""
    return KERNELS[type(definition)](p4, mask, definition)
