"""Lorentz-equivariant layers on four-vectors and scalars (L-GATr-slim, arXiv:2512.17011).

Vectors are in light-cone coordinates along their jet's axis. The tokens are on the last axis of
each array, because an attention head has too few channels to vectorize over.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jetjax import kinematics
from jetjax._kernels.attention import compute_attention
from jetjax.nets.buckets import BucketLayout

_NORM_EPSILON = 0.01
_ATTENTION_INIT_SCALE = 0.1


class Tokens(NamedTuple):
    """The vector and scalar channels of each token."""

    vectors: Float[Array, "*heads vector_channels 4 tokens"]
    scalars: Float[Array, "*heads scalar_channels tokens"]


def convert_to_light_cone(
    p4: Float[Array, "jets slots 4"], axis: Float[Array, "jets 4"]
) -> Float[Array, "jets slots 4"]:
    """Return (E + p_L) / sqrt(2), (E - p_L) / sqrt(2) and the two components normal to `axis`.

    A Minkowski product of (px, py, pz, E) is a difference of terms of order E^2, so float32 loses
    it in a jet of several TeV. In these coordinates the terms are of the order of the jet's m^2.
    """
    axis = lax.stop_gradient(axis)[:, None]  # invariants do not depend on the axis
    azimuth, latitude = kinematics.phi(axis), kinematics.angle(kinematics.pt(axis), axis[..., 2])

    def rotate_plane(x: Array, y: Array, angle: Array) -> tuple[Array, Array]:
        return x * jnp.cos(angle) + y * jnp.sin(angle), y * jnp.cos(angle) - x * jnp.sin(angle)

    px, py, pz, energy = jnp.unstack(p4, axis=-1)
    radial, first = rotate_plane(px, py, azimuth)
    longitudinal, second = rotate_plane(radial, pz, latitude)
    large = energy + jnp.where(longitudinal < 0, -longitudinal, longitudinal)
    product = kinematics.precise_mass_squared(p4) + first**2 + second**2
    small = kinematics.safe_divide(product, large)
    plus = jnp.where(longitudinal < 0, small, large)
    minus = jnp.where(longitudinal < 0, large, small)
    return jnp.stack([plus * 0.5**0.5, minus * 0.5**0.5, first, second], axis=-1)


def _lower_index(vectors: Array) -> list[Array]:
    """Return the covariant components of `vectors`."""
    plus, minus, first, second = jnp.unstack(vectors, axis=-2)
    return [minus, plus, -first, -second]


def _compute_minkowski_product(a: Array, b: Array) -> Array:
    first, *terms = map(jnp.multiply, _lower_index(a), jnp.unstack(b, axis=-2), strict=True)
    return sum(terms, first)


def _normalize_tokens(tokens: Tokens) -> Tokens:
    """Divide by the root mean square over all channels, with |v . v| as a vector's square."""
    vectors, scalars = tokens
    total = abs(_compute_minkowski_product(vectors, vectors)).sum(-2) + (scalars**2).sum(-2)
    factor = lax.rsqrt(total / (vectors.shape[-3] + scalars.shape[-2]) + _NORM_EPSILON)
    return Tokens(vectors * factor[..., None, None, :], scalars * factor[..., None, :])


def create_uniform_initializer(scale: float = 1.0) -> nnx.Initializer:
    """Return an initializer that is uniform within `scale` / sqrt(fan_in), as PyTorch's is."""
    return nnx.initializers.variance_scaling(scale**2 / 3, "fan_in", "uniform")


class LorentzNorm(nnx.Module):
    """Root-mean-square normalization over both kinds of channels, with a gain for each."""

    def __init__(self, vector_count: int, scalar_count: int) -> None:
        self.vector_scale = nnx.Param(jnp.ones(vector_count, jnp.float32))
        self.scalar_scale = nnx.Param(jnp.ones(scalar_count, jnp.float32))

    def __call__(self, tokens: Tokens) -> Tokens:
        vectors, scalars = _normalize_tokens(tokens)
        return Tokens(
            vectors * self.vector_scale[:, None, None], scalars * self.scalar_scale[:, None]
        )


