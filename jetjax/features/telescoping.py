"""Telescoping deconstruction (arXiv:1803.03589), as the T-jet model of arXiv:1911.02020 uses it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.constituent_sums import ConstituentBlock, reduce_constituents
from jetjax._kernels.one_pass import optimize_axes
from jetjax._kernels.points import Points, find_nearest_axis
from jetjax.data.jets import Jets
from jetjax.features.axes import cluster_for_axes, compute_seed_axes
from jetjax.features.clustering import Tree

_ORDERS = (1, 2, 3)
_RADII = (0.1, 0.4, 0.7, 1.0)  # as fractions of the jet radius


def telescoping(
    jets: Jets, radius: ArrayLike = 0.8, rounded: bool = False, *, tree: Tree | None = None
) -> Float[Array, "*batch 60"]:
    """Compute six axes, and the pT and mass of the subjets within four radii of each.

    For N = 1, 2 and 3 the axes are one-pass kT axes at beta = 1, ordered by decreasing pT of their
    widest subjet. A constituent joins its nearest axis if it lies within the subjet radius.

    Args:
        jets: of any batch shape.
        radius: the jet radius. The subjet radii are 0.1, 0.4, 0.7 and 1 times this.
        rounded: compute masses from the subjets' rounded momenta, which taggers trained by jetjax
            0.1 expect. In float32, masses below 7e-4 of the energy are then 0.
        tree: the result of `cluster(jets, "kt")`, to avoid clustering again.

    Returns:
        An array of shape (..., 60). The first 12 values are each axis's rapidity and azimuth
        relative to the jet. The other 48 are the pT and mass in GeV for each axis and subjet
        radius. Missing axes and empty subjets give 0. `telescoping_names` gives the names.

    >>> jets = Jets.from_ptetaphim([100.0, 50.0], [0.0, 0.3], [0.0, 0.0])
    >>> dict(zip(telescoping_names(), telescoping(jets).round().tolist()))["t2_axis2_r0.1_pt"]
    50.0
    """
    return _compute_telescoping(jets, cluster_for_axes(jets, "kt", tree), radius, rounded)


@cached_jit("rounded")
def _compute_telescoping(jets: Jets, tree: Tree, radius: ArrayLike, rounded: bool) -> Array:
    p4 = jets.cleaned().p4
    radii = jnp.array(_RADII, jets.p4.dtype) * radius
    arrays = jets.mask, p4, kinematics.cut_for_sums(p4), tree
    axes, sums = reduce_constituents(_sum_subjets, *arrays, shared=(radii.astype(p4.dtype),))
    total, remainder = (jnp.moveaxis(x, -4, -1) for x in sums)  # (..., axes, orders, radii, 4)
    mass = (
        _compute_rounded_mass(total + remainder)
        if rounded
        else kinematics.mass_of_parts(total, remainder)
    )
    subjets = jnp.stack([kinematics.pt(total + remainder), mass], axis=-1)
    offsets = (
        axes.rapidity - jets.rapidity[..., None, None],
        kinematics.delta_phi(axes.phi, jets.phi[..., None, None]),
    )
    directions = jnp.where(axes.pt[..., None] != 0, jnp.stack(offsets, axis=-1), 0)
    order = jnp.argsort(-subjets[..., -1, 0], axis=-2)[..., None]
    by_pt = (jnp.take_along_axis(x, order, -3) for x in (directions, lax.collapse(subjets, -2)))
    parts = [lax.collapse(x[..., :n, n - 1, :], -2) for x in by_pt for n in _ORDERS]
    return jnp.concatenate(parts, axis=-1)


def _sum_subjets(
    radii: Array, mask: Array, p4: Array, parts: tuple[Array, Array], tree: Tree
) -> tuple[Points, list[Float[Array, "4 axes orders radii jets"]]]:
    """Return the axes, and the sum over each subjet of both `parts` of the momenta."""
    constituents = ConstituentBlock.from_p4(p4, mask)
    axes = optimize_axes(
        constituents, compute_seed_axes(constituents, p4, tree, _ORDERS[-1], "kt"), 1.0
    )
    axes = Points(*(x.swapaxes(0, 1) for x in axes))

    def compute_term(particle: Points, *parts: Array) -> list[Array]:
        squared, is_nearest = find_nearest_axis(particle, axes)
        is_member = is_nearest[:, :, None] & (squared[:, None] <= radii[:, None] ** 2)
        return [jnp.where(is_member, x[:, None, None, None], 0) for x in parts]

    return axes, constituents.sum_terms(compute_term, *parts)


def _compute_rounded_mass(p4: kinematics.P4) -> Array:
    squared = kinematics.mass_squared(p4)
    is_zero = squared <= 4 * jnp.finfo(p4.dtype).eps * p4[..., 3] ** 2
    return kinematics.where_defined(~is_zero, jnp.sqrt, squared)


def telescoping_names() -> list[str]:
    """Name the values of `telescoping`.

    Returns:
        60 names, such as "t3_axis1_r0.4_mass".
    """
    axes = [f"t{n}_axis{axis}" for n in _ORDERS for axis in range(1, n + 1)]
    return [f"{axis}_{x}" for axis in axes for x in ("drapidity", "dphi")] + [
        f"{axis}_r{radius:g}_{x}" for axis in axes for radius in _RADII for x in ("pt", "mass")
    ]
