"""The Particle Transformer, ParT (arXiv:2202.03772), in each of weaver's versions."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jetjax._kernels.chunks import RowChunks
from jetjax.errors import check_choice
from jetjax.nets.attention import (
    ACTIVATIONS,
    apply_blocks,
    apply_class_blocks,
    apply_gelu,
    create_layer_norm,
    create_rms_norm,
    make_attention_bias,
)
from jetjax.nets.buckets import BucketLayout, list_buckets
from jetjax.nets.dense import DenseNet
from jetjax.nets.encoding import Encoding, EncodingNet, crop_to_particles
from jetjax.nets.extra_inputs import NO_EXTRAS, ExtraInputs, ExtraSizes
from jetjax.nets.normalization import create_batch_norm
from jetjax.nets.pair_embedding import PairEmbedding
from jetjax.nets.part_blocks import GatedBlock, NormFormerBlock, ParTBlock


class ParticleEmbedding(nnx.Module):
    """Batch normalization, and then an MLP with a layer norm before each layer."""

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        *,
        activation: Callable[[Array], Array] = apply_gelu,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = activation
        sizes = list(pairwise([inputs, *widths]))
        self.norm = create_batch_norm(inputs, rngs=rngs)
        self.norms = nnx.List(create_layer_norm(width, rngs=rngs) for width, _ in sizes)
        self.layers = nnx.List(nnx.Linear(*size, rngs=rngs) for size in sizes)

    def __call__(self, particles: Float[Array, "rows inputs"], mask: Bool[Array, "rows"]) -> Array:
        def apply_layers(hidden: Array) -> Array:
            for norm, layer in zip(self.norms, self.layers, strict=True):
                hidden = self.activation(layer(norm(hidden)))
            return hidden

        chunks = RowChunks.from_mask(mask, max(layer.out_features for layer in self.layers))
        normalized = self.norm(particles, mask=mask[:, None])
        return chunks.unpack(chunks.map(apply_layers, chunks.pack(normalized)))


class ParT(EncodingNet):
    """The Particle Transformer: pair-biased self-attention, then a class token (arXiv:2202.03772).

    It maps a dict of "particles" (jets, slots, inputs), "pairs" (jets, slots, slots, 4) and "mask"
    (jets, slots), which is false for padding, to logits of shape (jets, 2).

    Args:
        inputs: the number of values per particle.
        widths: the layer widths of the particle embedding. The last is the model width.
        pair_widths: the hidden widths of the pair embedding. With None there is no pair embedding,
            and no entry "pairs".
        heads: the number of attention heads.
        layers: the number of self-attention blocks.
        readouts: the number of class-attention blocks.
        expansion: the ratio of each block's feed-forward width to the model width.
        pair_activation: whether a final GELU is applied to the attention biases.
        hidden: the width of each hidden layer of the head.
        version: as in weaver-core 0.5.5. 1 is the published net. 2 has SwiGLU blocks without
            NormFormer's norms and scales. 3 also has RMS norms, no biases after the embedding
            except the output layer's, and a drop path rate of 0.1 instead of dropout.
        activation: "gelu" or "relu", in the particle embedding and in the blocks of version 1.
        head_activation: likewise, in the head.
        remove_self_pair: whether a particle's attention to itself has no bias.
        block_ids_with_attn_mask: the indices of the blocks that take the pair bias; None for all.
        extras: the sizes of additional inputs. "pairs" then covers the collections too.
        rngs: seeds the initial weights and the dropout masks.
    """

    accepts_buckets = True

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        pair_widths: Sequence[int] | None,
        heads: int,
        layers: int,
        readouts: int,
        expansion: int,
        pair_activation: bool,
        hidden: Sequence[int],
        *,
        version: int = 1,
        activation: str = "gelu",
        head_activation: str = "relu",
        remove_self_pair: bool = False,
        block_ids_with_attn_mask: Collection[int] | None = None,
        extras: ExtraSizes = NO_EXTRAS,
        rngs: nnx.Rngs,
    ) -> None:
        check_choice("version", str(version), ("1", "2", "3"))
        width = widths[-1]
        biased_indices = (
            range(layers) if block_ids_with_attn_mask is None else block_ids_with_attn_mask
        )
        self.has_pair_bias = tuple(index in biased_indices for index in range(layers))
        shared: dict[str, Any] = {"activation": ACTIVATIONS[activation], "rngs": rngs}
        create_embedding: Callable[[int], ParticleEmbedding] = partial(
            ParticleEmbedding, widths=widths, **shared
        )
        self.embedding = create_embedding(inputs + extras.particles.width)
        self.extras = ExtraInputs(extras, create_embedding, rngs=rngs)
        self.pair_embedding = (
            None
            if pair_widths is None
            else PairEmbedding(
                [*pair_widths, heads], pair_activation, remove_self_pair=remove_self_pair, rngs=rngs
            )
        )

        def create_block(dropout: float) -> ParTBlock:
            if version == 1:
                return NormFormerBlock(width, heads, expansion, dropout, **shared)
            if version == 2:
                return GatedBlock(width, heads, expansion, dropout, rngs=rngs)
            return GatedBlock(width, heads, expansion, drop_path=0.1, use_bias=False, rngs=rngs)

        self.blocks = nnx.List(create_block(dropout=0.1) for _ in range(layers))
        self.readouts = nnx.List(create_block(dropout=0) for _ in range(readouts))
        self.token = nnx.Param(0.02 * jax.random.normal(rngs.params(), (1, 1, width), jnp.float32))
        self.norm = (create_rms_norm if version == 3 else create_layer_norm)(width, rngs=rngs)
        self.head = DenseNet(
            width, hidden, [0.1] * len(hidden), activation=ACTIVATIONS[head_activation], rngs=rngs
        )
        if version == 3:
            for index, sizes in enumerate(pairwise([width, *hidden])):
                self.head.layers[index] = nnx.Linear(*sizes, use_bias=False, rngs=rngs)
        if version > 1:
            self._initialize_kernels(rngs)

    def _initialize_kernels(self, rngs: nnx.Rngs) -> None:
        """Draw the kernels from weaver's distributions, which shrink the deeper branches."""
        scale_variance = nnx.initializers.variance_scaling
        initializers = {
            id(layer): scale_variance(1 / (2 * depth), "fan_avg", "uniform")
            for depth, block in enumerate(self.blocks, start=1)
            for layer in (block.out, block.narrow)
        }
        for layer in self.pair_embedding.layers if self.pair_embedding else ():
            initializers[id(layer.linear)] = scale_variance(1 / 3, "fan_in", "uniform")
        for _, module in nnx.iter_modules(self):
            if isinstance(module, nnx.Linear):
                initialize = initializers.get(id(module), nnx.initializers.glorot_uniform())
                module.kernel.set_value(initialize(rngs.params(), module.kernel.shape, jnp.float32))

    def encode(self, inputs: dict[str, Array] | list[dict]) -> Encoding:
        buckets = self.extras.join_groups(self.embedding, list_buckets(inputs))
        particles, masks = ([x[key] for x in buckets] for key in ("particles", "mask"))
        layout = BucketLayout.from_arrays(masks)
        mask = layout.concatenate(masks)
        rows = layout.concatenate(particles)
        padding_biases = [make_attention_bias(x, rows.dtype) for x in masks]
        biases = padding_biases
        if self.pair_embedding:
            pair_biases = self.pair_embedding([x["pairs"] for x in buckets], masks)
            biases = list(map(jnp.add, pair_biases, padding_biases, strict=True))
        for is_biased, indices in groupby(range(len(self.blocks)), self.has_pair_bias.__getitem__):
            blocks = [self.blocks[index] for index in indices]
            rows = apply_blocks(blocks, rows, biases if is_biased else padding_biases, layout, mask)
        token = self.token[0].astype(rows.dtype)
        tokens = jnp.broadcast_to(token, (layout.jet_count, rows.shape[1]))
        tokens = apply_class_blocks(self.readouts, tokens, rows, padding_biases, layout)
        return Encoding(self.norm(tokens), crop_to_particles(layout.split(rows), inputs))
