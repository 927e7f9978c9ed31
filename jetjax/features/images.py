"""Jet images: pT summed in pixels of pseudorapidity and azimuth."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.layout import transpose_momenta
from jetjax.data.jets import Jets
from jetjax.errors import check_choice, check_minimum
from jetjax.features.histogram import compute_histogram, is_inside

Channel = Literal["pt", "charged_pt", "neutral_pt", "charged_multiplicity"]


def get_default_pixels(radius: float) -> int:
    """Return the image size of arXiv:1807.04769: 51 for R = 1.5, and 37 for R = 0.8."""
    return 51 if radius > 1 else 37


@cached_jit("pixels", "align", "normalize", "channels", "smoothing", "angle_smoothing")
def image(
    jets: Jets,
    pixels: int = 51,
    radius: ArrayLike = 1.5,
    align: bool = False,
    normalize: bool = True,
    channels: tuple[Channel, ...] | None = None,
    smoothing: float = 0.0,
    angle_smoothing: float | None = None,
) -> Float[Array, "*batch eta phi"] | Float[Array, "*batch eta phi channels"]:
    """A jet image, centred on the pT-weighted centroid (arXiv:1807.04769).

    Args:
        jets: jets of any batch shape.
        pixels: the number of pixels along each axis.
        radius: the image spans from -radius to radius in eta and in phi.
        align: rotate the pT-weighted principal axis onto phi, and flip each axis so that its
            positive half has more pT.
        normalize: divide pT by its sum over the image; with `align`, as in the paper, by its sum
            over the whole jet.
        channels: the quantities along an additional last axis. Multiplicity is never normalised.
        smoothing: spread each deposit over a square with a side of this many pixels, which gives
            the image a gradient in angle and conserves the total. 0 is the exact histogram.
        angle_smoothing: the `smoothing` for gradients in angle only. It affects neither the
            values nor the gradients in pT.

    Returns:
        Images with shape (*batch, pixels, pixels), or (*batch, pixels, pixels, channels).

    >>> jets = Jets.from_ptetaphim([75.0, 25.0], [0.0, 0.4], [0.0, 0.0])
    >>> image(jets, pixels=3, radius=0.45)[:, 1].round(2).tolist()
    [0.0, 0.75, 0.25]
    """
    jets = jets.cleaned()
    names = ("pt",) if channels is None else channels
    check_minimum("the length of `channels`", len(names), 1)

    def render_image(pt: Array, angles: list[Array], width: float) -> Array:
        x, y = _centre_angles(pt, *angles)
        if align:
            x, y = _align_principal_axis(pt, x, y)
        x, y = ((z / jnp.asarray(radius, z.dtype) + 1) * (pixels / 2) for z in (x, y))
        if normalize:
            included_pt = jnp.where(is_inside(x, y, pixels) | align, pt, 0)
            pt = kinematics.safe_divide(pt, included_pt.sum(axis=-1, keepdims=True))
        deposits = jnp.stack([_compute_deposits(name, jets, pt) for name in names], axis=-1)
        return compute_histogram(deposits, x, y, pixels, width)

    pt, *angles = _compute_coordinates(jets)
    images = render_image(pt, angles, smoothing)
    if angle_smoothing is not None:
        gradient_term = _discard_value(render_image(lax.stop_gradient(pt), angles, angle_smoothing))
        images = render_image(pt, lax.stop_gradient(angles), smoothing) + gradient_term
    return images[..., 0] if channels is None else images


def _compute_coordinates(jets: Jets) -> list[Array]:
    """Return each constituent's pT, pseudorapidity, and azimuth relative to the jet."""
    planes = transpose_momenta(jets.p4)
    momenta, total = (jnp.moveaxis(x, 0, -1) for x in (planes, planes.sum(-1, keepdims=True)))
    d_phi = kinematics.delta_phi(kinematics.phi(momenta), kinematics.phi(lax.stop_gradient(total)))
    return [kinematics.pt(momenta), kinematics.eta(momenta), d_phi]


@jax.custom_jvp
def _discard_value(x: Array) -> Array:
    """Return zeros with the gradient of `x`. Unlike x - stop_gradient(x), it never computes `x`."""
    return jnp.zeros_like(x)


_discard_value.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))


def _centre_angles(pt: Array, *angles: Array) -> Any:
    pt_fractions = kinematics.safe_divide(pt, pt.sum(axis=-1, keepdims=True))
    return [x - (pt_fractions * x).sum(axis=-1, keepdims=True) for x in angles]


def _align_principal_axis(pt: Array, x: Array, y: Array) -> Any:
    def sum_weighted(values: Array) -> Array:
        return (pt * values).sum(axis=-1, keepdims=True)

    principal = kinematics.angle(sum_weighted(x**2 - y**2), sum_weighted(2 * x * y)) / 2
    cos, sin = jnp.cos(principal), jnp.sin(principal)
    rotated = x * sin - y * cos, x * cos + y * sin
    return [jnp.where(sum_weighted(jnp.sign(z)) < 0, -z, z) for z in rotated]


def _compute_deposits(channel: Channel, jets: Jets, pt: Array) -> Array:
    check_choice("channel", channel, ("pt", "charged_pt", "neutral_pt", "charged_multiplicity"))
    if channel == "pt":
        return pt
    jets.require("charge", by=f"the channel {channel}")
    if channel == "charged_multiplicity":
        return jnp.asarray(jets.charge != 0, pt.dtype)
    return jnp.where((jets.charge != 0) == (channel == "charged_pt"), pt, 0)
