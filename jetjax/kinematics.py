"""Kinematics of four-momenta (px, py, pz, E) along the last axis, with FastJet's conventions.

Every function takes JAX or NumPy arrays, and returns the same type. Values and derivatives are
finite for every finite input: an undefined quantity, such as the rapidity of a zero vector, is 0.
"""

from collections.abc import Callable
from functools import reduce
from math import pi
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from numpy.polynomial import Chebyshev, Polynomial

type AnyArray = Any  # NumPy's or JAX's; as a union, every caller would have to narrow it
type P4 = Float[AnyArray, "*batch 4"]
type Scalars = Float[AnyArray, "*batch"]

# arctan(x) / x as a polynomial in x^2, highest power first. It is accurate to float32 rounding.
ARCTAN_COEFFICIENTS = (
    Chebyshev.interpolate(lambda u: np.arctan(u**0.5) / u**0.5, 9, domain=[0, 1])
    .convert(kind=Polynomial)
    .coef[::-1]
    .tolist()
)


def namespace(*arrays: object) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def where_defined(
    defined: Bool[AnyArray, "*batch"], function: Callable[[Any], Any], x: Scalars
) -> Scalars:
    """Return `function(x)` where `defined` is true, and 0 elsewhere.

    Masking only the result would still propagate NaN through the gradient, so `x` is masked too.
    """
    xp = namespace(defined, x)
    return xp.where(defined, function(xp.where(defined, x, 1)), 0)


def _is_negligible(x: Scalars) -> Bool[AnyArray, "*batch"]:
    # The derivative of a quotient squares its denominator, which must not underflow.
    return x <= np.finfo(x.dtype).tiny ** 0.5


def safe_sqrt(x: Scalars) -> Scalars:
    """Take a square root, with a finite value and gradient everywhere.

    Args:
        x: an array of any shape.

    Returns:
        sqrt(x), or 0 where `x` is negative or so small that a Hessian would overflow.
    """
    threshold = float(np.finfo(np.result_type(x.dtype, np.float32)).tiny) ** 0.6
    return where_defined(~(x <= threshold), namespace(x).sqrt, x)


def safe_divide(numerator: Scalars, denominator: Scalars) -> Scalars:
    """Divide, with a finite value and gradient everywhere.

    Args:
        numerator, denominator: arrays that broadcast together.

    Returns:
        The quotient, or 0 where `denominator` is negligible.
    """
    reciprocal = np.reciprocal if namespace(denominator) is np else _compute_reciprocal
    return numerator * where_defined(~_is_negligible(abs(denominator)), reciprocal, denominator)


@jax.custom_jvp
def _compute_reciprocal(x: jax.Array) -> jax.Array:
    return 1 / x


@_compute_reciprocal.defjvp
def _compute_reciprocal_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # One factor at a time: JAX's rule forms 1 / x^3 in a Hessian, which overflows for a ghost.
    value = _compute_reciprocal(*primals)
    return value, -(tangents[0] * value) * value


def power(x: Scalars, exponent: Any) -> Scalars:
    """Return x^exponent for positive `x`. Common exponents use roots, five times as fast."""
    xp = namespace(x, exponent)
    if isinstance(exponent, float) and exponent in (-0.5, 0.25, 0.5, 1):
        root = x if exponent == 1 else xp.sqrt(xp.sqrt(x) if exponent == 0.25 else x)
        return 1 / root if exponent < 0 else root
    return xp.exp(exponent * xp.log(x))


def angle_power(squared: Scalars, beta: Any) -> Scalars:
    """Return dR^beta from dR^2, or 0 where dR is only rounding, which a small beta inflates."""
    resolution = (16 * np.finfo(squared.dtype).eps) ** 2
    return where_defined(~(squared < resolution), lambda x: power(x, beta / 2), squared)


def pt_squared(p4: P4) -> Scalars:
    """Squared transverse momentum."""
    return p4[..., 0] ** 2 + p4[..., 1] ** 2


def pt(p4: P4) -> Scalars:
    """Compute the transverse momentum.

    Args:
        p4: four-momenta (px, py, pz, E) in GeV, of shape (*batch, 4).

    Returns:
        pT in GeV, of shape (*batch).
    """
    return safe_sqrt(pt_squared(p4))


