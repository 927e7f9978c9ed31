"""The binary tree of a clustering, and the sums over the two branches of each of its merges.

Arrays are indexed by rank. Entry r describes the merge that left r clusters: it joined the cluster
that the constituent of rank r led to the harder one that the constituent of rank `target` led.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jetjax._kernels.subtrees import sum_subtrees
from jetjax.features.clustering import Tree, gather_constituents, sum_by_group


class Links(NamedTuple):
    """For each merge, the next merge and the last merge within each branch; -1 if there is none."""

    parent: Int[Array, "*batch ranks"]
    harder: Int[Array, "*batch ranks"]
    softer: Int[Array, "*batch ranks"]


def find_targets(tree: Tree, rank_count: int) -> Int[Array, "*batch ranks"]:
    """Return the `target` of each rank below `rank_count`, or -1 if that rank is no merge."""
    target = gather_constituents(tree.rank, tree.parent)
    return scatter_indices(jnp.where(target < tree.rank, target, -1), tree.rank, rank_count)


def scatter_indices(values: Array, destinations: Array, length: int) -> Array:
    """Return `values` at their distinct `destinations`, and -1 elsewhere. Skip any out of range."""
    return sum_by_group(values[..., None] + 1, destinations, length)[..., 0] - 1


def follow_indices(values: Array, indices: Array) -> Array:
    """Return each jet's `values` at `indices`, and -1 where an index is -1."""
    return jnp.where(indices >= 0, gather_constituents(values, indices), -1)


def link_merges(target: Int[Array, "*batch ranks"]) -> Links:
    """Link the merges, which are the ranks with a `target`, into a binary tree.

    The merges with one target form a chain along the harder branches, in order of rank. The first
    of them is the softer branch of the target's own merge.
    """
    length = target.shape[-1]
    rank = lax.broadcasted_iota(jnp.int32, target.shape, target.ndim - 1)
    keys = lax.sort(target * length + rank, is_stable=False)
    sorted_target, sorted_rank = jnp.divmod(keys, length)
    is_chained = (sorted_target == jnp.roll(sorted_target, 1, -1)) & (sorted_target >= 0)
    previous = jnp.where(is_chained, jnp.roll(sorted_rank, 1, -1), -1)
    previous = scatter_indices(previous, sorted_rank, length)
    is_softer = (previous < 0) & (follow_indices(target, target) >= 0)
    softer_of = jnp.where(is_softer, target, -1)
    return Links(
        jnp.maximum(previous, softer_of),
        scatter_indices(rank, previous, length),
        scatter_indices(rank, softer_of, length),
    )


def sum_branches(
    values: Float[Array, "*batch ranks k"], target: Array, links: Links
) -> tuple[Float[Array, "*batch ranks k"], Float[Array, "*batch ranks k"]]:
    """Sum the constituents' `values` over the harder and the softer branch of each merge."""
    harder_leaf = gather_rows(values, target, links.harder < 0)
    softer_leaf = jnp.where(((target >= 0) & (links.softer < 0))[..., None], values, 0)
    sums = sum_subtrees(harder_leaf + softer_leaf, links.parent)
    return (
        harder_leaf + gather_rows(sums, links.harder),
        softer_leaf + gather_rows(sums, links.softer),
    )


def gather_rows(
    values: Float[Array, "*batch ranks k"], indices: Array, mask: Bool[Array, "..."] | bool = True
) -> Float[Array, "*batch ranks k"]:
    """Return each jet's rows of `values` at `indices`; zeros for -1, and where `mask` is false."""
    rows = jnp.take_along_axis(
        values, jnp.maximum(indices, 0)[..., None], axis=-2, mode="promise_in_bounds"
    )
    return jnp.where(((indices >= 0) & mask)[..., None], rows, 0)
