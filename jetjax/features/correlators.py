"""Energy correlation functions (arXiv:1305.0007, arXiv:1609.07483), and their ratios."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jetjax._compile import cached_jit
from jetjax._kernels.batch_axes import restore_batch_axes
from jetjax._kernels.blocks import validate_padded_length
from jetjax._kernels.triple_sums import sum_pairs_and_triples
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.features.pt_fractions import compute_pt_fractions
from jetjax.kinematics import safe_divide


class Correlators(NamedTuple):
    """The energy correlation functions of `correlators`, with one value per jet.

    Attributes:
        e2, e3: the two- and three-point functions.
        c2, d2, n2: the ratios e3 / e2^2, e3 / e2^3 and 2e3 / e2^2.
    """

    e2: Float[Array, "*batch"]
    e3: Float[Array, "*batch"]
    c2: Float[Array, "*batch"]
    d2: Float[Array, "*batch"]
    n2: Float[Array, "*batch"]


@cached_jit("n", "angles")
def energy_correlation(
    jets: Jets, n: int, beta: ArrayLike = 1.0, angles: int | None = None
) -> Float[Array, "*batch"]:
    """Compute an energy correlation function: the sum of the products of z and of dR^beta.

    z_i is pT_i / sum_j pT_j.

    Args:
        jets: of any batch shape.
        n: 2 to sum over pairs, or 3 to sum over triples.
        beta: the angular exponent, which may be traced.
        angles: multiply only this many of each triple's smallest angles; by default all.

    Returns:
        The sum, with the batch shape of `jets`.

    >>> jets = Jets.from_ptetaphim([100.0, 100.0], [0.2, -0.2], [0.0, 0.0])
    >>> [round(float(energy_correlation(jets, n)), 4) for n in (2, 3)]
    [0.1, 0.0]
    """
    if (n, angles) not in [(2, None), (2, 1), (3, None), (3, 1), (3, 2), (3, 3)]:
        raise InputError(f"`n` must be 2, or 3 with 1 to 3 `angles`; got n={n}, angles={angles}")
    return _compute_sums(jets, beta, (angles or 3,) if n == 3 else ())[-1]


@cached_jit()
def correlators(jets: Jets, beta: ArrayLike = 1.0) -> Correlators:
    """Compute e2, e3, C2, D2 and N2 in one pass.

    Args:
        jets: of any batch shape.
        beta: the angular exponent, which may be traced.

    Returns:
        Five arrays with the batch shape of `jets`. A ratio is 0 where e2 vanishes.
    """
    e2, e3, two_e3 = _compute_sums(jets, beta, (3, 2))
    return Correlators(
        e2, e3, _divide_by_e2(e3, e2, 2), _divide_by_e2(e3, e2, 3), _divide_by_e2(two_e3, e2, 2)
    )


@cached_jit()
def c2(jets: Jets, beta: ArrayLike = 1.0) -> Float[Array, "*batch"]:
    """Compute C2 = e3 / e2^2 (arXiv:1305.0007).

    Args:
        jets: of any batch shape.
        beta: the angular exponent, which may be traced.

    Returns:
        The ratio, with the batch shape of `jets`; 0 where e2 vanishes.
    """
    e2, e3 = _compute_sums(jets, beta, (3,))
    return _divide_by_e2(e3, e2, 2)


@cached_jit()
def d2(jets: Jets, beta: ArrayLike = 1.0) -> Float[Array, "*batch"]:
    """Compute D2 = e3 / e2^3 (arXiv:1409.6298).

    Args:
        jets: of any batch shape.
        beta: the angular exponent, which may be traced.

    Returns:
        The ratio, with the batch shape of `jets`; 0 where e2 vanishes.
    """
    e2, e3 = _compute_sums(jets, beta, (3,))
    return _divide_by_e2(e3, e2, 3)


@cached_jit()
def n2(jets: Jets, beta: ArrayLike = 1.0) -> Float[Array, "*batch"]:
    """Compute N2 = 2e3 / e2^2, with each triple's two smallest angles (arXiv:1609.07483).

    Args:
        jets: of any batch shape.
        beta: the angular exponent, which may be traced.

    Returns:
        The ratio, with the batch shape of `jets`; 0 where e2 vanishes.
    """
    e2, e3 = _compute_sums(jets, beta, (2,))
    return _divide_by_e2(e3, e2, 2)


def _divide_by_e2(numerator: Array, e2: Array, power: int) -> Array:
    # For one particle among ghosts, the derivatives' 1 / e2^4 would overflow.
    is_tiny = e2 < jnp.finfo(e2.dtype).tiny ** 0.25
    numerator, e2 = (jnp.where(is_tiny, lax.stop_gradient(x), x) for x in (numerator, e2))
    for _ in range(power):  # e2^3 itself may underflow
        numerator = safe_divide(numerator, e2)
    return numerator


def _compute_sums(jets: Jets, beta: ArrayLike, angles: tuple[int, ...]) -> list[Array]:
    """Return e2, and then a three-point function for each number of `angles`."""
    if angles:
        validate_padded_length(jets.slots, "three-point functions")
    points, mask = compute_pt_fractions(jets)
    sums = sum_pairs_and_triples(points, mask, jnp.asarray(beta, points.pt.dtype), angles)
    return restore_batch_axes(sums, jets.batch_shape)
