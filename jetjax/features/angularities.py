"""Sums over single constituents: generalised angularities, and jet charge."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.points import Points
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_choice
from jetjax.features.axes import cluster_for_axes
from jetjax.features.clustering import Tree


def angularity(
    jets: Jets,
    kappa: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    r0: ArrayLike = 1.0,
    axis: Literal["jet", "wta"] = "jet",
    *,
    tree: Tree | None = None,
) -> Float[Array, "*batch"]:
    """The generalised angularity (arXiv:1408.3122).

        lambda = sum_i z_i^kappa (dR_i / r0)^beta, with z_i = pT_i / sum_j pT_j

    It is infrared and collinear safe for kappa = 1 and beta > 0. For kappa = beta = 0 it is the
    multiplicity.

    Args:
        jets: jets of any batch shape.
        kappa: the exponent of the pT fraction.
        beta: the angular exponent.
        r0: the unit of dR, typically the jet radius.
        axis: dR is measured from the "jet" axis, or from the winner-takes-all ("wta") kT axis.
        tree: for the "wta" axis, the result of `cluster(jets, "kt", "wta")`.

    Returns:
        The angularity, with shape (*batch).

    >>> jets = Jets.from_ptetaphim([100.0, 100.0], [0.2, -0.2], [0.0, 0.0])
    >>> [round(float(angularity(jets, *x)), 4) for x in ((1.0, 2.0), (0.0, 0.0))]
    [0.04, 2.0]
    """
    check_choice("axis", axis, ("jet", "wta"))
    if tree is not None and axis != "wta":
        raise InputError(f"`tree` requires `axis='wta'`, got {axis!r}")
    tree = cluster_for_axes(jets, "wta", tree) if axis == "wta" else None
    return _compute_angularity(jets, tree, kappa, beta, r0)


@cached_jit()
def _compute_angularity(
    jets: Jets, tree: Tree | None, kappa: Array, beta: Array, r0: Array
) -> Array:
    # A winner-takes-all axis is the direction of the leading constituent.
    axis_constituents = jets if tree is None else jets.where(tree.rank == 0)
    constituents = Points.from_p4(jets.cleaned().p4)
    centre = Points.from_p4(axis_constituents.total_p4[..., None, :])
    beta, r0 = (jnp.asarray(value, constituents.pt.dtype) for value in (beta, r0))
    squared_distances = kinematics.delta_r_squared(*constituents[1:], *centre[1:])
    squared_distances = jnp.where(jets.mask & (centre.pt != 0), squared_distances, 0)
    angles = jnp.where(
        (beta == 0) & (squared_distances < 1e-10),
        1,
        kinematics.angle_power(squared_distances, beta),
    )
    z_powers = _compute_z_powers(jets, constituents.pt.sum(axis=-1), kappa)
    return (z_powers * angles).sum(-1) / r0**beta


@cached_jit()
def jet_charge(jets: Jets, kappa: ArrayLike = 0.5) -> Float[Array, "*batch"]:
    """The jet charge sum_i q_i (pT_i / pT)^kappa, where pT is the jet's (arXiv:1209.2421).

    Args:
        jets: jets of any batch shape, with the field `charge`.
        kappa: the exponent of the pT fraction.

    Returns:
        The charge in units of e, with shape (*batch).

    >>> jets = Jets.from_ptetaphim([75.0, 25.0], [0.0, 0.1], [0.0, 0.0], charge=[1, -1])
    >>> round(float(jet_charge(jets, kappa=1.0)), 4)
    0.5
    """
    jets.require("charge", by="jet charge")
    powers = _compute_z_powers(jets, jets.pt, kappa)
    return (jnp.asarray(jets.cleaned().charge, powers.dtype) * powers).sum(axis=-1)


def _compute_z_powers(
    jets: Jets, total_pt: Array, kappa: ArrayLike
) -> Float[Array, "*batch slots"]:
    z = kinematics.safe_divide(kinematics.pt(jets.cleaned().p4), total_pt[..., None])
    exponent = jnp.asarray(kappa, z.dtype)
    return kinematics.where_defined(~(z <= 0), lambda x: jnp.exp(exponent * jnp.log(x)), z)
