"""Attention over particles, biased by the kinematics of each pair (after arXiv:2202.03772)."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jetjax.nets.attention import (
    AttentionBlock,
    apply_blocks,
    apply_class_blocks,
    make_attention_bias,
)
from jetjax.nets.buckets import BucketLayout, list_buckets
from jetjax.nets.dense import DenseNet
from jetjax.nets.encoding import Encoding, EncodingNet, crop_to_particles
from jetjax.nets.extra_inputs import NO_EXTRAS, ExtraInputs, ExtraSizes


class ParticleTransformer(EncodingNet):
    """A simplified Particle Transformer: pair-biased self-attention, then a class token.

    It maps a dict of "particles" (jets, slots, inputs), "pairs" (jets, slots, slots, pair_inputs)
    and "mask" (jets, slots), which is false for padding, to logits of shape (jets, 2). The class
    token is computed from the particle count.

    Args:
        inputs, pair_inputs: the number of values per particle and per pair.
        width: the model width.
        heads: the number of attention heads.
        layers: the number of self-attention blocks.
        readouts: the number of class-attention blocks.
        pair_widths: the hidden widths of the MLP that computes each head's attention bias.
        extras: the sizes of additional inputs. "pairs" then covers the collections too.
        rngs: seeds the initial weights.
    """

    accepts_buckets = True

    def __init__(
        self,
        inputs: int,
        pair_inputs: int,
        width: int,
        heads: int,
        layers: int,
        readouts: int,
        pair_widths: tuple[int, ...],
        *,
        extras: ExtraSizes = NO_EXTRAS,
        rngs: nnx.Rngs,
    ) -> None:
        create_mlp = partial(DenseNet, kernel_init=nnx.initializers.lecun_normal(), rngs=rngs)
        create_embedding = partial(create_mlp, widths=(width, 4 * width), outputs=width)
        self.embedding = create_embedding(inputs + extras.particles.width)
        self.extras = ExtraInputs(extras, create_embedding, rngs=rngs)
        self.pair_embedding = create_mlp(pair_inputs, pair_widths, outputs=heads)
        self.blocks = nnx.List(AttentionBlock(width, heads, rngs=rngs) for _ in range(layers))
        self.readouts = nnx.List(AttentionBlock(width, heads, rngs=rngs) for _ in range(readouts))
        self.token = nnx.Linear(1, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 2, rngs=rngs)

    def encode(self, inputs: dict[str, Array] | list[dict]) -> Encoding:
        buckets = self.extras.join_groups(self.embedding, list_buckets(inputs))
        particles, pairs, masks = ([x[k] for x in buckets] for k in ("particles", "pairs", "mask"))
        layout = BucketLayout.from_arrays(masks)
        rows = layout.concatenate(particles)
        padding_biases = [make_attention_bias(mask, rows.dtype) for mask in masks]
        pair_biases = (self.pair_embedding(x).transpose(0, 3, 1, 2) for x in pairs)
        biases = list(map(jnp.add, pair_biases, padding_biases, strict=True))
        rows = apply_blocks(self.blocks, rows, biases, layout)
        # Attention computes weighted means, which carry no information on the particle count.
        particle_counts = jnp.concatenate([mask.sum(axis=1, keepdims=True) for mask in masks])
        tokens = self.token(particle_counts.astype(pairs[0].dtype) / 50)
        tokens = apply_class_blocks(self.readouts, tokens, rows, padding_biases, layout)
        return Encoding(self.norm(tokens), crop_to_particles(layout.split(rows), inputs))
