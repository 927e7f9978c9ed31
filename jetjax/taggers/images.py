"""Taggers that apply a convolutional net to jet images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import optax

from jetjax import features, nets
from jetjax._compile import cached_jit
from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.features.images import get_default_pixels
from jetjax.taggers import descriptions
from jetjax.taggers.tagger import Tagger

_CENTERED_DESCRIPTION = "divided by its sum over the image"
_ALIGNED_DESCRIPTION = (
    "divided by the constituents' summed pT. The pT-weighted principal axis is first rotated onto "
    "phi, and each axis is flipped so that its positive half has more pT"
)


def define_cnn(radius: float, mass: bool = True, pixels: int | None = None) -> Tagger:
    """Define three convolutions on the centered image (arXiv:1807.04769, after arXiv:1612.01551).

    Args:
        radius: the image's half-width in pseudorapidity and azimuth.
        mass: whether to append the jet mass to the inputs of the dense layers.
        pixels: the pixel count per side. The default depends on `radius`.
    """
    layers = [nets.Layer(64, size, pool=True) for size in (8, 4, 4)]
    return _define_image_tagger(radius, mass, pixels, layers, [128], align=False, dropout=0.1)


def define_cnn1(radius: float, mass: bool = True, pixels: int | None = None) -> Tagger:
    """Define four convolutions on the aligned image (arXiv:1807.04769, after arXiv:1803.00107).

    Args:
        radius, mass, pixels: as for `define_cnn`.
    """
    layers = [
        nets.Layer(128, 4, pool=False),
        nets.Layer(64, 4, pool=True),
        nets.Layer(64, 4, pool=False),
        nets.Layer(64, 4, pool=True),
    ]
    widths = [64, 256, 256]
    tagger = _define_image_tagger(radius, mass, pixels, layers, widths, align=True, dropout=0)
    return replace(tagger, optimizer=partial(optax.adadelta, rho=0.95), learning_rate=0.3)


def _define_image_tagger(
    radius: float,
    mass: bool,
    pixels: int | None,
    layers: Sequence[nets.Layer],
    widths: Sequence[int],
    *,
    align: bool,
    dropout: float,
) -> Tagger:
    if pixels is None:
        pixels = get_default_pixels(radius)
    description = (
        f"image: pT in {pixels} x {pixels} pixels of (eta, phi), from -{radius} to {radius} "
        "around the constituents' pT-weighted mean pseudorapidity and azimuth, "
        f"{_ALIGNED_DESCRIPTION if align else _CENTERED_DESCRIPTION}"
    )
    if mass:
        description += "; mass: the jet mass"
    # The first layer has the largest output.
    activation_count = max(1, pixels - layers[0].size + 1) ** 2 * layers[0].filters
    return Tagger(
        partial(_compute_image_inputs, pixels=pixels, radius=radius, align=align, mass=mass),
        lambda rngs: nets.ImageNet(pixels, layers, widths, mass=mass, dropout=dropout, rngs=rngs),
        batch_size=100,
        epochs=50,
        tuning=Tuning.for_activations(activation_count),
        inputs=f"{description}. {descriptions.JET}",
    )


@cached_jit("pixels", "align", "mass")
def _compute_image_inputs(jets: Jets, pixels: int, radius: float, align: bool, mass: bool) -> dict:
    inputs = {"image": features.image(jets, pixels, radius, align, angle_smoothing=1.0)}
    if mass:
        inputs["mass"] = jets.mass
    return inputs
