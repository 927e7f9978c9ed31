"""The CPU's search for each filter's k best pairs.

A filter's first layer is a term for particle i plus a term for particle j, so matrix work is O(n).
The pairs i < j are visited in square tiles, and a filter stores only its k best tiles. Its k
best pairs must lie in those, which are then searched pair by pair.

The sweep over tiles is vectorized over jets times filters, which are its lanes.
"""

from functools import partial, reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jetjax._kernels.blocks import compute_extents, map_sorted_blocks
from jetjax._kernels.cpu_fusion import prevent_fusion
from jetjax._kernels.layout import gather_by_filter
from jetjax._kernels.pair_search.filters import Filters, sum_products

_TILE_SIZE = 4
_LANE_COUNT = 128  # jets times filters, whose terms fit a core's cache together
_MASKED_SCORE = -1e30  # the score of a pair with padding in it
_NO_ITEM = np.iinfo(np.int32).max

_get_row = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


class _TopK(NamedTuple):
    """Each lane's k best items so far, in no order. The items differ; negative ones are absent."""

    score: Float[Array, "k lanes"]
    item: Int[Array, "k lanes"]

    @classmethod
    def make_empty(cls, k: int, lanes: int, dtype: np.dtype) -> Self:
        absent = -1 - lax.broadcasted_iota(jnp.int32, (k, lanes), 0)
        return cls(jnp.full((k, lanes), _MASKED_SCORE / 2, dtype), absent)

    def insert_item(self, score: Array, item: Array) -> _TopK:
        worst = reduce(jnp.minimum, self.score)
        lowest = reduce(jnp.minimum, jnp.where(self.score == worst, self.item, _NO_ITEM))
        is_evicted = (self.item == lowest) & (score > worst)
        return _TopK(
            jnp.where(is_evicted, score, self.score), jnp.where(is_evicted, item, self.item)
        )


class _Block(NamedTuple):
    """A block of jets, laid out for the sweep.

    With a and b the terms of a pair's two particles, relu(a + b) = max(a, -b) + b. The last b
    needs no pair, and goes through the second layer beforehand as the linear term.

    Attributes:
        particles: one tile-sized group at a time, with a last input of 1 for the bias.
        matrices: from those to each hidden unit's a, then each one's -b, and then the linear term.
        weights: the second layer.
    """

    particles: Float[Array, "groups tile*jets inputs"]
    matrices: Float[Array, "2*hidden+1 inputs filters"]
    weights: Float[Array, "hidden lanes"]

    @classmethod
    def from_particles(
        cls, filters: Filters, particles: Float[Array, "jets length inputs"]
    ) -> Self:
        jets, _, inputs = particles.shape
        groups = particles.swapaxes(0, 1).reshape(-1, _TILE_SIZE * jets, inputs)
        first_weights = jnp.pad(filters.w1[0], ((0, 1), (0, 0), (0, 0)))
        second_weights = jnp.concatenate([filters.w1[1], filters.b1[None]])
        linear_weights = (second_weights * filters.w2).sum(axis=1, keepdims=True)
        return cls(
            jnp.pad(groups, ((0, 0), (0, 0), (0, 1)), constant_values=1),
            jnp.concatenate([first_weights, -second_weights, linear_weights], axis=1).swapaxes(
                0, 1
            ),
            jnp.tile(filters.w2, jets),
        )


class _GroupTerms(NamedTuple):
    """The first-layer terms of one group of particles, which all its tiles share."""

    first: Float[Array, "hidden tile lanes"]
    minus_second: Float[Array, "hidden tile lanes"]
    linear: Float[Array, "tile lanes"]


class _SweepState(NamedTuple):
    """The `first` terms of the groups so far, and the best tiles among those groups."""

    firsts: Float[Array, "groups hidden tile lanes"]
    best: _TopK


