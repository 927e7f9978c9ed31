"""The formulas of `jetjax.kinematics` that the Triton kernels need, in float32."""

import math

import numpy as np
import triton
import triton.language as tl

from jetjax import kinematics

PI = tl.constexpr(math.pi)

_MIN_DENOMINATOR = tl.constexpr(float(np.finfo(np.float32).tiny) ** 0.5)
_ARCTAN_COEFFICIENTS = tl.constexpr(tuple(kinematics.ARCTAN_COEFFICIENTS))
_ARCTAN_TERM_COUNT = tl.constexpr(len(kinematics.ARCTAN_COEFFICIENTS))


@triton.jit
def safe_divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    is_negligible = tl.abs(denominator) <= _MIN_DENOMINATOR
    return numerator * tl.where(is_negligible, 0.0, 1.0 / tl.where(is_negligible, 1.0, denominator))


@triton.jit
def compute_rapidity(pt_squared: tl.tensor, pz: tl.tensor, energy: tl.tensor) -> tl.tensor:
    mass_squared = tl.maximum((energy - pz) * (energy + pz) - pt_squared, 0.0)
    light_cone = energy + tl.abs(pz)
    ratio = safe_divide(light_cone * light_cone, pt_squared + mass_squared)
    return tl.where(pz > 0, 0.5, -0.5) * tl.log(tl.where(ratio <= 0, 1.0, ratio))


@triton.jit
def compute_phi(px: tl.tensor, py: tl.tensor) -> tl.tensor:
    is_steep = tl.abs(py) > tl.abs(px)
    tangent = safe_divide(tl.where(is_steep, -px, py), tl.where(is_steep, py, px))
    series = tl.zeros_like(tangent)
    for index in tl.static_range(_ARCTAN_TERM_COUNT):
        series = series * (tangent * tangent) + _ARCTAN_COEFFICIENTS[index]
    half_turns = tl.where(is_steep, 0.5, tl.where(px < 0, 1.0, 0.0))
    return tangent * series + PI * tl.where(py < 0, -half_turns, half_turns)
