"""The exclusive kT axes of N-subjettiness and telescoping. Jets lie along the last array axis."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax import Array, lax

from jetjax._kernels.constituent_sums import ConstituentBlock
from jetjax._kernels.points import Points
from jetjax.data.jets import Jets
from jetjax.errors import check_choice
from jetjax.features.clustering import Tree, find_subjet_ranks, gather_constituents, resolve_tree

AxesKind = Literal["kt", "wta", "onepass", "onepass_wta"]


def cluster_for_axes(jets: Jets, kind: AxesKind, tree: Tree | None = None) -> Tree:
    """Return `tree`, or else the kT tree, with the recombination scheme of this `kind` of axes."""
    check_choice("axes", kind, get_args(AxesKind))
    return resolve_tree(jets, tree, "kt", "wta" if kind.endswith("wta") else "e")


def compute_seed_axes(
    constituents: ConstituentBlock, p4: Array, tree: Tree, max_count: int, kind: AxesKind
) -> Points:
    """Return the exclusive kT axes for every N from 1 to `max_count`, from one `tree`.

    The result has shape (max_count, max_count, jets): entry N - 1 holds N axes, and then padding.
    """
    is_wta = kind.endswith("wta")
    axis_index = jnp.arange(max_count, dtype=jnp.int32)[:, None]

    def compute_term(
        _: Points, p4: Array, group: Array, rank: Array, parent_rank: Array
    ) -> tuple[Array, Array]:
        is_member = (group == axis_index) & (rank >= 0)
        return jnp.where(is_member, p4[:, None], 0), jnp.where(rank == axis_index, parent_rank, 0)

    def merge_last_subjet(subjets: Array, last: Array) -> tuple[Array, Array]:
        absorbed = jnp.where(axis_index == merge_targets[last], subjets[:, last, None], 0)
        merged = subjets if is_wta else subjets + absorbed
        return jnp.where(axis_index < last, merged, 0), subjets

    # A winner-takes-all axis is its leader's direction, which no merge changes.
    group = tree.rank if is_wta else find_subjet_ranks(tree, max_count)
    parent_rank = gather_constituents(tree.rank, tree.parent)
    subjets, merge_targets = constituents.sum_terms(compute_term, p4, group, tree.rank, parent_rank)
    _, levels = lax.scan(merge_last_subjet, subjets, axis_index[:, 0], reverse=True)
    levels = jnp.moveaxis(levels, 1, -1)
    axes = Points.from_p4(levels)
    # A subjet of back-to-back particles has zero pT, but must not be taken for padding.
    min_pt = jnp.finfo(p4.dtype).eps * abs(levels[..., 3])
    return axes._replace(pt=jnp.maximum(axes.pt, min_pt))
