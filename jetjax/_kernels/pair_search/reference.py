"""The reference pair search. The k best pairs (i, j) lie in the k rows i with the best maxima."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jetjax._kernels.blocks import compute_extents, map_within_memory
from jetjax._kernels.dispatch import has_symbolic_shape
from jetjax._kernels.pair_search.filters import Filters, sum_products

Terms = Float[Array, "jets length hidden filters"]


def search_pairs(k: int, filters: Filters, particles: Array, mask: Array) -> Array:
    """Return what `find_best_pairs` does."""
    search = partial(_search_block, k, filters)
    if has_symbolic_shape(mask):  # an ONNX runtime fuses nothing, and would store every jet's pairs
        return lax.map(lambda jet: search(*jet)[0], (particles[:, None], mask[:, None]))
    return map_within_memory(search, compute_extents(mask), particles, mask)


@jax.numpy_rank_promotion("allow")
def _search_block(k: int, filters: Filters, particles: Array, mask: Array) -> Array:
    first, second = jnp.einsum("jpi,sihf->sjphf", particles, filters.w1, precision="highest")
    score_rows = partial(_score_rows, filters.w2, second + filters.b1, mask)
    index = lax.broadcasted_iota(jnp.int32, (*mask.shape, 1), 1)
    rows = _find_top_k(score_rows(first, jnp.where(mask[..., None], index, -1)).max(axis=2), k)
    selected = jnp.take_along_axis(first, rows[:, :, None], axis=1, mode="clip")
    flat_indices = _find_top_k(lax.collapse(score_rows(selected, rows), 1, 3), k)
    row, j = jnp.divmod(flat_indices, mask.shape[1])
    pairs = jnp.stack([jnp.take_along_axis(rows, row, axis=1, mode="clip"), j], axis=-1)
    return jnp.where(flat_indices[..., None] < 0, -1, pairs)


def _score_rows(
    weights: Array, second: Terms, mask: Array, first: Terms, i: Int[Array, "jets rows #filters"]
) -> Float[Array, "jets rows length filters"]:
    """Score the pairs in the rows `i`, whose terms are `first`; -inf where there is no pair."""
    terms = zip(jnp.unstack(first, axis=2), jnp.unstack(second, axis=2), strict=True)
    scores = sum_products((jnp.maximum(a[:, :, None] + b[:, None], 0) for a, b in terms), weights)
    i = i[:, :, None]
    j = lax.broadcasted_iota(jnp.int32, (1, 1, mask.shape[1], 1), 2)
    return jnp.where((i >= 0) & (i < j) & mask[:, None, :, None], scores, -jnp.inf)


def _find_top_k(scores: Float[Array, "jets items filters"], k: int) -> Int[Array, "jets k filters"]:
    """Return the indices of the k best items, or -1. For small k, `lax.top_k`'s sort is slower."""
    item = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    indices = []
    for _ in range(k):
        index = lax.argmax(scores, 1, jnp.int32)
        indices.append(jnp.where(scores.max(axis=1) > -jnp.inf, index, -1))
        scores = jnp.where(item == index[:, None], -jnp.inf, scores)
    return jnp.stack(indices, axis=1)
