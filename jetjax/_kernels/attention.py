"""Scaled dot-product attention."""

from collections.abc import Callable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation

_SAVED = "attention_residual"
_MAX_STORED_WEIGHTS = 2**19


def compute_attention(
    query: Float[Array, "jets queries heads width"],
    key: Float[Array, "jets length heads width"],
    value: Float[Array, "jets length heads width"],
    bias: Float[Array, "jets #heads #queries length"],
    dropout: Callable[[Array], Array] | None = None,
) -> Float[Array, "jets queries heads width"]:
    """Return softmax(query key / sqrt(width) + bias) value, with `dropout` on the weights."""
    attend: Callable[..., Array] = partial(_attend_unnormalized, dropout)
    # Storing the weights for the backward pass is faster than recomputing them if they are few.
    if has_symbolic_shape(key) or prod(query.shape[:3]) * key.shape[1] > _MAX_STORED_WEIGHTS:
        policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
        attend = jax.checkpoint(attend, policy=policy)
    if dropout is not None or query.dtype == jnp.float64:
        return attend(query, key, value, bias)
    # JAX's function has no dropout, and its softmax is always in float32.
    reference = jax.nn.dot_product_attention
    return select_implementation(query, key, value, bias, reference=reference, cpu=attend)


def _attend_unnormalized(
    dropout: Callable[[Array], Array] | None, query: Array, key: Array, value: Array, bias: Array
) -> Array:
    """Divide the outputs by the weights' sum, so that the gradient needs no sum over the scores."""
    save = partial(checkpoint_name, name=_SAVED)
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("jhqd,jhkd->jhqk", query, key).astype(dtype) + bias.astype(dtype)
    weights = jnp.exp(scores - save(lax.stop_gradient(scores).max(axis=-1, keepdims=True)))
    sums = save(weights.sum(axis=-1, keepdims=True))
    weights = (dropout(weights) if dropout else weights).astype(value.dtype)
    outputs = save(jnp.einsum("jhqk,jhkd->jhqd", weights, value)) / sums
    return outputs.astype(value.dtype).swapaxes(1, 2)