def mass_squared(p4: P4) -> Scalars:
    """Squared invariant mass, which rounding can make negative."""
    pz, energy = p4[..., 2], p4[..., 3]
    return (energy - pz) * (energy + pz) - pt_squared(p4)


def mass(p4: P4) -> Scalars:
    """Compute the invariant mass. For that of a jet, `Jets.mass` is more accurate.

    Args:
        p4: four-momenta (px, py, pz, E) in GeV, of shape (*batch, 4).

    Returns:
        The mass in GeV, of shape (*batch); 0 where its square is negative.
    """
    return mass_of_sum(p4[..., None, :])


def mass_of_sum(
    p4: Float[AnyArray, "*batch slots 4"],
    add: Callable[[AnyArray], AnyArray] = lambda p4: p4.sum(axis=-2),
) -> Scalars:
    """The invariant mass of a sum of momenta, as accurate in float32 as in float64.

    A squared mass is a small difference of large squares, so rounding the sum would lose it. Each
    momentum is split into a part on a fixed grid, whose sums are exact, and a tiny remainder.

    Args:
        p4: four-momenta in GeV, with shape (*batch, constituents, 4).
        add: sums over the constituent axis, in total or by group.

    Returns:
        The mass in GeV, with shape (*batch), or (*batch, groups) if `add` sums by group.

    >>> p4 = np.array([[0, 1, 4096, 4096], [0, -1, 1, 2 + 2**-13]], np.float32)
    >>> round(float(mass_of_sum(p4)), 3), round(float(mass(p4.sum(axis=0))), 3)
    (90.532, 90.526)
    """
    return mass_of_parts(*map(add, cut_for_sums(p4)))


def cut_for_sums(p4: Float[AnyArray, "*batch slots 4"]) -> tuple[P4, P4]:
    """Split each momentum into the grid part and the remainder that `mass_of_sum` adds up."""
    return _split_mantissa(p4, 4 * abs(p4[..., 3:]).sum(axis=-2, keepdims=True))


def mass_of_parts(on_grid: P4, rest: P4) -> Scalars:
    """Return the invariant mass, given the sums of the two parts from `cut_for_sums`."""
    squared = precise_mass_squared(on_grid) + _compute_minkowski_product(2 * on_grid + rest, rest)
    is_zero = squared <= 4 * float(np.finfo(np.float64).eps) * on_grid[..., 3] ** 2
    return where_defined(~is_zero, namespace(rest).sqrt, squared)


