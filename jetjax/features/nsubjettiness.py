"""N-subjettiness, and the basis of it that spans M-body phase space."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.constituent_sums import ConstituentBlock, reduce_constituents
from jetjax._kernels.one_pass import optimize_axes
from jetjax._kernels.points import Points, find_nearest_axis
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_choice, check_minimum
from jetjax.features.axes import AxesKind, cluster_for_axes, compute_seed_axes
from jetjax.features.clustering import Tree

Norm = Literal["jet_pt", "scalar_pt"]

BETAS = (0.5, 1.0, 2.0)
MAX_AXES = 64


def nsubjettiness(
    jets: Jets,
    n: int,
    beta: ArrayLike = 1.0,
    axes: AxesKind = "kt",
    norm: Norm = "jet_pt",
    r0: ArrayLike = 1.0,
    *,
    tree: Tree | None = None,
) -> Float[Array, "*batch"]:
    """Compute N-subjettiness, tau_n (Thaler and Van Tilburg, arXiv:1011.2268).

        tau_n = sum_i pT_i min(dR_1i, ..., dR_ni)^beta / (pT r0^beta)

    It is 0 for a jet of `n` or fewer constituents. Gradients hold the tree and each constituent's
    nearest axis fixed, and let the axes move.

    Args:
        jets: of any batch shape.
        n: the number of axes, from 1 to 64.
        beta: the angular exponent, which may be traced.
        axes: "kt" for exclusive kT subjets, "wta" for those with winner-takes-all recombination, or
            "onepass" and "onepass_wta" for those two moved towards a minimum of tau_n.
        norm: the pT in the denominator: the jet's ("jet_pt"), or the scalar sum of its
            constituents' ("scalar_pt").
        r0: the angle in the denominator. The jet radius, with "scalar_pt", gives fjcontrib's
            `NormalizedMeasure`.
        tree: the result of `cluster(jets, "kt")`, with the scheme "wta" for those `axes`. Another
            algorithm's tree gives its exclusive subjets as the axes.

    Returns:
        tau_n, with the batch shape of `jets`.

    >>> jets = Jets.from_ptetaphim([100.0, 100.0], [0.2, -0.2], [0.0, 0.0])
    >>> [round(float(nsubjettiness(jets, n)), 4) for n in (1, 2)]
    [0.2, 0.0]
    """
    return _compute_tau(jets, cluster_for_axes(jets, axes, tree), n, beta, axes, norm, r0)


@cached_jit("n", "axes", "norm")
def _compute_tau(
    jets: Jets, tree: Tree, n: int, beta: Array, axes: AxesKind, norm: Norm, r0: Array
) -> Array:
    return _compute_taus(jets, tree, range(n, n + 1), [beta], axes, norm, r0)[..., 0, 0]


def nsubjettiness_ratio(
    jets: Jets, n: int, beta: ArrayLike = 1.0, axes: AxesKind = "kt", *, tree: Tree | None = None
) -> Float[Array, "*batch"]:
    """Compute tau_n / tau_(n-1) from one clustering.

    Args:
        jets: of any batch shape.
        n: the number of axes in the numerator, at least 2.
        beta, axes: as for `nsubjettiness`.
        tree: as for `nsubjettiness`.

    Returns:
        The ratio, with the batch shape of `jets`; 0 where both vanish.

    >>> float(nsubjettiness_ratio(Jets.from_p4([[3.0, 4.0, 0.0, 5.0]]), n=3))
    0.0
    """
    check_minimum("n", n, 2)
    return _compute_ratio(jets, cluster_for_axes(jets, axes, tree), n, beta, axes)


@cached_jit("n", "axes")
def _compute_ratio(jets: Jets, tree: Tree, n: int, beta: Array, axes: AxesKind) -> Array:
    taus = _compute_taus(jets, tree, range(n - 1, n + 1), [beta], axes, "jet_pt", 1.0)
    return kinematics.safe_divide(taus[..., 1, 0], taus[..., 0, 0])


def nbody_basis(
    jets: Jets,
    m: int,
    betas: ArrayLike | tuple[float, ...] = BETAS,
    axes: AxesKind = "kt",
    norm: Norm = "jet_pt",
    r0: ArrayLike = 1.0,
    *,
    tree: Tree | None = None,
) -> Float[Array, "*batch 3*m-4"]:
    """Compute the N-subjettiness basis of m-body phase space (arXiv:1807.04769, eq. 1).

    Args:
        jets: of any batch shape. Each is clustered once for the whole basis.
        m: the number of bodies, at least 2.
        betas: three angular exponents.
        axes, norm, r0: as for `nsubjettiness`.
        tree: as for `nsubjettiness`.

    Returns:
        An array of shape (..., 3m - 4): tau_1 to tau_(m-2) at each of the `betas`, and then
        tau_(m-1) at the last two. `nbody_names` gives the names.

    >>> jets = Jets.from_ptetaphim([100.0, 100.0], [0.2, -0.2], [0.0, 0.0])
    >>> [round(tau, 4) for tau in nbody_basis(jets, m=3).tolist()]
    [0.4472, 0.2, 0.04, 0.0, 0.0]
    """
    check_minimum("m", m, 2)
    exponents = None if betas is BETAS else jnp.asarray(betas)
    if exponents is not None and exponents.shape != (3,):
        raise InputError(f"`betas` must be three numbers, got an array of shape {exponents.shape}")
    return _compute_basis(jets, cluster_for_axes(jets, axes, tree), m, exponents, axes, norm, r0)


@cached_jit("m", "axes", "norm")
def _compute_basis(
    jets: Jets, tree: Tree, m: int, betas: Array | None, axes: AxesKind, norm: Norm, r0: Array
) -> Array:
    taus = _compute_taus(
        jets, tree, range(1, m), None if betas is None else list(betas), axes, norm, r0
    )
    all_but_last = taus[..., :-1, :].reshape(*jets.batch_shape, 3 * (m - 2))
    return jnp.concatenate([all_but_last, taus[..., -1, 1:]], axis=-1)


def nbody_names(m: int, betas: tuple[float, ...] = BETAS) -> list[str]:
    """Name the values of `nbody_basis`.

    Args:
        m, betas: as for `nbody_basis`.

    Returns:
        3m - 4 names, such as "tau2_beta0.5".
    """
    names = [f"tau{n}_beta{beta:g}" for n in range(1, m) for beta in betas]
    return names[:-3] + names[-2:]


def _compute_taus(
    jets: Jets,
    tree: Tree,
    orders: range,
    betas: list[Array] | None,
    kind: AxesKind,
    norm: Norm,
    r0: ArrayLike,
) -> Float[Array, "*batch orders betas"]:
    """`betas=None` selects `BETAS`, whose powers are cheaper because they are static."""
    check_choice("norm", norm, ("jet_pt", "scalar_pt"))
    if orders[0] < 1 or orders[-1] > MAX_AXES:
        raise InputError(f"N-subjettiness takes 1 to {MAX_AXES} axes, got {orders[-1]}")
    betas = betas and [jnp.asarray(x, jets.p4.dtype) for x in betas]
    sums = partial(_sum_constituents, orders, kind)
    by_beta, (px, py, pt), count = reduce_constituents(
        sums, jets.mask, jets.p4, tree, shared=(betas,)
    )
    scale = kinematics.safe_sqrt(px**2 + py**2) if norm == "jet_pt" else pt
    r0 = jnp.asarray(r0, pt.dtype)
    order = lax.broadcast_to_rank(jnp.array(orders), pt.ndim + 1)
    exponents: Any = betas or BETAS
    taus = [x / r0**beta for x, beta in zip(by_beta, exponents, strict=True)]
    taus = kinematics.safe_divide(jnp.stack(taus, axis=-1), scale[..., None, None])
    return jnp.where((count[..., None] > order)[..., None], taus, 0)


def _sum_constituents(
    orders: range,
    kind: AxesKind,
    custom_betas: list[Array] | None,
    mask: Array,
    p4: Array,
    tree: Tree,
) -> tuple[list[Array], list[Array], Array]:
    """Return sum pT dR^beta per beta and order, the sums of px, py and pT, and the multiplicity."""
    constituents = ConstituentBlock.from_p4(p4, mask)
    betas = custom_betas or BETAS
    seeds = compute_seed_axes(constituents, p4, tree, orders[-1], kind)
    axes = Points(*(x[orders[0] - 1 :, :, None] for x in seeds))
    is_optimized = kind.startswith("onepass")
    if is_optimized:
        axes = Points(*(x.repeat(len(betas), axis=2) for x in axes))
        axes = optimize_axes(constituents, axes, jnp.array(betas, p4.dtype)[:, None])
    axes = Points(*(jnp.moveaxis(x, 0, 2) for x in axes))  # (axes, betas, orders, jets)

    def compute_term(
        particle: Points, p4: Array, is_real: Array
    ) -> tuple[list[Array], list[Array], Array]:
        angles = jnp.where(is_real, find_nearest_axis(particle, axes).angle_squared, 0)
        powers = (
            kinematics.angle_power(angles[index if is_optimized else 0], beta)
            for index, beta in enumerate(betas)
        )
        momentum = [jnp.where(is_real, x, 0) for x in (*p4[:2], particle.pt)]
        return [particle.pt * x for x in powers], momentum, is_real.astype(jnp.int32)

    return constituents.sum_terms(compute_term, p4, mask)
