"""Losses that Optax lacks. They work under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jetjax.errors import InputError
from jetjax.kinematics import safe_divide, safe_sqrt

__all__ = ["distance_correlation"]


def distance_correlation(
    x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None, subtract_bias: bool = False
) -> Float[Array, ""]:
    """Compute the squared distance correlation, the penalty of DisCo (arXiv:2001.05310).

    It is the correlation of the double-centered |x_i - x_j| and |y_i - y_j| over all pairs, so it
    takes time and memory in proportion to `jet_count` squared.

    Args:
        x, y: shape (jet_count,), such as the scores and the masses.
        weights: shape (jet_count,); equal by default. A weight of 0 excludes a jet.
        subtract_bias: subtract the value expected of independent variables at this sample size.
            Otherwise a strong penalty favours a constant `x`, which has no bias.

    Returns:
        A scalar: 0 for independent variables or a constant one, and 1 for a linear relation.

    >>> x = jnp.linspace(-1, 1, 50)
    >>> [round(float(distance_correlation(x, y)), 2) for y in (3 * x, x**2)]
    [1.0, 0.24]
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    weights = jnp.ones_like(x) if weights is None else jnp.asarray(weights)
    if x.ndim != 1 or not x.shape == y.shape == weights.shape:
        raise InputError(
            "`x`, `y` and `weights` must have one shape (jet_count,), "
            f"got {x.shape}, {y.shape} and {weights.shape}"
        )
    dtype = jnp.result_type(x, y, weights, jnp.float32)
    fractions = safe_divide(weights.astype(dtype), weights.sum(dtype=dtype))

    def compute_covariance(a: Array, b: Array) -> Array:
        mean_a, mean_b = a @ fractions, b @ fractions
        joint = fractions @ ((a * b) @ fractions - 2 * mean_a * mean_b)
        return joint + (fractions @ mean_a) * (fractions @ mean_b)

    a, b = (abs(v[:, None] - v[None]) for v in (x.astype(dtype), y.astype(dtype)))
    with jax.default_matmul_precision("highest"):
        covariance = compute_covariance(a, b)
        if subtract_bias:
            mean_a, mean_b = (fractions @ distances @ fractions for distances in (a, b))
            covariance -= (fractions @ fractions) * mean_a * mean_b
        scale = safe_sqrt(compute_covariance(a, a) * compute_covariance(b, b))
        return safe_divide(covariance, scale)