class LorentzLinear(nnx.Module):
    """One linear map of the vector channels, always in float32, and one of the scalar channels.

    Args:
        vector_counts, scalar_counts: the numbers of input and output channels.
    """

    def __init__(
        self,
        vector_counts: tuple[int, int],
        scalar_counts: tuple[int, int],
        *,
        use_bias: bool = True,
        init_scale: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        initialize = create_uniform_initializer(init_scale)
        self.vector_kernel = nnx.Param(initialize(rngs.params(), vector_counts, jnp.float32))
        self.scalar = nnx.Linear(
            *scalar_counts, use_bias=use_bias, kernel_init=initialize, rngs=rngs
        )

    def __call__(self, tokens: Tokens) -> Tokens:
        vectors = self.vector_kernel[...].T @ lax.collapse(tokens.vectors, 1)
        dtype = self.scalar.dtype or tokens.scalars.dtype
        scalars = self.scalar.kernel[...].T.astype(dtype) @ tokens.scalars.astype(dtype)
        scalars = scalars.astype(tokens.scalars.dtype)
        if self.scalar.bias is not None:
            scalars += self.scalar.bias[:, None]
        return Tokens(vectors.reshape(len(vectors), *tokens.vectors.shape[1:]), scalars)


class LorentzBlock(nnx.Module):
    """A pre-norm transformer block: attention by Minkowski products, then gated linear units.

    Args:
        vector_count, scalar_count: the numbers of channels, each a multiple of `heads`.
        heads: the number of attention heads.
        expansion: the ratio of the feed-forward channels to those of the input.
    """

    def __init__(
        self, vector_count: int, scalar_count: int, heads: int, expansion: int, *, rngs: nnx.Rngs
    ) -> None:
        def create_linear(
            inputs: int, vector_outputs: int, scalar_outputs: int, use_bias: bool, scale: float
        ) -> LorentzLinear:
            return LorentzLinear(
                (inputs * vector_count, vector_outputs * vector_count),
                (inputs * scalar_count, scalar_outputs * scalar_count),
                use_bias=use_bias,
                init_scale=scale,
                rngs=rngs,
            )

        self.heads = heads
        self.norm = LorentzNorm(vector_count, scalar_count)
        self.projection = create_linear(1, 3, 3, use_bias=False, scale=_ATTENTION_INIT_SCALE)
        self.out = create_linear(1, 1, 1, use_bias=True, scale=_ATTENTION_INIT_SCALE)
        self.dense_norm = LorentzNorm(vector_count, scalar_count)
        self.wide = create_linear(1, 3 * expansion, 2 * expansion, use_bias=True, scale=1)
        self.narrow = create_linear(expansion, 1, 1, use_bias=True, scale=1)

    def __call__(
        self,
        tokens: Tokens,
        biases: Sequence[Array],
        layout: BucketLayout,
        is_readout: bool = False,
    ) -> Tokens:
        """Update each token by attending to the tokens of its jet.

        Args:
            tokens: those of all buckets, in the order of `layout`.
            biases: `make_attention_bias` of each bucket.
            is_readout: update and return only the last token of each jet.
        """
        queries, keys, values = (layout.split(x, axis=-1) for x in self._project_heads(tokens))
        if is_readout:
            queries = [x[..., -1:] for x in queries]
            tokens = jax.tree.map(partial(_select_last_tokens, layout), tokens)
        attended = list(map(_attend_in_bucket, queries, keys, values, biases, strict=True))
        tokens = jax.tree.map(jnp.add, tokens, self.out(self._merge_heads(attended)))
        return jax.tree.map(jnp.add, tokens, self._apply_gated_units(self.dense_norm(tokens)))

    def _project_heads(self, tokens: Tokens) -> list[Float[Array, "heads width tokens"]]:
        """Return the queries, keys and values. A query's dot product with a key is invariant."""
        vectors, scalars = _normalize_tokens(
            jax.tree.map(
                lambda x: x.reshape(3, self.heads, len(x) // (3 * self.heads), *x.shape[1:]),
                self.projection(self.norm(tokens)),
            )
        )
        query, key, value = jnp.unstack(vectors)
        query = jnp.stack(_lower_index(query), axis=-2)
        return [
            jnp.concatenate([lax.collapse(x, 1, 3), y], axis=1)
            for x, y in zip((query, key, value), jnp.unstack(scalars), strict=True)
        ]

    def _merge_heads(self, buckets: list[Float[Array, "heads width jets slots"]]) -> Tokens:
        values = jnp.concatenate([lax.collapse(x, 2) for x in buckets], axis=-1)
        vector_count, token_count = self.out.vector_kernel.shape[0], values.shape[-1]
        vectors, scalars = jnp.split(values, [4 * vector_count // self.heads], axis=1)
        return Tokens(vectors.reshape(vector_count, 4, token_count), lax.collapse(scalars, 0, 2))

    def _apply_gated_units(self, tokens: Tokens) -> Tokens:
        hidden = self.wide(tokens)
        vectors, *gate_vectors = jnp.split(hidden.vectors, 3)
        scalars, gates = jnp.split(hidden.scalars, 2)
        vector_gates = nnx.sigmoid(_compute_minkowski_product(*gate_vectors) / 2)
        return self.narrow(Tokens(vectors * vector_gates[:, None], scalars * nnx.gelu(gates)))


def _select_last_tokens(layout: BucketLayout, values: Array) -> Array:
    return jnp.concatenate([x[..., -1] for x in layout.split(values, axis=-1)], axis=-1)


def _attend_in_bucket(query: Array, key: Array, value: Array, bias: Array) -> Array:
    """Apply attention to arrays of shape (heads, width, jets, slots)."""
    query, key, value = (x.transpose(2, 3, 0, 1) for x in (query, key, value))
    return compute_attention(query, key, value, bias).transpose(2, 3, 0, 1)
