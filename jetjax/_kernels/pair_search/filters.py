"""The two-layer nets that score pairs of particles.

They are vectorized over filters. Short sums are unrolled: XLA fuses those into one loop, whereas it
would store the operand of a reduction.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Filters(NamedTuple):
    """Two-layer nets on the concatenated inputs of a pair's two particles."""

    w1: Float[Array, "2 inputs hidden filters"]
    b1: Float[Array, "hidden filters"]
    w2: Float[Array, "hidden filters"]
    b2: Float[Array, "filters"]

    def compute_term(self, side: int, particles: Array) -> Float[Array, "*batch hidden filters"]:
        """Return a particle's first-layer term, from inputs (..., inputs, filters or 1)."""
        inputs = jnp.split(particles, particles.shape[-2], axis=-2)
        products = sum_products(inputs, self.w1[side])
        return products + self.b1 if side else products

    @jax.numpy_rank_promotion("allow")
    def __call__(self, first: Array, second: Array) -> Float[Array, "*batch filters"]:
        """Return the outputs before the last ReLU."""
        hidden = jax.nn.relu(self.compute_term(0, first) + self.compute_term(1, second))
        return (hidden * self.w2).sum(axis=-2) + self.b2


def sum_products(first: Iterable[Array], second: Iterable[Array]) -> Array:
    return reduce(jnp.add, map(jnp.multiply, first, second, strict=True))
