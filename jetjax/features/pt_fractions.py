"""Constituents as pT fractions and directions, which correlators and polynomials sum over."""

from jaxtyping import Array, Bool

from jetjax._kernels.batch_axes import flatten_batch_axes
from jetjax._kernels.points import Points
from jetjax.data.jets import Jets
from jetjax.kinematics import safe_divide


def compute_pt_fractions(jets: Jets) -> tuple[Points, Bool[Array, "jets slots"]]:
    """Return the constituents, with z_i = pT_i / sum_j pT_j as `pt`, and the mask, flattened."""
    points = Points.from_p4(jets.cleaned().p4)
    points = points._replace(pt=safe_divide(points.pt, points.pt.sum(axis=-1, keepdims=True)))
    return flatten_batch_axes((points, jets.mask), jets.batch_shape)
