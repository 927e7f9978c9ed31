"""Convolutional nets for jet images."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jetjax._kernels.convolution import convolve
from jetjax.errors import InputError
from jetjax.nets.dense import DenseNet
from jetjax.nets.dropout import Dropout

_HE_UNIFORM = jax.nn.initializers.he_uniform()
# With a bias of 0, rounding noise would decide which ReLUs are active in empty image regions.
_INITIAL_BIAS = -1e-4


class Layer(NamedTuple):
    """One layer of an `ImageNet`: an unpadded convolution, an optional max pool, and a ReLU.

    Attributes:
        filters: the number of output channels.
        size: the kernel's height and width, in pixels.
        pool: whether to apply a 2 x 2 max pool.
    """

    filters: int
    size: int
    pool: bool


class Convolution(nnx.Module):
    """A `Layer` applied to images of shape (height, width, jets, channels)."""

    def __init__(self, inputs: int, layer: Layer, dropout: float, *, rngs: nnx.Rngs) -> None:
        shape = layer.size, layer.size, inputs, layer.filters
        self.kernel = nnx.Param(_HE_UNIFORM(rngs.params(), shape, jnp.float32))
        self.bias = nnx.Param(jnp.full(layer.filters, _INITIAL_BIAS, jnp.float32))
        self.pool = layer.pool
        self.dropout = Dropout(dropout, jets_axis=2, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        # Pooling commutes with the bias and the ReLU, so it runs first and quarters their work.
        pooled = convolve(images, self.kernel[...].astype(images.dtype), self.pool)
        return self.dropout(nnx.relu(pooled + self.bias[None, None, None].astype(images.dtype)))


class ImageNet(nnx.Module):
    """A convolutional net on jet images, followed by an MLP.

    It maps a dict of "image" (jets, pixels, pixels[, channels]) and, if `mass`, "mass" (jets,) to
    logits of shape (jets, 2).

    Args:
        pixels: the image's height and width.
        layers: the convolutional layers.
        widths: the width of each hidden layer of the MLP.
        channels: the number of input channels.
        mass: whether the jet mass is appended to the MLP's inputs.
        dropout: the dropout rate after every layer but the last.
        rngs: seeds the initial weights and the dropout masks.
    """

    def __init__(
        self,
        pixels: int,
        layers: Sequence[Layer],
        widths: Sequence[int],
        *,
        channels: int = 1,
        mass: bool = True,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.convolutions = nnx.List[Convolution]()
        size = pixels
        for layer in layers:
            self.convolutions.append(Convolution(channels, layer, dropout, rngs=rngs))
            channels = layer.filters
            size = (size - layer.size + 1) // (2 if layer.pool else 1)
            if size < 1:
                raise InputError(
                    f"pixels={pixels} is too few: convolution {len(self.convolutions)} of "
                    f"{len(layers)} would have an empty output"
                )
        head_inputs = size**2 * channels + int(mass)
        rates = [dropout] * len(widths)
        self.head = DenseNet(head_inputs, widths, rates, kernel_init=_HE_UNIFORM, rngs=rngs)

    def __call__(self, inputs: dict[str, Array]) -> Float[Array, "jets 2"]:
        images = inputs["image"]
        images = (images[..., None] if images.ndim == 3 else images).transpose(1, 2, 0, 3)
        for convolution in self.convolutions:
            images = convolution(images)
        hidden = jax.lax.collapse(images.transpose(2, 0, 1, 3), 1)
        if "mass" in inputs:
            hidden = jnp.concatenate([hidden, inputs["mass"][:, None]], axis=1)
        return self.head(hidden)