@jax.numpy_rank_promotion("allow")
def search_pairs(k: int, filters: Filters, particles: Array, mask: Array) -> Array:
    """Return what `find_best_pairs` does."""
    filters = _add_masking_unit(filters)
    extents = compute_extents(mask)
    particles = jnp.concatenate([particles, ~mask[..., None]], axis=-1, dtype=particles.dtype)
    particles = jnp.pad(
        particles, ((0, 0), (0, -mask.shape[1] % _TILE_SIZE), (0, 0)), constant_values=1
    )

    def find_candidates(particles: Array, extents: Array) -> tuple[Array, Array]:
        return _score_tile_pairs(
            filters, particles, _find_best_tiles(filters, particles, extents.max(), k)
        )

    block_size = max(1, _LANE_COUNT // len(filters.b2))
    scores, pairs = map_sorted_blocks(find_candidates, block_size, extents, particles, extents)
    pairs = _find_top_k(scores, pairs, k)[..., None]
    return jnp.where(pairs < 0, -1, jnp.concatenate(jnp.divmod(pairs, particles.shape[1]), axis=-1))


def _add_masking_unit(filters: Filters) -> Filters:
    """Add an input that is 1 for padding, and a hidden unit that maps it to `_MASKED_SCORE`."""
    return Filters(
        jnp.pad(filters.w1, ((0, 0), (0, 1), (0, 1), (0, 0))).at[:, -1, -1].set(1),
        jnp.pad(filters.b1, ((0, 1), (0, 0))),
        jnp.pad(filters.w2, ((0, 1), (0, 0)), constant_values=_MASKED_SCORE),
        filters.b2,
    )


def _find_best_tiles(
    filters: Filters, particles: Array, max_extent: Array, k: int
) -> Int[Array, "jets k filters"]:
    """Return each filter's k best tiles, as i * length + j of their first pair."""
    block = _Block.from_particles(filters, particles)
    hidden, lanes = block.weights.shape
    dtype = block.weights.dtype
    firsts = lax.empty((len(block.particles), hidden, _TILE_SIZE, lanes), dtype)
    start = _SweepState(firsts, _TopK.make_empty(k, lanes, dtype))
    end = lax.fori_loop(
        jnp.int32(0), -(-max_extent // _TILE_SIZE), partial(_add_group, block), start
    )
    return end.best.item.reshape(k, len(particles), -1).swapaxes(0, 1)


def _add_group(block: _Block, group: Array, sweep: _SweepState) -> _SweepState:
    """Insert the tiles whose second particles are in this group."""
    terms = _compute_group_terms(block, group)
    firsts = lax.dynamic_update_index_in_dim(
        sweep.firsts, terms.first, group, 0, allow_negative_indices=False
    )
    insert_earlier = partial(_insert_earlier_tile, block, terms, firsts, group)
    best = lax.fori_loop(jnp.int32(0), group, insert_earlier, sweep.best)
    diagonal = _score_tile(block, terms, terms.first, on_diagonal=True)
    return _SweepState(firsts, best.insert_item(diagonal, _compute_tile_index(block, group, group)))


def _insert_earlier_tile(
    block: _Block, terms: _GroupTerms, firsts: Array, group: Array, earlier: Array, best: _TopK
) -> _TopK:
    score = _score_tile(block, terms, _get_row(firsts, earlier), on_diagonal=False)
    return best.insert_item(score, _compute_tile_index(block, earlier, group))


def _compute_group_terms(block: _Block, group: Array) -> _GroupTerms:
    count, hidden = len(block.matrices), len(block.weights)
    inputs = jnp.broadcast_to(_get_row(block.particles, group), (count, *block.particles.shape[1:]))
    terms = jnp.matmul(inputs, block.matrices, precision="highest").reshape(count, _TILE_SIZE, -1)
    return _GroupTerms(terms[:hidden], terms[hidden:-1], terms[-1])


def _compute_tile_index(block: _Block, first_group: Array, second_group: Array) -> Array:
    return (first_group * (len(block.particles) * _TILE_SIZE) + second_group) * _TILE_SIZE


def _score_tile(block: _Block, terms: _GroupTerms, first: Array, on_diagonal: bool) -> Array:
    """Return the best score of a particle of `first` paired with one of the group of `terms`."""
    compute_maxima = partial(_compute_column_maxima, block.weights, terms.minus_second, on_diagonal)
    return reduce(jnp.maximum, prevent_fusion(compute_maxima, first) + terms.linear)


def _compute_column_maxima(
    weights: Array, minus_second: Array, on_diagonal: bool, first: Array
) -> Float[Array, "tile lanes"]:
    scores = [
        sum_products(map(jnp.maximum, x, minus_second, strict=True), weights)
        for x in jnp.unstack(first, axis=1)
    ]
    if on_diagonal:
        j = np.arange(_TILE_SIZE)[:, None]
        scores = [jnp.where(i < j, scores[i], _MASKED_SCORE) for i in range(_TILE_SIZE - 1)]
    return reduce(jnp.maximum, scores)


def _score_tile_pairs(filters: Filters, particles: Array, tiles: Array) -> tuple[Array, Array]:
    """Return the score and i * length + j of each pair in `tiles`, as (jets, pairs, filters)."""
    length, offsets = particles.shape[1], jnp.arange(_TILE_SIZE, dtype=jnp.int32)[:, None]
    i, j = (x[:, :, None] + offsets for x in jnp.divmod(tiles, length))
    terms = [
        filters.compute_term(
            side, prevent_fusion(partial(gather_by_filter, indices=indices), particles)
        )
        for side, indices in enumerate((i, j))
    ]
    score = prevent_fusion(partial(_score_all_pairs, filters.w2), terms)
    i, j = i[:, :, :, None], j[:, :, None]
    score = jnp.where((i < j) & (tiles >= 0)[:, :, None, None], score, _MASKED_SCORE)
    return lax.collapse(score, 1, 4), lax.collapse(i * length + j, 1, 4)


def _score_all_pairs(weights: Array, terms: list[Array]) -> Array:
    first, second = terms[0][:, :, :, None], terms[1][:, :, None]
    return sum_products(jnp.unstack(jax.nn.relu(first + second), axis=-2), weights)


def _find_top_k(scores: Array, items: Array, k: int) -> Int[Array, "jets k filters"]:
    """Return the k best of distinct `items` (jets, items, filters). `lax.top_k` is scalar."""

    def pop_best(scores: Array, _: None) -> tuple[Array, Array]:
        best = jnp.maximum(scores.max(axis=1, keepdims=True), _MASKED_SCORE / 2)
        item = jnp.where(scores == best, items, -1).max(axis=1, keepdims=True)
        return jnp.where(items == item, _MASKED_SCORE, scores), item[:, 0]

    return lax.scan(pop_best, scores, length=k)[1].swapaxes(0, 1)
