"""Two-particle correlations (arXiv:1911.02020)."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.batch_axes import flatten_batch_axes, restore_batch_axes
from jetjax._kernels.blocks import validate_padded_length
from jetjax._kernels.layout import gather_pairs
from jetjax._kernels.pair_blocks import get_pair_block_size
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_minimum
from jetjax.features.clouds import cloud


class Pairs(NamedTuple):
    """Pairs of constituents, followed by padding.

    Attributes:
        values: the `cloud` values of the harder particle, then the softer's; 0 in the padding.
        mask: false in the padding.
        indices: the two constituent indices in the input jets; -1 in the padding.
    """

    values: Float[Array, "*batch pairs inputs"]
    mask: Bool[Array, "*batch pairs"]
    indices: Int[Array, "*batch pairs 2"]


def pairs(
    jets: Jets,
    top_k: int | None = None,
    rank_by: Callable[[Array], Array] | None = None,
    tracks: bool = False,
    align: bool = True,
) -> Pairs:
    """All pairs of constituents, or the `top_k` with the highest score.

    Args:
        jets: jets of any batch shape.
        top_k: the number of pairs to return. By default, all slots (slots - 1) / 2.
        rank_by: maps the pairs' `values` to one score per pair, and is called on a block of jets
            at a time. By default the score is the product of the two z.
        tracks, align: as for `cloud`.

    Returns:
        `Pairs` whose values have shape (*batch, pairs, 6), or (*batch, pairs, 14) with `tracks`.
        With `top_k`, they are sorted by decreasing score.

    >>> jets = Jets.from_ptetaphim([10.0, 100.0, 50.0], [-0.1, 0.0, 0.6], [0.0, 0.0, 0.0])
    >>> pairs(jets, top_k=1, rank_by=pair_delta_r).indices.tolist()
    [[2, 0]]
    """
    if top_k is None or rank_by is not None:
        validate_padded_length(jets.slots, "all pairs")
    if top_k is None:
        if rank_by is not None:
            raise InputError("`rank_by` requires `top_k`, the number of pairs to select")
        return _make_all_pairs(jets, tracks, align, jets.slots)
    check_minimum("top_k", top_k, 1)
    # The k largest products of z lie among the k + 1 hardest particles.
    candidate_count = jets.slots if rank_by else min(jets.slots, top_k + 1)

    def select_in_block(jets: Jets) -> Pairs:
        candidates = _make_all_pairs(jets, tracks, align, candidate_count)
        scores = (rank_by or _compute_z_product)(candidates.values)
        if scores.shape != candidates.mask.shape:
            raise InputError(
                f"`rank_by` must return one score per pair, with shape {candidates.mask.shape}, "
                f"got shape {scores.shape}"
            )
        return _select_top_pairs(candidates, scores, top_k)

    block_size = get_pair_block_size(candidate_count)
    if prod(jets.batch_shape) <= block_size:
        return select_in_block(jets)
    flat_jets = flatten_batch_axes(jets, jets.batch_shape)
    starts = range(0, len(flat_jets), block_size)
    blocks = [select_in_block(flat_jets[start : start + block_size]) for start in starts]
    selected = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *blocks)
    return restore_batch_axes(selected, jets.batch_shape)


def pair_delta_r(values: Pairs | Array) -> Float[Array, "*batch pairs"]:
    """The distance in pseudorapidity and azimuth between the two particles of each pair.

    Args:
        values: `Pairs`, or their `values`.

    Returns:
        dR, with shape (*batch, pairs).
    """
    first, second = _split_particles(values)
    return kinematics.safe_sqrt(((first[..., 1:3] - second[..., 1:3]) ** 2).sum(axis=-1))


def pair_asymmetry(values: Pairs | Array) -> Float[Array, "*batch pairs"]:
    """The pT asymmetry |pT_i - pT_j| / (pT_i + pT_j) of each pair.

    Args:
        values: `Pairs`, or their `values`.

    Returns:
        The asymmetry, with shape (*batch, pairs).
    """
    first, second = (x[..., 0] for x in _split_particles(values))
    return kinematics.safe_divide(abs(first - second), first + second)


def _compute_z_product(values: Array) -> Array:
    first, second = _split_particles(values)
    return first[..., 0] * second[..., 0]


def _split_particles(values: Pairs | Array) -> list[Array]:
    array = values.values if isinstance(values, Pairs) else values
    return kinematics.namespace(array).split(array, 2, axis=-1)


@cached_jit("tracks", "align", "particle_count")
def _make_all_pairs(jets: Jets, tracks: bool, align: bool, particle_count: int) -> Pairs:
    """Return all pairs of the `particle_count` hardest particles."""
    values, mask, indices = cloud(jets, tracks, align)
    # In this order a jet's real pairs come first, at indices independent of the padded length.
    softer, harder = jnp.tril_indices(particle_count, -1)
    pair_indices = jnp.stack([harder, softer], axis=-1)
    mask = mask[..., softer]
    return Pairs(
        gather_pairs(values, pair_indices, mask, 0),
        mask,
        gather_pairs(indices[..., None], pair_indices, mask, -1),
    )


@cached_jit("k")
def _select_top_pairs(candidates: Pairs, scores: Array, k: int) -> Pairs:
    axis, pair_count = scores.ndim - 1, scores.shape[-1]
    # A real pair ranks above padding, even if its score is NaN or -inf.
    scores = jnp.nan_to_num(
        scores.astype(candidates.values.dtype), nan=jnp.finfo(candidates.values.dtype).min
    )
    _, top_indices = jax.lax.top_k(jnp.where(candidates.mask, scores, -jnp.inf), min(k, pair_count))

    def take_top(array: Array, fill: int) -> Array:
        taken = jnp.take_along_axis(
            array, jnp.expand_dims(top_indices, range(axis + 1, array.ndim)), axis
        )
        pad_widths = [(0, 0)] * array.ndim
        pad_widths[axis] = 0, max(0, k - pair_count)
        return jnp.pad(taken, pad_widths, constant_values=jnp.array(fill, array.dtype))

    return Pairs(*map(take_top, candidates, (0, 0, -1), strict=True))
