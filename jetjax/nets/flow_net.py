"""Particle and energy flow networks (Komiske, Metodiev and Thaler, arXiv:1810.05165)."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jetjax.nets.buckets import list_buckets
from jetjax.nets.dense import DenseNet
from jetjax.nets.encoding import Encoding, EncodingNet
from jetjax.nets.extra_inputs import NO_EXTRAS, ExtraInputs, ExtraSizes

_HE_UNIFORM = jax.nn.initializers.he_uniform()


class ParticleSum(DenseNet):
    """The weighted sum over particles of one ReLU network.

    It maps `particles` of shape (jets, slots, inputs) and `weights` of shape (jets, slots) to
    shape (jets, widths[-1]). The weights must be 0 in the padding.

    Args:
        inputs: the number of values per particle.
        widths: the width of each layer, including the last.
        rngs: seeds the initial weights.
    """

    def __init__(self, inputs: int, widths: Sequence[int], *, rngs: nnx.Rngs) -> None:
        *hidden, outputs = widths
        super().__init__(
            inputs, hidden, outputs=outputs, activate_last=True, kernel_init=_HE_UNIFORM, rngs=rngs
        )

    def __call__(  # type: ignore[override]
        self, particles: Float[Array, "jets slots inputs"], weights: Float[Array, "jets slots"]
    ) -> Float[Array, "jets outputs"]:
        return _sum_weighted(self.embed_particles(particles), weights)

    def embed_particles(self, particles: Array) -> Array:
        return super().__call__(particles)


class FlowNet(EncodingNet):
    """A particle or energy flow network: an MLP on a `ParticleSum` (arXiv:1810.05165).

    It maps a dict of "particles" (jets, slots, inputs) and "weights" (jets, slots) to logits of
    shape (jets, 2).

    Args:
        inputs: the number of values per particle.
        extras: the sizes of additional inputs. Each collection has "weights" instead of a mask,
            and its own `ParticleSum`, which is added to the particles'.
        rngs: seeds the initial weights.
    """

    accepts_buckets = True

    def __init__(self, inputs: int, *, extras: ExtraSizes = NO_EXTRAS, rngs: nnx.Rngs) -> None:
        create_sum = partial(ParticleSum, widths=(100, 100, 256), rngs=rngs)
        self.sum = create_sum(inputs + extras.particles.width)
        self.extras = ExtraInputs(extras, create_sum, rngs=rngs)
        self.head = DenseNet(256, (100, 100, 100), kernel_init=_HE_UNIFORM, rngs=rngs)

    def encode(self, inputs: dict[str, Array] | list[dict]) -> Encoding:
        sums, latents = [], []
        for layer, values, groups in self.extras.iterate_groups(self.sum, list_buckets(inputs)):
            latents.append(list(map(layer.embed_particles, values)))
            weights = (group["weights"] for group in groups)
            sums.append(
                jnp.concatenate(list(map(_sum_weighted, latents[-1], weights, strict=True)))
            )
        return Encoding(sum(sums[1:], sums[0]), latents[0])


def _sum_weighted(latents: Array, weights: Array) -> Array:
    return (latents * weights[..., None]).sum(axis=1)