def precise_mass_squared(p4: P4) -> Scalars:
    """Return E^2 - p^2, from factors with half the mantissa each, whose products are exact."""
    high, low = _split_mantissa(p4, 2.0 ** (np.finfo(p4.dtype).nmant // 2 + 2) * abs(p4[..., 3:]))
    return (
        _compute_minkowski_product(high, high)
        + 2 * _compute_minkowski_product(high, low)
        + _compute_minkowski_product(low, low)
    )


def _split_mantissa(x: AnyArray, large: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return `x` rounded to one ulp of `large`, and the exact remainder."""
    large = large if namespace(large) is np else jax.lax.stop_gradient(large)
    rounded = (x + large) - large
    return rounded, x - rounded


def _compute_minkowski_product(a: P4, b: P4) -> Scalars:
    products = a * b
    return products[..., 3] - products[..., 2] - products[..., 1] - products[..., 0]


def _bound_mass_squared_error(p4: P4) -> Scalars:
    """Return a conservative bound on the rounding error of a squared mass."""
    return 8 * np.finfo(p4.dtype).eps * p4[..., 3] ** 2


def phi(p4: P4) -> Scalars:
    """Compute the azimuth.

    Args:
        p4: four-momenta (px, py, pz, E) in GeV, of shape (*batch, 4).

    Returns:
        phi from -pi to pi, of shape (*batch).
    """
    return angle(p4[..., 0], p4[..., 1])


def angle(px: Scalars, py: Scalars) -> Scalars:
    """The polar angle of the vector (px, py), from -pi to pi."""
    xp = namespace(px, py)
    is_steep = abs(py) > abs(px)
    within_octant = _compute_arctan(
        safe_divide(xp.where(is_steep, -px, py), xp.where(is_steep, py, px))
    )
    half_turns = xp.where(is_steep, 0.5, (px < 0).astype(px.dtype))
    return within_octant + pi * xp.where(py < 0, -half_turns, half_turns)


def _compute_arctan(x: Scalars) -> Scalars:
    """For |x| <= 1. On a CPU, XLA's arctan2 is slow and its arctan is wrong in 512-bit vectors."""
    if namespace(x) is np or x.dtype != np.float32:
        return namespace(x).arctan(x)
    return x * reduce(lambda total, term: total * x**2 + term, ARCTAN_COEFFICIENTS)


def rapidity(p4: P4) -> Scalars:
    """Compute the rapidity. As in FastJet, a negative squared mass counts as 0.

    Args:
        p4: four-momenta (px, py, pz, E) in GeV, of shape (*batch, 4).

    Returns:
        The rapidity, of shape (*batch).
    """
    return _compute_longitudinal_angle(
        p4[..., 3], p4[..., 2], pt_squared(p4) + _clamp_mass_squared(p4)
    )


def eta(p4: P4) -> Scalars:
    """Compute the pseudorapidity.

    Args:
        p4: four-momenta (px, py, pz, E) in GeV, of shape (*batch, 4).

    Returns:
        eta, of shape (*batch).
    """
    pz, transverse_squared = p4[..., 2], pt_squared(p4)
    return _compute_longitudinal_angle(
        safe_sqrt(transverse_squared + pz**2), pz, transverse_squared
    )


def _compute_longitudinal_angle(
    total: Scalars, pz: Scalars, transverse_squared: Scalars
) -> Scalars:
    """Return artanh(pz / total), without cancellation near the beam axis."""
    xp = namespace(pz)
    sign = xp.where(pz > 0, 1, -1).astype(pz.dtype)
    ratio = safe_divide((total + sign * pz) ** 2, transverse_squared)
    return 0.5 * sign * where_defined(~(ratio <= 0), xp.log, ratio)


def _clamp_mass_squared(p4: P4) -> Scalars:
    squared = mass_squared(p4)
    if isinstance(squared, np.ndarray | np.generic):
        return np.maximum(squared, 0)
    # Massless particles lie at the kink of max(m^2, 0). Use the mean of the two one-sided
    # derivatives, as a central difference does, or rounding would select one for each particle.
    on_kink = abs(squared) <= _bound_mass_squared_error(p4)
    slope = jax.numpy.where(on_kink, 0.5, (squared > 0).astype(p4.dtype))
    value = jax.lax.stop_gradient(squared)
    return jax.numpy.maximum(value, 0) + slope * (squared - value)


def delta_phi(first: Scalars, second: Scalars) -> Scalars:
    """Subtract two azimuths.

    Args:
        first, second: azimuths in radians.

    Returns:
        `first - second`, wrapped to the range from -pi to pi.
    """
    difference = first - second
    return difference - 2 * pi * namespace(difference).rint(difference * (0.5 / pi))


def delta_r_squared(y1: Scalars, phi1: Scalars, y2: Scalars, phi2: Scalars) -> Scalars:
    """Compute the squared distance in (pseudo)rapidity and wrapped azimuth.

    Args:
        y1, phi1: the coordinates of the first point.
        y2, phi2: those of the second.

    Returns:
        dR^2, with the broadcast shape of the arguments.
    """
    return (y1 - y2) ** 2 + delta_phi(phi1, phi2) ** 2


def delta_r(first: P4, second: P4) -> Scalars:
    """Compute the distance in rapidity and azimuth between two four-momenta.

    Args:
        first, second: four-momenta, of shape (*batch, 4).

    Returns:
        dR, of shape (*batch).
    """
    return safe_sqrt(delta_r_squared(rapidity(first), phi(first), rapidity(second), phi(second)))


def p4_from_ptetaphim(pt: Scalars, eta: Scalars, phi: Scalars, mass: Scalars) -> P4:
    """Convert collider coordinates to four-momenta.

    Args:
        pt, mass: in GeV. A negative mass counts as 0.
        eta, phi: the pseudorapidity and the azimuth.

    Returns:
        (px, py, pz, E) in GeV, of shape (*batch, 4).
    """
    xp = namespace(pt, eta, phi, mass)
    energy = safe_sqrt((pt * xp.cosh(eta)) ** 2 + xp.maximum(mass, 0) ** 2)
    return xp.stack([pt * xp.cos(phi), pt * xp.sin(phi), pt * xp.sinh(eta), energy], axis=-1)
