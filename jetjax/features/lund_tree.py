"""The full Lund tree, which is the input of LundNet (Dreyer and Qu, arXiv:2012.08526)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.layout import materialize_stack
from jetjax._kernels.points import Points
from jetjax.data.jets import Jets
from jetjax.features.branches import (
    find_targets,
    follow_indices,
    link_merges,
    scatter_indices,
    sum_branches,
)
from jetjax.features.clustering import (
    Tree,
    find_leaders,
    gather_constituents,
    resolve_tree,
    sum_by_group,
)


class LundTree(NamedTuple):
    """Every splitting of a jet, from the last merge back, and then padding.

    The root is node 0, and a parent precedes its children. Padding has values 0 and indices -1.

    Attributes:
        delta, kt, z: as in `Lund`.
        psi: atan2(y_softer - y_harder, phi_softer - phi_harder), from -pi to pi, as in fjcontrib.
        mass: the invariant mass of both branches together, in GeV.
        parent: the index of the node that this one is a branch of; -1 for the root.
        harder, softer: the index of the node at which each branch splits; -1 if it does not.
        is_primary: true for the splittings of the primary Lund plane.
        mask: true for real splittings.
    """

    delta: Float[Array, "*batch length"]
    kt: Float[Array, "*batch length"]
    z: Float[Array, "*batch length"]
    psi: Float[Array, "*batch length"]
    mass: Float[Array, "*batch length"]
    parent: Int[Array, "*batch length"]
    harder: Int[Array, "*batch length"]
    softer: Int[Array, "*batch length"]
    is_primary: Bool[Array, "*batch length"]
    mask: Bool[Array, "*batch length"]

    @property
    def lundnet_inputs(self) -> Float[Array, "*batch length 5"]:
        """(ln z, ln delta, psi, ln mass, ln kT), with psi folded to within pi/2 as in LundNet.

        The logarithm of 0, as in padding, is given as 0.
        """
        xp = kinematics.namespace(self.z)
        log_z, log_delta, log_mass, log_kt = (
            kinematics.where_defined(x != 0, xp.log, x)
            for x in (self.z, self.delta, self.mass, self.kt)
        )
        psi = self.psi - xp.pi * xp.rint(self.psi / xp.pi)
        return xp.stack([log_z, log_delta, psi, log_mass, log_kt], axis=-1)


def lund_tree(jets: Jets, kt_min: ArrayLike | None = None, *, tree: Tree | None = None) -> LundTree:
    """Compute the full Lund tree: undo Cambridge/Aachen along both branches (arXiv:2012.08526).

    Gradients flow through the momenta, with the tree held fixed.

    Args:
        jets: of any batch shape.
        kt_min: omit each splitting with a lower kT in GeV, and its softer branch, as LundNet does.
            The values of the other splittings do not change.
        tree: the result of `cluster(jets, "ca")`, or another algorithm's tree to decluster.

    Returns:
        The splittings, in arrays with the shape of `jets.mask`.

    >>> jets = Jets.from_ptetaphim([100.0, 20.0, 5.0], [0.0, 0.4, 0.5], 0.0)
    >>> nodes = lund_tree(jets)
    >>> nodes.softer.tolist(), nodes.is_primary.tolist(), round(float(nodes.kt[1]), 3)
    ([1, -1, -1], [True, False, False], 0.5)
    """
    return _compute_lund_tree(jets, resolve_tree(jets, tree, "ca"), kt_min)


@cached_jit()
def _compute_lund_tree(jets: Jets, tree: Tree, kt_min: ArrayLike | None) -> LundTree:
    target = find_targets(tree, jets.slots)
    links = link_merges(target)
    parts = jnp.concatenate(kinematics.cut_for_sums(jets.cleaned().p4), axis=-1)
    values = _measure_nodes(
        *sum_branches(sum_by_group(parts, tree.rank, jets.slots), target, links)
    )
    rank = lax.broadcasted_iota(jnp.int32, target.shape, target.ndim - 1)
    if kt_min is not None:
        is_soft = (target >= 0) & (values[1] < jnp.asarray(kt_min, values.dtype))
        tree_by_rank = Tree(jnp.where(target >= 0, rank, 0), target, tree.distance)
        is_removed = gather_constituents(is_soft, find_leaders(tree_by_rank, is_soft))
        target = jnp.where(is_removed, -1, target)
        links = link_merges(target)
    node = jnp.where(target >= 0, jnp.cumsum(target >= 0, axis=-1, dtype=jnp.int32) - 1, -1)
    node_rank = scatter_indices(rank, node, jets.slots)
    return LundTree._make(
        (
            *(jnp.where(node_rank >= 0, gather_constituents(x, node_rank), 0) for x in values),
            *(follow_indices(node, follow_indices(x, node_rank)) for x in links),
            follow_indices(target, node_rank) == 0,
            node_rank >= 0,
        )
    )


def _measure_nodes(harder_parts: Array, softer_parts: Array) -> Float[Array, "5 *batch length"]:
    """Stack delta, kT, z, psi and mass, given each branch's sums of `cut_for_sums`."""
    # Each stage is stored in contiguous planes, so that it is vectorized and computed once.
    planes = materialize_stack(*(jnp.moveaxis(x, -1, 0) for x in (harder_parts, softer_parts)))
    on_grid, remainder = jnp.split(jnp.moveaxis(planes, 1, -1), 2, axis=-1)
    pt, rapidity, phi = materialize_stack(*Points.from_p4(on_grid + remainder))
    delta_y, delta_phi = rapidity[1] - rapidity[0], kinematics.delta_phi(phi[1], phi[0])
    delta = kinematics.safe_sqrt(delta_y**2 + delta_phi**2)
    return materialize_stack(
        delta,
        pt[1] * delta,
        kinematics.safe_divide(pt[1], pt[0] + pt[1]),
        kinematics.angle(delta_phi, delta_y),
        kinematics.mass_of_parts(on_grid[0] + on_grid[1], remainder[0] + remainder[1]),
    )
