"""ParticleNet, which treats a jet as a point cloud (arXiv:1902.08570)."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jetjax.errors import InputError
from jetjax.nets.buckets import BucketLayout, list_buckets
from jetjax.nets.dense import DenseNet
from jetjax.nets.edge_convolution import EdgeConvolution, find_nearest_neighbors
from jetjax.nets.encoding import Encoding, EncodingNet, crop_to_particles
from jetjax.nets.extra_inputs import NO_EXTRAS, ExtraInputs, ExtraSizes
from jetjax.nets.normalization import BatchNormLinear, create_batch_norm

_PROJECTION_WIDTH = 32  # as in weaver's ParticleNetTagger


class FeatureProjection(nnx.Module):
    """Maps the particles or a collection to a common width: batch norm, linear layer and ReLU."""

    def __init__(self, inputs: int, *, rngs: nnx.Rngs) -> None:
        self.norm = create_batch_norm(inputs, rngs=rngs)
        self.layer = BatchNormLinear(inputs, _PROJECTION_WIDTH, rngs=rngs)

    def __call__(self, rows: Float[Array, "rows inputs"], mask: Bool[Array, "rows"]) -> Array:
        return nnx.relu(self.layer(self.norm(rows, mask=mask[:, None]), mask))


class ParticleNet(EncodingNet):
    """ParticleNet: edge convolutions, a mean over particles, and an MLP (arXiv:1902.08570).

    It maps a dict of "particles" (jets, slots, inputs), "points" (jets, slots, dimensions) and
    "mask" (jets, slots), which is false for padding, to logits of shape (jets, 2). A list of such
    dicts is a batch in length buckets. The first convolution finds neighbors among the points, and
    later ones among their own inputs. In a jet with too few particles, the missing neighbors have
    features of 0.

    Args:
        inputs: the number of values per particle.
        convolutions: the layer widths of each edge convolution.
        neighbours: the number of neighbors per particle, or one such number per convolution.
        fusion: the width of a layer on the concatenated outputs of all convolutions, or 0 to use
            only the last convolution's.
        hidden: the width of each hidden layer of the head.
        pooling_length: divides the sum over a jet's particles, in place of their count. weaver's
            `use_counts=False` divides by its padded length.
        extras: the sizes of additional inputs. "points" then covers the collections too.
        rngs: seeds the initial weights and the dropout masks.
    """

    accepts_buckets = True

    def __init__(
        self,
        inputs: int,
        convolutions: Sequence[Sequence[int]],
        neighbours: int | Sequence[int],
        fusion: int,
        hidden: Sequence[int],
        *,
        pooling_length: int | None = None,
        extras: ExtraSizes = NO_EXTRAS,
        rngs: nnx.Rngs,
    ) -> None:
        self.neighbor_counts = list_neighbor_counts(neighbours, len(convolutions))
        self.pooling_length = pooling_length
        inputs += extras.particles.width
        self.extras = ExtraInputs(extras, partial(FeatureProjection, rngs=rngs), rngs=rngs)
        self.embedding = FeatureProjection(inputs, rngs=rngs) if extras.collections else None
        inputs = _PROJECTION_WIDTH if extras.collections else inputs
        self.norm = create_batch_norm(inputs, rngs=rngs)
        output_widths = [widths[-1] for widths in convolutions]
        self.convolutions = nnx.List(
            EdgeConvolution(*sizes, rngs=rngs)
            for sizes in zip([inputs, *output_widths], convolutions, strict=False)
        )
        self.fusion = BatchNormLinear(sum(output_widths), fusion, rngs=rngs) if fusion else None
        self.head = DenseNet(fusion or output_widths[-1], hidden, [0.1] * len(hidden), rngs=rngs)

    def encode(self, inputs: dict[str, Array] | list[dict[str, Array]]) -> Encoding:
        buckets = self.extras.join_groups(self.embedding, list_buckets(inputs))
        buckets = jax.tree.map(self._pad_for_neighbors, buckets)
        layout = BucketLayout.from_arrays([bucket["mask"] for bucket in buckets])
        particles, points, mask = (
            layout.concatenate([bucket[name] for bucket in buckets])
            for name in ("particles", "points", "mask")
        )
        hidden = jnp.where(mask[:, None], self.norm(particles, mask=mask[:, None]), 0)
        outputs = []
        for convolution, count in zip(self.convolutions, self.neighbor_counts, strict=True):
            hidden = convolution(hidden, find_nearest_neighbors(points, mask, count, layout), mask)
            points = hidden
            outputs.append(hidden)
        if self.fusion:
            hidden = nnx.relu(self.fusion(jnp.concatenate(outputs, axis=-1), mask))
            hidden = jnp.where(mask[:, None], hidden, 0)
        pooled = jnp.concatenate([x.sum(axis=1) for x in layout.split(hidden)])
        counts = jnp.concatenate([bucket["mask"].sum(axis=1, keepdims=True) for bucket in buckets])
        divisor = self.pooling_length or jnp.maximum(counts, 1).astype(pooled.dtype)
        return Encoding(pooled / divisor, crop_to_particles(layout.split(hidden), inputs))

    def _pad_for_neighbors(self, values: Array) -> Array:
        """Pad the particle axis, if needed, to a length that exceeds every neighbor count."""
        padding = jax.core.max_dim(max(self.neighbor_counts) + 1 - values.shape[1], 0)
        return jnp.pad(values, [(0, 0), (0, padding)] + [(0, 0)] * (values.ndim - 2))


def list_neighbor_counts(
    neighbours: int | Sequence[int], convolution_count: int
) -> tuple[int, ...]:
    """Return the neighbor count of each convolution, given one for all or one for each."""
    counts = tuple(neighbours) if isinstance(neighbours, Sequence) else (neighbours,)
    if len(counts) not in (1, convolution_count):
        raise InputError(
            f"`neighbours` has {len(counts)} values, but must have 1 or one for each of the "
            f"{convolution_count} `convolutions`"
        )
    return counts * (convolution_count // len(counts))
