"""L-GATr-slim, a Lorentz-equivariant transformer (arXiv:2512.17011)."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jetjax.errors import InputError
from jetjax.nets.attention import apply_in_sequence, make_attention_bias
from jetjax.nets.buckets import BucketLayout, list_buckets
from jetjax.nets.dense import DenseNet
from jetjax.nets.encoding import Encoding, EncodingNet, crop_to_particles
from jetjax.nets.extra_inputs import NO_EXTRAS, ExtraInputs, ExtraSizes
from jetjax.nets.lorentz import (
    LorentzBlock,
    Tokens,
    convert_to_light_cone,
    create_uniform_initializer,
)

# (px, py, pz, E) of the two beams and the time direction, and of the class token.
_SPURIONS = (0, 0, 1, 1), (0, 0, -1, 1), (0, 0, 0, 1)
_CLASS_VECTOR = 0, 0, 0, 0


class LGATr(EncodingNet):
    """L-GATr-slim: a transformer on four-vectors and scalars (arXiv:2512.17011).

    It maps a dict of "momenta" (jets, slots, 4), which are (px, py, pz, E) in GeV, scalar
    "particles" (jets, slots, inputs) and "mask" (jets, slots), which is false for padding, to
    logits of shape (jets, 2). The momenta must be 0 in the padding.

    Args:
        inputs: the number of scalars per particle.
        vectors, scalars: the numbers of vector and scalar channels, each a multiple of `heads`.
        heads: the number of attention heads.
        layers: the number of blocks.
        expansion: the ratio of each block's feed-forward channels to those of its input.
        spurions: whether the beams and the time direction are three further tokens. Without them,
            the logits are invariant under Lorentz transformations of the momenta.
        momentum_unit: the momenta are divided by this, in GeV.
        spurion_scale: the energy of each spurion, in that unit.
        extras: the sizes of additional inputs. "momenta" then covers the collections too.
        rngs: seeds the initial weights.
    """

    accepts_buckets = True

    def __init__(
        self,
        inputs: int,
        vectors: int,
        scalars: int,
        heads: int,
        layers: int,
        expansion: int,
        *,
        spurions: bool = True,
        momentum_unit: float = 20.0,
        spurion_scale: float = 1.0,
        extras: ExtraSizes = NO_EXTRAS,
        rngs: nnx.Rngs,
    ) -> None:
        if vectors % heads or scalars % heads:
            raise InputError(
                f"`vectors` ({vectors}) and `scalars` ({scalars}) must be multiples of `heads` "
                f"({heads})"
            )
        initialize = create_uniform_initializer()

        def create_embedding(inputs: int) -> DenseNet:
            return DenseNet(inputs, (), outputs=scalars, kernel_init=initialize, rngs=rngs)

        self.spurions = spurions
        self.momentum_unit = momentum_unit
        self.spurion_scale = spurion_scale
        # The first input is 1 for the class token, and otherwise 0.
        self.embedding = create_embedding(1 + inputs + extras.particles.width)
        self.extras = ExtraInputs(extras, create_embedding, rngs=rngs)
        self.vector_kernel = nnx.Param(initialize(rngs.params(), (1, vectors), jnp.float32))
        self.blocks = nnx.List(
            LorentzBlock(vectors, scalars, heads, expansion, rngs=rngs) for _ in range(layers)
        )
        self.head = nnx.Linear(scalars, 2, kernel_init=initialize, rngs=rngs)

    def encode(self, inputs: dict[str, Array] | list[dict]) -> Encoding:
        buckets = [
            x | {"particles": jnp.pad(x["particles"], [(0, 0), (0, 0), (1, 0)])}
            for x in list_buckets(inputs)
        ]
        buckets = list(map(self._append_tokens, self.extras.join_groups(self.embedding, buckets)))
        masks = [bucket["mask"] for bucket in buckets]
        layout = BucketLayout.from_arrays(masks)
        vectors, scalars = (
            layout.concatenate([bucket[key] for bucket in buckets]).T
            for key in ("momenta", "particles")
        )
        tokens = Tokens(self.vector_kernel[0, :, None, None] * vectors[None], scalars)
        biases = [make_attention_bias(mask, scalars.dtype) for mask in masks]
        *blocks, readout = self.blocks
        tokens = apply_in_sequence(blocks, lambda block, x: block(x, biases, layout), tokens)
        jets = readout(tokens, biases, layout, is_readout=True).scalars.T
        return Encoding(jets, crop_to_particles(layout.split(tokens.scalars.T), inputs))

    def _append_tokens(self, bucket: dict[str, Array]) -> dict[str, Array]:
        """Append any spurions and the class token, and convert the momenta to light-cone form."""
        p4, mask = bucket["momenta"], bucket["mask"]
        vectors = jnp.array([*(_SPURIONS if self.spurions else ()), _CLASS_VECTOR], p4.dtype)
        flags = jnp.zeros((len(vectors), self.embedding.layers[0].in_features), p4.dtype)
        scalars = self.embedding(flags.at[-1, 0].set(1))

        def append_rows(values: Array, rows: Array) -> Array:
            rows = jnp.broadcast_to(rows, (values.shape[0], *rows.shape))
            return jnp.concatenate([values, rows], axis=1)

        # Scaling the momenta first would round them, and so change their masses.
        momenta = append_rows(p4, self.momentum_unit * self.spurion_scale * vectors)
        return {
            "momenta": convert_to_light_cone(momenta, p4.sum(axis=1)) / self.momentum_unit,
            "particles": append_rows(bucket["particles"], scalars).astype(p4.dtype),
            "mask": append_rows(mask, jnp.ones(len(vectors), bool)),
        }
