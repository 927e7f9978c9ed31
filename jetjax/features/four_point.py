"""N3, the ratio of energy correlation functions that identifies three-prong jets."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jetjax._compile import cached_jit
from jetjax._kernels.batch_axes import restore_batch_axes
from jetjax._kernels.blocks import validate_padded_length
from jetjax._kernels.quadruples import sum_quadruples
from jetjax.data.jets import Jets
from jetjax.features.correlators import energy_correlation
from jetjax.features.pt_fractions import compute_pt_fractions
from jetjax.kinematics import safe_divide


@cached_jit()
def n3(jets: Jets, beta: ArrayLike = 1.0) -> Float[Array, "*batch"]:
    """N3 = 2e4 / (1e3)^2 (arXiv:1609.07483).

    2e4 sums, over quadruples of constituents, the product of their four z and their two smallest
    dR^beta; 1e3 sums, over triples, that of their three z and their smallest dR^beta. The time
    grows as the fourth power of the multiplicity, so N3 is normally computed on groomed jets.

    Args:
        jets: jets of any batch shape.
        beta: the angular exponent.

    Returns:
        N3, with shape (*batch); 0 for a jet with fewer than four constituents.

    >>> jets = Jets.from_ptetaphim([25.0] * 4, [0.0, 0.1, 0.2, 0.3], 0.0)
    >>> round(float(n3(jets)), 3)
    1.0
    """
    validate_padded_length(jets.slots, "N3")
    points, _ = compute_pt_fractions(jets)
    e4 = sum_quadruples(points, jnp.asarray(beta, points.pt.dtype))
    e4 = restore_batch_axes(e4, jets.batch_shape)
    e3 = energy_correlation(jets, 3, beta, angles=1)
    # For two particles among ghosts, the powers of 1 / e3 in the derivatives would overflow.
    is_tiny = e3 < jnp.finfo(e3.dtype).tiny ** 0.25
    e4, e3 = (jnp.where(is_tiny, lax.stop_gradient(value), value) for value in (e4, e3))
    return safe_divide(safe_divide(e4, e3), e3)
