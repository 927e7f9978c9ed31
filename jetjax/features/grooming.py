"""The primary Cambridge/Aachen splittings of a jet, and the groomers that use them."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.blocks import MAX_PADDED_LENGTH, skip_trailing_padding
from jetjax.data.jets import Jets
from jetjax.features.clustering import (
    Tree,
    find_leaders,
    gather_constituents,
    resolve_tree,
    sum_by_group,
)


class Splittings(NamedTuple):
    """The primary splittings, from the widest in, and then padding.

    Attributes:
        delta, pt, z: the angle between the two branches, the softer one's pT, and its fraction.
        step: for each constituent, the splitting at which it leaves the harder branch. It is the
            number of splittings for the one that never does.
    """

    delta: Float[Array, "*batch length"]
    pt: Float[Array, "*batch length"]
    z: Float[Array, "*batch length"]
    mask: Bool[Array, "*batch length"]
    step: Int[Array, "*batch length"]


def compute_primary_splittings(jets: Jets, tree: Tree) -> Splittings:
    """Follow the harder branch of the jets' Cambridge/Aachen `tree`."""
    is_primary = (gather_constituents(tree.rank, tree.parent) == 0) & (tree.rank > 0)
    by_rank = sum_by_group(is_primary[..., None].astype(jnp.int32), tree.rank, jets.slots)[..., 0]
    cumulative_count = jnp.cumsum(by_rank, axis=-1, dtype=jnp.int32)
    count = cumulative_count[..., -1:]
    rank = gather_constituents(tree.rank, find_leaders(tree, is_primary))
    step = jnp.where(rank > 0, gather_constituents(cumulative_count, rank) - 1, count)
    softer_branches = sum_by_group(jets.cleaned().p4, step, jets.slots)
    delta, pt, z, mask = skip_trailing_padding(_measure_splittings, count, softer_branches)
    return Splittings(delta, pt, z, mask, step)


def _measure_splittings(
    count: Array, softer_branches: Float[Array, "*batch length 4"]
) -> tuple[Array, ...]:
    remaining = lax.cumsum(softer_branches, axis=softer_branches.ndim - 2, reverse=True)
    mask = lax.broadcasted_iota(jnp.int32, softer_branches.shape[:-1], count.ndim - 1) < count
    harder, softer = (
        jnp.where(mask[..., None], x, 0) for x in (jnp.roll(remaining, -1, -2), softer_branches)
    )
    pt = kinematics.pt(softer)
    z = kinematics.safe_divide(pt, pt + kinematics.pt(harder))
    return kinematics.delta_r(harder, softer), pt, z, mask


def soft_drop(
    jets: Jets,
    z_cut: ArrayLike = 0.1,
    beta: ArrayLike = 0.0,
    r0: ArrayLike = 1.0,
    smoothing: ArrayLike | None = None,
    *,
    tree: Tree | None = None,
) -> Jets:
    """Groom jets with soft drop (arXiv:1402.2657).

    Softer branches are dropped until z = min(pT_1, pT_2) / (pT_1 + pT_2) exceeds the threshold
    z_cut (dR / r0)^beta. If no splitting passes, one particle is left.

    Args:
        jets: of any batch shape.
        z_cut, beta, r0: the parameters of the threshold, which may be traced.
        smoothing: the width of the cut in ln z, which gives `z_cut`, `beta` and `r0` gradients.
            A splitting passes with probability sigmoid(ln(z / threshold) / smoothing), and each
            momentum is scaled by its survival probability. The limit 0 is the exact cut.
        tree: the result of `cluster(jets, "ca")`, or another algorithm's tree to decluster.

    Returns:
        The jets, with the dropped constituents masked.

    >>> jets = Jets.from_ptetaphim([5.0, 100.0, 50.0], [-0.7, 0.0, 0.3], [0.0, 0.0, 0.0])
    >>> soft_drop(jets).mask.tolist()
    [False, True, True]
    """
    return _apply_soft_drop(
        jets, resolve_tree(jets, tree, "ca"), (z_cut, beta, r0, smoothing), inverted=False
    )


def collinear_drop(
    jets: Jets,
    z_cut: ArrayLike = 0.1,
    beta: ArrayLike = 0.0,
    r0: ArrayLike = 1.0,
    smoothing: ArrayLike | None = None,
    *,
    tree: Tree | None = None,
) -> Jets:
    """Select the constituents that `soft_drop` removes (arXiv:1907.11107).

    Args:
        jets, z_cut, beta, r0, smoothing: as for `soft_drop`.
        tree: as for `soft_drop`.

    Returns:
        The jets, with the constituents that pass soft drop masked.
    """
    return _apply_soft_drop(
        jets, resolve_tree(jets, tree, "ca"), (z_cut, beta, r0, smoothing), inverted=True
    )


@cached_jit("inverted")
def _apply_soft_drop(jets: Jets, tree: Tree, cut: tuple, inverted: bool) -> Jets:
    survival = _compute_survival(compute_primary_splittings(jets, tree), *cut)
    if survival.dtype == bool:
        return jets.where(survival != inverted)
    survival = 1 - survival if inverted else survival
    return replace(jets, p4=jets.cleaned().p4 * survival[..., None]).where(survival != 0)


def _compute_survival(
    splittings: Splittings,
    z_cut: ArrayLike,
    beta: ArrayLike,
    r0: ArrayLike,
    smoothing: ArrayLike | None,
) -> Bool[Array, "*batch length"] | Float[Array, "*batch length"]:
    """Return whether each constituent passes soft drop or, with `smoothing`, the probability."""
    delta, _, z, mask, step = splittings
    z_cut, beta, r0 = (jnp.asarray(x, z.dtype) for x in (z_cut, beta, r0))
    angle = delta / r0
    passes = ~mask | (z > z_cut * angle**beta)
    if smoothing is None:
        splitting = lax.broadcasted_iota(step.dtype, step.shape, step.ndim - 1)
        return step >= jnp.where(passes, splitting, MAX_PADDED_LENGTH).min(axis=-1, keepdims=True)
    width = jnp.asarray(smoothing, z.dtype)
    is_smooth = mask & (z > 0) & (angle > 0) & (z_cut > 0) & (width > 0)
    log_z, log_cut, log_angle = (
        kinematics.where_defined(is_smooth, jnp.log, x) for x in (z, z_cut, angle)
    )
    margin = (log_z - log_cut - beta * log_angle) / jnp.where(is_smooth, width, 1)
    fails = jnp.where(is_smooth, jax.nn.sigmoid(-margin), (~passes).astype(z.dtype))
    return 1 - gather_constituents(jnp.cumprod(fails, axis=-1), step)
