"""The primary Lund plane (Dreyer, Salam and Soyez, arXiv:1807.04758)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax.data.jets import Jets
from jetjax.features.clustering import Tree, resolve_tree
from jetjax.features.grooming import compute_primary_splittings
from jetjax.features.histogram import compute_histogram


class Lund(NamedTuple):
    """The primary splittings, from the last Cambridge/Aachen merge back, and then zeros.

    Attributes:
        delta: the distance between the two branches, in rapidity and azimuth.
        kt: the softer branch's pT times `delta`, in GeV.
        z: the softer branch's fraction of the sum of both pT.
        mask: true for real splittings.
    """

    delta: Float[Array, "*batch length"]
    kt: Float[Array, "*batch length"]
    z: Float[Array, "*batch length"]
    mask: Bool[Array, "*batch length"]


def lund(jets: Jets, *, tree: Tree | None = None) -> Lund:
    """Compute the primary Lund declusterings: undo Cambridge/Aachen along the harder branch.

    Args:
        jets: of any batch shape.
        tree: the result of `cluster(jets, "ca")`, or another algorithm's tree to decluster.

    Returns:
        The splittings, widest first, in arrays with the shape of `jets.mask`.

    >>> jets = Jets.from_ptetaphim([100.0, 25.0], [0.0, 0.4], [0.0, 0.0])
    >>> [round(float(x[0]), 3) for x in lund(jets)[:3]]
    [0.4, 10.0, 0.2]
    """
    return _compute_lund(jets, resolve_tree(jets, tree, "ca"))


@cached_jit()
def _compute_lund(jets: Jets, tree: Tree) -> Lund:
    delta, pt, z, mask, _ = compute_primary_splittings(jets, tree)
    return Lund(delta, pt * delta, z, mask)


def lund_image(
    jets: Jets,
    pixels: int = 25,
    log_inverse_delta: tuple[float, float] = (-1.0, 7.0),
    log_kt: tuple[float, float] = (-3.0, 7.0),
    smoothing: float = 0.0,
    *,
    tree: Tree | None = None,
) -> Float[Array, "*batch log_inverse_delta log_kt"]:
    """Histogram the primary splittings in the Lund plane.

    Args:
        jets: of any batch shape.
        pixels: the number of bins along each axis.
        log_inverse_delta: the range of ln(1 / delta).
        log_kt: the range of ln(kT / GeV).
        smoothing: as for `image`. Exact counts have no gradient, and smoothed counts do.
        tree: as for `lund`.

    Returns:
        The number of splittings per pixel, of shape (..., pixels, pixels).
    """
    return _compute_image(lund(jets, tree=tree), pixels, log_inverse_delta, log_kt, smoothing)


@cached_jit("pixels", "smoothing")
def _compute_image(
    splittings: Lund, pixels: int, log_inverse_delta: tuple, log_kt: tuple, smoothing: float
) -> Array:
    delta, kt, _, mask = splittings
    has_pixel = mask & ~(kt <= 0)

    def compute_position(values: Array, sign: int, limits: tuple[float, float]) -> Array:
        logs = sign * kinematics.where_defined(has_pixel, jnp.log, values)
        return (logs - limits[0]) / (limits[1] - limits[0]) * pixels

    x, y = compute_position(delta, -1, log_inverse_delta), compute_position(kt, 1, log_kt)
    return compute_histogram(has_pixel.astype(kt.dtype)[..., None], x, y, pixels, smoothing)[..., 0]
